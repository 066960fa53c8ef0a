"""Overlap with references, ignoring case, from 0 to 100. An empty hypothesis scores 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import regex
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU

from steertext_shared.tokenization.words import (
    UNSPACED,
    WORD,
    lower_dotted_i,
    split_normalized_words,
)

_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED}\p{{M}}*", regex.V1)


def compute_bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    lowercase: bool = True,
    effective_order: bool = True,
    smooth_method: str = "exp",
    language: str = "en",
) -> tuple[float, str]:
    """Return sacreBLEU's score against all of each hypothesis's references, and its signature.

    `language` selects the case mapping. The references select the tokenization, which the
    signature names: `char` if most of their words are in a script written without spaces,
    `13a+unspaced` (13a, and one token per character of such a script) if some are, else `13a`.
    """
    reference_text = "\n".join(text for row in references for text in row)
    unspaced_count = len(_UNSPACED_CHARACTER.findall(reference_text))
    by_character = 2 * unspaced_count > len(WORD.findall(reference_text))
    mixed_scripts = unspaced_count > 0 and not by_character

    def preprocess_texts(texts: Sequence[str]) -> list[str]:
        if mixed_scripts:
            texts = [_UNSPACED_CHARACTER.sub(r" \g<0> ", text) for text in texts]
        return [lower_dotted_i(text, language) if lowercase else text for text in texts]

    metric = BLEU(
        lowercase=lowercase,
        effective_order=effective_order,
        smooth_method=smooth_method,
        tokenize="char" if by_character else "13a",
        force=True,
    )
    if mixed_scripts:
        metric.tokenizer_signature += "+unspaced"
    reference_streams = list(zip_longest(*map(preprocess_texts, references)))
    score = metric.corpus_score(preprocess_texts(hypotheses), reference_streams)
    return min(100.0, score.score), str(metric.get_signature())


def compute_rouge(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    rouge_type: str = "rougeL",
    *,
    language: str = "en",
) -> list[tuple[float, float]]:
    """Return each hypothesis's F-measure and recall, on words, against its best reference.

    `language` selects the case mapping.
    """
    scorer = RougeScorer([rouge_type], tokenizer=_WordTokenizer(language))
    pairs = zip(hypotheses, references, strict=True)
    scores = (
        scorer.score_multi(text_references, text)[rouge_type] for text, text_references in pairs
    )
    return [(100 * score.fmeasure, 100 * score.recall) for score in scores]


@dataclass(frozen=True)
class _WordTokenizer:
    """Replaces rouge-score's tokenizer, which drops all non-ASCII characters."""

    language: str

    def tokenize(self, text: str) -> list[str]:
        return split_normalized_words(text, self.language)
