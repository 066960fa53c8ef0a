import itertools
import random
from functools import partial

import pytest
import torch
from transformers import SequenceBiasLogitsProcessor

from lewis.decoding.slot_search import SlotBeam
from lewis.edits.operations import (
    split_template,
)
from lewis.edits.words import (
    MASK,
)
from lewis.modeling.tokenization import Seq2SeqInput, encode_prompts
from steertext_shared.decoding.beam_search import select_next_tokens
from steertext_shared.decoding.processors import Processors
from steertext_shared.decoding.search import run_search
from tiny_models import build_tiny_model


def test_rewrites_contain_the_words_of_their_template(editor):
    rng = random.Random(0)
    vocabulary = [MASK, MASK, "the", "zebra", "好", "."]
    templates = [tuple(rng.choices(vocabulary, k=rng.randint(1, 6))) for _ in range(40)]
    beams = editor.generator.generate([Seq2SeqInput(template) for template in templates], 4)
    assert sum(map(len, beams)) > 40
    for template, beam in zip(templates, beams, strict=True):
        segments = split_template(template)
        for words in beam:
            assert words[: len(segments[0])] == segments[0]
            assert words[len(words) - len(segments[-1]) :] == segments[-1]
            remaining = iter(words)
            assert all(word in remaining for segment in segments for word in segment)


def test_a_wide_slot_search_equals_brute_force(editor, tokenizer):
    allowed_ids = [300, 301, 302]
    segments = [(310, 311), (312,), (313, 2)]
    (prompt,) = encode_prompts(tokenizer, [Seq2SeqInput(("the", MASK, "tea", MASK, "."))])
    reference_model = build_tiny_model("bart", len(tokenizer))

    def score_fills(first, second):
        tokens = [2, 1, *segments[0], *first, *segments[1], *second, segments[2][0]]
        output = reference_model(
            torch.tensor([prompt]), decoder_input_ids=torch.tensor([tokens[:-1]])
        )
        return output.logits[0].log_softmax(-1)[range(1, len(tokens) - 1), tokens[2:]].sum().item()

    fills = [fill for size in range(3) for fill in itertools.product(allowed_ids, repeat=size)]
    scored = [(score_fills(a, b), (a, b)) for a in fills for b in fills if len(a) + len(b) <= 2]
    beam = SlotBeam(
        segments,
        segments[1],
        beam_size=len(tokenizer),
        token_budget=2,
        word_start_ids=allowed_ids,
        banned_ids=set(range(len(tokenizer))) - set(allowed_ids),
    )
    with torch.inference_mode():
        state = editor.generator.language_model.prefill([prompt])
        run_search(state, partial(select_next_tokens, [beam]))
    scores, results = zip(*beam.get_results(), strict=True)
    expected_scores, expected = zip(*sorted(scored, reverse=True)[: len(results)], strict=True)
    assert len(expected) > 3
    assert results == expected
    assert scores == pytest.approx(expected_scores, abs=1e-3)


def test_a_logits_processor_scores_fills_and_template_tokens(editor, tokenizer):
    def generate_rewrites(*functions):
        templates = [("the", MASK, "."), ("our", MASK, "tea", MASK)]
        processors = Processors(functions, tokenizer, len(templates))
        return editor.generator.generate(list(map(Seq2SeqInput, templates)), 4, None, processors)

    expected = generate_rewrites()
    assert generate_rewrites(lambda _, scores: scores) == expected
    biases = {
        editor.generator.encode("the soup"): 20.0,
        editor.generator.encode(" tea"): -torch.inf,
    }
    first, second = generate_rewrites(SequenceBiasLogitsProcessor(biases))
    assert first[0] == ("the", "soup", ".") != expected[0][0]
    assert expected[1] and not second
