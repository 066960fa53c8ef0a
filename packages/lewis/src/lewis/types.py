"""The input and the output of a style transfer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lewis.config import TransferConfig
from lewis.edits.operations import Edit
from lewis.edits.protection import Protected
from steertext_shared.io.files import Line

Status = Literal["changed", "unchanged", "skipped", "failed"]


@dataclass(frozen=True)
class Request:
    text: str
    to: str
    """The target style."""
    protect: Sequence[Protected] = ()
    config: TransferConfig = field(default_factory=TransferConfig)
    line: Line | None = field(default=None, compare=False, repr=False)
    """The input file's line, for error messages."""


@dataclass(frozen=True)
class SentenceResult:
    """The outcome for the sentence `source[start:end]`."""

    start: int
    end: int
    probability: float
    """The target style's probability after the edits."""
    status: Status


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    source: str
    to: str
    edits: tuple[Edit, ...]
    """The edits that turn `source` into `text`, ordered by offset."""
    probability: float
    """The target style's mean probability over the sentences that were not skipped."""
    failed: bool
    """Whether any sentence has the status `failed`. `text` then has its best candidate."""
    sentences: tuple[SentenceResult, ...]
    alternatives: tuple[Result, ...] = ()
    """The next best results, if `num` is greater than 1."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` writes."""
        return {key: value for key, value in asdict(self).items() if key != "alternatives"}
