"""Synthetic examples, the parallel pairs derived from them, and the LEWIS authors' file formats."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lewis.edits.words import Words
from steertext_shared.io.files import Line, read_lines

TEMPLATE_SEPARATOR = " <|endoftext|> "


class Pair(NamedTuple):
    source: Words
    target: Words
    style_index: int
    """The target's style."""


class SyntheticExample(NamedTuple):
    template: Words
    original: Words
    style_index: int
    """The original's style."""
    fills: list[list[Words]]
    """For each style, the filled templates that the classifier accepted, in beam order."""

    def to_dict(self) -> dict[str, object]:
        return {
            "intermediate": " ".join(self.template),
            "original": " ".join(self.original),
            "original_domain": self.style_index,
            **{f"d{index}": list(map(" ".join, fills)) for index, fills in enumerate(self.fills)},
        }

    def build_pairs(self) -> Iterator[Pair]:
        """Pair the original with each other style's best fill, then fills of equal rank.

        Each pair is yielded in both directions.
        """
        source_fills = self.fills[self.style_index]
        for style_index, target_fills in enumerate(self.fills):
            if style_index == self.style_index or not target_fills:
                continue
            pairs = [(self.original, target_fills[0])]
            if source_fills:
                for rank in range(1, max(len(source_fills), len(target_fills)) + 1):
                    source = source_fills[min(rank, len(source_fills) - 1)]
                    target = target_fills[min(rank, len(target_fills) - 1)]
                    pairs.append((source, target))
            for source, target in dict.fromkeys(pairs):
                if source != target:
                    yield Pair(source, target, style_index)
                    yield Pair(target, source, self.style_index)


def read_synthetic_examples(path: Path, style_count: int) -> Iterator[SyntheticExample]:
    style_indices = range(style_count)
    for line in read_lines(path):
        row = line.parse_json()
        try:
            yield SyntheticExample(
                tuple(row["intermediate"].split()),
                tuple(row["original"].split()),
                style_indices.index(row["original_domain"]),
                [[tuple(fill.split()) for fill in row[f"d{index}"]] for index in style_indices],
            )
        except KeyError, AttributeError, TypeError, ValueError:
            raise line.build_error(
                f"expected intermediate, original, original_domain and d0 to d{style_count - 1}"
            ) from None


def parse_pair_line(line: Line, *, has_template: bool) -> tuple[Words | None, Words, Words]:
    """Return the template, source and target of a line. `para.dK`, unlike `mask.dK`, has none."""
    text = line.text.replace(TEMPLATE_SEPARATOR, "\t", has_template)
    columns = [tuple(column.split()) for column in text.split("\t")]
    if len(columns) != 2 + has_template:
        prefix = f"a template,{TEMPLATE_SEPARATOR}" if has_template else ""
        raise line.build_error(f"expected {prefix}a source, a tab and a target")
    return (columns[0] if has_template else None), columns[-2], columns[-1]
