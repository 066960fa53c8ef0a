"""The constraint that a blank's type, options and context put on its fill.

A word's usual token includes the space before it. So the model generates the space before a blank,
and the whole of a word that contains a blank. Those characters, the `prefix` and the `suffix`, are
removed from the generated text, so the characters of the input never change.
"""

from collections.abc import Collection

import regex

from ilm.config import DEFAULT_LANGUAGE
from ilm.mask.custom import PUNCTUATION_TYPES
from ilm.mask.hierarchical import GRANULARITIES, MAX_NGRAM_WORDS
from ilm.mask.template import Blank, build_blank_pattern
from ilm.mask.units import COMPOUND_WORD, count_words, find_sentences
from steertext_shared.tokenization.words import SPACED_LETTER, UNSPACED, split_normalized_words

_DEFAULT_MAX_WORDS = {"word": 1, "sentence": 40, "paragraph": 100, "document": 200}
_NO_REPEAT_CHARACTERS = 2000
_TERMINATORS = ".!?…。！？।॥؟۔։።။។\u037e"
_PUNCTUATION = _TERMINATORS + ",;:，；："
_OPENERS = '"“‘«([「'
_CLOSERS = '"”’»)]」'

_WORD_PREFIX = regex.compile(rf"(?r) ?{SPACED_LETTER}{{1,40}}\Z", regex.V1)
_LETTERS = regex.compile(rf"{SPACED_LETTER}{{1,40}}", regex.V1)
_UNSPACED_END = regex.compile(rf"[{UNSPACED}。！？，；：]", regex.V1)
_SENTENCE_CONTINUATION = regex.compile(r" *[\p{Ll}\p{N}]|[-'’]\p{L}")
_PENDING_ORDINAL = regex.compile(r"(?r)\d\.(?: \p{L}*)?\Z")
# Control and replacement characters, the start of a special token, and repeated whitespace.
_ALWAYS_FORBIDDEN = r"[^\P{C}\n\u200c\u200d]|[\ufffd\u2028\u2029]|<\||  |\s\n\n|^\s*\n"


def _list_ngrams(words: list[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[offset:] for offset in range(size)), strict=False))


def _compile_phrase(phrase: str) -> regex.Pattern[str]:
    """Match `phrase` as whole words, also with its first letter in upper case."""
    spellings = "|".join(map(regex.escape, [phrase, phrase[0].upper() + phrase[1:]]))
    boundary = rf"(?!(?<={SPACED_LETTER}){SPACED_LETTER})"
    return regex.compile(rf"{boundary}(?:{spellings}){boundary}", regex.V1)


def _get_word_range(blank: Blank, *, is_inside_word: bool) -> tuple[int, int]:
    """The default maximum is at least 1.5 times the words that the blank's options require."""
    min_words = blank.min_words or int(blank.type in GRANULARITIES)
    type_limit = 1 if is_inside_word else _DEFAULT_MAX_WORDS.get(blank.type, MAX_NGRAM_WORDS)
    required_words = max(min_words, count_words(" ".join([blank.start, *blank.require])))
    extra_words = (required_words + 1) // 2 if required_words > 1 else 0
    return min_words, blank.max_words or max(type_limit, required_words + extra_words)


class FillConstraint:
    """Decides which generated texts can become, or already are, a fill of `blank`.

    `left` and `right` are the text on each side of it. `blank_types` are those of the model.
    """

    def __init__(
        self,
        blank: Blank,
        left: str,
        right: str,
        *,
        verse: bool = False,
        language: str = DEFAULT_LANGUAGE,
        no_repeat_words: int = 0,
        blank_types: Collection[str] = (),
        special_tokens: Collection[str] = (),
    ) -> None:
        is_word_level = blank.type in ("word", "ngram")
        prefix_match = _WORD_PREFIX.search(left) if is_word_level else None
        suffix_match = _LETTERS.match(right) if is_word_level else None
        self.prefix = prefix_match[0] if prefix_match else " " * left.endswith(" ")
        self.suffix = suffix_match[0] if suffix_match else ""
        self.forced_prefix = self.prefix + blank.start
        self.start = blank.start

        is_inside_word = bool(prefix_match or suffix_match)
        self.type = blank.type
        self.min_words, self.max_words = _get_word_range(blank, is_inside_word=is_inside_word)
        if blank.type == "word" or (is_inside_word and self.max_words == 1):
            self.type = "word"
            self.max_words = 1

        # If the input has punctuation or a closer after the blank, the fill omits its own.
        right_marks = right.removesuffix(right.lstrip(_PUNCTUATION + _CLOSERS))
        has_right_punctuation = bool(right_marks.strip(_CLOSERS))
        has_right_closer = bool(right_marks.strip(_PUNCTUATION))
        self._stripped_endings = _PUNCTUATION * has_right_punctuation + _CLOSERS * has_right_closer
        self._invalid_starts = _PUNCTUATION + ")”’" + _OPENERS * left.endswith(tuple(_OPENERS))
        self._is_punctuation_blank = set(blank_types) == PUNCTUATION_TYPES
        self._keeps_leading_space = (
            self.type != "word"
            and (left[-1:].isalnum() or left.endswith(tuple(_PUNCTUATION)))
            and not _UNSPACED_END.match(left[-1])
        )
        is_sentence_level = self.type in ("sentence", "paragraph", "document")
        self._trailing_space = " " if is_sentence_level and _LETTERS.match(right) else ""

        self._language = language
        # In Greek, the semicolon is the question mark.
        terminators = _TERMINATORS + ";" if language == "el" else _TERMINATORS
        self._sentence_end = regex.compile(rf"(?r)[{terminators}]+[\"'”’»)\]」]*\Z")
        self._is_mid_sentence = is_word_level and bool(_SENTENCE_CONTINUATION.match(right))
        self._is_single_sentence = not verse and self.type in ("ngram", "sentence")
        has_terminator = is_sentence_level and not verse
        self._requires_terminator = has_terminator and not has_right_punctuation
        self.visible_right = (
            right.lstrip(terminators) if has_terminator else right[len(self.suffix) :]
        )
        """`right` without the leading characters that the model generates itself."""

        forbidden = [_ALWAYS_FORBIDDEN, build_blank_pattern(blank_types)]
        if self.type != "document":
            forbidden.append(r"\n\s*\n" if verse and self.type == "paragraph" else r"\n")
        self._forbidden = regex.compile("|".join([*forbidden, *map(regex.escape, special_tokens)]))
        self._banned_phrases = [tuple(split_normalized_words(phrase)) for phrase in blank.ban]
        self.required_phrases = {phrase: _compile_phrase(phrase) for phrase in blank.require}
        self._ngram_size = no_repeat_words
        self._start_word_count = len(split_normalized_words(blank.start))
        self._context_ngrams = {
            ngram
            for side in (left[-_NO_REPEAT_CHARACTERS:], right[:_NO_REPEAT_CHARACTERS])
            for ngram in _list_ngrams(split_normalized_words(side), no_repeat_words)
        }
        self._context_ngrams -= {
            ngram
            for phrase in blank.require
            for ngram in _list_ngrams(split_normalized_words(phrase), no_repeat_words)
        }

    def is_viable(self, generated: str) -> bool:
        """Whether `generated`, which includes `prefix`, can be extended to a fill."""
        if len(generated) < len(self.forced_prefix):
            return self.forced_prefix.startswith(generated)
        if not generated.startswith(self.forced_prefix):
            return False
        body = generated.removeprefix(self.prefix or " ")
        if not body:
            return True
        if body[0].isspace() or self._forbidden.search(body):
            return False
        if self._is_punctuation_blank:
            is_terminal = self.type == "sentence_terminal"
            return len(body) == 1 and not body.isalnum() and (body in ".?!") == is_terminal
        if self.type == "word":
            completed = body + "a" if body[-1] in "'’-" else body
            return bool(COMPOUND_WORD.fullmatch(completed)) and self._has_valid_ngrams(body)
        word_count = count_words(body)
        if word_count > self.max_words or (word_count == self.max_words and body[-1].isspace()):
            return False
        if self.type in GRANULARITIES and not self.start and body[0] in self._invalid_starts:
            return False
        if self._is_single_sentence:
            # Only the complete next word shows whether the period of "3. Okt" ends a sentence.
            decided = body if self._language == DEFAULT_LANGUAGE else _PENDING_ORDINAL.sub("", body)
            if self._count_sentences(decided) > 1:
                return False
            must_continue = word_count < self.min_words or self._is_mid_sentence
            if must_continue and self._ends_sentence(decided):
                return False
        return self._has_valid_ngrams(body)

    def extract_fill(self, generated: str) -> str | None:
        """Return the fill in the viable text `generated`, or `None` if it must not end here."""
        if len(generated) < len(self.forced_prefix) or generated[-1:].isspace():
            return None
        body = generated[len(self.prefix) :]
        if not self.prefix and not self._keeps_leading_space:
            body = body.removeprefix(" ")
        if self._requires_terminator and not self._sentence_end.search(body):
            return None
        if self._is_mid_sentence and self._sentence_end.search(body):
            return None
        if self._is_single_sentence and self._count_sentences(body.lstrip(" ")) > 1:
            return None
        if self.type in GRANULARITIES:
            body = body.rstrip(self._stripped_endings + " ")
        body = body.removesuffix(self.suffix)
        is_valid = (
            body.strip()
            and not body[-1].isspace()
            and body.startswith(self.start)
            and self.min_words <= count_words(body) <= self.max_words
            and (self.type != "word" or COMPOUND_WORD.fullmatch(body))
            and self._has_valid_ngrams(body + " ")
            and not self._violates_ban(split_normalized_words(self.prefix + body + self.suffix))
            and not self.list_missing_phrases(self.prefix + body + self.suffix)
        )
        return body + self._trailing_space if is_valid else None

    def list_missing_phrases(self, text: str) -> list[str]:
        patterns = self.required_phrases.items()
        return [phrase for phrase, pattern in patterns if not pattern.search(text)]

    def _ends_sentence(self, body: str) -> bool:
        """False for the period of an abbreviation such as "Mr."."""
        continued = body + " The end."
        return bool(self._sentence_end.search(body)) and self._count_sentences(continued) > 1

    def _count_sentences(self, text: str) -> int:
        return len(find_sentences(text, (0, len(text)), language=self._language))

    def _violates_ban(self, words: list[str]) -> bool:
        return any(phrase in _list_ngrams(words, len(phrase)) for phrase in self._banned_phrases)

    def _has_valid_ngrams(self, body: str) -> bool:
        """Whether `body` has no banned phrase among its complete words, and no repeated n-gram.

        N-grams that lie entirely in the blank's `start` may repeat.
        """
        words = split_normalized_words(body)
        if self._violates_ban(words[:-1] if _LETTERS.match(body[-1]) else words):
            return False
        ngrams = _list_ngrams(words, self._ngram_size)
        new_ngrams = ngrams[max(0, self._start_word_count - self._ngram_size + 1) :]
        repeats_itself = bool(new_ngrams) and new_ngrams[-1] in ngrams[:-1]
        return self._context_ngrams.isdisjoint(new_ngrams) and not repeats_itself
