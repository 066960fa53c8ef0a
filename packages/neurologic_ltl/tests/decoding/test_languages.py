"""Translation models with language codes, with transformers' own tokenizer classes."""

import json

import pytest
import sentencepiece
import transformers

from neurologic_ltl import InputError, NeuroLogic, SearchConfig, parse, satisfies
from neurologic_ltl.data.requests import build_request
from tiny_models import build_tiny_model

CORPORA = {
    "source": "The cat and the dog saw a fox, by the snowmobile. unsnowmobiled",
    "target": "Die Katze und der Hund sahen einen Fuchs, bei dem Schneemobil. cat vow",
}
LANGUAGES = {
    "marian": (None, "deu"),
    "mbart": ("fr_XX", "de_DE"),
    "mbart50": ("fr_XX", "de_DE"),
    "m2m_100": ("fr", "de"),
    "nllb": ("fra_Latn", "deu_Latn"),
}
SETTINGS = {"beam_size": 2, "max_new_tokens": 10, "no_repeat_ngram_size": 0}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two SentencePiece models, and their joint vocabulary."""
    directory = tmp_path_factory.mktemp("tokenizers")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", ">>deu<<", ">>nld<<"]
    for name, corpus in CORPORA.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([corpus]),
            model_prefix=str(directory / name),
            model_type="bpe",
            vocab_size=80,
            minloglevel=2,
        )
        model = sentencepiece.SentencePieceProcessor(str(directory / f"{name}.model"))
        pieces += map(model.id_to_piece, range(len(model)))
    vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    return directory


def build_tokenizer(family, directory):
    source, target, path = (
        str(directory / n) for n in ("source.model", "target.model", "vocab.json")
    )
    vocabulary = json.loads((directory / "vocab.json").read_text())
    if family == "marian":
        return transformers.MarianTokenizer(source, target, path)
    if family == "m2m_100":
        codes = transformers.M2M100Tokenizer(path, source).lang_code_to_token.values()
        return transformers.M2M100Tokenizer(path, source, additional_special_tokens=list(codes))
    if family == "nllb":
        return transformers.NllbTokenizer(vocabulary)
    tokenizer_class = {
        "mbart": transformers.MBartTokenizer,
        "mbart50": transformers.MBart50Tokenizer,
    }
    scores = [(piece, -1.0) for piece in vocabulary]
    return tokenizer_class[family](scores if family == "mbart" else scores[1:])


def build_case(family, directory):
    tokenizer = build_tokenizer(family, directory)
    model_type = {"mbart50": "mbart", "nllb": "m2m_100"}.get(family, family)
    sizes = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_layers": 2}
    size = max([len(tokenizer) - 1, *getattr(tokenizer, "lang_code_to_id", {}).values()]) + 1
    model = build_tiny_model(model_type, size, pad_token_id=1, decoder_attention_heads=4, **sizes)
    if family == "marian":  # as in the published models, padding is banned
        model.final_logits_bias[0, 1] = 3
        model.generation_config.bad_words_ids = [[1]]
    return model, tokenizer


@pytest.mark.parametrize("family", LANGUAGES)
def test_translates_as_transformers_does_and_applies_a_glossary(family, directory):
    model, tokenizer = build_case(family, directory)
    source, target = LANGUAGES[family]
    decoder = NeuroLogic.from_model(model, tokenizer)
    default_ids = tokenizer.encode("The cat")
    config = SearchConfig(source_language=source, target_language=target, **SETTINGS)
    plain = decoder.generate("The cat", config=config)
    result = decoder.generate("The cat", "!Hund", glossary={"cat": "Katze"}, config=config)
    prompt = decoder.encode_request(build_request("The cat", parse(""), config)).prompt
    assert tokenizer.encode("The cat") == default_ids
    assert satisfies(result.text, "prefix(Katze)") and target not in result.text.split()

    arguments = {"num_beams": 2, "max_new_tokens": 10}
    if family == "marian":
        expected_tokens = tuple(tokenizer(text_target="Katze").input_ids[:-1])
        assert decoder.vocabulary.encode_exactly([" Katze"]) == [expected_tokens]
    else:
        tokenizer.src_lang = source
        code = tokenizer.convert_tokens_to_ids(f"__{target}__" if family == "m2m_100" else target)
        arguments["decoder_start_token_id" if family == "mbart" else "forced_bos_token_id"] = code
        assert family == "mbart" or result.tokens[0] == code
    inputs = tokenizer(">>deu<< " * (family == "marian") + "The cat", return_tensors="pt")
    assert prompt == inputs.input_ids[0].tolist()
    assert list(plain.tokens) == model.generate(**inputs, **arguments)[0, 1:].tolist()


@pytest.mark.parametrize(
    ("family", "source", "target", "message"),
    [
        ("nllb", "eng_Latn", "de", "most similar are deu_Latn"),
        ("mbart", None, "de_DE", "needs both"),
        ("marian", "en", None, "no code for source_language"),
        ("marian", None, "fra", "not among this model's 2 codes"),
    ],
)
def test_checks_the_codes(family, source, target, message, directory):
    decoder = NeuroLogic.from_model(*build_case(family, directory))
    with pytest.raises(InputError, match=message):
        decoder.generate("The cat", source_language=source, target_language=target)


def test_refuses_codes_for_another_model(decoder):
    with pytest.raises(InputError, match="no language codes"):
        decoder.generate("The cat", target_language="de")
