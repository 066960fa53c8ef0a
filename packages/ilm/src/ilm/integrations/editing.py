"""The requests of the editor, and their results. The server keeps no state between requests."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ilm import Infiller, InputError, Request, Result
from ilm.config import MAX_SAMPLES
from ilm.mask.template import Source, Template, escape_blanks
from steertext_shared.errors import check_range

MAX_CHARACTERS = 20_000
MAX_ALTERNATIVES = 10


@dataclass(frozen=True)
class Original:
    """The draft text that a blank's button replaced."""

    start: int
    """The offset of the blank in `source`, in code points."""
    text: str


@dataclass(frozen=True, kw_only=True)
class SearchBody:
    source: str
    """The draft, in blank syntax."""
    num: int
    temperature: float


@dataclass(frozen=True, kw_only=True)
class FillBody(SearchBody):
    originals: tuple[Original, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AlternativesBody(SearchBody):
    fills: tuple[str, ...]
    """The selected fill of each blank."""
    index: int
    """The index of the blank to fill again."""
    excluded: tuple[str, ...] = ()
    """The fills that the page already lists for that blank."""


@dataclass(frozen=True)
class EscapeBody:
    text: str


class EditorService:
    def __init__(
        self, infiller: Infiller, *, language: str | None = None, batch_size: int | None = None
    ) -> None:
        self.infiller = infiller
        self.language = language
        self.batch_size = batch_size
        self._model_lock = threading.Lock()

    def list_blank_types(self) -> list[str]:
        """Return the names of the blanks' buttons, from the shortest type to the longest."""
        names = reversed(list(self.infiller.blank_types))
        return ["phrase" if name == "ngram" else name for name in names]

    def fill_blanks(self, body: FillBody) -> dict[str, Any]:
        """Return the text around the blanks, and each blank's best fill and original text.

        A single blank also gets its `alternatives`. With several, they depend on the other fills.
        """
        template = self._parse_draft(body.source)
        originals = self._match_originals(body.source, body.originals, len(template.blanks))
        results = self._search_fills(body.source, body, body.num)
        alternatives = [result.fills[0].text for result in results]
        fills = [
            {
                "text": fill.text,
                "original": originals.get(index),
                "alternatives": alternatives if len(template.blanks) == 1 else [],
            }
            for index, fill in enumerate(results[0].fills)
        ]
        return {"segments": template.segments, "fills": fills}

    def find_alternatives(self, body: AlternativesBody) -> list[str]:
        """Return up to `num` new fills for one blank, best first, with the other fills fixed."""
        template = self._parse_draft(body.source)
        template.validate_proposals([body.fills])
        check_range("index", body.index, 0, len(template.blanks) - 1)
        prefix = template.insert_fills(body.fills[: body.index])
        suffix = template.insert_fills(body.fills)[len(prefix) + len(body.fills[body.index]) :]
        source: Source = [prefix, template.blanks[body.index], suffix]
        results = self._search_fills(source, body, min(body.num + len(body.excluded), MAX_SAMPLES))
        texts = (result.fills[0].text for result in results)
        return [text for text in texts if text not in body.excluded][: body.num]

    def escape_text(self, body: EscapeBody) -> str:
        """Return `text` in blank syntax, so that nothing in it is parsed as a blank."""
        return escape_blanks(body.text, self.infiller.blank_types)

    def _parse_text(self, source: str) -> Template:
        return self.infiller.parse_request(Request(source))

    def _parse_draft(self, source: str) -> Template:
        if len(source) > MAX_CHARACTERS:
            raise InputError(
                f"the text has {len(source):,} characters, and the limit is {MAX_CHARACTERS:,}; "
                "shorten it, or use ilm infill"
            )
        template = self._parse_text(source)
        if not template.blanks:
            raise InputError("the text has no blank; select some text, and press a blank's button")
        return template

    def _match_originals(
        self, source: str, originals: Sequence[Original], blank_count: int
    ) -> dict[int, str]:
        """Map blank indices to literal text, for the `originals` at which a blank still starts."""
        matches = {}
        for original in originals:
            try:
                prefix = self._parse_text(source[: original.start])
                suffix = self._parse_text(source[original.start :])
                replaced = self._parse_text(original.text)
            except InputError:  # an invalid blank is not text that a fill can be restored to
                continue
            is_unescaped = len(prefix.blanks) + len(suffix.blanks) == blank_count
            if is_unescaped and suffix.blanks and not suffix.segments[0] and not replaced.blanks:
                matches[len(prefix.blanks)] = replaced.segments[0]
        return matches

    def _search_fills(self, source: Source, body: SearchBody, result_count: int) -> list[Result]:
        check_range("num", body.num, 1, MAX_ALTERNATIVES)
        with self._model_lock:
            best = self.infiller.infill(
                source,
                num=result_count,
                temperature=body.temperature,
                seed=secrets.randbits(32),  # each request samples different fills
                lang=self.language,
                batch_size=self.batch_size,
            )
        return [best, *best.alternatives]
