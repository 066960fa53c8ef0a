"""The prepared data: a directory of JSON Lines files named KIND.LANGUAGES.SPLIT.jsonl."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from steertext_shared.errors import InputError
from steertext_shared.io.files import Line
from xnlg.config import TARGET_FIELDS
from xnlg.text.languages import Direction, get_text_language

TEXT = "text"
PARALLEL = "parallel"
Example = dict[str, Any]


@dataclass
class Corpus:
    """The examples of one file, read from disk on demand. `fields` are their required keys."""

    path: Path
    fields: Sequence[str]

    @cached_property
    def _line_offsets(self) -> np.ndarray:
        with self.path.open("rb") as file:
            line_ends = np.fromiter(map(len, file), np.int64).cumsum()
        return np.concatenate([[0], line_ends])

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    def __iter__(self) -> Iterator[Example]:
        with self.path.open("rb") as file:
            yield from (self._parse_line(index, line) for index, line in enumerate(file))

    def read_examples(self, indices: Iterable[int]) -> list[Example]:
        examples = []
        with self.path.open("rb") as file:
            for index in indices:
                file.seek(self._line_offsets[index])
                examples.append(self._parse_line(index, file.readline()))
        return examples

    def _parse_line(self, index: int, line: bytes) -> Example:
        with suppress(ValueError, KeyError, TypeError):
            example: Example = json.loads(line)
            if all(isinstance(example[field], str) for field in self.fields):
                return example
        raise Line(self.path, index + 1, "").build_error("not a prepared example; use xnlg prepare")


@dataclass(frozen=True)
class DataDirectory:
    """A corpus's `name` is a language code, or a `Direction` for parallel text."""

    path: Path

    def get_path(self, kind: str, name: str | Direction, split: str) -> Path:
        """Both directions of a language pair have the same file."""
        name = name if isinstance(name, str) else "-".join(sorted(name))
        return self.path / f"{kind}.{name}.{split}.jsonl"

    def open_corpus(
        self, kind: str, name: str | Direction, split: str, *, targets_only: bool = False
    ) -> Corpus:
        """With `targets_only`, the examples need no `text` field."""
        if not (path := self.get_path(kind, name, split)).is_file():
            raise InputError(f"there is no {path}; create it with xnlg prepare {kind}")
        fields = ("text", TARGET_FIELDS.get(kind, "text")) if isinstance(name, str) else name
        return Corpus(path, fields[1:] if targets_only else fields)

    def list_names(self, kind: str) -> list[str]:
        """Return the languages, or language pairs, that have a training corpus of `kind`."""
        return sorted(path.name.split(".")[1] for path in self.path.glob(f"{kind}.*.train.jsonl"))

    def list_training_files(self) -> list[Path]:
        paths = [
            self.get_path(kind, name, "train")
            for kind in (TEXT, PARALLEL, *TARGET_FIELDS)
            for name in self.list_names(kind)
        ]
        if not paths:
            raise InputError(f"{self.path} has no training data; add some with xnlg prepare")
        return paths

    def list_languages(self) -> list[str]:
        names = (path.name.split(".")[1] for path in self.list_training_files())
        return sorted({get_text_language(code) for name in names for code in name.split("-")})

    def read_texts(self, language: str) -> Iterator[str]:
        """Yield all training text in `language`, including translated examples."""
        for pair in (Direction(*name.split("-")) for name in self.list_names(PARALLEL)):
            if language in pair:
                corpus = self.open_corpus(PARALLEL, pair, "train")
                yield from (example[language] for example in corpus)
        corpora = (
            self.open_corpus(kind, name, "train", targets_only=name != language)
            for kind in (TEXT, *TARGET_FIELDS)
            for name in self.list_names(kind)
            if get_text_language(name) == language
        )
        for corpus in corpora:
            previous_text = None
            for example in corpus:
                # Consecutive questions share a passage, which is yielded only once.
                texts = {example.get("text"), *map(example.get, corpus.fields)}
                yield from sorted(filter(None, texts - {previous_text}))
                previous_text = example.get("text")
