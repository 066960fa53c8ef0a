"""The planners and the search against brute force, and the guarantee under random settings."""

import itertools
import random

import pytest
import torch

from neurologic_ltl import ConstraintCompiler, ConstraintSpec, NeuroLogic, SearchConfig
from neurologic_ltl.logic.formula import Operation
from tiny_models import build_tiny_model

from .random_formulas import (
    build_random_conjunction,
    build_random_formula,
    build_random_rules,
    build_temporal_formula,
)
from .reference import evaluate_formula
from .small_vocabularies import END_TOKEN, FIRST_TOKEN, build_tokenizer

SMALL_PIECES = [b" a", b" b", b" c", b" x", b","]
SMALL_PHRASES = ["a", "b", "c", "a b", "b c", "b a b", "a, c"]
MAX_LENGTH = 4


@pytest.fixture(scope="module")
def small_decoder():
    """Eight tokens, so that every text can be enumerated."""
    tokenizer = build_tokenizer(SMALL_PIECES)
    return NeuroLogic.from_model(build_tiny_model("gpt2", len(tokenizer)), tokenizer)


@pytest.fixture(scope="module")
def all_texts(small_decoder):
    """Each text after " a", shortest first, as its length, its score and itself."""
    texts = []
    for length in range(MAX_LENGTH + 1):
        tokens = range(FIRST_TOKEN, FIRST_TOKEN + len(SMALL_PIECES))
        rows = [
            [FIRST_TOKEN, *row, END_TOKEN][: MAX_LENGTH + 1]
            for row in itertools.product(tokens, repeat=length)
        ]
        ids = torch.tensor(rows)
        with torch.inference_mode():
            log_probs = small_decoder.language_model.module(ids).logits.log_softmax(-1)
        scores = log_probs[:, :-1].gather(2, ids[:, 1:, None]).mean((1, 2)).tolist()
        texts += [
            (length, score, small_decoder.vocabulary.decode(row[1:]))
            for row, score in zip(rows, scores, strict=True)
        ]
    return texts


def build_small_formula(rng):
    kind = rng.randrange(4)
    if kind == 0:
        parts = (build_temporal_formula(rng, SMALL_PHRASES, 2) for _ in range(3))
        return Operation("&", tuple(parts))
    return (build_random_conjunction if kind == 1 else build_random_formula)(rng, SMALL_PHRASES)


@pytest.mark.parametrize("seed", range(3))
def test_wide_beam_is_optimal_and_greedy_search_satisfies_formula(small_decoder, all_texts, seed):
    rng = random.Random(seed)
    formulas = [build_small_formula(rng) for _ in range(12)]
    options = {"constraints": formulas, "max_new_tokens": MAX_LENGTH, "no_repeat_ngram_size": 0}
    options |= build_random_rules(rng, SMALL_PHRASES) if seed % 3 == 2 else {}
    rules = {key: options[key] for key in ("case_sensitive", "banned", "allowed") if key in options}
    prompts = [" a"] * len(formulas)
    results = small_decoder.generate(
        prompts, beam_size=1000, steering=False, batch_size=len(prompts), **options
    )
    greedy_results = small_decoder.generate(prompts, beam_size=1, **options)
    # A text that has its end token is preferred to one that the budget truncates.
    ranking = sorted(all_texts, key=lambda entry: (entry[0] == MAX_LENGTH, -entry[1]))
    for formula, result, greedy_result in zip(formulas, results, greedy_results, strict=True):
        best = next((e for e in ranking if evaluate_formula(formula, e[2], **rules)), None)
        if best is None:
            assert result.error.startswith(("contradictory", "no plan fits")), str(formula)
        else:
            expected = best[2], pytest.approx(best[1], abs=1e-4)
            assert (result.text, result.score) == expected, (str(formula), rules, result.error)
            assert greedy_result.satisfied
            assert evaluate_formula(formula, greedy_result.text, **rules), str(formula)


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_is_found_exactly_when_one_fits(small_decoder, all_texts, seed):
    rng = random.Random(seed)
    rules = build_random_rules(rng, SMALL_PHRASES) if seed % 3 == 2 else {}
    specs = []
    shortest_lengths = []
    for _ in range(30):
        formula = build_small_formula(rng)
        lengths = (n for n, _, text in all_texts if evaluate_formula(formula, text, **rules))
        shortest = next(lengths, MAX_LENGTH + 1)
        for budget in range(max(0, shortest - 1), min(shortest, MAX_LENGTH) + 1):
            specs.append(ConstraintSpec(formula, budget, " a"))
            shortest_lengths.append(shortest)
    constraints = ConstraintCompiler(small_decoder.vocabulary).compile(specs, SearchConfig(**rules))
    state = constraints.initial_state
    columns = []
    for _ in range(MAX_LENGTH):
        state = constraints.advance(state, constraints.get_fallback_tokens(state))
        columns.append(state.tokens)
    plans = torch.stack(columns, 1).tolist()
    for spec, shortest, error, plan in zip(
        specs, shortest_lengths, constraints.errors, plans, strict=True
    ):
        message = str(spec.constraint), spec.max_new_tokens, rules, error
        assert bool(error) == (spec.max_new_tokens < shortest), message
        if error:
            assert shortest > MAX_LENGTH or error.startswith("no plan fits"), message
        else:
            text = small_decoder.vocabulary.decode(plan[: spec.max_new_tokens])
            assert evaluate_formula(spec.constraint, text, **rules), message


def build_beam_settings(rng):
    beam_size = rng.choice([1, 2, 5])
    return {
        "beam_size": beam_size,
        "num": rng.randint(1, beam_size),
        "prune_factor": rng.choice([None, 1, 20]),
        "tolerance": rng.choice([None, 0, 2]),
        "grouping": rng.random() < 0.7,
        "lookahead": rng.choice([0, 0, 2]),
        "early_stop": rng.choice([0, 0, 2]),
    }


def build_sampling_settings(rng):
    return {
        "temperature": rng.choice([0, 0.7, 5]),
        "num": rng.randint(1, 2),
        "top_k": rng.choice([1, 5, 20]),
        "top_p": rng.choice([0, 0.5, 1]),
        "seed": rng.randrange(100),
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("build_settings", [build_beam_settings, build_sampling_settings])
def test_the_guarantee_holds_under_any_settings(decoder, build_settings, seed):
    rng = random.Random(f"{build_settings.__name__}{seed}")
    formulas = [
        rng.choice([build_random_formula, build_random_conjunction])(rng) for _ in range(16)
    ]
    budget = rng.choice([3, 8, 16])
    rules = build_random_rules(rng)
    config = SearchConfig(
        max_new_tokens=budget,
        min_new_tokens=rng.choice([0, budget]),
        include_prompt=rng.random() < 0.3,
        stop=rng.choice([(), ("a", " "), ("!",)]),
        ban=rng.choice([(), ("b",), (" ", "é")]),
        no_repeat_ngram_size=rng.choice([0, 1, 2]),
        steering=rng.random() < 0.8,
        **rules,
        **build_settings(rng),
    )
    prompts = ["c a"] * len(formulas)
    results = decoder.generate(
        prompts, constraints=formulas, config=config, batch_size=len(prompts)
    )
    for formula, result in zip(formulas, results, strict=True):
        assert result.satisfied != bool(result.error)
        outputs = [output for output in (result, *result.alternatives) if output.satisfied]
        if config.temperature is None:
            assert len({output.text for output in outputs}) == len(outputs)
        for output in outputs:
            text = "c a" * config.include_prompt + output.text
            assert len(output.tokens) <= budget
            assert decoder.vocabulary.decode_bytes(output.tokens).decode() == output.text
            assert evaluate_formula(formula, text, **rules), (str(formula), text, config)
    assert any(result.satisfied for result in results)
