"""Steering a search towards a blank's required phrases (Post and Vilar, 2018).

Hypotheses are grouped by their progress: the number of required tokens that they contain. The
groups share the beam equally, and the next required token is always a candidate. So one hypothesis
completes the phrases as early as possible, and the others try them at later positions.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import regex

from ilm.decoding.constraints import FillConstraint
from ilm.decoding.token_index import TokenIndex
from ilm.mask.units import count_words
from steertext_shared.tokenization.words import UNSPACED

_UNSPACED_START = regex.compile(UNSPACED, regex.V1)


class _Spelling(NamedTuple):
    token_ids: Sequence[int]
    prefixes: list[bytes]
    """The bytes before each of `token_ids`."""

    def count_matched_tokens(self, data: bytes) -> int:
        """Return the number of leading tokens, fewer than all, that `data` ends with."""
        return max(count for count, prefix in enumerate(self.prefixes) if data.endswith(prefix))


class RequiredPhrases:
    """It is false if `constraint` requires no phrase."""

    def __init__(self, constraint: FillConstraint, token_index: TokenIndex) -> None:
        self._constraint = constraint
        self._spellings: dict[str, list[_Spelling]] = {}
        for phrase in constraint.required_phrases:
            space = "" if _UNSPACED_START.match(phrase) else " "
            texts = [phrase, phrase[0].upper() + phrase[1:]]
            encodings = (
                token_index.vocabulary.encode_shortest((space + t).encode()) for t in texts
            )
            self._spellings[phrase] = [
                _Spelling(ids, [b"", *accumulate(token_index.pieces[i] for i in ids[:-1])])
                for ids in dict.fromkeys(encodings)
                if ids
            ]
        self._lengths = {
            phrase: max((len(spelling.token_ids) for spelling in spellings), default=0)
            for phrase, spellings in self._spellings.items()
        }
        self.token_count = sum(self._lengths.values())

    def __bool__(self) -> bool:
        return bool(self._spellings)

    def list_next_tokens(self, data: bytes) -> Iterator[int]:
        """Yield the tokens that start or continue a phrase that `data` lacks."""
        for phrase in self._list_missing(data):
            for spelling in self._spellings[phrase]:
                yield spelling.token_ids[spelling.count_matched_tokens(data)]

    def sort_by_group(self, indices: list[int], texts: Sequence[bytes]) -> list[list[int]]:
        """Group `indices` of `texts` by descending progress. Omit those that cannot fit."""
        groups: dict[int, list[int]] = {}
        for index in indices:
            if (progress := self._compute_progress(texts[index])) is not None:
                groups.setdefault(progress, []).append(index)
        return [groups[progress] for progress in sorted(groups, reverse=True)]

    def _list_missing(self, data: bytes) -> list[str]:
        return self._constraint.list_missing_phrases(data.decode(errors="ignore"))

    def _compute_progress(self, data: bytes) -> int | None:
        """Return `None` if the missing phrases, one after another, would exceed the word limit."""
        missing = self._list_missing(data)
        matches = (
            (count, spelling.prefixes[count])
            for phrase in missing
            for spelling in self._spellings[phrase]
            for count in [spelling.count_matched_tokens(data)]
        )
        matched_count, matched_bytes = max(matches, default=(0, b""))
        earlier_text = data.removesuffix(matched_bytes).decode(errors="ignore")
        if count_words(" ".join([earlier_text, *missing])) > self._constraint.max_words:
            return None
        return self.token_count - sum(self._lengths[phrase] for phrase in missing) + matched_count
