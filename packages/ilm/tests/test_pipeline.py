import random
import re

import pytest
import torch
from transformers import SuppressTokensLogitsProcessor

from ilm import Blank, Infiller, InputError
from ilm.decoding.context import BlankQuery
from ilm.decoding.reranking import score_texts
from ilm.mask.template import parse_template
from ilm.mask.units import count_words
from ilm.modeling.tokenization import encode_text
from steertext_shared.tokenization.words import WORD

PIECES = [
    "The cat",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "“so”",
    "😀",
    "e\u0301",
    "北京",
    "</s>",
    ".",
    "un",
]
PIECES += ["[word]", "___", "\\", "<|endoftext|>", ", and"]


def sample_blank(generator):
    blank_type = generator.choice(["word", "ngram", "sentence", "paragraph", "document"])
    low = 1 if blank_type == "word" else generator.randint(1, 4)
    start = generator.choice(["", "", "Th", "naïve"])
    return Blank(
        blank_type,
        low,
        low + generator.randint(0, 2),
        start,
        generator.choice([(), ("the", "a cat")]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_fills_satisfy_blanks_and_preserve_context(infiller, seed):
    generator = random.Random(seed)
    parts = ["".join(generator.choices(PIECES, k=generator.randint(0, 3)))]
    for _ in range(generator.randint(1, 3)):
        parts += [
            sample_blank(generator),
            "".join(generator.choices(PIECES, k=generator.randint(0, 3))),
        ]
    best = infiller.infill(
        parts, num=3, samples=6, seed=seed, temperature=generator.choice([0, 0.6, 1])
    )
    results = [best, *best.alternatives]
    assert len({result.text for result in results}) == len(results)
    assert [r.score for r in results] == sorted((r.score for r in results), reverse=True)
    for result in results:
        edges = [0, *(offset for fill in result.fills for offset in (fill.start, fill.end)), None]
        ranges = zip(edges[::2], edges[1::2], strict=True)
        assert [result.text[start:end] for start, end in ranges] == parts[::2]
        for blank, fill in zip(parts[1::2], result.fills, strict=True):
            assert result.text[fill.start : fill.end] == fill.text
            assert fill.text.startswith(blank.start)
            assert blank.min_words <= count_words(fill.text) <= blank.max_words
            assert not re.search("\ufffd|</s>|<pad>", fill.text)
            assert "\n" not in fill.text or blank.type == "document"
            assert blank.type != "word" or len(fill.text.split()) == 1
            words = f" {' '.join(WORD.findall(fill.text.lower()))} "
            assert not any(f" {phrase} " in words for phrase in blank.ban)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_result_is_independent_of_batch(build_infiller, model_type, device):
    infiller = build_infiller(model_type, device=device)
    texts = ["The ___ sat.", "A hen sat in the [word], by the [word].", "No blank.", "[word]"]
    batched_results = infiller.infill(texts, samples=4)
    assert [r.text for r in batched_results] == [infiller.infill(t, samples=4).text for t in texts]
    assert batched_results[2].text == "No blank."


def test_seed_changes_samples(infiller):
    texts = {infiller.infill("The ___ sat.", samples=1, seed=seed).text for seed in range(4)}
    assert len(texts) > 1


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt"])
def test_scores_are_the_log_probability_of_the_whole_text(build_infiller, model_type):
    infiller = build_infiller(model_type)
    text = "The cat saw ___ in the [word]."
    best = infiller.infill(text, num=3)
    results = [best, *best.alternatives]
    scored = infiller.score(text, [[fill.text for fill in result.fills] for result in results])
    for result, rescored in zip(results, scored, strict=True):
        ids = torch.tensor([[1, *encode_text(infiller.model.tokenizer, result.text)]])
        with torch.inference_mode():
            loss = infiller.model.module(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        assert (
            result.score
            == pytest.approx(1.5 * count_words(result.text) - loss, abs=1e-3)
            == rescored.score
        )
    with pytest.raises(InputError, match="2 blanks"):
        infiller.score(text, ["one"])


def test_long_text_is_truncated_around_each_blank(build_infiller):
    infiller = build_infiller(n_positions=96)
    text = "A hen sat. " * 200 + "Stir the ___ and boil. " + "A fox ran. " * 200 + "[word]"
    result = infiller.infill(text, samples=2)
    assert result.text == parse_template(text).insert_fills([fill.text for fill in result.fills])
    assert result.score == pytest.approx(score_texts(infiller.model, [result.text])[0])
    search = infiller.proposer.build_search(BlankQuery(parse_template(text), ()))
    assert "Stir the [ngram] and boil." in infiller.model.tokenizer.decode(search.prompt)


def test_each_token_of_long_text_is_scored_once(build_infiller):
    infiller = build_infiller(n_positions=32)
    infiller.model.module.lm_head.register_forward_hook(lambda _, __, logits: logits * 0)
    uniform = -torch.tensor(infiller.model.vocabulary_size).log().item()
    for size in range(28, 90):
        assert score_texts(infiller.model, [" cat" * size]) == pytest.approx(
            [size * (uniform + 1.5)]
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[word start="two words"]', "can start with"),
        ('[ngram start="cat food" ban=cat]', "can start with"),
        ("[document words=5000]", "limits this fill to"),
    ],
)
def test_unsatisfiable_blank_fails_only_its_text(infiller, text, message):
    failed, filled = infiller.stream([text, "a [word]"])
    assert message in failed.error
    assert filled.fills
    with pytest.raises(InputError, match=message):
        infiller.infill(text)


def test_imposed_suffix_marks_fill_as_forced(infiller):
    assert infiller.infill("un___zzz").fills[0].forced


def test_crlf_is_preserved_and_does_not_change_result(infiller):
    lf_result, crlf_result = infiller.infill(
        f"A cat.{end}The ___ sat.{end}" for end in ("\n", "\r\n")
    )
    assert (crlf_result.text, crlf_result.score) == (
        lf_result.text.replace("\n", "\r\n"),
        lf_result.score,
    )


def test_nan_logits_raise_error_naming_precision(build_infiller):
    infiller = build_infiller()
    infiller.model.module.transformer.ln_f.weight.data.fill_(float("nan"))
    with pytest.raises(InputError, match="--precision"):
        infiller.infill("The ___ sat.")
    with pytest.raises(InputError, match="--precision"):
        infiller.score("The ___ sat.", ["cat"])


def test_baseline_model_refuses_infill(build_infiller):
    with pytest.raises(InputError, match="baseline"):
        build_infiller(task="lm").infill("a ___")


@pytest.mark.download
def test_starter_uses_left_and_right_context():
    infiller = Infiller.from_pretrained("starter", device="cpu")
    assert infiller.infill("[word] is the capital of France.").fills[0].text == "Paris"
    assert infiller.infill("He opened the [word] and let the cat in.").fills[0].text == "door"
    assert infiller.infill("The chair was so un___able that I stood.").fills[0].text == "comfort"
    likely, unlikely = infiller.score("She drank a cup of [word] with milk.", ["tea", "gravel"])
    assert likely.score > unlikely.score


def test_a_logits_processor_masks_the_tokens_of_every_fill(infiller):
    texts = ["The [ngram] sat on [word].", "A [word]e sat."]
    settings = {"num": 3, "samples": 6}
    expected = infiller.infill(texts, **settings)
    assert infiller.infill(texts, logits_processor=[lambda _, s: s], **settings) == expected

    def join_fills(results):
        candidates = [item for result in results for item in (result, *result.alternatives)]
        return "".join(fill.text for item in candidates for fill in item.fills)

    banned_ids = [i for token, i in infiller.tokenizer.get_vocab().items() if "a" in token]
    processor = SuppressTokensLogitsProcessor(banned_ids)
    results = infiller.infill(texts, logits_processor=[processor], **settings)
    assert "a" in join_fills(expected) and "a" not in join_fills(results)
