"""Documents with masked spans, their validation and their JSON form."""

import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from steertext_shared.errors import InputError, check_characters
from steertext_shared.io.files import parse_json
from steertext_shared.io.records import Record


class Span(NamedTuple):
    """A masked range, in characters. Spans sort by `offset`."""

    offset: int
    length: int
    type: str

    @property
    def end(self) -> int:
        return self.offset + self.length


class Example(NamedTuple):
    text: str
    spans: tuple[Span, ...] | None = None
    """`None` for a document that has not been masked."""
    first_line: int = 0
    """For a piece of a document, the index of the document's line in which it begins."""

    def extract_pieces(self, ranges: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yield the text in each of the sorted `ranges`, with the spans clipped to it."""
        spans = self.spans or ()
        first_line = self.first_line
        previous_start = 0
        for start, end in ranges:
            first_line += self.text.count("\n", previous_start, start)
            previous_start = start
            first = bisect_right(spans, start, key=lambda span: span.end)
            stop = bisect_left(spans, end, key=lambda span: span.offset)
            clipped = tuple(_clip_span(span, start, end) for span in spans[first:stop])
            yield Example(self.text[start:end], self.spans and clipped, first_line)

    def to_dict(self) -> dict[str, Any]:
        spans = [[span.type, span.offset, span.length] for span in self.spans or ()]
        return {"text": self.text, "spans": spans}


def _clip_span(span: Span, start: int, end: int) -> Span:
    """Return the part of `span` in `start`..`end`, with its offset relative to `start`."""
    offset = max(span.offset, start)
    return Span(offset - start, min(span.end, end) - offset, span.type)


class InvalidMaskError(Exception):
    """The spans cannot be used, so the mask is resampled or the example is dropped."""

    @property
    def counter_key(self) -> str:
        """The key that counts the dropped example, also in the JSON output of `ilm evaluate`."""
        return f"examples dropped: {self}"


def validate_spans(text: str, triples: Iterable[Sequence[Any]]) -> tuple[Span, ...]:
    """Convert (type name, offset, length) triples to sorted, disjoint spans of `text`."""
    try:
        spans = sorted(
            Span(operator.index(offset), operator.index(length), name.lower())
            for name, offset, length in triples
        )
    except TypeError, ValueError, AttributeError:
        raise InvalidMaskError("a span is not a type's name, an offset and a length") from None
    for span in spans:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", span.type):
            raise InvalidMaskError("a type's name is not made of letters, digits and _")
        if span.length <= 0:
            raise InvalidMaskError("a span is empty")
        if span.offset < 0 or span.end > len(text):
            raise InvalidMaskError("a span is outside its document")
    if any(left.end > right.offset for left, right in pairwise(spans)):
        raise InvalidMaskError("spans overlap")
    return tuple(spans)


def validate_examples(documents: Iterable[Example | str]) -> Iterator[Example]:
    """Yield the non-blank `documents` as examples with sorted, valid spans."""
    if isinstance(documents, str | Example):
        raise InputError("expected a list of documents, not a single document")
    for index, document in enumerate(documents):
        example = Example(document) if isinstance(document, str) else document
        check_characters(example.text)
        if example.spans:
            try:
                triples = ((span.type, span.offset, span.length) for span in example.spans)
                example = example._replace(spans=validate_spans(example.text, triples))
            except InvalidMaskError as error:
                raise InputError(f"example {index}: {error}") from None
        if example.text.strip():
            yield example


def has_unmasked_documents(examples: Iterable[Example]) -> bool:
    return any(example.spans is None for example in examples)


def parse_example(record: Record) -> Example:
    """In a table, the "spans" cell contains JSON."""
    spans = record.fields.get("spans")
    if spans is None or spans == "":
        return Example(record.text)
    if record.kind == "table" and record.line:
        spans = parse_json(spans, record.line.path, record.line.number)
    try:
        return Example(record.text, validate_spans(record.text, spans))
    except InvalidMaskError as error:
        raise record.build_error(error) from None
