"""Properties of the compiled constraints that do not depend on a search's result."""

import gc
import weakref

import pytest
import torch

from neurologic_ltl import (
    ConstraintCompiler,
    ConstraintSpec,
    InputError,
    NeuroLogic,
    SearchConfig,
    satisfies,
)
from neurologic_ltl.logic.formula import Phrase
from neurologic_ltl.logic.segments import list_phrase_forms
from tiny_models import build_tiny_model, build_tiny_tokenizer


def test_a_deleted_compiler_frees_its_tables(tokenizer):
    constraints = ConstraintCompiler(tokenizer).compile([ConstraintSpec('"olive oil"', 20)])
    reference = weakref.ref(constraints.tables.tokens)
    del constraints
    gc.collect()
    assert reference() is None


def test_the_mask_checks_a_whole_token_that_runs_past_a_stop_string(tokenizer):
    compiler = ConstraintCompiler(tokenizer)
    constraints = compiler.compile([ConstraintSpec("!cat", 5)], SearchConfig(stop=" "))
    tokens = torch.tensor([tokenizer.encode(" cat", add_special_tokens=False)])
    assert constraints.compute_mask(constraints.initial_state, tokens).tolist() == [[False]]


def test_a_bias_needs_an_end_token(tokenizer):
    constraints = ConstraintCompiler(tokenizer, end_tokens=[]).compile([ConstraintSpec("a", 5)])
    with pytest.raises(InputError, match="no end token"):
        constraints.compute_bias(constraints.initial_state, torch.zeros(1, len(tokenizer)))


def test_a_result_does_not_depend_on_a_restrictive_row_in_its_batch(decoder):
    formula = "cat & dog & words() <= 4"
    batches = (
        decoder.generate(["The"] * 2, constraints=[formula, other], max_new_tokens=12)
        for other in ("cat", '!substring(",")')
    )
    assert len({results[0].text for results in batches}) == 1


def test_a_small_top_k_does_not_end_a_text(decoder):
    settings = {"temperature": 1.0, "top_k": 1, "max_new_tokens": 4, "steering": False}
    first_token = decoder.generate("The ", **settings).tokens[0]
    piece = decoder.vocabulary.decode([first_token])
    assert decoder.generate("The ", f'!substring("{piece}")', **settings).text


def test_a_token_that_the_model_lacks_is_not_generated():
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model("gpt2", len(tokenizer))
    tokenizer.add_tokens(["garlic"])
    result = NeuroLogic.from_model(model, tokenizer).generate("The", "garlic", beam_size=2)
    assert satisfies(result.text, "garlic")


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [("words() >= 2", ["New York", "Los Angeles"]), ("prefix(un) & !un", ["under", "the"])],
)
def test_a_plan_can_use_the_entries_of_an_allow_list(decoder, constraint, allowed):
    result = decoder.generate("The", constraint, allowed=allowed, beam_size=2, max_new_tokens=24)
    assert satisfies(result.text, constraint, allowed=allowed)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("U.S.", False), ("Apple Inc.", False), ("P.S.", True), ("My answer is no.", True)],
)
def test_only_a_sentence_or_a_marker_needs_an_opening(text, expected):
    forms = list_phrase_forms(Phrase(text), case_sensitive=False)
    assert all(form.needs_opening for form in forms) == expected


def test_a_url_scheme_is_not_an_address():
    assert not satisfies("see https://example.org", '!"https://"')
