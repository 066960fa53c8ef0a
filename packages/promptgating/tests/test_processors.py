"""`logits_processor` in sampling and in beam search."""

from dataclasses import replace

import pytest
import torch
from transformers import PrefixConstrainedLogitsProcessor, SequenceBiasLogitsProcessor

from promptgating import GenerateConfig, Generator, InputError, Request, TranslateConfig, attach

OPENINGS = ["the dog saw a fox", "", "the cat", "the cat"]


def keep_scores(_, scores):
    return scores


@pytest.fixture
def generator(bart):
    """The plugins named `other` have different decoder start tokens."""
    plugins = [
        bart.create_plugin("good", "mood", "good"),
        bart.create_plugin("other", "mood", "bad", start=["</s>"]),
        bart.create_plugin("german", "source"),
        bart.create_plugin("other_source", "source", start=["</s>", "<s>"]),
    ]
    return Generator.from_pretrained(library=plugins, device="cpu")


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (GenerateConfig(num=3, max_new_tokens=6), ["good", "other"]),
        (TranslateConfig(num=2, max_new_tokens=6), ["german", "other_source"]),
    ],
)
def test_a_neutral_processor_changes_no_result(generator, config, names):
    texts = OPENINGS if isinstance(config, GenerateConfig) else ["die katze", "hund", "le", "a"]
    requests = [
        Request(text, names[index == 1], config=replace(config, max_new_tokens=4 + index))
        for index, text in enumerate(texts)
    ]
    actual, expected = (
        [
            item
            for result in generator.stream(requests, logits_processor=processors)
            for item in (result, *result.alternatives)
        ]
        for processors in ([keep_scores], None)
    )
    assert [item.text for item in actual] == [item.text for item in expected]
    assert [r.score for r in actual] == pytest.approx([r.score for r in expected], abs=1e-4)


def test_sampling_rows_are_in_input_order(generator):
    letters = "wxyz"
    token_ids = generator.tokenizer.convert_tokens_to_ids(list(letters))
    space_id = generator.tokenizer.convert_tokens_to_ids("Ġ")

    def list_allowed_tokens(index, input_ids):
        return [token_ids[index] if input_ids[-1] == space_id else space_id]

    processor = PrefixConstrainedLogitsProcessor(list_allowed_tokens, num_beams=2)
    results = generator.generate(
        OPENINGS, plugins="good", num=2, max_new_tokens=2, logits_processor=[processor]
    )
    for result, opening, letter in zip(results, OPENINGS, letters, strict=True):
        assert result.text == result.alternatives[0].text == f"{opening} {letter}…".strip()


def test_translation_matches_transformers_with_the_same_processor(bart):
    plugins = [bart.create_plugin("german", "source")]
    processors = [SequenceBiasLogitsProcessor([[[300], 3.0], [[300, 301], 9.0], [[2], 3.0]])]
    sources = ["die katze", "hund"]
    results = Generator.from_pretrained(library=plugins, device="cpu").translate(
        sources, beam_size=3, max_new_tokens=6, logits_processor=processors
    )
    with attach(bart.model, plugins) as attached:
        output_ids = bart.model.generate(
            **attached.inputs([Request(text, config=TranslateConfig()) for text in sources]),
            num_beams=3,
            max_new_tokens=6,
            forced_eos_token_id=None,
            logits_processor=processors,
        )
    expected = bart.tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    assert [result.text for result in results] == [text.strip() for text in expected]


def test_a_processor_that_masks_every_token_is_refused(generator):
    with pytest.raises(InputError, match="no token to sample"):
        generator.generate("the", plugins="good", logits_processor=lambda _, s: s - torch.inf)
