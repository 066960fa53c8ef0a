"""Quality scores for the comparisons between precisions. Rates are percentages."""

from statistics import fmean

import ilm
import lewis
import neurologic_ltl
import promptgating
from harness.constants import GPT2
from harness.inputs import sample_stories
from harness.timing import Row, RunConfig, get_texts
from promptgating.data.tense import detect_tense
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.perplexity import PerplexityScorer

type Scores = dict[str, float]


def compute_gpt2_perplexity(config: RunConfig, texts: list[str]) -> float:
    return PerplexityScorer(GPT2, resolve_device(config.device, "fp32")).compute_perplexity(texts)


def score_neurologic(
    config: RunConfig, rows: list[Row], results: list[neurologic_ltl.Result]
) -> Scores:
    texts = [row["text"] + result.text for row, result in zip(rows, results, strict=True)]
    return {
        "satisfied": 100 * fmean(result.satisfied for result in results),
        "perplexity": compute_gpt2_perplexity(config, texts),
    }


def score_ilm(config: RunConfig, rows: list[Row], _results: list[ilm.Result]) -> Scores:
    """The model's own perplexity on one masked sentence of each story, two stories per row."""
    infiller = ilm.Infiller.from_pretrained("starter", **config.hardware)
    stories = sample_stories(config.data_directory, 2 * len(rows))
    return {"perplexity": ilm.evaluate(infiller, stories, "sentence").perplexity}


def score_lewis(config: RunConfig, rows: list[Row], results: list[lewis.Result]) -> Scores:
    hypotheses = [result.text for result in results]
    scores = lewis.evaluate(
        hypotheses, get_texts(rows), get_texts(rows, "to"), device=config.device
    )
    return {name: scores[name] for name in ("accuracy", "self_bleu", "perplexity")}


def score_promptgating(
    config: RunConfig, _rows: list[Row], results: list[promptgating.Result]
) -> Scores:
    tense_matches = [
        detect_tense(result.text, len(result.opening)) in result.plugins for result in results
    ]
    keyword_matches = [not result.missing for result in results if result.keywords]
    return {
        "tense": 100 * fmean(tense_matches),
        "all keywords": 100 * fmean(keyword_matches or [True]),
        "perplexity": compute_gpt2_perplexity(config, [result.text for result in results]),
    }
