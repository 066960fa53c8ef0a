"""Respells the words that a vocabulary cannot encode, and restores them in generated text."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import regex
from anyascii import anyascii

from steertext_shared.tokenization.words import SPACED_LETTER

RESPELLED_DESCRIPTION = "text(s) with words that the model's vocabulary cannot spell"
_MIN_RESTORED_LENGTH = 3


class Respellings(NamedTuple):
    words: tuple[str, ...] = ()
    """The source's words that have a character outside the vocabulary."""
    originals: tuple[tuple[str, str], ...] = ()
    """Pairs of a respelling that identifies one of `words`, and that word."""

    def restore_words(self, text: str) -> str:
        """Replace each respelling that is a whole word of `text`, or has a genitive or plural s."""
        if not (originals := dict(self.originals)):
            return text
        pattern = rf"(?<!{SPACED_LETTER})\L<words>(?=s?(?!{SPACED_LETTER}))"
        return regex.sub(
            pattern, lambda match: originals[match[0]], text, flags=regex.V1, words=list(originals)
        )


def transliterate_characters(text: str, characters: Collection[str]) -> str:
    return text.translate({ord(character): anyascii(character) for character in characters})


def find_respellings(
    text: str, unknown_characters: Collection[str], is_frequent: Callable[[str], bool]
) -> Respellings:
    """A respelling is ambiguous if it is short, a frequent word, or another word of `text`."""
    if not unknown_characters:
        return Respellings()
    pattern = rf"(?:{SPACED_LETTER}|\L<unknown>)+"
    words = regex.findall(pattern, text, regex.V1, unknown=unknown_characters)
    spellings = {word: transliterate_characters(word, unknown_characters) for word in words}
    word_counts = Counter(spellings.values())
    respelled_words = [word for word in spellings if any(c in unknown_characters for c in word)]
    originals = [
        (spelling, word)
        for word in respelled_words
        if len(spelling := spellings[word]) >= _MIN_RESTORED_LENGTH
        and word_counts[spelling] == 1
        and not is_frequent(spelling)
    ]
    return Respellings(tuple(respelled_words), tuple(originals))
