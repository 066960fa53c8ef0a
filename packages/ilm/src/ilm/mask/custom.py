"""Masks for punctuation and proper nouns, which are also examples of custom masks."""

from enum import Enum

from ilm.mask.base import MaskFn
from ilm.mask.units import find_paragraphs, find_sentences, find_words
from steertext_shared.errors import require_extra


class MaskPunctuationType(Enum):
    SENTENCE_TERMINAL = 0
    OTHER = 1


PUNCTUATION_TYPES = frozenset(member.name.lower() for member in MaskPunctuationType)


class MaskPunctuation(MaskFn):
    """Masks each character that is neither alphanumeric nor whitespace, with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    @classmethod
    def mask_types(cls) -> list[MaskPunctuationType]:
        return list(MaskPunctuationType)

    def mask(self, document: str) -> list[tuple[MaskPunctuationType, int, int]]:
        terminal, other = MaskPunctuationType
        return [
            (terminal if character in ".?!" else other, offset, 1)
            for offset, character in enumerate(document)
            if not character.isalnum()
            and not character.isspace()
            and self.random_generator.random() < self.p
        ]


class MaskProperNounType(Enum):
    PROPER_NOUN = 0


class MaskProperNoun(MaskFn):
    """Masks each English word that is tagged NNP, with probability `p`."""

    def __init__(self, p: float = 1.0) -> None:
        require_extra("ilm", "train", "textblob")
        self.p = p

    @classmethod
    def mask_types(cls) -> list[MaskProperNounType]:
        return list(MaskProperNounType)

    def mask(self, document: str) -> list[tuple[MaskProperNounType, int, int]]:
        from textblob.en import parser

        spans = []
        for paragraph in find_paragraphs(document):
            for sentence in find_sentences(document, paragraph):
                # The tagger lower-cases only the first token, so punctuation must not precede it.
                words = [
                    word for word in find_words(document, sentence) if document[word[0]].isalnum()
                ]
                tagged = parser.find_tags([document[start:end] for start, end in words])
                spans += [
                    (MaskProperNounType.PROPER_NOUN, start, end - start)
                    for (start, end), (_, tag) in zip(words, tagged, strict=True)
                    if tag == "NNP" and self.random_generator.random() < self.p
                ]
        return spans
