"""Tiny seeded models, and a synthetic corpus with three styles."""

import itertools
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedTokenizerFast,
)

from lewis import Classifier, Editor
from lewis.decoding.generator import Seq2SeqGenerator
from lewis.modeling.serialization import LoadedModel, ModelRecord
from lewis.modeling.tagger import Tagger
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.perplexity import PerplexityScorer
from tiny_models import build_tiny_model

ADJECTIVES = {"glad": ["good", "great"], "loud": ["noisy", "wild"], "sad": ["bad", "cold"]}
SPECIAL_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}


@pytest.fixture(scope="session")
def corpus_texts():
    parts = ["the", "our", "my"], ["soup", "staff", "room", "tea"], ["was", "is", "seems"]
    endings = [".", "today .", "here !", "again ."]
    texts = {
        style: [" ".join(words) for words in itertools.product(*parts, adjectives, endings)]
        for style, adjectives in ADJECTIVES.items()
    }
    for sentences in texts.values():
        random.Random(0).shuffle(sentences)
    return texts


@pytest.fixture(scope="session")
def tokenizer(corpus_texts):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1), True, False)
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*itertools.chain(*corpus_texts.values()), *corpus_texts], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)


@pytest.fixture(scope="session")
def build_encoder(tokenizer):
    def build_model(
        auto_class=AutoModelForSequenceClassification, model_type="roberta", **overrides
    ):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = AutoConfig.for_model(
            model_type, vocab_size=len(tokenizer), pad_token_id=0, intermediate_size=64,
            **sizes | overrides,
        )  # fmt: skip
        torch.manual_seed(0)
        return auto_class.from_config(config)

    return build_model


@pytest.fixture(scope="session")
def build_editor(tokenizer, build_encoder, tmp_path_factory):
    """The weights are random, so a property of the results cannot depend on training."""
    directory = tmp_path_factory.mktemp("fluency_model")
    build_tiny_model("gpt2", len(tokenizer)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)

    def build_random_editor(device="cpu", *, baseline=False):
        record = ModelRecord(
            role="generator", base_model="", adapter=False, styles=["glad", "sad"], lowercase=True
        )
        device_config = resolve_device(device, "fp32")
        classifier = build_encoder(initializer_range=0.4)
        generator = build_tiny_model("bart", len(tokenizer))
        tagger = build_encoder(AutoModelForTokenClassification, num_labels=8, initializer_range=0.4)
        return Editor(
            Classifier(LoadedModel(classifier, tokenizer, record), device_config),
            None if baseline else Tagger(LoadedModel(tagger, tokenizer, record), device_config),
            Seq2SeqGenerator(LoadedModel(generator, tokenizer, record), device_config),
            PerplexityScorer(str(directory), device_config),
        )

    return build_random_editor


@pytest.fixture(scope="session")
def editor(build_editor):
    return build_editor()
