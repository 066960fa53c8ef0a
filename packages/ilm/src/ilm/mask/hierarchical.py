"""The paper's mask: documents, paragraphs, sentences, n-grams and words, from the top down."""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum

from ilm.config import DEFAULT_LANGUAGE
from ilm.mask.base import MaskFn
from ilm.mask.units import find_paragraphs, find_sentences, find_words
from steertext_shared.tokenization.sentences import Span, trim_spans

MAX_NGRAM_WORDS = 8


class MaskHierarchicalType(Enum):
    DOCUMENT = 0
    PARAGRAPH = 1
    SENTENCE = 2
    NGRAM = 3
    WORD = 4


_Type = MaskHierarchicalType
GRANULARITIES = tuple(member.name.lower() for member in _Type)


class MaskHierarchical(MaskFn):
    """Masks each unit with probability `p`, and skips the units inside a masked one.

    `rates` overrides `p` by level: document, paragraph, sentence or word (which includes n-grams).
    `only` lists the granularities that may be masked.
    """

    def __init__(
        self,
        p: float = 0.03,
        *,
        verse: bool = False,
        rates: Mapping[str, float] | None = None,
        only: Collection[str] = GRANULARITIES,
        language: str = DEFAULT_LANGUAGE,
    ) -> None:
        rates = rates or {}
        self.verse = verse
        self.language = language
        self.word_level_types = [
            member for member in (_Type.WORD, _Type.NGRAM) if member.name.lower() in only
        ]
        self.rates = {name: rates.get(name, p) if name in only else 0 for name in GRANULARITIES}
        self.rates["word"] = rates.get("word", p) if self.word_level_types else 0

    @classmethod
    def mask_types(cls) -> list[_Type]:
        return list(_Type)

    def mask(self, document: str) -> list[tuple[_Type, int, int]]:
        spans = self._sample_spans(document)
        return [(mask_type, start, end - start) for mask_type, (start, end) in spans]

    def _should_mask(self, level: str) -> bool:
        return self.random_generator.random() < self.rates[level]

    def _sample_spans(self, text: str) -> Iterator[tuple[_Type, Span]]:
        if self._should_mask("document"):
            yield from ((_Type.DOCUMENT, span) for span in trim_spans(text, [(0, len(text))]))
            return
        for paragraph in find_paragraphs(text, verse=self.verse):
            if self._should_mask("paragraph"):
                yield _Type.PARAGRAPH, paragraph
                continue
            sentences = find_sentences(text, paragraph, verse=self.verse, language=self.language)
            for sentence in sentences:
                if self._should_mask("sentence"):
                    yield _Type.SENTENCE, sentence
                elif self.rates["word"]:
                    yield from self._sample_word_spans(find_words(text, sentence))

    def _sample_word_spans(self, words: list[Span]) -> Iterator[tuple[_Type, Span]]:
        index = 0
        while index < len(words):
            length = 1
            if self._should_mask("word"):
                mask_type = self.random_generator.choice(self.word_level_types)
                length = self._sample_length(mask_type, len(words) - index)
                yield mask_type, (words[index][0], words[index + length - 1][1])
            index += length

    def _sample_length(self, mask_type: _Type, remaining_words: int) -> int:
        if mask_type is _Type.WORD:
            return 1
        return self.random_generator.randint(1, min(MAX_NGRAM_WORDS, remaining_words))


class MaskOne(MaskHierarchical):
    """One random span of `granularity`, as in the paper's test sets."""

    def __init__(
        self, granularity: str, *, verse: bool = False, language: str = DEFAULT_LANGUAGE
    ) -> None:
        super().__init__(1.0, verse=verse, only=[granularity], language=language)

    def mask(self, document: str) -> list[tuple[_Type, int, int]]:
        spans = super().mask(document)
        return self.random_generator.sample(spans, min(1, len(spans)))

    def _sample_word_spans(self, words: list[Span]) -> Iterator[tuple[_Type, Span]]:
        """Yield a candidate that starts at each word. Candidates may overlap."""
        (mask_type,) = self.word_level_types
        for index, (start, _) in enumerate(words):
            length = self._sample_length(mask_type, len(words) - index)
            yield mask_type, (start, words[index + length - 1][1])
