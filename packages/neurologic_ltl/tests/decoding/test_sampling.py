import pytest
import torch

from neurologic_ltl import ConstraintCompiler, ConstraintSpec, SearchConfig
from neurologic_ltl.decoding.sampling import Sampler

from ..small_vocabularies import build_tokenizer

FORMULAS = ["fox & hen", "G(dog -> X saw) & dog", "count(cat) == 2 & words() <= 4", ""]
SETTINGS = {"temperature": 1.5, "max_new_tokens": 6}
PIECES = [b" a", b" b", b" c", b" d", b" e", b"."]
PROBABILITIES = torch.tensor([0, 0, 0.04, 0.3, 0.25, 0.2, 0.11, 0.07, 0.03])
"""Those of the three special tokens, of which the last is the end token, and then of `PIECES`."""
SAMPLE_COUNT = 4000


def sample_texts(decoder, prompts, formulas, **settings):
    results = decoder.generate(prompts, constraints=formulas, **SETTINGS | settings)
    return [result.text for result in results]


def test_a_sample_is_independent_of_its_batch(decoder):
    prompts = ["The cat" + " and a dog" * (row % 3) for row in range(len(FORMULAS))]
    expected = sample_texts(decoder, prompts, FORMULAS, batch_size=1)
    assert sample_texts(decoder, prompts, FORMULAS, batch_size=4) == expected
    assert sample_texts(decoder, prompts, [FORMULAS[0], "oak", "", "oak"])[0] == expected[0]


def test_a_sample_depends_on_seed_row_index_and_number(decoder):
    results = [
        result
        for seed in (0, 1)
        for result in decoder.generate(["The"] * 2, "fox", seed=seed, num=2, **SETTINGS)
    ]
    assert len({output.text for r in results for output in (r, *r.alternatives)}) == 8
    assert sample_texts(decoder, ["The"], ["fox"], seed=1) == [results[2].text]


@pytest.mark.parametrize(
    ("constraint", "settings", "expected_tokens"),
    [
        ("", {"temperature": 1}, [2, 3, 4, 5, 6, 7, 8]),
        ("!b & c", {"temperature": 1}, [3, 5, 6, 7, 8]),
        ("!b & c", {"temperature": 0.5}, [3, 5, 6, 7, 8]),
        ("!b", {"temperature": 3}, [2, 3, 5, 6, 7, 8]),
        ("!a", {"temperature": 0}, [4]),
        ("e", {"temperature": 2, "top_k": 3}, [3, 4, 5]),
        ("e", {"temperature": 1, "top_p": 0.5}, [3, 4]),
        # `top_k` and `top_p` apply before the mask, and their other tokens are a last resort.
        ("!b", {"temperature": 1, "top_k": 3}, [3, 5]),
        ("!b", {"temperature": 1, "top_p": 0.7}, [3, 5]),
        ("!a & !b", {"temperature": 1, "top_p": 0.5}, [2, 5, 6, 7, 8]),
    ],
)
def test_frequencies_match_the_softmax_of_the_valid_tokens(constraint, settings, expected_tokens):
    config = SearchConfig(steering=False, num=1000, **settings)
    specs = [ConstraintSpec(constraint, 9)]
    sampler = Sampler(ConstraintCompiler(build_tokenizer(PIECES)).compile(specs, config), config)
    state = sampler.create_state([0])
    tokens = []
    for _ in range(SAMPLE_COUNT // 1000):
        next_state = sampler.advance(state, PROBABILITIES.log().repeat(1000, 1))
        tokens.append(next_state.constraint_state.tokens)
        state = state._replace(seeds=next_state.seeds)
    frequencies = torch.cat(tokens).bincount(minlength=len(PROBABILITIES)) / SAMPLE_COUNT
    logits = PROBABILITIES[expected_tokens].log() / (config.temperature or 1)
    assert frequencies.nonzero().flatten().tolist() == expected_tokens
    # The tolerance is almost four standard deviations.
    torch.testing.assert_close(frequencies[expected_tokens], logits.softmax(0), atol=0.03, rtol=0)
