"""Repetition control in the logits processors, which share `RowBatch`."""

import pytest
import torch

from neurologic_ltl import NeuroLogicLogitsProcessor


def generate_text(tokenizer, script, formula="!fox", **settings):
    """Decode greedily from a model that prefers the tokens of `script`, and then a full stop."""
    tokens = tokenizer.encode(script)
    processor = NeuroLogicLogitsProcessor(tokenizer, formula, max_new_tokens=40, **settings)
    input_ids = torch.tensor([tokenizer.encode("\n")])
    for token in tokens:
        scores = torch.full((1, len(tokenizer)), -20.0)
        scores[0, [token, *tokenizer.encode(".")]] = torch.tensor([0.0, -5.0])
        input_ids = torch.cat([input_ids, processor(input_ids, scores).argmax(1)[None]], 1)
    return tokenizer.decode(input_ids[0, 1:])


@pytest.mark.parametrize(("steering", "expected"), [(True, " cat."), (False, " cat cat")])
def test_penalizes_a_repeated_word(tokenizer, steering, expected):
    assert generate_text(tokenizer, " cat cat", steering=steering) == expected


@pytest.mark.parametrize(
    ("settings", "is_blocked"), [({}, True), ({"no_repeat_ngram_size": 0}, False)]
)
def test_blocks_a_repeated_8_gram(tokenizer, settings, is_blocked):
    text = generate_text(tokenizer, "01234567" * 2, **settings)
    assert text == "012345670123456" + "7."[is_blocked]


def test_a_required_phrase_may_repeat(tokenizer):
    script = " cat sat cat"
    assert generate_text(tokenizer, script, "count(cat) == 2", no_repeat_ngram_size=1) == script
