"""Converts a user's corpus into a file of the data directory."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import get_args

import regex

from steertext_shared.errors import InputError
from steertext_shared.io.files import with_line_context
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.outputs import write_records
from steertext_shared.io.records import Record, Schema
from steertext_shared.tokenization.sentences import find_sentence_spans
from xnlg.config import TARGET_FIELDS, Corpora, CorpusKind, Split, check_defaults
from xnlg.data import readers
from xnlg.data.directory import PARALLEL, TEXT, DataDirectory, Example
from xnlg.text.answers import find_answer_offsets
from xnlg.text.languages import get_text_language, parse_direction, parse_language
from xnlg.types import Request

_WORD = regex.compile(r"\w+")
_WIKI_TAG = re.compile(r"<doc id=.*>|</doc>")


def prepare(
    kind: CorpusKind,
    lang: str,
    corpora: Corpora,
    output: Path | str,
    *,
    split: Split = "train",
    overwrite: bool = False,
) -> Counter[str]:
    """Write one corpus to the directory `output`. Return the counts of written and skipped rows."""
    _check_options(kind, split, corpora)
    name = parse_direction(lang) if kind == PARALLEL else parse_language(lang)
    if kind == PARALLEL and name[0] == name[1]:
        raise InputError(f"parallel text has two languages, such as en-fr, not {lang}")
    fields = list(name) if kind == PARALLEL else ["text"]
    if kind in TARGET_FIELDS:
        fields.append(TARGET_FIELDS[kind])
    # `read_aligned` applies the column options itself, and returns each text under its field.
    columns = (None, None) if corpora.target else (corpora.column, corpora.target_column)
    field_keys = {
        field: readers.get_text_keys(field, column)
        for field, column in zip(fields, columns, strict=False)
    }
    counts = Counter[str]()
    rows = _read_rows(kind, split, corpora, field_keys)
    examples = build_examples(kind, str(name), field_keys, rows, counts)
    if corpora.match_case:
        examples = (
            example | {"headline": match_letter_case(example["headline"], example["text"])}
            for example in examples
        )
    path = DataDirectory(Path(output)).get_path(kind, name, split)
    write_corpus(islice(examples, corpora.limit), path, counts, overwrite=overwrite)
    return counts


def _check_options(kind: CorpusKind, split: Split, corpora: Corpora) -> None:
    for name, value, choices in (
        ("kind", kind, get_args(CorpusKind)),
        ("split", split, get_args(Split)),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if bool(corpora.input) == bool(corpora.dataset):
        raise InputError("give either --input or --dataset")
    if corpora.dataset:
        check_defaults(corpora, ["input_format", "encoding"], "--input")
    if not corpora.target:
        check_defaults(corpora, ["by_line"], "two aligned files (--input and --target)")
    if kind not in (PARALLEL, "headlines"):
        check_defaults(corpora, ["target"], "parallel text and headlines")
    if kind != "headlines":
        check_defaults(corpora, ["match_case"], "headlines")
    if kind == TEXT:
        check_defaults(corpora, ["target_column"], "parallel text, questions and headlines")


def _read_rows(
    kind: CorpusKind, split: Split, corpora: Corpora, field_keys: Mapping[str, Sequence[str]]
) -> Iterator[Record]:
    if corpora.dataset and not Path(corpora.dataset).is_file():
        return readers.read_dataset(corpora.dataset, split)
    if corpora.target:
        target_options = replace(corpora, column=corpora.target_column)
        files = (corpora.input[0], corpora), (corpora.target, target_options)
        return readers.read_aligned(
            dict(zip(field_keys, files, strict=True)), by_line=corpora.by_line
        )
    text_keys, *target_keys = field_keys.values()
    other_keys = ["id", *chain(*target_keys), *(readers.ANSWER_KEYS if kind == "questions" else ())]
    schema = Schema(text_keys, other_keys)
    paths = [Path(corpora.dataset)] if corpora.dataset else corpora.input
    return chain.from_iterable(readers.read_corpus(path, schema, corpora) for path in paths)


def write_corpus(
    examples: Iterable[Example], path: Path, counts: Counter[str], *, overwrite: bool
) -> None:
    example_count = write_records(
        examples,
        path,
        overwrite=overwrite,
        empty=lambda: f"found no examples for {path} ({format_counts(counts) or 'no rows'})",
    )
    counts[f"written to {path}"] = example_count


def build_examples(
    kind: str,
    corpus_name: str,
    field_keys: Mapping[str, Sequence[str]],
    rows: Iterable[Record],
    counts: Counter[str],
) -> Iterator[Example]:
    """`field_keys` has the keys of each text field. Skipped rows are counted in `counts`."""
    for row in rows:
        flags = ("--column", "--target-column")
        example: Example = {
            field: readers.get_text(row, keys, flag)
            for (field, keys), flag in zip(field_keys.items(), flags, strict=False)
        }
        if kind == "questions":
            example["answer"], start = readers.get_answer(row)
            if example["answer"] is None:
                raise row.build_error('there is no "answer" or "answers"; add that key')
        if empty_fields := [field for field, text in example.items() if not text.strip()]:
            counts[f"with an empty {empty_fields[0]} left out"] += 1
            continue
        if kind == "questions":
            with with_line_context(row.line):
                example["answer_start"] = _resolve_answer_start(example, start, counts)
        if kind != TEXT:
            has_id = kind in TARGET_FIELDS and "id" in row.fields
            yield ({"id": row.fields["id"]} if has_id else {}) | example
            continue
        for text in example["text"].splitlines():
            if _WIKI_TAG.fullmatch(text):
                counts["WikiExtractor tags left out"] += 1
                continue
            spans = find_sentence_spans(text, (0, len(text)), get_text_language(corpus_name))
            yield from ({"text": text[start:end]} for start, end in spans)


def _resolve_answer_start(example: Example, start: object, counts: Counter[str]) -> int | None:
    """Return `start` if the answer is there, or else the offset of the nearest occurrence.

    Public data sets have some offsets that are wrong by a few characters.
    """
    if start is not None and type(start) is not int:
        raise InputError(f'"answer_start" must be an integer, not {start!r}')
    request = Request(example["text"], example["answer"])
    if start is not None and start >= 0 and request.text.startswith(example["answer"], start):
        return start
    offsets = find_answer_offsets(request.text, example["answer"])
    offset = min(offsets, key=lambda candidate: abs(candidate - (start or 0)), default=None)
    counts["answers not found in their passage"] += offset is None
    counts["answer offsets corrected"] += None not in (start, offset)
    return offset


def match_letter_case(headline: str, article: str) -> str:
    """Give each word of `headline` the case that it has in `article`, or else lower case.

    A word with an inner capital (IPO, eBay) and a headline in sentence case are unchanged.
    """
    is_single_case = headline.isupper() or headline.islower()
    # Title case would capitalize every long word.
    if not is_single_case and any(word.islower() and len(word) > 5 for word in headline.split()):
        return headline
    spellings: dict[str, str] = {}
    for word in _WORD.findall(article):
        if word.islower() or word.lower() not in spellings:
            spellings[word.lower()] = word

    def get_spelling(word: str) -> str:
        if not is_single_case and word[1:] != word[1:].lower():
            return word
        return spellings.get(word.lower(), word.lower())

    return capitalize_first_word(_WORD.sub(lambda match: get_spelling(match[0]), headline))


def capitalize_first_word(text: str) -> str:
    """A word with an inner capital (eBay) is unchanged."""
    return regex.sub(r"^\p{Ll}+\b", lambda match: match[0].capitalize(), text)
