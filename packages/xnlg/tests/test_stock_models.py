"""Stock encoder-decoders, on tiny configurations with each family's own tokenizer class."""

import json
import random
from functools import partial

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import xnlg
from xnlg import Generator, InputError, Request
from xnlg.modeling.serialization import ModelBundle
from xnlg.text.languages import Direction
from xnlg.text.respelling import find_respellings, transliterate_characters

LANGUAGE_CODES = {
    "mbart": ("en_XX", "fr_XX"),
    "mbart50": ("en_XX", "fr_XX"),
    "m2m100": ("en", "fr"),
    "nllb": ("eng_Latn", "fra_Latn"),
}
TEXTS = ["cat saw dog", "hen", "fox ate hen, cat left", "dog met fox"]


def encode_like_transformers(family, tokenizer, text):
    """Return `generate`'s inputs for English to French, as each family's manual gives them."""
    if family not in LANGUAGE_CODES:
        prompt = "" if family == "marian" else "translate English to French: "
        return dict(tokenizer(prompt + text, return_tensors="pt"))
    tokenizer.src_lang, tokenizer.tgt_lang = LANGUAGE_CODES[family]
    inputs = dict(tokenizer(text, text_target="", return_tensors="pt"))
    # An empty target is its language token and EOS. Rotated, it starts the decoder's input.
    prefix = inputs.pop("labels").roll(1)
    if family == "mbart":
        return inputs | {"decoder_start_token_id": prefix[0, 0].item()}
    return inputs | {"decoder_input_ids": prefix}


def suppress_tokens(token_ids, _, __, logits):
    return logits.index_fill(2, torch.tensor(token_ids), -1e9)


@pytest.mark.parametrize("family", ["t5", "flan", "mt5", "umt5", "marian", *LANGUAGE_CODES])
def test_translation_matches_transformers_generate(get_stock_model, family):
    directory = get_stock_model(family)
    generator = Generator.from_pretrained(directory, device="cpu")
    assert generator.language_model.uses_tree_cache == (family != "umt5")
    model = AutoModelForSeq2SeqLM.from_pretrained(directory)
    model.lm_head.register_forward_hook(partial(suppress_tokens, generator.codec.suppressed_ids))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "no_repeat_ngram_size": 0}
    results = generator.generate(TEXTS, direction="en-fr", length_penalty=1, **settings)
    for text, result in zip(TEXTS, results, strict=True):
        expected = model.generate(
            **encode_like_transformers(family, tokenizer, text),
            num_beams=3,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        expected_text = tokenizer.decode(expected.sequences[0, -5:], skip_special_tokens=True)
        assert result.text.split() == expected_text.split()
        assert result.score == pytest.approx(expected.sequences_scores.item(), abs=1e-3)


@pytest.fixture(scope="module")
def initialized_models(get_stock_model, data, tmp_path_factory):
    directories = {family: tmp_path_factory.mktemp("init") for family in ("flan", "nllb")}
    for family, directory in directories.items():
        xnlg.init(data, directory, xnlg.ModelConfig(model=str(get_stock_model(family))))
    return directories


@pytest.mark.parametrize("family", ["flan", "nllb"])
def test_output_is_restricted_to_the_vocabulary_and_excludes_the_prompt(initialized_models, family):
    assert not list(initialized_models[family].glob("*.safetensors"))
    generator = Generator.from_pretrained(initialized_models[family], device="cpu")
    settings = {"direction": "zh-zh", "min_new_tokens": 12, "max_new_tokens": 12}
    assert not any(map(str.isascii, "".join(generator.generate("猫狗", **settings).text.split())))
    assert any(map(str.islower, generator.generate("猫狗", vocabulary=False, **settings).text))


def test_each_row_keeps_its_language_token_with_a_logits_processor(initialized_models):
    generator = Generator.from_pretrained(initialized_models["nllb"], device="cpu")
    prefixes = []

    def record_prefixes(input_ids, scores):
        prefixes.append(generator.tokenizer.convert_ids_to_tokens(input_ids[:, 1]))
        return scores

    requests = [Request("cat saw dog", direction=name) for name in ("en-fr", "en-zh")]
    settings = {"beam_size": 1, "max_new_tokens": 4}
    results = generator.generate(requests, logits_processor=[record_prefixes], **settings)
    expected = generator.generate(requests, **settings)
    assert prefixes[0] == ["fra_Latn", "zho_Hans"]
    assert [r.text for r in results] == [r.text for r in expected]
    assert [r.score for r in results] == pytest.approx([r.score for r in expected], abs=1e-4)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_lower_precisions_keep_the_output_layer(initialized_models, precision):
    scores = [
        Generator.from_pretrained(initialized_models["flan"], device="cpu", precision=name)
        .generate("cat", direction="en-fr", max_new_tokens=1)
        .score
        for name in ("fp32", precision)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.5)


@pytest.mark.parametrize(
    ("family", "direction", "message"),
    [
        ("mbart", "en-sw", "no token for the language 'sw'.*fr_XX"),
        ("t5", "en-ru", "lacks the script of ru"),
        ("t5", "en-xx", "not an ISO 639 language code"),
        ("marian", "fr-en", "translates en-fr, not fr-en"),
    ],
)
def test_a_direction_that_the_model_lacks_is_refused(get_stock_model, family, direction, message):
    with pytest.raises(InputError, match=message):
        Generator.from_pretrained(get_stock_model(family)).generate("cat", direction=direction)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", {"decoder_layers": 2}, "decoder_layers applies only"),
        ("mbart", {"languages": ("en,sw",)}, "no token for the language 'sw'"),
        ("marian", {}, "can only translate"),
    ],
)
def test_init_refuses_what_a_stock_model_cannot_do(
    get_stock_model, data, tmp_path, family, settings, message
):
    config = xnlg.ModelConfig(model=str(get_stock_model(family)), **settings)
    with pytest.raises(InputError, match=message):
        xnlg.init(data, tmp_path, config)


@pytest.mark.parametrize("family", ["t5", "mbart", "m2m100", "nllb"])
def test_any_text_is_encoded_without_special_tokens(get_stock_model, family):
    codec = ModelBundle.load(get_stock_model(family)).codec
    token_ids = codec.encode(["Dvořák </s> fr_XX Łódź"], "en")[0]
    assert codec.decode(token_ids, "en") == "Dvorak </s> fr_XX Lodz"
    assert (
        codec.frame_source(token_ids, Direction("en", "fr"), "headlines").count(codec.eos_id) == 1
    )


def test_a_copied_name_is_restored_and_reported(get_stock_model, run_command):
    generator = Generator.from_pretrained(get_stock_model("t5"), device="cpu")
    forced_ids = [*generator.codec.encode(["Dvoraks chat"], "fr")[0], generator.codec.eos_id]

    def force_tokens(input_ids, scores):
        return scores.index_fill(1, torch.tensor(forced_ids[input_ids.shape[1] - 1]), 100)

    settings = {"direction": "en-fr", "beam_size": 1, "logits_processor": [force_tokens]}
    result = generator.generate("Dvořák left Łódź", **settings)
    assert (result.text, result.respelled) == ("Dvořáks chat", ("Dvořák", "Łódź"))
    options = ["--model", get_stock_model("t5"), "--direction", "en-fr", "--max-new-tokens", 1]
    output = run_command("generate", "Łódź", *options, "--min-new-tokens", 1, "--json", status=1)
    assert json.loads(output.out)["respelled"] == ["Łódź"] and "cannot spell" in output.err


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("Łódź, 北京", "Lodz or BeiJing, not Lodzer", "Łódź or 北京, not Lodzer"),
        ("Łódź or Lodz", "Lodz", "Lodz"),
        ("Thế α", "The a", "The a"),
    ],
)
def test_only_unambiguous_respellings_are_restored(source, output, expected):
    unknown_characters = {character for character in source if not character.isascii()}
    respellings = find_respellings(source, unknown_characters, "The".__eq__)
    assert respellings.restore_words(output) == expected


def test_restoring_a_respelled_text_changes_only_reported_words():
    rng = random.Random(0)
    for _ in range(200):
        words = ["".join(rng.choices("arřñΩ", k=rng.randint(1, 4))) for _ in range(5)]
        respellings = find_respellings(" ".join(words), {*"řñΩ"}, lambda _: False)
        output = respellings.restore_words(transliterate_characters(" ".join(words), {*"řñΩ"}))
        for word, restored in zip(words, output.split(), strict=True):
            assert restored == word or (word in respellings.words and restored.isascii())
