"""Converts word edits to character edits that match the source's letter case and spacing."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise, takewhile

import regex

from lewis.edits.operations import Edit, WordEdit
from lewis.edits.words import CLITIC, Sentence, is_punctuation
from steertext_shared.tokenization.words import UNSPACED

_CLOSING_PUNCTUATION = regex.compile(r"[.,;:!?%…)\]}]")
_OPENING_PUNCTUATION = regex.compile(r"[(\[{$£€#¿¡]")
_UNSPACED = regex.compile(rf"{UNSPACED}|[\u3001-\u303f\uff01-\uff20]", regex.V1)
_ALPHABETIC_WORD = regex.compile(r"[\p{L}\p{M}'’ -]+")
_CLITIC_BOUNDARY = regex.compile(rf"(?<=\w)(?={CLITIC}$)", regex.IGNORECASE)


def detokenize_words(words: Sequence[str]) -> str:
    """Join `words` with the spacing and initial capital of prose, for the fluency model."""
    pairs = pairwise(["", *words])
    return _capitalize_first("".join(" " * _needs_space(*pair) + pair[1] for pair in pairs))


def _needs_space(left: str, right: str) -> bool:
    return bool(left) and not (
        _OPENING_PUNCTUATION.match(left)
        or _CLOSING_PUNCTUATION.match(right)
        or _UNSPACED.match(left + right)
    )


class EditDetokenizer:
    """Formats new words with the case, spacing and apostrophes of one source sentence."""

    def __init__(
        self,
        text: str,
        sentence: Sentence,
        *,
        lowercase: bool,
        protected_indices: Collection[int] = (),
        is_common_word: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """If `lowercase` is true, the models are uncased, and case is restored here.

        `is_common_word` is false for a proper noun, which keeps its capital at any position.
        """
        self.text = text
        self.spans = sentence.spans
        self.protected_indices = protected_indices
        self.is_common_word = is_common_word
        self.raw_words = [text[start:end] for start, end in self.spans]
        raw_text = text[self.spans[0][0] : self.spans[-1][1]]
        is_lowercase = raw_text == raw_text.lower()
        self.restores_case = lowercase and not is_lowercase
        self.is_uppercase = raw_text.isupper() and len(raw_text) > 3
        self.apostrophe = "’" if "’" in raw_text else "'"
        self.initial_index = _find_initial_word(self.raw_words) or 0
        self.raw_forms = {
            sentence.words[index]: raw_word
            for index, raw_word in enumerate(self.raw_words)
            if index != self.initial_index or not self._has_positional_capital(raw_word)
        }
        punctuation_gaps = [
            self._get_gap(index)
            for index, word in enumerate(self.raw_words)
            if index and _CLOSING_PUNCTUATION.match(word)
        ]
        has_split_clitic = any(" " in word for word in self.raw_words)
        self.is_tokenized = has_split_clitic or (bool(punctuation_gaps) and all(punctuation_gaps))
        self.splits_clitics = has_split_clitic or (self.is_tokenized and is_lowercase)

    def convert_edits(self, word_edits: Sequence[WordEdit]) -> Iterator[Edit]:
        """If an edit changes which word is first, the next word's case change is a further edit."""
        for start, end, new_words in word_edits:
            words = [self._format_word(word, self.raw_words[start:end]) for word in new_words]
            moves_capital = (
                self.restores_case
                and start <= self.initial_index <= end
                and self.raw_words[self.initial_index][0].isupper()
            )
            initial_index = _find_initial_word(words)
            if moves_capital and initial_index is not None:
                words[initial_index] = _capitalize_first(words[initial_index])
            yield self._build_edit(start, end, words)
            if moves_capital and end < len(self.raw_words) and end not in self.protected_indices:
                old = new = self.raw_words[end]
                if initial_index is None:
                    if old.islower() and _ALPHABETIC_WORD.fullmatch(old):
                        new = _capitalize_first(old)
                elif end == self.initial_index and self._has_positional_capital(old):
                    new = old.lower()
                if new != old:
                    yield Edit("replace", *self.spans[end], old, new)

    def _has_positional_capital(self, word: str) -> bool:
        """Whether `word` is capitalized only because it starts the sentence."""
        stem = _CLITIC_BOUNDARY.split(word)[0].strip()
        return stem != "I" and stem == stem.capitalize() and self.is_common_word(stem.lower())

    def _format_word(self, word: str, replaced_words: Sequence[str]) -> str:
        raw_word = self.raw_forms.get(word)
        if raw_word and (raw_word in replaced_words or not self.is_common_word(word)):
            return raw_word
        uppercase_flags = [
            len(old) > 1 and old.isupper() for old in replaced_words if not is_punctuation(old)
        ]
        if self.restores_case and (self.is_uppercase or (uppercase_flags and all(uppercase_flags))):
            word = word.upper()
        elif self.restores_case and word.partition("'")[0] == "i":
            word = _capitalize_first(word)
        if self.splits_clitics:
            word = _CLITIC_BOUNDARY.sub(" ", word, count=1)
        return word.replace("'", self.apostrophe)

    def _get_gap(self, index: int) -> str:
        """Return the source's whitespace before word `index`."""
        if not 0 < index < len(self.spans):
            return ""
        return self.text[self.spans[index - 1][1] : self.spans[index][0]]

    def _get_separator(self, left: str, right: str) -> str:
        """Return the default whitespace between two words. A sentence boundary is an empty word."""
        if not (left and right):
            return ""
        if _UNSPACED.match(left) or _UNSPACED.match(right):
            return " " * any(map(self._get_gap, range(len(self.spans))))
        return " " * (self.is_tokenized or _needs_space(left, right))

    def _adjust_gap(self, gap: str, old_pair: tuple[str, str], new_pair: tuple[str, str]) -> str:
        """Return `gap`, unless the words of `new_pair` need another separator than `old_pair`."""
        separator = self._get_separator(*new_pair)
        is_same = separator == self._get_separator(*old_pair)
        return gap if is_same and (gap or any(map(is_punctuation, new_pair))) else separator

    def _build_edit(self, start: int, end: int, words: list[str]) -> Edit:
        """Replace the source's words `start:end`, and the gaps around them, with `words`."""
        left = self.raw_words[start - 1] if start else ""
        right = self.raw_words[end] if end < len(self.raw_words) else ""
        left_gap = self._get_gap(start)
        right_gap = self._get_gap(end)
        new = "".join(self._get_separator(*pair) + pair[1] for pair in pairwise(["", *words]))
        if not words:
            is_left_attached = not left_gap and is_punctuation(left)
            is_right_attached = not right_gap and is_punctuation(right)
            if not (is_left_attached or is_right_attached):
                old_pair = self.raw_words[end - 1], right
                new = self._adjust_gap(left_gap or right_gap, old_pair, (left, right))
        elif start < end:
            new = self._adjust_gap(left_gap, (left, self.raw_words[start]), (left, words[0])) + new
            new += self._adjust_gap(right_gap, (self.raw_words[end - 1], right), (words[-1], right))
        elif not left:
            new += self._get_separator(words[-1], right)
        elif not right_gap and is_punctuation(left) and not is_punctuation(right):
            new = self._adjust_gap("", (left, right), (left, words[0])) + new
            new += self._get_separator(words[-1], right)
        else:
            new = self._get_separator(left, words[0]) + new
            new += self._adjust_gap(right_gap, (left, right), (words[-1], right))
        start_offset = self.spans[start - 1][1] if start else self.spans[0][0]
        end_offset = self.spans[end][0] if right else self.spans[-1][1]
        return _build_trimmed_edit(self.text[start_offset:end_offset], new, start_offset)


def _build_trimmed_edit(old: str, new: str, offset: int) -> Edit:
    """Exclude the leading and trailing whitespace that `old` and `new` have in common."""
    prefix_length = _count_common_spaces(old, new)
    suffix_length = _count_common_spaces(old[prefix_length:][::-1], new[prefix_length:][::-1])
    old = old[prefix_length : len(old) - suffix_length]
    new = new[prefix_length : len(new) - suffix_length]
    start = offset + prefix_length
    arguments = start, start + len(old), old, new
    return Edit("insert" if not old.strip() else "replace" if new.strip() else "delete", *arguments)


def _count_common_spaces(first: str, second: str) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1] and pair[0].isspace(), pairs)))


def _find_initial_word(words: Sequence[str]) -> int | None:
    """Return the index of the first word that is not punctuation."""
    return next((index for index, word in enumerate(words) if not is_punctuation(word)), None)


def _capitalize_first(word: str) -> str:
    return word[:1].upper() + word[1:]
