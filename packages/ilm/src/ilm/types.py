"""The input and the output of `Infiller`."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from ilm.config import InfillConfig
from ilm.mask.template import Fills, Source, Template
from steertext_shared.io.files import Line


@dataclass(frozen=True)
class Request:
    source: Source
    """The text with blanks. Its template depends on the blank types of the model."""
    config: InfillConfig = field(default_factory=InfillConfig)
    proposals: tuple[Fills, ...] = ()
    """The fills that `ilm score` scores."""
    line: Line | None = None
    """The input line, which error messages name."""


@dataclass(frozen=True)
class Fill:
    """`text` equals `result.text[start:end]`."""

    text: str
    type: str
    start: int
    end: int
    forced: bool = False
    """The end of the fill, or the given suffix of its word, was imposed on the model."""


@dataclass(frozen=True)
class Result:
    text: str
    score: float | None
    """Higher is better. A causal model gives the log-probability of `text` plus 1.5 a word."""
    fills: tuple[Fill, ...] = ()
    alternatives: tuple[Result, ...] = ()
    """The remaining results, by descending score."""
    error: str | None = None
    """The reason that `text` is empty. Only `Infiller.stream` yields such a result."""

    @classmethod
    def from_fills(
        cls,
        template: Template,
        fill_texts: Fills,
        score: float,
        forced_fills: Collection[tuple[int, str]] = (),
    ) -> Result:
        """`forced_fills` contains pairs of a blank's index and a fill."""
        fills = []
        end = 0
        for index, (blank, text) in enumerate(zip(template.blanks, fill_texts, strict=True)):
            start = end + len(template.segments[index])
            end = start + len(text)
            fills.append(Fill(text, blank.type, start, end, (index, text) in forced_fills))
        return cls(template.insert_fills(fill_texts), score, tuple(fills))

    def to_dict(self) -> dict[str, Any]:
        fills = [asdict(fill) for fill in self.fills]
        error = {"error": self.error} if self.error else {}
        return {"text": self.text, "score": self.score, "fills": fills, **error}
