"""The input and the output of the search."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from neurologic_ltl.config import DEFAULT_TOKEN_BUDGET, SearchConfig
from neurologic_ltl.logic.formula import Formula
from neurologic_ltl.logic.matching import Match
from neurologic_ltl.logic.terms import Term
from steertext_shared.io.files import Line


@dataclass(frozen=True)
class Message:
    role: str
    """"system", "user" or "assistant"."""
    content: str


class TermOccurrence(NamedTuple):
    """An occurrence of `term.source` at `start:end`."""

    term: Term
    start: int
    end: int


@dataclass(frozen=True)
class AppliedTerm:
    """A glossary term of the prompt, whose first rendering in the result is `text[start:end]`."""

    source: str
    target: str
    """The term's target, or the variant that was used."""
    start: int
    end: int
    enforced: bool
    """Whether the model's own translation lacked it."""


@dataclass(frozen=True)
class Request:
    """Build one with `data.requests.build_request`, which applies the prompt format's defaults."""

    text: str
    """The prompt, or the content of the last of `messages`."""
    constraint: Formula
    config: SearchConfig
    line: Line | None = None
    """The input line, for error messages."""
    extra_stop_strings: tuple[str, ...] = ()
    """Applied in addition to `config.stop`."""
    default_token_budget: int = DEFAULT_TOKEN_BUDGET
    """New tokens beyond `config.min_new_tokens`, if `config.max_new_tokens` is unset."""
    index: int = 0
    """The row's index in its input. With `config.seed`, it determines a sample."""
    messages: tuple[Message, ...] = ()
    """If not empty, the prompt is this conversation, rendered by the model's chat template."""
    source_terms: tuple[TermOccurrence, ...] | None = None
    """The glossary's terms in `text`, in order. `None` if there is no glossary."""

    @property
    def terms(self) -> tuple[Term, ...]:
        """The distinct terms of `source_terms`."""
        return tuple(dict.fromkeys(occurrence.term for occurrence in self.source_terms or ()))

    @property
    def is_streamable(self) -> bool:
        """Whether each token is final when it is generated."""
        return self.config.temperature is not None and self.config.num == 1 and not self.terms

    @property
    def is_translation(self) -> bool:
        return self.source_terms is not None or self.config.target_language is not None

    def replace_text(self, text: str) -> Request:
        """Return a copy with another `text`, which is also the content of the last message."""
        last_messages = tuple(replace(message, content=text) for message in self.messages[-1:])
        return replace(self, text=text, messages=self.messages[:-1] + last_messages)


@dataclass(frozen=True)
class Result:
    text: str
    """The generated text only. If it continues a prompt, `prompt + text` is the full text."""
    satisfied: bool
    """If false, `text` is empty and `error` is set."""
    score: float | None = None
    """Log-probability, divided by `len(tokens) ** length_penalty`."""
    stop_reason: str | None = None
    """"end" (end token), "stop" (stop string), "sentence" (last one in budget) or "length"."""
    matches: tuple[Match, ...] = ()
    """The occurrences of the formula's phrases. Negative offsets are in the prompt."""
    forced: bool = False
    """Whether, at some step, the missing phrases needed the entire remaining token budget."""
    error: str | None = None
    """Starts with "contradictory", "no plan fits" or "too complex"."""
    tokens: tuple[int, ...] = field(default=(), repr=False)
    alternatives: tuple[Result, ...] = ()
    """The other results, if `num` is above 1."""
    extended: bool = False
    """Whether the model would have ended the text before it satisfied the formula.

    For an encoder-decoder, also whether a sentence went on where the model would have ended it.
    """
    reasoning: str | None = None
    """A reasoning model's text before `</think>`. `text` is then the answer; `tokens` has both."""
    terms: tuple[AppliedTerm, ...] = ()
    """The glossary's terms that the prompt contains."""

    def to_row(self, request: Request) -> dict[str, object]:
        """Return the JSON fields, without `alternatives`."""
        names = ("text", "satisfied", "score", "stop_reason", "forced", "extended", "error")
        row = {name: getattr(self, name) for name in names}
        row["matches"] = [vars(match) for match in self.matches]
        if self.reasoning is not None:
            row["reasoning"] = self.reasoning
        if request.source_terms is not None:
            row["terms"] = [vars(term) for term in self.terms]
        if request.config.include_prompt:
            row |= {"prompt": request.text, "include_prompt": True}
        return row
