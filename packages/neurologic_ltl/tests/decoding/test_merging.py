"""Rows that join and leave a running batch get the tokens that they would get alone."""

import random

import pytest
import torch

from neurologic_ltl import ConstraintCompiler, ConstraintSpec, SearchConfig
from neurologic_ltl.decoding.engine.state import select_rows
from neurologic_ltl.decoding.sampling import Sampler, merge_samples

from ..random_formulas import build_random_conjunction

FORMULAS = [
    "",
    '"olive oil" & snowmobile & catalog & cat & !dog',
    'starts("The hen") & ends("by the snow") & words() >= 7',
    '!substring("e") & count(fox) == 2',
    "(dog & oak) | (cat & snow) | hen",
]


def build_sampler(compiler, formula, rng):
    config = SearchConfig(
        temperature=rng.choice([0, 0.7, 2]), top_p=rng.choice([0.5, 1]), seed=rng.randrange(100)
    )
    return Sampler(compiler.compile([ConstraintSpec(formula, rng.randint(20, 26))], config), config)


def is_done(sample):
    state = sample.constraint_state
    return state.is_finished | (state.remaining_tokens <= 0)


@pytest.mark.parametrize("seed", [0])
@torch.inference_mode()
def test_merged_rows_get_the_same_tokens(tokenizer, seed):
    rng = random.Random(seed)
    compiler = ConstraintCompiler(tokenizer)
    formulas = [*FORMULAS, *(build_random_conjunction(rng) for _ in range(5))]
    samplers = [build_sampler(compiler, formula, rng) for formula in rng.sample(formulas, 10)]
    samplers = [sampler for sampler in samplers if not sampler.constraints.errors[0]]
    logits = torch.randn(len(samplers), 26, len(tokenizer), generator=torch.manual_seed(seed))
    log_probs = (2 * logits).log_softmax(2)
    expected = [[] for _ in samplers]
    for index, sampler in enumerate(samplers):
        sample = sampler.create_state([0])
        while not is_done(sample):
            sample = sampler.advance(sample, log_probs[[index], len(expected[index])])
            expected[index] += sample.constraint_state.tokens.tolist()

    tokens = [[] for _ in samplers]
    waiting_indices = list(range(len(samplers)))
    indices = []
    parts = []
    while waiting_indices or indices:
        if waiting_indices and (not indices or rng.random() < 0.25):
            indices.append(waiting_indices.pop())
            parts.append((samplers[indices[-1]], samplers[indices[-1]].create_state([0])))
        sampler, sample = merge_samples(parts)
        sample = sampler.advance(sample, log_probs[indices, [len(tokens[i]) for i in indices]])
        for index, token in zip(indices, sample.constraint_state.tokens.tolist(), strict=True):
            tokens[index].append(token)
        rows = (~is_done(sample)).nonzero()[:, 0]
        indices = [indices[row] for row in rows]
        parts = [(sampler, select_rows(sample, rows))] if indices else []
    assert tokens == expected


def test_merge_key_separates_settings_that_apply_to_a_whole_step(tokenizer):
    compiler = ConstraintCompiler(tokenizer)

    def get_key(**settings):
        config = SearchConfig(**{"temperature": 1} | settings)
        return Sampler(compiler.compile([ConstraintSpec("fox", 9)], config), config).merge_key

    assert get_key() == get_key(temperature=0, top_p=0.5, seed=3)
    others = [{"steering": False}, {"stop": "."}, {"top_k": 3}, {"no_repeat_ngram_size": 0}]
    assert get_key() not in [get_key(**settings) for settings in others]
