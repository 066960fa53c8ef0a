"""Selects the training examples of a plugin, and the constraint texts of each example."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from promptgating.config import BASE, KEYWORDS, SOURCE, TENSE, VIA
from promptgating.data.examples import CONSTRAINT, Example, has_column
from promptgating.data.tense import TENSES, UNDECIDED, detect_tense, find_finite_verbs
from promptgating.data.tense_augmentation import convert_tense
from promptgating.plugins.keywords import find_keyword_candidates, sample_keywords
from promptgating.plugins.plugin import Plugin
from steertext_shared.errors import InputError


def get_constraint_sentence(examples: Sequence[Example]) -> str:
    """Return the one sentence in the authors' `label` file, or "" if there is no such file."""
    texts = sorted({example.get_label(CONSTRAINT) for example in examples})
    if len(texts) > 1:
        raise InputError(
            f"the examples have both {texts[0]!r} and {texts[1]!r}; give those of one value"
        )
    return texts[0] if texts else ""


def add_aspect_column(
    examples: list[Example], plugin: Plugin, counts: Counter[str]
) -> list[Example]:
    """Fill a missing `plugin.aspect` column from the authors' `label` file or the tense rules."""
    if has_column(examples, plugin.aspect):
        return examples
    if has_column(examples, CONSTRAINT):
        if plugin.value is not None:
            return examples
        parse_label = str.split if plugin.aspect == KEYWORDS else str
        return [
            example.with_column(plugin.aspect, parse_label(example.get_label(CONSTRAINT)))
            for example in examples
        ]
    if plugin.aspect != TENSE:
        return examples
    # A free-form plugin must learn to override the source's tense, so it gets all three tenses.
    # Of the plugins with a value, only the future has too few natural examples.
    target_tenses = TENSES if plugin.value is None else {"future"} & {plugin.value.lower()}
    converted = [
        replace(example, text=text)
        for example in examples
        for tense in target_tenses
        if (text := convert_tense(example.text, tense))
    ]
    counts["examples added by restating others"] += len(converted)
    label_fn = detect_tense if plugin.value is None else _detect_uniform_tense
    return [example.with_column(TENSE, label_fn(example.text)) for example in examples + converted]


def _detect_uniform_tense(text: str) -> str:
    tenses = {verb.tense for verb in find_finite_verbs(text)}
    return tenses.pop() if len(tenses) == 1 else UNDECIDED


def split_by_value(
    examples: list[Example], plugin: Plugin, counts: Counter[str]
) -> tuple[list[Example], list[Example]]:
    """Return the examples labelled `plugin.value`, and those with another label."""
    aspect = plugin.aspect
    if plugin.value is None:
        return examples, []
    if not has_column(examples, aspect):
        if aspect != BASE:
            _check_unlabelled(examples, plugin.value)
            counts[f"examples with no {aspect} column taken as {plugin.value}"] += len(examples)
        return examples, []
    groups: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        groups[example.get_label(aspect).casefold()].append(example)
    unlabelled = groups.pop("", []) + (groups.pop(UNDECIDED, []) if aspect == TENSE else [])
    counts[f"examples with no single {aspect} left out"] += len(unlabelled)
    if not (positives := groups.pop(plugin.value.casefold(), [])):
        labels = ", ".join(list(groups)[:10]) or "none"
        raise InputError(f"no example has the {aspect} {plugin.value!r}; they have {labels}")
    return positives, [example for group in groups.values() for example in group]


def _check_unlabelled(examples: list[Example], value: str) -> None:
    """Refuse a column that contains `value` or has a label column's name: --labels is missing."""
    for example in examples:
        for name, cell in example.columns.items():
            has_value = str(cell).strip().casefold() == value.casefold()
            if has_value or name in ("label", "labels", "class"):
                raise InputError(
                    f"the labels seem to be in the column {name!r}; give --labels {name}"
                )


def get_plugin_texts(example: Example, plugin: Plugin, rng: random.Random) -> list[str]:
    """Return the text or keywords that `example` has for a free-form `plugin`, or else []."""
    if plugin.value is not None:
        return []
    if plugin.aspect == KEYWORDS:
        return get_or_sample_keywords(example, rng)
    if not (label := example.get_label(plugin.aspect)):
        return []
    if plugin.choices and label.lower() not in plugin.choices:
        raise example.build_error(f"expected one of {', '.join(plugin.choices)}, not {label!r}")
    return [label.lower() if plugin.choices else label]


def get_or_sample_keywords(example: Example, rng: random.Random) -> list[str]:
    if KEYWORDS in example.columns:
        return example.get_keywords()
    return sample_keywords(find_keyword_candidates(example.text), rng)


def filter_complete_examples(
    examples: list[Example], plugins: Sequence[Plugin], counts: Counter[str]
) -> list[Example]:
    """Keep the examples that have a text for each free-form plugin. The new plugin is the last."""
    rng = random.Random(0)
    for plugin in (plugin for plugin in plugins if plugin.value is None):
        complete = [example for example in examples if get_plugin_texts(example, plugin, rng)]
        if not complete:
            advice = "give a --value, or name" if plugin is plugins[-1] else "name"
            flag = plugin.aspect if plugin.aspect in (SOURCE, VIA) else "labels"
            raise InputError(
                f"no example has its {plugin.aspect}; {advice} its column or file with --{flag}"
            )
        counts[f"examples with no {plugin.aspect} left out"] += len(examples) - len(complete)
        examples = complete
    return examples
