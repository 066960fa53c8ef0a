"""Readers for corpora: plain text, JSON, tables, the paper's data sets and hub data sets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal, cast, get_args

from ilm.config import check_choice
from ilm.data.examples import Example, parse_example
from ilm.data.stories import STORY_KEYS, UNKNOWN_TITLE, has_story_header, parse_story
from steertext_shared.errors import InputError, require_extra
from steertext_shared.io.files import Line
from steertext_shared.io.hub import load_hub_dataset
from steertext_shared.io.records import InputFormat, ReadOptions, Record, Schema, read_records

CorpusFormat = Literal[InputFormat, "text", "stories", "abstracts", "lyrics", "hub"]
Split = Literal["train", "valid", "test"]

_ARXIV_HEADER = re.compile(r"\S*(\d{4}\.\d+|/\d{7})\S*\s*\n\d{4}-\d\d-\d\d")
_DATE = re.compile(r"(\d{4})-\d\d-\d\d")


def read_corpus(
    source: Path | str,
    corpus_format: CorpusFormat = "auto",
    *,
    split: Split | None = None,
    column: str | None = None,
    encoding: str = "utf-8",
) -> list[Example]:
    """`split` (train by default) selects a directory's file, a hub split, or the arXiv years."""
    return list(stream_corpus(source, corpus_format, split=split, column=column, encoding=encoding))


def stream_corpus(
    source: Path | str,
    corpus_format: CorpusFormat,
    *,
    split: Split | None = None,
    default_split: Split = "train",
    column: str | None = None,
    default_column: str = "text",
    encoding: str = "utf-8",
) -> Iterator[Example]:
    """Raise if `source` cannot apply `split` or `column`. The two defaults never raise."""
    check_choice("corpus_format", corpus_format, get_args(CorpusFormat))
    selected_split = split or default_split
    examples: Iterable[Example]
    if corpus_format == "hub":
        if encoding != "utf-8":
            raise InputError("--encoding does not apply to a hub data set; leave it out")
        examples = _load_hub_documents(str(source), selected_split, column or default_column)
    else:
        path = find_corpus_file(Path(source), selected_split)
        options = ReadOptions(
            input_format=_get_input_format(path, corpus_format, encoding),
            column=None if column == default_column else column,
            encoding=encoding,
        )
        text_key = (column or default_column).strip().lower()
        schema = Schema((text_key,), ("spans", *(STORY_KEYS if text_key == "text" else ())))
        records = read_records(path, schema, options, keep_blank=True)
        examples, is_arxiv = _parse_documents(records, corpus_format, selected_split)
        if split and not (is_arxiv or Path(source).is_dir()):
            raise InputError(
                f"{source} has no splits; leave out --split, or give a directory with {split}.txt"
            )
    non_blank_examples = (example for example in examples if example.text.strip())
    if (first := next(non_blank_examples, None)) is None:
        raise InputError(f"found no {selected_split} documents in {source}")
    return chain([first], non_blank_examples)


def remove_unknown_titles(examples: Iterable[Example], skip_counts: Counter[str]) -> list[Example]:
    """Remove the placeholder title of untitled stories, so that the model is not trained on it."""
    cleaned_examples = []
    for example in examples:
        title, _, text = example.text.partition("\n")
        if title.strip().lower() == UNKNOWN_TITLE.lower() and text.strip():
            skip_counts[f'"{UNKNOWN_TITLE}" lines removed'] += 1
            (example,) = example.extract_pieces([(len(title) + 1, len(example.text))])
        cleaned_examples.append(example)
    return cleaned_examples


def find_corpus_file(path: Path, split: Split) -> Path:
    if not path.is_dir():
        return path
    files = {file.name.lower().removesuffix(".gz"): file for file in sorted(path.iterdir())}
    names = [f"{split}_title.txt"] * (split == "train") + [f"{split}.txt", f"{split}.jsonl"]
    for name in (*names, "arxiv_cs_abstracts.txt"):
        if name in files:
            return files[name]
    raise InputError(f"{path} has no {split}.txt; give a file, or a directory that has one")


def _get_input_format(path: Path, corpus_format: CorpusFormat, encoding: str) -> InputFormat:
    if corpus_format in ("auto", "stories") and has_story_header(path, encoding):
        return "csv"
    if corpus_format in ("stories", "abstracts", "lyrics"):
        return "auto"
    return "lines" if corpus_format == "text" else cast(InputFormat, corpus_format)


def _parse_documents(
    records: Iterator[Record], corpus_format: CorpusFormat, split: Split
) -> tuple[Iterable[Example], bool]:
    """Return the documents, and whether they are the `split` of the raw arXiv file."""
    first_record = next(records)
    records = chain([first_record], records)
    if first_record.kind != "plain":
        return map(_parse_row, records), False
    if corpus_format in ("lines", "whole"):
        return (Example(record.text.strip()) for record in records), False
    blocks = _split_blocks(record.line for record in records if record.line)
    first_block = next(blocks)
    blocks = chain([first_block], blocks)
    first_lines = "\n".join(line.text for line in first_block[:3])
    if corpus_format in ("auto", "abstracts") and _ARXIV_HEADER.match(first_lines):
        return map(Example, _parse_abstracts(blocks, split)), True
    texts = ("\n".join(line.text.rstrip() for line in block).strip() for block in blocks)
    if corpus_format == "stories":
        texts = (text if "\n" in text else f"{UNKNOWN_TITLE}\n{text}" for text in texts if text)
    return map(Example, texts), False


def _parse_row(record: Record) -> Example:
    lacks_text = record.text_key == "text" and "text" not in record.fields
    if lacks_text and any(key in record.fields for key in STORY_KEYS):
        return Example(parse_story(record))
    return parse_example(record)


def _split_blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Documents end at two blank lines. A single blank line is part of its document."""
    block: list[Line] = []
    blank_lines: list[Line] = []
    for line in lines:
        if not line.text.strip():
            blank_lines.append(line)
            continue
        if block and len(blank_lines) > 1:
            yield block
            block = []
        block += [*blank_lines, line] if block else [line]
        blank_lines = []
    yield block


def _parse_abstracts(blocks: Iterable[list[Line]], split: Split) -> Iterator[str]:
    for block in blocks:
        if len(block) < 7 or not (created := _DATE.match(block[1].text)):
            raise block[0].build_error(
                "expected the lines id, created (a date), updated, categories, title, authors "
                "and abstract"
            )
        categories, title, authors, *abstract = (line.text.strip() for line in block[3:])
        if {"2018": "valid", "2019": "test"}.get(created[1], "train") == split:
            yield "\n".join([title, authors, categories, *abstract])


def _load_hub_documents(name: str, split: Split, column: str) -> list[Example]:
    require_extra("ilm", "train", "datasets")
    rows = load_hub_dataset(name, split)
    texts = list(rows[column]) if column in rows.column_names else None
    if texts is None or not all(isinstance(text, str | None) for text in texts):
        raise InputError(
            f"{name} has no text in {column!r}; give --column one of {rows.column_names}"
        )
    return [Example(text.strip()) for text in texts if text]
