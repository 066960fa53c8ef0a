"""Source encoding: answer markers and truncation."""

import random

import pytest

from xnlg import Request
from xnlg.data.sources import encode_source
from xnlg.modeling.serialization import ModelBundle
from xnlg.text.languages import Direction

ENGLISH = Direction("en", "en")


@pytest.mark.parametrize("highlight", [True, False])
def test_a_long_passage_is_truncated_around_its_answer(random_models, highlight):
    codec = ModelBundle.load(random_models["questions"]).codec
    rng = random.Random(0)
    codec.config.reading["highlight"] = highlight
    (fox,), (cat,) = codec.encode(["fox", "cat"], "en")
    for _ in range(50):
        before = "cat " * rng.randrange(9)
        after = " cat" * rng.randrange(9)
        tokens, is_truncated, _ = encode_source(
            codec, Request(f"{before}fox{after}", "fox"), ENGLISH
        )
        length = 1 + (before + after).count("cat")
        assert tokens[-4:] == [codec.eos_id, codec.eos_id, fox, codec.eos_id]
        assert is_truncated == (length > 6)
        answer_token = codec.mask_id if highlight else fox
        assert sorted(tokens[1:-4]) == sorted([answer_token] + [cat] * (min(6, length) - 1))


def test_the_mask_token_replaces_the_whole_word_answer(random_models):
    codec = ModelBundle.load(random_models["questions"]).codec
    codec.config.reading["max_source"] = 64
    text = "In 2012 the club had 12 members."
    tokens = encode_source(codec, Request(text, "12"), ENGLISH).token_ids
    assert codec.decode(tokens[: tokens.index(codec.mask_id)], "en") == "In 2012 the club had"
