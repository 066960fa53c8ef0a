"""Teacher forcing: labelled token sequences, their batches and per-label losses."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from steertext_shared.errors import InputError

Features = dict[str, list[int]]
"""One example's model inputs, with `labels` and `parts` at the positions that predict them.

A label's part is the positive number of its loss term. Part 0 means that there is no label.
"""

Batch = dict[str, Tensor]

TARGET = 1
"""The part whose perplexity is the validation metric."""


def build_causal_features(tokens: list[int], parts: list[int]) -> Features:
    """`parts` has one entry per token. The first token is never a label."""
    return {"input_ids": tokens[:-1], "labels": tokens[1:], "parts": parts[1:]}


def get_decoder_start_token(generation_config: GenerationConfig) -> int:
    """`decoder_start_token_id`, or else `bos_token_id`, as in transformers' `generate`."""
    for token in (generation_config.decoder_start_token_id, generation_config.bos_token_id):
        if token is not None:
            return int(token)
    raise InputError("the model has no decoder_start_token_id; set it in generation_config.json")


def build_pair_features(model: PreTrainedModel, prompt: list[int], target: list[int]) -> Features:
    parts = [TARGET] * len(target)
    if not model.config.is_encoder_decoder:
        return build_causal_features(prompt + target, [0] * len(prompt) + parts)
    return {
        "input_ids": prompt,
        "attention_mask": [1] * len(prompt),
        "decoder_input_ids": [get_decoder_start_token(model.generation_config), *target[:-1]],
        "labels": target,
        "parts": parts,
    }


def build_class_features(tokens: list[int], label: int) -> Features:
    mask = [1] * len(tokens)
    return {"input_ids": tokens, "attention_mask": mask, "labels": [label], "parts": [TARGET]}


def collate_features(rows: Sequence[Features]) -> Batch:
    """Pad with 0 on the right, where a causal model needs no attention mask."""
    return {key: pad_sequence([torch.tensor(row[key]) for row in rows], True) for key in rows[0]}


def split_batch(batch: Batch, token_budget: int) -> Iterator[Batch]:
    """Yield micro-batches of about `token_budget` tokens, grouped by length."""
    mask = batch.get("attention_mask", batch["parts"])
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    lengths, order = ((mask > 0) * positions).amax(1).sort(stable=True)
    batch_count = min(len(order), math.ceil(int(lengths.sum()) / token_budget))
    for rows in order.tensor_split(batch_count):
        micro_batch = {key: value[rows] for key, value in batch.items()}
        if "attention_mask" not in batch:  # a causal model needs no position after the last label
            end = int(((micro_batch["parts"] > 0) * positions).max())
            micro_batch = {key: value[:, :end] for key, value in micro_batch.items()}
        yield micro_batch


def compute_label_losses(
    model: nn.Module, head: nn.Module, batch: Batch, smoothing: float = 0.0
) -> Tensor:
    """Each label's cross-entropy, [rows, positions], and 0 where there is no label.

    The output layer, `head`, takes a third of the time, so it runs only at labelled positions.
    """
    has_label = batch["parts"] > 0
    inputs = {key: value for key, value in batch.items() if key.endswith(("_ids", "_mask"))}
    with head.register_forward_pre_hook(lambda _, hidden: hidden[0][has_label][None]):
        logits = model(**inputs, use_cache=False).logits[0]
    losses = nn.functional.cross_entropy(
        logits.float(), batch["labels"][has_label], reduction="none", label_smoothing=smoothing
    )
    return losses.new_zeros(has_label.shape).masked_scatter(has_label, losses)


def compute_class_losses(model: nn.Module, batch: Batch) -> Tensor:
    """A sequence classifier's cross-entropy, [rows, 1]."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return nn.functional.cross_entropy(
        logits.float()[:, :, None], batch["labels"], reduction="none"
    )
