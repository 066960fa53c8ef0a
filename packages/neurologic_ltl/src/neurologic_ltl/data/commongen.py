"""The reader for CommonGen (Lin et al. 2020)."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from neurologic_ltl.data.inputs import Example, sort_concepts_by_mention
from neurologic_ltl.logic.inflection import inflect_phrase
from steertext_shared.io.predictions import check_records_aligned
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records
from steertext_shared.tokenization.words import WORD

_SCHEMA = Schema(("concepts", "concept_set"), ("concept_set", "scene", "target"))


def read_commongen(path: Path, references: Path | None, options: ReadOptions) -> Iterator[Example]:
    """Merge consecutive rows with equal concepts. Each concept gets all its inflections."""
    concept_sets = _read_concept_sets(path, references, options)
    for words, rows in groupby(concept_sets, key=lambda row: row[0]):
        sentences = tuple(text.strip() for _, texts in rows for text in texts)
        concepts = tuple(tuple(inflect_phrase(word)) for word in words)
        example = Example(" ".join(words) + " =", references=sentences, concepts=concepts)
        yield sort_concepts_by_mention(example)


def _read_concept_sets(
    path: Path, references: Path | None, options: ReadOptions
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each row's concepts and sentences. The file `references` replaces the sentences."""
    records: Iterable[Record] = read_records(path, _SCHEMA, options)
    targets: list[Record] = []
    if references:
        target_options = ReadOptions(input_format="lines", encoding=options.encoding)
        targets = list(read_records(references, options=target_options))
        records = list(records)
        check_records_aligned(records, targets)
    for record in records:
        has_key = record.text_key in record.fields
        # Without the key, `record.text` raises the error that names --column.
        concepts = record.get_strings(record.text_key) if has_key else [record.text]
        sentences = record.get_strings("scene") or record.get_strings("target")
        if any("=" in concept for concept in concepts):
            raise record.build_error(
                'this is "prompt = reference"; convert it with the source pairs'
            )
        # The official files write field_N#look_V; the others separate concepts by spaces.
        items = " ".join(concepts).replace("#", " ").replace(",", " ").split()
        words = [item.removesuffix("_N").removesuffix("_V") for item in items]
        if not words or not all(WORD.search(word) for word in words):
            raise record.build_error("expected concepts, each a word")
        yield words, [targets[record.index].text] if targets else sentences
