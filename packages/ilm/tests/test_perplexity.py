import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from ilm import Example, Infiller, InputError, MaskConfig, Span, evaluate
from ilm.config import Granularity, Task
from ilm.decoding.proposers.trained import TrainedProposer
from ilm.evaluation.paper_results import ModelType, get_paper_perplexities
from ilm.modeling.layout import Markers, Role
from tiny_models import build_tiny_tokenizer

EXAMPLE = Example("The cat and the dog", (Span(4, 3, "word"), Span(16, 3, "ngram")))
DOCUMENTS = ["Title\nThe cat sat. A “hen” saw it.", "Other\nStir the oil. Then boil and serve."]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_perplexity_is_pooled_over_masked_tokens(build_infiller, device):
    infiller = build_infiller(device=device)
    examples = [EXAMPLE, Example("A “hen” sat.", (Span(2, 5, "ngram"),)), Example("a", ())]
    losses = {role: [] for role in Role}
    for tokens, roles in map(infiller.layout.encode_example, examples):
        with torch.inference_mode():
            logits = infiller.model.module(torch.tensor([tokens], device=device)).logits[0]
        for log_probs, token, role in zip(
            logits.log_softmax(-1), tokens[1:], roles[1:], strict=False
        ):
            losses[role].append(-log_probs[token].item())
    scores = evaluate(infiller, examples, context=True, batch_size=2)
    parts = losses[Role.MASKED], losses[Role.MASKED] + losses[Role.SPAN_END], losses[Role.CONTEXT]
    expected = [math.exp(sum(part) / len(part)) for part in parts]
    assert [scores.perplexity, scores.with_end, scores.context] == pytest.approx(expected, rel=1e-3)
    other = evaluate(infiller, examples, per_token_of=build_tiny_tokenizer(byte_level=False))
    assert other.tokens * math.log(other.perplexity) == pytest.approx(sum(parts[0]), rel=1e-3)


@pytest.mark.parametrize("granularity", get_args(Granularity))
def test_all_tasks_score_the_same_tokens(build_infiller, granularity):
    masking = MaskConfig(probability=0.2 if granularity == "mixture" else None, keep_lines=1)
    models = (build_infiller(task=task) for task in get_args(Task))
    results = [evaluate(model, DOCUMENTS, granularity, masking=masking) for model in models]
    assert len({(scores.tokens, scores.count) for scores in results}) == 1


def test_keep_lines_applies_to_first_piece_only(build_infiller):
    infiller = build_infiller(n_positions=128)
    text = "Title\n" + "The cat sat. " * 60
    scores = evaluate(infiller, [text, ""], "sentence", masking=MaskConfig(keep_lines=1))
    assert scores.count > 3
    assert scores.notes == {"long documents split": 1}


@pytest.mark.parametrize("types", [["word"], ["sentence_terminal", "other"]])
def test_mixture_uses_blank_types_of_model(infiller, tokenizer, types):
    record = replace(infiller.record, markers=Markers.for_cued_layout(tokenizer, types))
    restricted_infiller = Infiller(TrainedProposer(infiller.model, record))
    assert evaluate(restricted_infiller, [text * 9 for text in DOCUMENTS]).tokens > 0


def test_examples_are_validated(infiller):
    unsorted = EXAMPLE._replace(spans=EXAMPLE.spans[::-1])
    assert evaluate(infiller, [unsorted]) == evaluate(infiller, [EXAMPLE])
    for invalid, message in (("one text", "a list"), ([EXAMPLE._replace(text="a")], "outside")):
        with pytest.raises(InputError, match=message):
            evaluate(infiller, invalid)


@pytest.mark.parametrize("scale", [float("nan"), 1e6])
def test_overflow_raises_error_naming_precision(build_infiller, scale):
    infiller = build_infiller()
    infiller.model.module.lm_head.register_forward_hook(lambda _, __, logits: logits * scale)
    with pytest.raises(InputError, match="--precision"):
        evaluate(infiller, [EXAMPLE])


def test_paper_perplexities_are_parsed():
    assert get_paper_perplexities("stories", "ilm")["sentence"] == 15.6
    assert get_paper_perplexities("abstracts", "lmrevscratch")["ngram"] == 89.1
    assert all(len(get_paper_perplexities("lyrics", name)) == 6 for name in get_args(ModelType))
