"""Three toy languages that translate word for word, and tiny models of them."""

import io
import json
import random
import sys
from dataclasses import asdict
from functools import cache

import pytest
import sentencepiece
import torch
import transformers

import xnlg
from steertext_shared.cli.runner import run_app
from tiny_models import build_tiny_model
from xnlg.cli import app
from xnlg.modeling.serialization import ModelBundle

WORDS = {
    "en": "cat dog fox hen saw ate met left".split(),
    "fr": "chat chien renard poule vit mangea croisa quitté".split(),
    "zh": list("猫狗狐鸡看吃遇离"),
}


def join_words(indices, language):
    return ("" if language == "zh" else " ").join(WORDS[language][index] for index in indices)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data directory with every kind of corpus."""
    raw_directory = tmp_path_factory.mktemp("raw")
    directory = tmp_path_factory.mktemp("data")
    rng = random.Random(0)
    sentences = [rng.sample(range(8), rng.randint(2, 4)) for _ in range(300)]
    rows = [{code: join_words(indices, code) for code in WORDS} for indices in sentences]
    path = write_rows(raw_directory / "all.jsonl", rows)
    for code in WORDS:
        xnlg.prepare("text", code, xnlg.Corpora(input=(path,), column=code), directory)
        if code != "en":
            xnlg.prepare("parallel", f"en-{code}", xnlg.Corpora(input=(path,)), directory)
        examples = [
            {
                "text": join_words(indices, code),
                "answer": join_words(indices[:1], code),
                "question": join_words(indices[1:], code) + "?",
                "headline": join_words(indices[:1], code),
            }
            for indices in sentences
        ]
        for split, rows in (("train", examples[20:]), ("valid", examples[:20])):
            corpora = xnlg.Corpora(input=(write_rows(raw_directory / "task.jsonl", rows),))
            for task in ("questions", "headlines"):
                xnlg.prepare(task, code, corpora, directory, split=split)
    return directory


@pytest.fixture(scope="session")
def untrained_model(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("init")
    config = xnlg.ModelConfig(
        model="scratch", vocabulary_size=400, encoder_layers=2, decoder_layers=2, width=32, heads=4
    )
    xnlg.init(data, directory, config)
    return directory


@pytest.fixture(scope="session")
def random_models(untrained_model, tmp_path_factory):
    """Model directories by task. The weights are large enough for outputs to depend on context."""
    directories = {}
    for task in ("translation", "questions", "headlines"):
        bundle = ModelBundle.load(untrained_model)
        torch.manual_seed(0)
        for weight in bundle.model.parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=0.2)
        bias = bundle.model.decoder.output_bias.data
        bias[[token for counts in bundle.vocabularies.values() for token in counts]] = 4
        bias[bundle.codec.eos_id] = 5
        bundle.model.config.task = task
        if task != "translation":
            bundle.model.config.reading = asdict(xnlg.Reading(max_source=6, max_answer=2))
        directories[task] = tmp_path_factory.mktemp(task)
        bundle.save(directories[task])
    return directories


def build_stock_tokenizer(family, directory):
    """Return the family's own tokenizer class, with a SentencePiece model of `WORDS`."""
    prompts = "translate English to French: Write a question in Chinese headline answer denoise"
    texts = [*(word for words in WORDS.values() for word in words), prompts] * 20
    texts.append(" ".join("abcdefghijklmnopqrstuvwxyzDGLMZ?.,(</>_X中文"))
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=buffer,
        model_type="bpe",
        vocab_size=190,
        character_coverage=1,
        minloglevel=2,
    )
    (spm_path := directory / "pieces.model").write_bytes(buffer.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=buffer.getvalue())
    pieces = processor.id_to_piece(list(range(3, len(processor))))
    if family in ("t5", "flan", "mt5", "umt5"):
        names = ["<pad>", "</s>", "<unk>", *pieces, "<extra_id_0>"]
        return transformers.T5Tokenizer([(name, -1.0) for name in names], extra_ids=1)
    names = ["<s>", "<pad>", "</s>", "<unk>", *pieces]
    if family == "mbart":
        names += [*transformers.MBartTokenizer().lang_code_to_id, "<mask>"]
        return transformers.MBartTokenizer([(name, -1.0) for name in names])
    if family == "mbart50":
        scores = [(name, -1.0) for name in ("<unk>", "<s>", "</s>", *pieces)]
        return transformers.MBart50Tokenizer(scores)
    ids = {name: index for index, name in enumerate(names)}
    if family == "nllb":
        splits = [(piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece))]
        return transformers.NllbTokenizer(ids, [pair for pair in splits if set(pair) <= ids.keys()])
    (vocab_path := directory / "pieces.json").write_text(json.dumps(ids))
    if family == "m2m100":
        return transformers.M2M100Tokenizer(str(vocab_path), str(spm_path))
    paths = map(str, (spm_path, spm_path, vocab_path))
    return transformers.MarianTokenizer(*paths, source_lang="en", target_lang="fr")


@pytest.fixture(scope="session")
def get_stock_model(tmp_path_factory):
    """Return a function from a family of stock encoder-decoders to a tiny model's directory."""
    model_types = {"flan": "t5", "mbart50": "mbart", "m2m100": "m2m_100", "nllb": "m2m_100"}

    @cache
    def save_model(family):
        directory = tmp_path_factory.mktemp(family)
        tokenizer = build_stock_tokenizer(family, directory)
        model_type = model_types.get(family, family)
        settings = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        settings |= {"forced_eos_token_id": None}
        if model_type == "m2m_100":
            settings |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_attention_heads": 4}
            settings |= {"decoder_layers": 2}
        elif model_type == "umt5":
            settings |= {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2}
        elif family == "flan":
            settings |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        vocab_size = len(tokenizer) + 110 * (family == "m2m100")  # its language tokens follow
        model = build_tiny_model(model_type, vocab_size, **settings)
        if family in ("flan", "mt5"):  # their output layers are not tied
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return directory

    return save_model


@pytest.fixture
def source_texts():
    """20 random texts that mix the languages."""
    rng = random.Random(0)
    words = "cat dog fox hen saw ate chien poule 猫 狗 Zoé".split()
    return [" ".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(20)]


@pytest.fixture
def run_command(capfd, monkeypatch):
    """Run `xnlg` in this process, assert its exit status, and return the captured output."""

    def run(*arguments, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["xnlg", *map(str, arguments)])
        monkeypatch.setattr("xnlg.cli.app.config", ())
        with pytest.raises(SystemExit) as exit_info:
            run_app(app)
        captured = capfd.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    return run
