"""Unmodified transformers models, and batches sorted by length."""

from collections.abc import Iterable, Iterator, Sized
from itertools import batched

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from harness.timing import RunConfig


def load_model(name: str, config: RunConfig) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a causal or an encoder-decoder model, with a tokenizer that pads for `generate`."""
    is_encoder_decoder = AutoConfig.from_pretrained(name).is_encoder_decoder
    model_class = AutoModelForSeq2SeqLM if is_encoder_decoder else AutoModelForCausalLM
    model = model_class.from_pretrained(name, dtype=config.peer_dtype).to(config.device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right" if is_encoder_decoder else "left"
    return model, tokenizer


def batch_by_length[Item: Sized](items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    return map(list, batched(sorted(items, key=len), batch_size, strict=False))


def get_batch_size(config: RunConfig, hypotheses_per_input: int) -> int:
    """The number of inputs that gives as many hypotheses as the packages' default batch."""
    return (1280 if config.device.startswith("cuda") else 160) // hypotheses_per_input


@torch.no_grad()
def compute_losses(model: PreTrainedModel, sequences: list[list[int]]) -> list[float]:
    """Return a causal model's own mean loss on each batch of 16 sequences."""
    losses = []
    for batch in batch_by_length(sequences, 16):
        labels = torch.nn.utils.rnn.pad_sequence(
            list(map(torch.tensor, batch)), batch_first=True, padding_value=-100
        ).to(model.device)
        losses.append(model(labels.clamp_min(0), labels=labels, use_cache=False).loss.item())
    return losses
