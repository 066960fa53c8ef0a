"""Peers of LEWIS: its own models, with stock layers, `generate` and `pipeline`.

No library has LEWIS's pipeline, so `load_transfer` replaces parts of ours. This is the only peer
that depends on a package's internal modules.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import batched
from unittest import mock

import torch
import transformers

import lewis
from harness.constants import GPT2
from harness.peers.stock_models import compute_losses, load_model
from harness.timing import Row, RunConfig, Workload, get_texts
from lewis.edits.words import Words, split_words
from lewis.modeling import serialization
from lewis.modeling.tokenization import Seq2SeqInput, encode_prompts
from steertext_shared.hardware.batching import map_batches
from steertext_shared.hardware.devices import DeviceConfig

CLASSIFICATION_BATCH_SIZE = 32


class StockGenerator:
    """Replaces `Seq2SeqGenerator`. It decodes whole sentences, in batches sorted by length."""

    def __init__(
        self, loaded_model: serialization.LoadedModel, device_config: DeviceConfig
    ) -> None:
        model, self.tokenizer, record = loaded_model
        self.model = model.to(device_config.device).eval()
        self.lowercase = record.lowercase
        self.batch_size = 32 if device_config.device.type == "cpu" else 256

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def generate(
        self,
        inputs: Sequence[Seq2SeqInput],
        beam_size: int,
        _batch_size: int | None = None,
        _processors: object = None,
    ) -> list[list[Words]]:
        """Return `beam_size` rewrites for each input."""

        def generate_batch(prompts: list[list[int]]) -> list[list[Words]]:
            token_ids = self.model.generate(
                **self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(
                    self.model.device
                ),
                num_beams=beam_size,
                num_return_sequences=beam_size,
                no_repeat_ngram_size=0,
                early_stopping=True,
                max_new_tokens=max(map(len, prompts)) + 12,
                forced_bos_token_id=self.tokenizer.bos_token_id,
            )
            texts = self.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
            rewrites = (split_words(text, lowercase=self.lowercase).words for text in texts)
            return list(map(list, batched(rewrites, beam_size, strict=True)))

        prompts = encode_prompts(self.tokenizer, inputs)
        return list(map_batches(generate_batch, prompts, list(map(len, prompts)), self.batch_size))


def load_transfer(config: RunConfig) -> Workload:
    with ExitStack() as patches:
        for module in ("models.encoder", "metrics.perplexity"):
            patches.enter_context(mock.patch(f"steertext_shared.{module}.optimize_for_inference"))
        patches.enter_context(mock.patch("lewis.pipeline.Seq2SeqGenerator", StockGenerator))
        precision = "fp32" if config.precision == "int8" else config.precision
        editor = lewis.Editor.from_pretrained(device=config.device, precision=precision)
    return lambda rows: list(editor.stream([lewis.Request(**row) for row in rows]))


def load_classification(config: RunConfig) -> Workload:
    directory = serialization.resolve_run_directory("starter") / "classifier"
    dtype = getattr(torch, config.peer_dtype)
    model, tokenizer, _ = serialization.load_model(directory, "classifier", dtype)
    classifier = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device=config.device
    )
    return lambda rows: classifier(
        sorted(get_texts(rows), key=len), batch_size=CLASSIFICATION_BATCH_SIZE
    )


def load_transfer_scoring(config: RunConfig) -> Workload:
    """Style labels, BLEU and GPT-2's loss. Like `lewis.evaluate`, each call loads both models."""
    import sacrebleu

    build_pipeline = transformers.pipeline  # transformers imports it lazily

    def score_rows(rows: list[Row]) -> tuple:
        hypotheses = get_texts(rows)
        judge = build_pipeline("text-classification", lewis.ScoreConfig.judge, device=config.device)
        model, tokenizer = load_model(GPT2, config)
        return (
            judge(sorted(hypotheses, key=len), batch_size=CLASSIFICATION_BATCH_SIZE),
            sacrebleu.corpus_bleu(hypotheses, [get_texts(rows, "reference")]),
            compute_losses(model, tokenizer(hypotheses).input_ids),
        )

    return score_rows
