"""A glossary's terms: the forms that count as a rendering, and the formula that forces one."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import regex

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.logic.formula import (
    Comparison,
    Formula,
    Operation,
    Phrase,
    iterate_phrases,
    join_formulas,
)
from neurologic_ltl.logic.inflection import inflect_formula
from neurologic_ltl.logic.matching import Match, find_matches
from steertext_shared.errors import InputError
from steertext_shared.tokenization.words import SPACED_LETTER, WORD

_MIN_PREFIX_LENGTH = 4
"""A shorter word starts too many unrelated words to match with any ending."""
_MIN_BANNED_PREFIX_LENGTH = 5
_MIN_STEM_LENGTH = 3
_MIN_LONG_HEAD_LENGTH = 6
_VOWEL = "[aeiouyàáâãäåąæèéêëęěìíîïıòóôõöőøùúûüůűýаеёиоуыэюяіїєйьαάεέηήιίοόυύωώ]"
_UMLAUTS = {"a": "ä", "o": "ö", "u": "ü"}
_HANGUL = regex.compile(r"\p{Hangul}$")


@dataclass(frozen=True)
class Term:
    source: str
    target: str
    variants: tuple[str, ...] = ()
    """Renderings that are accepted in place of `target`."""
    forbidden: tuple[str, ...] = ()
    """Renderings that a text must not contain."""
    inflect: bool = True
    """If false, a rendering counts only as listed: in whole words, and in its letter case."""

    def __post_init__(self) -> None:
        for name in ("variants", "forbidden"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for text in (self.source, *self.renderings, *self.forbidden):
            if not isinstance(text, str) or not WORD.search(Phrase(text).text):
                raise InputError(f"a term must be a string with a word, not {text!r:.40}")
        forbidden = set(map(str.casefold, self.forbidden))
        if conflicts := [text for text in self.renderings if text.casefold() in forbidden]:
            raise InputError(f'"{conflicts[0]}" is both accepted and forbidden for "{self.source}"')

    @property
    def renderings(self) -> tuple[str, ...]:
        return (self.target, *self.variants)


def is_abbreviation(text: str) -> bool:
    """If so, letter case matters: "US" is not "us", and "IS" does not start "ist"."""
    return text.isupper() and len(text) > 1


def takes_particles(text: str) -> bool:
    """Korean attaches particles to a word of any length."""
    return bool(_HANGUL.search(text))


def find_renderings(term: Term, text: str, config: SearchConfig | None = None) -> list[Match]:
    """Return the occurrences in `text` of the renderings of `term`, inflected or in compounds.

    They include every match of `build_requirement`'s formula under the same `config`.
    """
    config = config or SearchConfig()
    matches: dict[int, Match] = {}
    for rendering in term.renderings:
        phrase = _build_rendering_phrase(term, rendering)
        phrases = iterate_phrases(inflect_formula(phrase) if config.inflect else phrase)
        literal_matches = find_matches(phrases, text, case_sensitive=config.case_sensitive)
        forms = _compile_forms(rendering, config.case_sensitive)
        spans = [match.span() for match in forms.finditer(text)] if term.inflect else []
        for start, end in [*spans, *((match.start, match.end) for match in literal_matches)]:
            matches.setdefault(start, Match(rendering, start, end))
    return [matches[start] for start in sorted(matches)]


def build_requirement(terms: Iterable[Term], draft: str, config: SearchConfig) -> Formula:
    """Require a rendering of each term: as listed, with an ending, or in its form in `draft`."""
    clauses = []
    for term in terms:
        phrases = [_build_rendering_phrase(term, text) for text in term.renderings]
        for match in find_renderings(term, draft, config):
            if not find_matches(phrases, form := draft[match.start : match.end]):
                phrases.append(Phrase(form))
        clauses.append(join_formulas("|", phrases))
    return join_formulas("&", dict.fromkeys(clauses))


def build_bans(terms: Sequence[Term]) -> Formula:
    """Ban the forbidden renderings, except for the occurrences that required renderings contain."""
    clauses: list[Formula] = []
    for text in dict.fromkeys(text for term in terms for text in term.forbidden):
        phrase = _build_phrase(text, _MIN_BANNED_PREFIX_LENGTH)
        required_count = sum(
            min(len(find_matches([phrase], rendering)) for rendering in renderings)
            for renderings in {term.renderings for term in terms}
        )
        clauses.append(
            Comparison("count", (phrase,), "<=", required_count)
            if required_count
            else Operation("!", (phrase,))
        )
    return join_formulas("&", clauses)


def _build_rendering_phrase(term: Term, text: str) -> Phrase:
    return _build_phrase(text, _MIN_PREFIX_LENGTH) if term.inflect else Phrase(text, "exact")


def _build_phrase(text: str, min_prefix_length: int) -> Phrase:
    if is_abbreviation(text):
        return Phrase(text, "exact")
    last_word = WORD.findall(text)[-1]
    is_long_word = len(last_word) >= min_prefix_length and text[-1].isalpha()
    return Phrase(text, "prefix" if is_long_word or takes_particles(text) else "phrase")


@lru_cache(maxsize=1 << 12)
def _compile_forms(rendering: str, case_sensitive: bool) -> regex.Pattern[str]:
    rendering = unicodedata.normalize("NFC", rendering)
    words = rendering.split()
    body = r"\s+".join(_build_word_pattern(word, case_sensitive) for word in words)
    if rendering.istitle() and len(words) == 1 and len(rendering) >= _MIN_PREFIX_LENGTH:
        # The head of a compound noun. A short one also ends other words, as Stern ends "Gestern".
        min_count = 2 if len(rendering) >= _MIN_LONG_HEAD_LENGTH else 3
        body = rf"(?:\p{{Lu}}\p{{Ll}}{{{min_count},}}?)?{body}"
    # As in a formula, a full stop, comma or colon between two digits joins them.
    body = rf"(?!(?<=\d[.,:])\d){body}(?!(?<=\d)[.,:]\d)"
    return regex.compile(rf"(?<!{SPACED_LETTER}){body}(?!{SPACED_LETTER})", regex.V1)


def _build_word_pattern(word: str, case_sensitive: bool) -> str:
    """Match `word` with an ending, or its stem with another vowel, an umlaut or a verb's ending."""
    if is_abbreviation(word) or not word.isalpha():
        return regex.escape(word)
    ending = rf"{SPACED_LETTER}{'*' if len(word) >= _MIN_PREFIX_LENGTH else '{0,3}'}"
    forms = [word + ending if len(word) > 1 else word]
    stem = regex.sub(rf"{_VOWEL}{{1,2}}$", "", word)
    if stem != word and len(stem) >= _MIN_STEM_LENGTH:
        forms.append(rf"{stem}{_VOWEL}{SPACED_LETTER}{{0,3}}")
    if word.istitle() and (vowel := regex.search(r"(?i)(au|[aou])(?=[^aou]*$)", word)):
        umlaut = word[: vowel.start()] + _UMLAUTS[vowel[0][0].lower()] + word[vowel.start() + 1 :]
        forms.append(umlaut + ("n?" if word.endswith(("el", "en", "er")) else "er?n?"))
    if word.islower() and word.endswith("en") and len(word) - 2 > _MIN_STEM_LENGTH:
        forms.append(rf"(?:ge)?{word[:-2]}(?:e|e?s?t|e?te(?:st|n|t)?)")
    return f"(?{'' if case_sensitive else 'i'}:{'|'.join(forms)})"
