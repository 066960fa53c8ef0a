"""BLEU, ROUGE-L, Coverage and Order, each from 0 to 100."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean, pstdev

import Levenshtein

from neurologic_ltl.data.inputs import Example
from neurologic_ltl.data.recipes import extract_steps
from neurologic_ltl.logic.matching import find_matches
from steertext_shared.errors import InputError
from steertext_shared.metrics.overlap import compute_bleu, compute_rouge
from steertext_shared.metrics.scores import Scores
from steertext_shared.tokenization.words import lower_dotted_i


def evaluate(
    hypotheses: Sequence[str], examples: Sequence[Example], *, language: str = "en"
) -> Scores:
    """Score one hypothesis per example, without recipe markers. `language` sets the case mapping.

    `coverage`, `order` and `all_concepts` average over the examples that have concepts, and are
    `None` if there are none. `per_example` has summary statistics of the per-example scores.
    """
    if len(hypotheses) != len(examples) or not examples:
        raise InputError(
            f"{len(hypotheses)} hypotheses for {len(examples)} examples; give one for each"
        )
    check_references(examples)
    texts = [_normalize_text(text) for text in hypotheses]
    references = [[_normalize_text(text) for text in example.references] for example in examples]
    concept_scores = [
        compute_coverage_and_order(
            lower_dotted_i(text, language),
            [[lower_dotted_i(form, language) for form in forms] for forms in example.concepts],
        )
        for text, example in zip(texts, examples, strict=True)
        if example.concepts
    ]
    rouge_scores = compute_rouge(texts, references, language=language)
    per_example = {
        "sentence_bleu": compute_sentence_bleu(texts, references, language),
        "rougeL": [f_measure for f_measure, _ in rouge_scores],
        "rougeL_recall": [recall for _, recall in rouge_scores],
        "coverage": [coverage for coverage, _ in concept_scores],
        "order": [order for _, order in concept_scores],
    }
    scores = Scores(len(examples))
    scores.add_metric("bleu", *compute_bleu(texts, references, language=language))
    for name in ("rougeL", "coverage", "order"):
        scores.add_metric(name, fmean(per_example[name]) if per_example[name] else None)
    all_concepts = [100 * (coverage == 100) for coverage in per_example["coverage"]]
    scores.add_metric("all_concepts", fmean(all_concepts) if all_concepts else None)
    scores["per_example"] = {
        name: {"mean": fmean(values), "std": pstdev(values), "min": min(values), "max": max(values)}
        for name, values in per_example.items()
        if values
    }
    return scores


def compute_coverage_and_order(text: str, concepts: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Coverage is the percentage of the n `concepts` that occur in `text` as whole words.

    Order is 100 (n - d) / n, where d is the edit distance from their order in `text` to 0..n-1.
    """
    offsets = [matches[0].start for forms in concepts if (matches := find_matches(forms, text))]
    sorted_indices = sorted(range(len(offsets)), key=offsets.__getitem__)
    ranks = [sorted_indices.index(index) for index in range(len(offsets))]
    count = len(concepts)
    distance = Levenshtein.distance(ranks, list(range(count)))
    return 100 * len(offsets) / count, 100 * (count - distance) / count


def compute_sentence_bleu(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str = "en"
) -> list[float]:
    """Return the unsmoothed BLEU of each hypothesis."""
    return [
        compute_bleu([text], [text_references], smooth_method="none", language=language)[0]
        for text, text_references in zip(hypotheses, references, strict=True)
    ]


def check_references(examples: Sequence[Example]) -> None:
    for example in examples:
        if not example.references:
            raise example.build_error('scoring needs "references" for each prompt')


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", extract_steps(text))
