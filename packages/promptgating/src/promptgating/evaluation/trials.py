"""The requests of an evaluation: every subset of the aspects, with balanced values."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, cycle, product
from math import ceil, prod
from typing import NamedTuple

from promptgating.config import KEYWORDS, SOURCE, TENSE, GenerateConfig, TranslateConfig
from promptgating.data.example_selection import get_or_sample_keywords
from promptgating.data.examples import Example, has_column
from promptgating.data.tense import TENSES, detect_tense, tag_words
from promptgating.plugins.keywords import find_keyword_candidates, sample_keywords
from promptgating.plugins.plugin import Plugin, get_base_identities
from promptgating.types import Request
from steertext_shared.errors import InputError

# The openings of the paper's evaluation.
OPENINGS = (
    "Once upon a time", "The book", "The chicken", "The city", "The country", "The lake",
    "The movie", "The painting", "The weather", "The food", "While this is happening", "The pizza",
    "The potato", "The president of the country", "The year is 1910.",
)  # fmt: skip

DEFAULT_SAMPLE_COUNT = 375
_MAX_CONDITION_COUNT = 100_000


class Trial(NamedTuple):
    aspects: tuple[str, ...]
    """The aspects whose plugins are in `request`."""
    request: Request
    expected_values: dict[str, str]
    """By aspect, the value that the result is checked for."""
    keywords: Sequence[str]
    reference: str | None = None


def group_by_aspect(plugins: Sequence[Plugin]) -> dict[str, list[Plugin]]:
    """Exclude bases and source plugins, which are in every request."""
    base_identities = get_base_identities(plugins)
    groups: dict[str, list[Plugin]] = {}
    for plugin in sorted(plugins, key=lambda plugin: (plugin.aspect, plugin.name)):
        if plugin.identity not in base_identities and plugin.aspect != SOURCE:
            groups.setdefault(plugin.aspect, []).append(plugin)
    return groups


def _generate_subsets(aspects: Sequence[str], min_size: int) -> Iterator[tuple[str, ...]]:
    for size in range(min_size, len(aspects) + 1):
        yield from combinations(aspects, size)


def build_generation_trials(
    plugins: Sequence[Plugin],
    examples: Sequence[Example],
    openings: Sequence[str],
    sample_count: int,
    config: GenerateConfig,
) -> list[Trial]:
    """Each aspect set gets at least `sample_count` trials, balanced over values and openings."""
    groups = group_by_aspect(plugins)
    rng = random.Random(config.seed)
    if prod(len(group) + 1 for group in groups.values()) * len(openings) > _MAX_CONDITION_COUNT:
        raise InputError(
            f"there are over {_MAX_CONDITION_COUNT} combinations and openings; name fewer plugins"
        )
    free_form_aspects = {p.aspect for group in groups.values() for p in group if p.value is None}
    text_pools = {a: _collect_texts(a, examples, rng) for a in sorted(free_form_aspects)}
    trials = []
    for aspects in _generate_subsets(list(groups), 1):
        conditions = list(product(product(*(groups[aspect] for aspect in aspects)), openings))
        text_cycles = {aspect: cycle(pool) for aspect, pool in text_pools.items()}
        for combination, opening in conditions:
            for _ in range(ceil(sample_count / len(conditions))):
                texts = {
                    p.aspect: next(text_cycles[p.aspect]) for p in combination if p.value is None
                }
                keywords = texts.pop(KEYWORDS, [])
                constraints = {aspect: text for aspect, (text,) in texts.items()}
                expected = {p.aspect: p.value for p in combination if p.value}
                expected |= {TENSE: constraints[TENSE]} if TENSE in constraints else {}
                request = Request(
                    opening, combination, keywords, constraints, replace(config, num=1)
                )
                trials.append(Trial(aspects, request, expected, keywords))
    return trials


def _collect_texts(aspect: str, examples: Sequence[Example], rng: random.Random) -> list[list[str]]:
    """Without a keywords column, sample nouns, which reveal little about sentiment or tense."""
    if aspect != KEYWORDS:
        pool = [[label] for example in examples if (label := example.get_label(aspect))]
    elif has_column(examples, KEYWORDS):
        pool = [example.get_keywords() for example in examples]
    else:
        pool = [sample_keywords(_find_nouns(example.text), rng) for example in examples]
    if not (pool := [texts for texts in pool if texts]):
        raise InputError(
            f"the {aspect} plugin needs texts to be tested with; give examples with --input"
        )
    rng.shuffle(pool)
    return pool


def _find_nouns(text: str) -> list[str]:
    nouns = {word.text for word in tag_words(text) if word.tag in ("NN", "NNS")}
    return [
        word for word in find_keyword_candidates(text) if word.lower() in nouns and word.isalpha()
    ]


def build_translation_trials(
    plugins: Sequence[Plugin], examples: Sequence[Example], config: TranslateConfig, seed: int
) -> list[Trial]:
    """The constraints come from the references. Each result is checked for all of them."""
    groups = group_by_aspect(plugins)
    rng = random.Random(seed)
    source_plugins = [plugin for plugin in plugins if plugin.aspect == SOURCE]
    tense_plugins = [plugin for plugin in groups.get(TENSE, ()) if plugin.value is None]
    trials = []
    for example in examples:
        if not (source := example.get_label(SOURCE)):
            raise example.build_error(
                "this example has no source; name its column or file with --source"
            )
        keywords = get_or_sample_keywords(example, rng)
        tense = example.get_label(TENSE).lower() or detect_tense(example.text)
        texts = {a: example.get_label(a) for a in groups if a != KEYWORDS} | {TENSE: tense}
        expected = {TENSE: tense} if tense in TENSES else {}
        defaults = Request(source, source_plugins, config=replace(config, num=1))
        for aspects in _generate_subsets(list(groups), 0):
            for combination in product(*(groups[aspect] for aspect in aspects)):
                # A reference may have no keyword candidates.
                active_plugins = [p for p in combination if keywords or p.aspect != KEYWORDS]
                constraints = {
                    p.aspect: texts[p.aspect]
                    for p in active_plugins
                    if not p.value and p.aspect != KEYWORDS
                }
                if missing := [aspect for aspect, text in constraints.items() if not text]:
                    raise example.build_error(
                        f"this example has no {missing[0]}; give it, or remove that plugin"
                    )
                row = Request(
                    source, active_plugins, keywords if KEYWORDS in aspects else [], constraints
                )
                values = expected | {p.aspect: p.value for p in combination if p.value}
                trials.append(
                    Trial(aspects, defaults.merge_row(row), values, keywords, example.text)
                )
        if expected and tense_plugins:
            other_tense = {TENSE: rng.choice([other for other in TENSES if other != tense])}
            request = defaults.merge_row(Request(source, tense_plugins[:1], (), other_tense))
            trials.append(Trial(("another tense",), request, other_tense, (), example.text))
    return sorted(trials, key=lambda trial: (len(trial.aspects), trial.aspects))
