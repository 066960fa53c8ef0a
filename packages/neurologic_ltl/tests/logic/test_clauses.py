"""`satisfies` and `find_matches` against the reference implementation."""

import random

import pytest

from neurologic_ltl import parse, satisfies
from neurologic_ltl.logic.formula import LENGTH_UNITS, Phrase
from neurologic_ltl.logic.matching import find_matches

from ..random_formulas import (
    KINDS,
    PHRASES,
    build_random_formula,
    build_random_rules,
    build_random_text,
    build_temporal_formula,
)
from ..reference import evaluate_formula, find_spans, list_phrases, measure_lengths


@pytest.mark.parametrize("seed", range(4))
def test_satisfies_matches_reference(seed):
    rng = random.Random(seed)
    verdicts = []
    for index in range(40):
        build_formula = build_random_formula if index % 4 else build_temporal_formula
        formula = build_formula(rng, PHRASES, 2 if index % 4 else 3)
        assert parse(str(formula)) == formula
        rules = build_random_rules(rng)
        for _ in range(12):
            text = build_random_text(rng, list_phrases(formula))
            verdicts.append(evaluate_formula(formula, text, **rules))
            assert satisfies(text, formula, **rules) == verdicts[-1], (str(formula), text, rules)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9


@pytest.mark.parametrize("seed", range(2))
def test_find_matches_matches_reference(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        phrase = Phrase(rng.choice(PHRASES), rng.choice(KINDS))
        case_sensitive = rng.random() < 0.3
        text = build_random_text(rng, [phrase])
        matches = find_matches([phrase], text, case_sensitive=case_sensitive)
        expected = find_spans(phrase, text, case_sensitive)
        assert [(match.start, match.end) for match in matches] == expected, (phrase, text)


@pytest.mark.parametrize("seed", range(2))
def test_lengths_match_reference(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = build_random_text(rng) + build_random_text(rng)
        lengths = measure_lengths(text)
        assert satisfies(text, " & ".join(f"{u}() == {lengths[u]}" for u in LENGTH_UNITS)), text
