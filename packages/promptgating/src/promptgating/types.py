"""The input and the output of `Generator`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from promptgating.config import KEYWORDS, SOURCE, TENSE, VIA, GenerateConfig, TranslateConfig
from promptgating.plugins.keywords import split_keywords
from promptgating.plugins.library import Library, PluginSource, PluginTexts, list_sources
from steertext_shared.errors import InputError, check_text
from steertext_shared.io.files import Line, with_line_context
from steertext_shared.tokenization.words import WORD

StopReason = Literal["end", "length"]


@dataclass(frozen=True)
class Request:
    """One input row, with its plugins and settings."""

    text: str = ""
    """The opening, which the output starts with, or the sentence to translate."""
    plugins: PluginSource | Sequence[PluginSource] = ()
    keywords: str | Sequence[str] = ()
    """A list, or one comma-separated string."""
    constraints: Mapping[str, str] = field(default_factory=dict)
    """The texts of the other free-form plugins, by aspect."""
    config: GenerateConfig | TranslateConfig | None = None
    line: Line | None = field(default=None, compare=False, repr=False)
    """The row's location in an input file, for error messages."""

    @property
    def opening(self) -> str:
        return "" if isinstance(self.config, TranslateConfig) else self.text

    def merge_row(self, row: str | Request) -> Request:
        """Add `row`'s plugins and keywords to these. Its other fields take precedence."""
        if isinstance(row, str):
            return replace(self, text=row)
        return Request(
            row.text,
            [*list_sources(self.plugins), *list_sources(row.plugins)],
            [*self._list_keywords(), *row._list_keywords()],
            {**self.constraints, **row.constraints},
            row.config or self.config,
            row.line,
        )

    def select_plugins(self, library: Library) -> PluginTexts:
        """Validate the request, as far as is possible without a model, and look up its plugins."""
        with with_line_context(self.line):
            return library.select_plugins(self.plugins, self._get_texts_by_aspect())

    def _list_keywords(self) -> Sequence[str]:
        return split_keywords(self.keywords) if isinstance(self.keywords, str) else self.keywords

    def _get_texts_by_aspect(self) -> dict[str, list[str]]:
        texts = {aspect.lower(): [text.strip()] for aspect, text in self.constraints.items()}
        if KEYWORDS in texts:
            raise InputError("give keywords as keywords, not as a constraint")
        if keywords := self._list_keywords():
            texts[KEYWORDS] = list(dict.fromkeys(keyword.strip() for keyword in keywords))
        if isinstance(self.config, TranslateConfig):
            if SOURCE in texts:
                raise InputError(
                    "the text to translate is the source; remove the source constraint"
                )
            texts[SOURCE] = [self.text.strip()]
        check_text(self.text)
        for aspect, aspect_texts in texts.items():
            for text in aspect_texts:
                check_text(text)
                if not (WORD.search(text) if aspect == KEYWORDS else text):
                    raise InputError(f"{text!r}, for {aspect}, has no word; remove it")
        return texts


def merge_constraints(
    constraints: Mapping[str, str], *, tense: str | None, via: str | None
) -> dict[str, str]:
    """Add `tense` and `via` to `constraints`, and refuse two different texts for one aspect."""
    added = {aspect: text for aspect, text in ((TENSE, tense), (VIA, via)) if text}
    for aspect, text in constraints.items():
        if added.get(aspect.lower(), text) != text:
            raise InputError(
                f"{aspect} is also given as a constraint, with another text; remove one"
            )
    return {**constraints, **added}


@dataclass(frozen=True)
class Result:
    text: str
    """Starts with the unchanged opening."""
    opening: str
    plugins: tuple[str, ...]
    keywords: tuple[str, ...]
    missing: tuple[str, ...]
    """The keywords that do not occur in the generated text, which excludes the opening."""
    score: float
    """The mean log-probability of the generated tokens."""
    stop_reason: StopReason
    """`end` for the end-of-sequence token, and `length` for `max_new_tokens`."""
    alternatives: tuple[Result, ...] = ()
    """The other results, if `num` is more than 1."""

    def to_dict(self) -> dict[str, Any]:
        """Return all fields except `alternatives`."""
        return {key: value for key, value in vars(self).items() if key != "alternatives"}
