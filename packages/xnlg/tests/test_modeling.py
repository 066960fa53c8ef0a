"""Model initialization, tokenizers, the pointer network and serialization."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    BertTokenizer,
    XLMRobertaTokenizer,
    XLMTokenizer,
)

import xnlg
from xnlg.modeling import tokenization
from xnlg.modeling.seq2seq import Pointer
from xnlg.modeling.serialization import ModelBundle

LETTERS = [*"abcdefghijklmnopqrstuvwxyzZéÉ,?.<>/'猫狗狐鸡看吃遇离"]
ARCHITECTURE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}


def save_tiny_encoder(kind, directory, **xlm_options):
    words = ["cat", "chat", "zebra"]
    config_values = {"intermediate_size": 48}
    if kind == "bert":
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *words]
        names += [f"##{letter}" for letter in LETTERS]
        tokenizer = BertTokenizer({n: index for index, n in enumerate(names)}, do_lower_case=False)
    elif kind == "xlm-roberta":
        pieces = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
        pieces += [(c, -5.0) for c in ("▁", *LETTERS)] + [(f"▁{word}", -1.0) for word in words]
        tokenizer = XLMRobertaTokenizer(vocab=[*pieces, ("<mask>", 0.0)])
        config_values |= {"max_position_embeddings": 514, "pad_token_id": 1, "layer_norm_eps": 1e-5}
    else:
        names = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{index}>" for index in range(10))]
        names += [*LETTERS, *(c + "</w>" for c in LETTERS), "cat</w>", "ze"]
        (directory / "vocab.json").write_text(
            json.dumps({n: index for index, n in enumerate(names)})
        )
        (directory / "merges.txt").write_text("c a 9\nca t</w> 8\nz e 7\n")
        tokenizer = XLMTokenizer(
            str(directory / "vocab.json"), str(directory / "merges.txt"), **xlm_options
        )
        config_values = {"n_langs": 3, "lang2id": {"de": 0, "fr": 1, "en": 2}}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ARCHITECTURE, **config_values)
    model = AutoModelForMaskedLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "xlm"])
def test_encoder_matches_the_first_layers_of_the_base_model(kind, data, tmp_path):
    model, tokenizer = save_tiny_encoder(kind, tmp_path)
    config = xnlg.ModelConfig(model=str(tmp_path), encoder_layers=2, decoder_layers=3)
    xnlg.init(data, tmp_path / "new", config)
    bundle = ModelBundle.load(tmp_path / "new")
    tokens = bundle.codec.add_special_tokens(bundle.codec.encode(["cat dog, hen"], "en")[0])
    base_ids = tokenizer("cat dog, hen", return_tensors="pt").input_ids
    options = {}
    if kind == "xlm":  # XLM starts a text with </s>
        base_ids[0, 0] = 1
        options = {"langs": torch.full_like(base_ids, 2)}
    expected = model(base_ids, output_hidden_states=True, **options).hidden_states[2]
    actual = bundle.model.encoder(torch.tensor([tokens]), None, torch.tensor([0]))[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    assert bundle.codec.vocab_size < len(tokenizer)
    text = "zebra" if kind == "xlm" else "Zébra, zebra"  # XLM has no case or accents
    assert bundle.codec.decode(bundle.codec.encode([text], "fr")[0], "fr") == text
    assert not {*bundle.codec.encode(["</s> <mask> [SEP]"], "en")[0]} & {
        bundle.codec.eos_id,
        bundle.codec.mask_id,
    }
    encoder = bundle.model.encoder
    decoder = bundle.model.decoder
    assert torch.equal(decoder.layers[1].fc1.weight, encoder.layers[1].fc1.weight)
    assert len(decoder.embed_languages.weight.unique(dim=0)) == 3


@pytest.mark.parametrize(("lowercase", "expected"), [(False, "Zébra"), (True, "zebra")])
def test_xlm_keeps_its_case_setting(tmp_path, lowercase, expected):
    data = tmp_path / "data"
    (tmp_path / "corpus.txt").write_text("Zébra cat", "utf-8")
    xnlg.prepare("text", "fr", xnlg.Corpora(input=(tmp_path / "corpus.txt",)), data)
    save_tiny_encoder("xlm", tmp_path, do_lowercase_and_remove_accent=lowercase)
    source_directory = tmp_path
    for name in ("from_xlm", "from_xnlg"):
        config = xnlg.ModelConfig(model=str(source_directory), encoder_layers=1, decoder_layers=1)
        source_directory = tmp_path / name
        xnlg.init(data, source_directory, config)
        codec = ModelBundle.load(source_directory).codec
        assert codec.decode(codec.encode(["Zébra"], "fr")[0], "fr") == expected


def test_init_is_seeded_and_preserves_the_callers_random_state(data, untrained_model, tmp_path):
    config = xnlg.ModelConfig(model=str(untrained_model), encoder_layers=1, decoder_layers=1)
    weights = []
    for seed in (1, 2):
        random.seed(seed)
        torch.manual_seed(seed)
        python_state = random.getstate()
        torch_state = torch.get_rng_state()
        bundle = xnlg.init(data, tmp_path / str(seed), config)
        weights.append(bundle.model.decoder.pointer.query.weight)
        assert random.getstate() == python_state
        assert torch.equal(torch.get_rng_state(), torch_state)
    assert torch.equal(*weights)


@pytest.mark.parametrize(
    ("language", "text"),
    [("fr", "Zoé a quitté l'Éthiopie."), ("zh", "猫吃了鸡，狗呢？"), ("en", "<s> 🦊 Ωmega </s>")],
)
def test_trained_tokenizer_round_trips_any_text(untrained_model, language, text):
    codec = ModelBundle.load(untrained_model).codec
    assert codec.decode(codec.encode([text], language)[0], language) == text


def test_decoding_vocabularies_exclude_other_languages(untrained_model):
    bundle = ModelBundle.load(untrained_model)
    texts = {
        code: bundle.codec.decode(list(ids), code) for code, ids in bundle.vocabularies.items()
    }
    assert "chien" in texts["fr"] and "dog" not in texts["fr"] and "猫" in texts["zh"]


def test_model_loads_and_saves_with_transformers(untrained_model, tmp_path):
    model = AutoModelForSeq2SeqLM.from_pretrained(untrained_model)
    inputs = {"input_ids": torch.tensor([[1, 300, 2]]), "labels": torch.tensor([[301, 2]])}
    languages = {"language_ids": torch.tensor([0]), "decoder_language_ids": torch.tensor([1])}
    loss = model(**inputs, **languages).loss
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path)(**inputs, **languages).loss == loss
    assert model(**inputs, **languages | {"decoder_language_ids": torch.tensor([2])}).loss != loss
    with pytest.raises(ValueError, match="give language_ids"):
        model(**inputs)


@pytest.mark.parametrize("same_language", [True, False])
def test_same_language_directions_share_one_embedding(
    data, untrained_model, tmp_path, same_language
):
    architecture = {"encoder_layers": 1, "decoder_layers": 1, "same_language": same_language}
    model = xnlg.init(
        data, tmp_path, xnlg.ModelConfig(model=str(untrained_model), **architecture)
    ).model
    tags = model.decoder.get_language_tags(
        torch.tensor([0, 1, 2, 0, 2]), torch.tensor([0, 1, 2, 1, 0])
    )
    assert tags.flatten().tolist() == ([3, 3, 3, 1, 0] if same_language else [0, 1, 2, 1, 0])


def test_same_language_defaults_to_false_in_stored_configs(data, untrained_model, tmp_path):
    architecture = {"encoder_layers": 1, "decoder_layers": 1}
    saved_model = xnlg.init(
        data, tmp_path, xnlg.ModelConfig(model=str(untrained_model), **architecture)
    ).model
    config = json.loads((tmp_path / "config.json").read_text())
    del config["same_language"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = torch.tensor([[1, 300, 2]])
    french = torch.tensor([1])
    inputs = {"labels": tokens, "language_ids": french, "decoder_language_ids": french}
    assert (
        ModelBundle.load(tmp_path).model(tokens, **inputs).loss
        == saved_model.eval()(tokens, **inputs).loss
    )


def test_finished_run_and_newer_format_are_refused(data, untrained_model, tmp_path):
    model_config = xnlg.ModelConfig(model=str(untrained_model), encoder_layers=1, decoder_layers=1)
    xnlg.init(data, tmp_path, model_config)
    with pytest.raises(xnlg.InputError, match="finished run"):
        xnlg.init(data, tmp_path, model_config)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(xnlg.InputError, match="newer"):
        ModelBundle.load(tmp_path)


def test_bpe_matches_fastbpe():
    directory = Path(__file__).with_name("fastbpe")
    merges = [
        tuple(line.split()[:2]) for line in (directory / "codes").read_text("utf-8").splitlines()
    ]
    special = ["<s>", "</s>", "<pad>", "<unk>", "<special0>", "<special1>"]
    tokenizer = tokenization.build_bpe_tokenizer(special, merges)
    for text, pieces in json.loads((directory / "cases.json").read_text("utf-8")).items():
        assert tokenizer.tokenize(text) == [
            tokenization.convert_fastbpe_token(piece) for piece in pieces.split()
        ]


def test_pointer_adds_each_positions_probability_to_its_token():
    torch.manual_seed(0)
    pointer = Pointer(8, 4)
    hidden_states = torch.randn(1, 2, 8)
    keys = torch.randn(1, 5, 4)
    logits = torch.randn(1, 2, 6)
    source_ids = [1, 3, 0, 3, -1]
    input_ids = [3, 5]
    actual = pointer(
        logits, hidden_states, torch.tensor([input_ids]), keys, torch.tensor([source_ids])
    )
    expected = logits.exp()
    query = pointer.query(hidden_states)[0]
    for step in range(2):
        for position, token in enumerate(source_ids[:4]):
            is_continuation = source_ids[position - 1] == input_ids[step]
            score = query[step, 1:] @ keys[0, position] / 2 + query[step, 0] * is_continuation
            expected[0, step, token] += score.exp()
    torch.testing.assert_close(actual.exp(), expected)
