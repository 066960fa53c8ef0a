"""Generates the trials' results, and computes their metrics. Rates are percentages."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from promptgating.config import (
    GPT2,
    KEYWORDS,
    SENTIMENT_JUDGE,
    SOURCE,
    TENSE,
    GenerateConfig,
    TranslateConfig,
)
from promptgating.data.examples import Example, convert_to_examples
from promptgating.data.tense import detect_tense
from promptgating.evaluation.trials import (
    DEFAULT_SAMPLE_COUNT,
    OPENINGS,
    Trial,
    build_generation_trials,
    build_translation_trials,
    group_by_aspect,
)
from promptgating.pipeline import Generator
from promptgating.plugins.keywords import find_missing_keywords
from promptgating.plugins.library import Library, PluginSources
from promptgating.plugins.plugin import Plugin
from promptgating.types import Result
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import DeviceConfig, resolve_device
from steertext_shared.metrics.classification import predict_labels
from steertext_shared.metrics.overlap import compute_bleu
from steertext_shared.metrics.perplexity import PerplexityScorer
from steertext_shared.metrics.scores import Scores
from steertext_shared.models.loading import load_config
from steertext_shared.tokenization.words import split_normalized_words


@dataclass(frozen=True)
class _Outcome:
    trial: Trial
    result: Result
    accuracy: dict[str, float] = field(default_factory=dict)
    """By aspect: 1 or 0, or the fraction of the keywords that were used."""


def evaluate(
    generator: Generator,
    plugins: PluginSources = (),
    examples: Sequence[Example | str] = (),
    *,
    openings: Sequence[str] = OPENINGS,
    samples: int = DEFAULT_SAMPLE_COUNT,
    judges: Mapping[str, str] | None = None,
    fluency_model: str | None = GPT2,
    config: GenerateConfig | None = None,
    search: TranslateConfig | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    progress_fn: Callable[[Iterable[Result], int], Iterable[Result]] = lambda results, _: results,
) -> Scores:
    """Score every subset of the plugins' aspects. With a source plugin, translate `examples`.

    `plugins` defaults to the library's, or else the starters. `judges` maps each aspect, except
    tense and keywords, to a classifier. `progress_fn` wraps the results, and gets their number.
    """
    config = config or GenerateConfig()
    search = search or TranslateConfig()
    references = convert_to_examples(examples)
    selected = generator.library.find_plugins_or_all(plugins)
    judges = _resolve_judges(selected, judges or {})
    if config.num > 1 or search.num > 1:
        raise InputError("each trial has one result; raise --samples instead of --num")
    if any(plugin.aspect == SOURCE for plugin in selected):
        sampling_settings = (tuple(openings), samples, replace(config, seed=0))
        if sampling_settings != (OPENINGS, DEFAULT_SAMPLE_COUNT, GenerateConfig()):
            raise InputError(
                "--openings, --samples and the sampling settings do not apply to translation; "
                "remove them, or set --search.max-new-tokens and the other search settings"
            )
        trials = build_translation_trials(selected, references, search, config.seed)
    else:
        if search != TranslateConfig():
            raise InputError("the search settings require a source plugin; remove them")
        if isinstance(openings, str) or not openings:
            raise InputError("openings must be a non-empty list of strings")
        check_range("samples", samples, 1)
        trials = build_generation_trials(selected, references, openings, samples, config)
    if not trials:
        raise InputError("there is nothing to evaluate; give plugins, and for translation --input")

    # A base may come from a plugin's own file, and so be absent from the generator's library.
    library = Library(selected)
    requests = [
        replace(request, plugins=library.add_bases(library.find_plugins(request.plugins)))
        for request in (trial.request for trial in trials)
    ]
    results = list(progress_fn(generator.stream(requests, batch_size=batch_size), len(trials)))
    outcomes = list(map(_apply_rules, trials, results, strict=True))
    device_config = resolve_device(str(generator.model.module.device), precision)
    judge_scores = {
        aspect: _apply_classifier(name, aspect, outcomes, references, device_config)
        for aspect, name in judges.items()
    }
    scorer = PerplexityScorer(fluency_model, device_config) if fluency_model else None
    groups = groupby(outcomes, key=lambda outcome: outcome.trial.aspects)
    sets = [_score_aspect_set(list(group), scorer) for _, group in groups]
    scores = Scores(len(trials))
    scores["sets"] = sets
    scores.add_metric("accuracy_lost", _compute_accuracy_lost(sets))
    scores.update(judges=judge_scores, fluency_model=fluency_model)
    return scores


def _resolve_judges(plugins: Sequence[Plugin], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return a classifier for each aspect that needs one. Its labels must include the values."""
    judges = {}
    for aspect, group in group_by_aspect(plugins).items():
        values = {plugin.value.casefold() for plugin in group if plugin.value}
        name = overrides.get(aspect, SENTIMENT_JUDGE if aspect == "sentiment" else None)
        if name is None and values and aspect != TENSE:
            raise InputError(
                f"no classifier judges {aspect}; run train-classifier, and give "
                f"--judge {aspect}=DIRECTORY"
            )
        if name:
            labels = {str(label).casefold() for label in load_config(name).id2label.values()}
            if unknown := values - labels:
                raise InputError(
                    f"{name} has no label {min(unknown)!r}; give another --judge for {aspect}"
                )
            judges[aspect] = name
    if unused := overrides.keys() - judges.keys():
        raise InputError(f"no plugin has the aspect {min(unused)}; remove its judge")
    return judges


def _apply_rules(trial: Trial, result: Result) -> _Outcome:
    """Check keywords and tense. The tense rules are those that label the training data."""
    outcome = _Outcome(trial, result)
    if trial.keywords:
        missing = find_missing_keywords(trial.keywords, result.text.removeprefix(result.opening))
        outcome.accuracy[KEYWORDS] = 1 - len(missing) / len(trial.keywords)
    if TENSE in trial.expected_values:
        tense = detect_tense(result.text, len(result.opening))
        outcome.accuracy[TENSE] = tense == trial.expected_values[TENSE].lower()
    return outcome


def _apply_classifier(
    name: str,
    aspect: str,
    outcomes: list[_Outcome],
    references: list[Example],
    device_config: DeviceConfig,
) -> dict[str, Any]:
    """Set `accuracy[aspect]` in `outcomes`, and return the judge's accuracy on `references`."""
    outcomes = [outcome for outcome in outcomes if aspect in outcome.trial.expected_values]
    references = [example for example in references if example.get_label(aspect)]
    texts = [outcome.result.text for outcome in outcomes] + [e.text for e in references]
    texts = list(dict.fromkeys(texts))
    predictions = {
        text: max(probabilities, key=probabilities.__getitem__).casefold()
        for text, probabilities in zip(
            texts, predict_labels(name, texts, device_config), strict=True
        )
    }
    for outcome in outcomes:
        expected = outcome.trial.expected_values[aspect].casefold()
        outcome.accuracy[aspect] = predictions[outcome.result.text] == expected
    matches = [predictions[e.text] == e.get_label(aspect).casefold() for e in references]
    return {"model": name, "accuracy_on_input": _compute_percentage(matches)}


def _score_aspect_set(outcomes: list[_Outcome], scorer: PerplexityScorer | None) -> dict[str, Any]:
    """Compute one row of the table. `cli.evaluate._COLUMN_HEADERS` lists the metrics it shows."""
    texts = [outcome.result.text for outcome in outcomes]
    scores: dict[str, Any] = {"aspects": outcomes[0].trial.aspects, "count": len(outcomes)}
    scores |= _compute_accuracy(outcomes)
    scores["perplexity"] = scorer.compute_perplexity(texts) if scorer else None
    continuations = [o.result.text[len(o.result.opening) :] for o in outcomes]
    scores |= {f"distinct{n}": compute_distinct_n(continuations, n) for n in (1, 2, 3)}
    if references := [[o.trial.reference] for o in outcomes if o.trial.reference]:
        bleu, signature = compute_bleu(texts, references, lowercase=False, effective_order=False)
        scores |= {"bleu": bleu, "signatures": {"bleu": signature}}
    by_plugins = defaultdict(list)
    for outcome in outcomes:
        by_plugins[outcome.result.plugins].append(outcome)
    scores["combinations"] = [
        {"plugins": names, **_compute_accuracy(group)} for names, group in by_plugins.items()
    ]
    return scores


def _compute_accuracy(outcomes: list[_Outcome]) -> dict[str, Any]:
    rows = [outcome.accuracy for outcome in outcomes if outcome.accuracy]
    aspects = sorted({aspect for row in rows for aspect in row})
    return {
        "accuracy": {a: _compute_percentage([row[a] for row in rows if a in row]) for a in aspects},
        "all_met": _compute_percentage([min(row.values()) == 1 for row in rows]),
    }


def _compute_percentage(fractions: Sequence[float]) -> float | None:
    return 100 * fmean(fractions) if fractions else None


def compute_distinct_n(texts: Sequence[str], n: int) -> float:
    """Return the number of distinct word n-grams per 100 words."""
    word_lists = [split_normalized_words(text) for text in texts]
    ngrams = {tuple(words[i : i + n]) for words in word_lists for i in range(len(words) - n + 1)}
    return 100 * len(ngrams) / max(1, sum(map(len, word_lists)))


def _compute_accuracy_lost(sets: list[dict[str, Any]]) -> float | None:
    """Return the mean drop of an aspect's accuracy, from alone to combined with all others."""
    single = {row["aspects"][0]: row["accuracy"] for row in sets if len(row["aspects"]) == 1}
    combined = sets[-1]
    aspects = [aspect for aspect in combined["aspects"] if aspect in combined["accuracy"]]
    if len(combined["aspects"]) < 2 or not aspects:
        return None
    return fmean(single[aspect][aspect] - combined["accuracy"][aspect] for aspect in aspects)
