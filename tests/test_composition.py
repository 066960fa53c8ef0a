"""NeuroLogic's guarantee on the other four packages, through `logits_processor=`."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, SuppressTokensLogitsProcessor

import ilm
import lewis
import promptgating
import xnlg
from neurologic_ltl import NeuroLogicLogitsProcessor, UnsatisfiableError, satisfies
from promptgating.modeling.backbone import get_backbone_fingerprint
from steertext_shared.errors import InputError
from tiny_models import build_tiny_model, build_tiny_tokenizer
from xnlg.modeling.serialization import ModelBundle

MAX_NEW_TOKENS = 16
TEXTS = ["the cat was good now", "a hen", "one fox is", "a hen", "dog"]
"""Unsorted by length, with a duplicate."""
FORMULAS = [
    "fox before hen & !cat",
    "count(dog) == 2",
    'ends("the cat") & !substring(",")',
    "words() == 3 & (hen | oak)",
    'exact("Zoo")',
]


def list_results(result):
    return [result, *result.alternatives]


@pytest.fixture(scope="module")
def gating_generator(tmp_path_factory):
    """A random BART with a random plugin for each verb."""
    directory = tmp_path_factory.mktemp("bart")
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(directory)
    build_tiny_model("bart", len(tokenizer)).save_pretrained(directory)
    fingerprint = get_backbone_fingerprint(AutoModelForSeq2SeqLM.from_pretrained(directory))
    rng = np.random.default_rng(0)
    shapes = {"prompt": (3, 32), "segment": (32,), "offsets": (3, 2, 32), "gates": (3, 2, 32)}
    plugins = [
        promptgating.Plugin(
            name=aspect,
            aspect=aspect,
            value=value,
            text=value or "{}",
            backbone=str(directory),
            fingerprint=fingerprint,
            start=["</s>", "<s>"],
            weights={key: rng.random(shape).astype(np.float16) for key, shape in shapes.items()},
        )
        for aspect, value in (("mood", "glad"), ("source", None))
    ]
    return promptgating.Generator.from_pretrained(library=plugins, device="cpu")


@pytest.fixture(scope="module")
def xnlg_generator(tiny_assets):
    """A random translation model, whose scores depend on the source."""
    bundle = ModelBundle.load(tiny_assets / "xnlg")
    torch.manual_seed(0)
    for weight in bundle.model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.3)
    bundle.model.config.task = "translation"
    return xnlg.Generator.from_shared_model(bundle)


@pytest.fixture(params=["gating sampling", "gating beam search", "xnlg greedy", "xnlg beam search"])
def method(request):
    """A tokenizer, and a function that returns each input's generated texts."""
    is_xnlg = request.param.startswith("xnlg")
    generator = request.getfixturevalue("xnlg_generator" if is_xnlg else "gating_generator")
    verb, settings = {
        "gating sampling": ("generate", {"plugins": "mood", "num": 2}),
        "gating beam search": ("translate", {"beam_size": 3, "num": 2}),
        "xnlg greedy": ("generate", {"direction": "en-fr", "beam_size": 1}),
        "xnlg beam search": ("generate", {"direction": "en-fr", "beam_size": 3, "num": 2}),
    }[request.param]

    def generate_texts(inputs, *processors, max_new_tokens=MAX_NEW_TOKENS, **options):
        results = getattr(generator, verb)(
            inputs, logits_processor=processors, max_new_tokens=max_new_tokens, **settings | options
        )
        return [
            [item.text.removeprefix(getattr(item, "opening", "")) for item in list_results(result)]
            for result in ([results] if isinstance(inputs, str) else results)
        ]

    return generator.tokenizer, generate_texts


def build_processor(tokenizer, constraint=None, **options):
    return NeuroLogicLogitsProcessor(
        tokenizer, constraint, **{"max_new_tokens": MAX_NEW_TOKENS} | options
    )


def test_one_formula_holds_for_one_input_and_then_for_a_batch(method):
    tokenizer, generate_texts = method
    formula = FORMULAS[0]
    # With few candidates, inputs that have equal decoder tokens allow different next tokens.
    processor = build_processor(tokenizer, formula, candidates=3)
    assert not any(satisfies(texts[0], formula) for texts in generate_texts(TEXTS))
    (single_texts,) = generate_texts(TEXTS[0], processor)
    outputs = generate_texts(TEXTS, processor)
    assert outputs[0] == single_texts
    assert all(satisfies(text, formula) for texts in outputs for text in texts)


def test_each_input_satisfies_its_own_formula_in_any_batches(method):
    tokenizer, generate_texts = method
    processor = build_processor(tokenizer, constraints=FORMULAS)
    outputs = generate_texts(TEXTS, processor)
    for texts, formula in zip(outputs, FORMULAS, strict=True):
        assert all(satisfies(text, formula) for text in texts), (texts, formula)
    assert generate_texts(TEXTS, processor, batch_size=3) == outputs


def test_the_formula_overrides_other_masks(method):
    tokenizer, generate_texts = method
    formula = "fox & words() <= 2"
    fox_ids = tokenizer(" fox", add_special_tokens=False).input_ids
    processors = SuppressTokensLogitsProcessor(fox_ids), build_processor(tokenizer, formula)
    outputs = generate_texts(TEXTS[:2], *processors, min_new_tokens=MAX_NEW_TOKENS - 1)
    assert all(satisfies(text, formula) for texts in outputs for text in texts)


def test_calls_that_would_break_the_guarantee_are_refused(method):
    tokenizer, generate_texts = method
    processor = build_processor(tokenizer, "fox")
    with pytest.raises(InputError, match=r"max_new_tokens=16, .* max_new_tokens=9"):
        generate_texts("a", processor, max_new_tokens=9)
    with pytest.raises(InputError, match="put it last"):
        generate_texts("a", processor, SuppressTokensLogitsProcessor([5]))
    with pytest.raises(InputError, match="2 formulas for 4 inputs"):
        generate_texts(TEXTS[:4], build_processor(tokenizer, constraints=FORMULAS[:2]))
    with pytest.raises(InputError, match="different tokenizer"):
        generate_texts("a", build_processor(build_tiny_tokenizer(byte_level=False), "fox"))
    with pytest.raises(UnsatisfiableError, match="no plan fits"):
        generate_texts("a", build_processor(tokenizer, "words() >= 30"))


def test_a_processor_that_masks_every_token_raises_instead_of_truncating(method):
    _, generate_texts = method

    def mask_later_steps(input_ids, scores):
        return scores - torch.inf if input_ids.shape[1] > 4 else scores

    with pytest.raises(InputError, match="left no token"):
        generate_texts(TEXTS[:2], mask_later_steps, min_new_tokens=8)


def test_gating_truncates_at_a_sentence_end_only_if_the_formula_still_holds(gating_generator):
    tokenizer = gating_generator.tokenizer
    script = tokenizer(" cat. fox", add_special_tokens=False).input_ids

    def follow_script(input_ids, scores):
        token = script[input_ids.shape[1] - 3]  # after two start tokens and the opening
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([token]), 0)

    processor = build_processor(tokenizer, constraints=["cat", "fox"], max_new_tokens=len(script))
    results = gating_generator.generate(
        ["a", "a"],
        plugins="mood",
        max_new_tokens=len(script),
        logits_processor=[follow_script, processor],
    )
    assert [result.text for result in results] == ["a cat.", "a cat. fox"]


def test_xnlg_typesets_only_if_the_formula_still_holds(xnlg_generator, monkeypatch):
    monkeypatch.setattr("xnlg.text.codec.typeset_text", lambda text, _: text.replace(",", "，"))
    formulas = ['substring(",")', "fox"]
    processor = build_processor(xnlg_generator.tokenizer, constraints=formulas)
    results = xnlg_generator.generate(["a", "a"], direction="en-fr", logits_processor=[processor])
    assert all(map(satisfies, [result.text for result in results], formulas, strict=True))


def test_xnlg_refuses_a_formula_for_a_text_that_it_splits(xnlg_generator):
    processor = build_processor(xnlg_generator.tokenizer, "fox")
    with pytest.raises(InputError, match="text 0 has 2 sentences"):
        xnlg_generator.generate("A cat. A dog.", direction="en-fr", logits_processor=[processor])


def test_every_ilm_fill_satisfies_the_formula_of_its_text(tiny_assets, train_model):
    train_model("ilm")
    infiller = ilm.Infiller.from_pretrained(tiny_assets / "trained/ilm", device="cpu")
    formulas = ["fox & !cat", "hen | dog"]
    processor = build_processor(infiller.tokenizer, constraints=formulas, max_new_tokens=6)
    texts = ["the cat was [ngram] and [ngram] now .", "a [word] is good ."]
    results = infiller.infill(texts, num=2, samples=4, logits_processor=[processor])
    for result, formula in zip(results, formulas, strict=True):
        fills = [fill.text for item in list_results(result) for fill in item.fills]
        assert all(satisfies(fill, formula) for fill in fills), fills
    processor = build_processor(infiller.tokenizer, "fox & hen", max_new_tokens=6)
    with pytest.raises(InputError, match=r"no fill satisfies blank 1.*logits_processor"):
        infiller.infill(texts[1], samples=2, logits_processor=[processor])


def test_a_lewis_result_satisfies_its_formula_or_has_failed(tiny_assets, train_model):
    train_model("lewis")
    editor = lewis.Editor.from_pretrained(
        tiny_assets / "trained/lewis", fluency_model="none", device="cpu"
    )
    texts = ["the cat is good .", "a dog was fine .", "one hen is bad ."]
    formulas = ["!good", "!dog", "!hen"]
    processor = build_processor(editor.tokenizer, constraints=formulas, max_new_tokens=24)
    results = editor.transfer(texts, "sad", protect="hen", logits_processor=[processor])
    for result, formula in zip(results, formulas, strict=True):
        assert result.failed or satisfies(result.text, formula)
    assert results[0].edits and satisfies(results[0].text, formulas[0])
    assert results[2].failed
    with pytest.raises(InputError, match="max_new_tokens=2; raise it"):
        processor = build_processor(editor.tokenizer, "!good", max_new_tokens=2)
        editor.transfer(texts, "sad", logits_processor=[processor])
