"""Tiny seeded backbones, and random plugins for them."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MBart50Tokenizer, MBartTokenizer

from promptgating import Plugin
from promptgating.cli import app
from promptgating.modeling.backbone import EncoderStack, get_backbone_fingerprint, get_start_tokens
from tiny_models import build_tiny_model, build_tiny_tokenizer

WORDS = (
    "the cat dog fox hen saw sat was is will be good bad soup tea die katze hund le chat".split()
)


def build_tokenizer(name):
    if not name.startswith("mbart"):
        return build_tiny_tokenizer()
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyzT.!,"]
    vocabulary = [(piece, -5.0) for piece in pieces] + [(f"▁{word}", -1.0) for word in WORDS]
    if name == "mbart50":  # it takes SentencePiece's order, with three leading special tokens
        return MBart50Tokenizer(vocab=vocabulary[1:])
    return MBartTokenizer(vocab=vocabulary)


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    directories = {}
    for name in ("bart", "mbart", "mbart50", "t5"):
        tokenizer = build_tokenizer(name)
        directories[name] = str(tmp_path_factory.mktemp(name))
        token_ids = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": tokenizer.bos_token_id}
        model = build_tiny_model(name.removesuffix("50"), len(tokenizer), **token_ids)
        model.save_pretrained(directories[name])
        tokenizer.save_pretrained(directories[name])
    return directories


class Backbone:
    def __init__(self, directory):
        self.directory = directory
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(directory).eval()
        self.model_type = self.model.config.model_type

    def create_plugin(
        self, name, aspect, value=None, *, length=3, gates=True, pre_encoder_layers=0, **overrides
    ):
        rng = np.random.default_rng(list(name.encode()))
        shapes = {"prompt": (length, 32), "segment": (32,)}
        shapes |= {"offsets": (length, 2, 32)} if gates else {}
        for index in range(pre_encoder_layers):
            layer = EncoderStack(self.model.get_encoder()).create_layer().state_dict()
            shapes |= {f"pre_encoder.{index}.{key}": weight.shape for key, weight in layer.items()}
        weights = {key: rng.normal(0, 0.4, shape) for key, shape in shapes.items()}
        weights |= {"gates": rng.uniform(0, 1, (length, 2, 32))} if gates else {}
        language = "en_XX" if self.model_type == "mbart" else None
        defaults = {
            "text": f"the {value}" if value else "{}",
            "backbone": self.directory,
            "fingerprint": get_backbone_fingerprint(self.model),
            "start": get_start_tokens(self.model, self.tokenizer, language),
            "weights": {key: weight.astype(np.float16) for key, weight in weights.items()},
        }
        return Plugin(name=name, aspect=aspect, value=value, **(defaults | overrides))


@pytest.fixture(params=["bart", "mbart", "t5"])
def backbone(request, model_directories):
    torch.manual_seed(0)
    return Backbone(model_directories[request.param])


@pytest.fixture
def bart(model_directories):
    return Backbone(model_directories["bart"])


@pytest.fixture
def mbart(model_directories):
    return Backbone(model_directories["mbart"])


@pytest.fixture
def mbart50(model_directories):
    return Backbone(model_directories["mbart50"])


@pytest.fixture
def run_command():
    def invoke_app(*arguments):
        return app(list(map(str, arguments)), exit_on_error=False, result_action="return_value")

    return invoke_app
