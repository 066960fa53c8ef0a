"""Word-level Levenshtein edits, the tags that encode them, and the templates built from tags."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import Literal, NamedTuple

import Levenshtein

from lewis.edits.words import MASK, Words


class Tag(IntEnum):
    """A sentence has one tag for its start, which is KEEP or INSERT, and then one for each word."""

    KEEP = 0
    REPLACE = 1
    DELETE = 2
    INSERT = 3
    """Keep the word, and insert new words after it."""


class WordEdit(NamedTuple):
    """Replaces `words[start:end]` with `new_words`."""

    start: int
    end: int
    new_words: Words


@dataclass(frozen=True)
class Edit:
    """Replaces the characters `source[start:end]`, which equal `old`, with `new`."""

    op: Literal["replace", "delete", "insert"]
    start: int
    end: int
    old: str
    new: str


def apply_edits(source: str, edits: Sequence[Edit]) -> str:
    parts = []
    offset = 0
    for edit in edits:
        parts += [source[offset : edit.start], edit.new]
        offset = edit.end
    return "".join([*parts, source[offset:]])


def compute_word_edits(source: Words, target: Words) -> list[WordEdit]:
    """Adjacent operations are merged into one edit, because their alignments have equal cost."""
    edits = []
    opcodes = Levenshtein.opcodes(source, target)
    for is_equal, group in groupby(opcodes, key=lambda opcode: opcode[0] == "equal"):
        if not is_equal:
            adjacent = list(group)
            _, source_start, _, target_start, _ = adjacent[0]
            _, _, source_end, _, target_end = adjacent[-1]
            edits.append(WordEdit(source_start, source_end, target[target_start:target_end]))
    return edits


def compute_tags(source: Words, target: Words) -> list[Tag]:
    tags = [Tag.KEEP] * (len(source) + 1)
    for start, end, new_words in compute_word_edits(source, target):
        if start == end:
            tags[start] = Tag.INSERT
        else:
            tags[start + 1 : end + 1] = [Tag.REPLACE if new_words else Tag.DELETE] * (end - start)
    return tags


def build_template(source: Words, tags: Sequence[Tag]) -> Words:
    """Return the kept words, with one `MASK` wherever `tags` replace or insert."""
    template = [MASK] * (tags[0] == Tag.INSERT)
    for word, tag in zip(source, tags[1:], strict=True):
        if tag in (Tag.KEEP, Tag.INSERT):
            template.append(word)
        if tag in (Tag.REPLACE, Tag.INSERT) and template[-1:] != [MASK]:
            template.append(MASK)
    return tuple(template)


def split_template(template: Words) -> list[Words]:
    """Return the segments before, between and after the slots. The outer two may be empty."""
    segments: list[Words] = [()]
    for is_mask, words in groupby(template, key=MASK.__eq__):
        if is_mask:
            segments.append(())
        else:
            segments[-1] = tuple(words)
    return segments


def select_tags(
    probabilities: Sequence[Sequence[float]], threshold: float, max_edits: int
) -> list[Tag]:
    """Tag the `max_edits` most probable edits whose probability exceeds `threshold`.

    `probabilities` is [1 + words, tags]. The probabilities of REPLACE and DELETE are summed.
    """
    edits = []
    for index, (_, replace, delete, insert) in enumerate(probabilities):
        if insert > replace + delete:
            edits.append((insert, index, Tag.INSERT))
        else:
            edits.append((replace + delete, index, Tag.DELETE if delete > replace else Tag.REPLACE))
    tags = [Tag.KEEP] * len(probabilities)
    for probability, index, tag in sorted(edits, key=lambda edit: -edit[0])[:max_edits]:
        if probability > threshold:
            tags[index] = tag
    return tags


def widen_tags(tags: Sequence[Tag], editable_mask: Sequence[bool]) -> list[Tag]:
    """Turn DELETE into REPLACE, and replace the word after each edit, for grammatical agreement."""
    widened: list[Tag] = [Tag.REPLACE if tag == Tag.DELETE else tag for tag in tags]
    for index, (tag, is_editable) in enumerate(zip(tags, editable_mask, strict=False), start=1):
        if tag != Tag.KEEP and is_editable:
            widened[index] = Tag.REPLACE
    return widened


def format_operations(tags: Sequence[Tag]) -> str:
    """Return `edit_ops`: an operation for each word, and `INSERT` at each insertion point."""
    names = ["INSERT"] * (tags[0] == Tag.INSERT)
    for tag in tags[1:]:
        names += ["KEEP", "INSERT"] if tag == Tag.INSERT else [tag.name]
    return " ".join(names)
