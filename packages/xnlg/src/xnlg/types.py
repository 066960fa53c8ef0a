"""The input and the output of generation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from steertext_shared.errors import InputError, check_text
from steertext_shared.io.files import Line
from xnlg.config import GenerateConfig
from xnlg.text.answers import find_answer_offsets


@dataclass(frozen=True)
class Request:
    """A text to translate, an article, or a passage with the answer to ask about."""

    text: str
    answer: str | None = None
    """Without one, a question model selects answers from `text`."""
    answer_start: int | None = None
    """The answer's character offset in `text`. By default, its first whole-word occurrence."""
    direction: str | None = None
    config: GenerateConfig | None = None
    line: Line | None = field(default=None, compare=False, repr=False)
    """The input line that error messages name."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError('the "text" is missing or empty')
        if not isinstance(self.answer, str | None) or not isinstance(self.direction, str | None):
            raise InputError('"answer" and "direction" must be strings')
        check_text(self.text + (self.answer or ""))
        start = self.answer_start
        if start is not None and not (
            type(start) is int and start >= 0 and self.text.startswith(self.answer or "\0", start)
        ):
            raise InputError(
                f"the answer is not at answer_start {start}; correct it or leave it out"
            )

    @classmethod
    def from_example(cls, example: Mapping[str, Any]) -> Self:
        """Build a request from a row of a prepared corpus."""
        return cls(example["text"], example.get("answer"), example.get("answer_start"))

    @property
    def has_answer(self) -> bool:
        return bool(self.answer and self.answer.strip())

    def get_answer_context(self) -> tuple[str, str] | None:
        """Return the text before and after the answer, or `None` if `text` lacks the answer."""
        if not self.answer:
            return None
        start = self.answer_start
        if start is None:
            start = min(find_answer_offsets(self.text, self.answer), default=None)
        if start is None:
            return None
        return self.text[:start], self.text[start + len(self.answer) :]


@dataclass(frozen=True)
class Result:
    text: str
    direction: str
    score: float
    """Log-probability, divided by the length to the power `length_penalty`."""
    stop_reason: str
    """Either "end", or "length" if the text reached `max_new_tokens`."""
    cut: bool
    """Whether the source was truncated."""
    alternatives: tuple[Result, ...] = field(default=(), repr=False)
    respelled: tuple[str, ...] = ()
    """The source's words that the vocabulary cannot spell. The model read them in ASCII."""
    answer: str | None = None
    """The answer that was selected for this question, if the request had none."""
    answer_start: int | None = None
