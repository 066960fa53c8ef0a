"""The scoring libraries, called directly."""

import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from harness.timing import Row, RunConfig, Workload, get_texts

XLM_15_LANGUAGES = "ar bg de el en es fr hi ru sw th tr ur vi zh".split()


def compute_overlap(hypotheses: list[str], references: list[str], rouge_types: list[str]) -> list:
    rouge_scores = map(RougeScorer(rouge_types).score, references, hypotheses, strict=True)
    return [sacrebleu.corpus_bleu(hypotheses, [references]), *rouge_scores]


def load_concept_scoring(_config: RunConfig) -> Workload:
    """Corpus BLEU, sentence BLEU and ROUGE-L. Ours also computes Coverage and Order."""

    def score_rows(rows: list[Row]) -> list:
        references = [row["references"][0] for row in rows]
        sentence_scores = [sacrebleu.sentence_bleu(row["text"], row["references"]) for row in rows]
        return compute_overlap(get_texts(rows), references, ["rougeL"]) + sentence_scores

    return score_rows


def load_multilingual_scoring(_config: RunConfig) -> Workload:
    """BLEU, ROUGE and language detection. Ours also computes METEOR."""
    from lingua import IsoCode639_1, LanguageDetectorBuilder

    def score_rows(rows: list[Row]) -> list:
        hypotheses = get_texts(rows)
        references = get_texts(rows, "reference")
        language_codes = map(IsoCode639_1.from_str, XLM_15_LANGUAGES)
        detector = LanguageDetectorBuilder.from_iso_codes_639_1(*language_codes).build()
        languages = detector.detect_languages_in_parallel_of(hypotheses + references)
        return compute_overlap(hypotheses, references, ["rouge1", "rouge2", "rougeL"]) + languages

    return score_rows
