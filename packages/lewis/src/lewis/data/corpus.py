"""Reads unpaired text from `<style>/train.txt` and the optional `<style>/valid.txt`."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lewis.config import DEFAULT_LANGUAGE
from lewis.data.inputs import parse_text
from lewis.edits.words import MAX_BYTES, Words, is_within_limit, split_sentences
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.records import ReadOptions, read_records
from steertext_shared.training.splits import select_validation_keys

_TRAIN_STEMS = ("train",)
_VALIDATION_STEMS = ("valid", "validation", "val", "dev")
_EXTENSIONS = ("txt", "jsonl", "json", "csv", "tsv")


@dataclass(frozen=True)
class Corpus:
    """Shuffled sentences by style."""

    train: dict[str, list[Words]]
    validation: dict[str, list[Words]]
    lowercase: bool
    """Whether the models are uncased, because under 1% of the sentences have a capital letter."""

    @property
    def styles(self) -> list[str]:
        return list(self.train)

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint((self.train, self.validation))


def read_corpus(
    directory: Path,
    seed: int,
    counts: Counter[str],
    language: str = DEFAULT_LANGUAGE,
    options: ReadOptions | None = None,
) -> Corpus:
    """The numbers of sentences that are used or skipped are added to `counts`."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; give one that has <style>/train.txt")
    train: dict[str, list[Words]] = {}
    validation: dict[str, list[Words]] = {}
    for style_directory in sorted(path for path in directory.glob("[!.]*") if path.is_dir()):
        style = style_directory.name
        train_path = _find_split_file(style_directory, _TRAIN_STEMS)
        validation_path = _find_split_file(style_directory, _VALIDATION_STEMS)
        if train_path:
            train[style] = _read_sentences(train_path, counts, language, options)
            if validation_path:
                validation[style] = _read_sentences(validation_path, counts, language, options)
        elif validation_path:
            raise InputError(
                f"{style_directory} has {validation_path.name} but no train.txt; add one"
            )
        else:
            counts[f"directory without a train.txt skipped ({style})"] += 1
    if len({style.casefold() for style in train}) < max(2, len(train)):
        raise InputError(
            f"{directory} needs two or more differently named directories, each with a train.txt; "
            f"found {', '.join(train) or 'none'}"
        )
    texts = [" ".join(words) for sentences in train.values() for words in sentences]
    corpus = Corpus({}, {}, sum(text != text.lower() for text in texts) * 100 < len(texts))
    for style in train:
        sentences, held_out = (
            [tuple(map(str.lower, words)) for words in split] if corpus.lowercase else split
            for split in (train[style], validation.get(style, []))
        )
        if not held_out:
            keys = select_validation_keys(map(" ".join, sentences), seed, f"sentences of {style}")
            held_out = [tuple(key.split(" ")) for key in sorted(keys)]
        excluded = set(held_out)
        corpus.train[style] = [words for words in sentences if words not in excluded]
        corpus.validation[style] = held_out
        if not corpus.train[style]:
            raise InputError(f"every training sentence of {style} is also in its validation set")
        random.Random(seed).shuffle(corpus.train[style])
        random.Random(seed).shuffle(held_out)
        counts[f"{style} sentences to train on"] = len(corpus.train[style])
    return corpus


def _find_split_file(directory: Path, stems: tuple[str, ...]) -> Path | None:
    """If the split exists in several formats, the first of `_EXTENSIONS` is used."""
    for extension in _EXTENSIONS:
        names = [f"{stem}.{extension}{suffix}" for stem in stems for suffix in ("", ".gz")]
        paths = sorted(path for path in directory.iterdir() if path.name.lower() in names)
        if len(paths) > 1:
            raise InputError(f"{directory} has both {paths[0].name} and {paths[1].name}; keep one")
        if paths:
            return paths[0]
    return None


def _read_sentences(
    path: Path, counts: Counter[str], language: str, options: ReadOptions | None
) -> list[Words]:
    texts = map(parse_text, read_records(path, options=options))
    sentences = [words for text in texts for _, words in split_sentences(text, language=language)]
    usable = list(filter(is_within_limit, sentences))
    counts[f"sentences over {MAX_BYTES} bytes skipped"] += len(sentences) - len(usable)
    if not usable:
        raise InputError(f"{path} has no sentence of at most {MAX_BYTES} bytes; write one per line")
    return usable
