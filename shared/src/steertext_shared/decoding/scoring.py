"""Log-probabilities of given tokens under a causal model. A shared prefix is computed once.

The rows form a trie. The model processes its nodes in depth-first order as one unpadded sequence,
in which each node attends only to its ancestors.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from steertext_shared.decoding.longrope import get_longrope_threshold
from steertext_shared.decoding.state import supports_padding
from steertext_shared.decoding.tree_cache import TREE_MODEL_TYPES, build_additive_mask
from steertext_shared.hardware.batching import map_batches
from steertext_shared.hardware.numerics import check_finite
from steertext_shared.models.features import (
    TARGET,
    build_causal_features,
    collate_features,
    compute_label_losses,
)

_NODES_PER_PASS = {"cpu": 320, "mps": 1024, "cuda": 2048}
_ROWS_PER_TRIE = 4096


def compute_log_probs(model: PreTrainedModel, rows: Sequence[list[int]]) -> Iterator[Tensor]:
    """Yield, for each row, the log-probabilities of its tokens after the first."""
    scored_rows = [row for row in rows if len(row) > 1]
    lengths = [len(row) - 1 for row in scored_rows]  # the last token is not an input
    max_length = max(lengths, default=1)
    threshold = get_longrope_threshold(model.config)
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if (
        model.config.model_type in TREE_MODEL_TYPES
        and (not window or max_length <= window)
        and supports_padding(model)
        # Rows on different sides of the threshold cannot share a prefix.
        and (threshold is None or max_length <= threshold)
    ):
        batch_fn = partial(_score_as_trie, model)
        batch_size = _ROWS_PER_TRIE
    else:
        batch_fn = partial(_score_with_padding, model)
        batch_size = max(1, 6 * _NODES_PER_PASS[model.device.type] // max_length)
    results = map_batches(batch_fn, scored_rows, lengths, batch_size, split_length=threshold)
    finite_results = (check_finite(scores, "the model's output") for scores in results)
    return (next(finite_results) if len(row) > 1 else torch.zeros(0) for row in rows)


def _score_with_padding(model: PreTrainedModel, rows: Sequence[list[int]]) -> list[Tensor]:
    batch = collate_features([build_causal_features(row, [TARGET] * len(row)) for row in rows])
    inputs = {key: value.to(model.device) for key, value in batch.items()}
    losses = compute_label_losses(model, model.get_output_embeddings(), inputs).cpu()
    return [-row_losses[: len(row) - 1] for row_losses, row in zip(losses, rows, strict=True)]


def _score_as_trie(model: PreTrainedModel, rows: Sequence[list[int]]) -> list[Tensor]:
    nodes, paths = _build_trie([tuple(row[:-1]) for row in rows])
    tokens, depths, subtree_ends = torch.tensor(nodes, device=model.device).T
    labels = tokens.new_tensor([token for row in rows for token in row[1:]])
    label_nodes = tokens.new_tensor([node for path in paths for node in path])
    log_probs = torch.zeros(len(labels), device=model.device)
    cache = DynamicCache()
    cached_nodes = tokens[:0]
    pass_count = math.ceil(len(nodes) / _NODES_PER_PASS[model.device.type])
    for new_nodes in torch.arange(len(nodes), device=model.device).tensor_split(pass_count):
        ancestors = (subtree_ends[cached_nodes] > new_nodes[0]).nonzero()[:, 0]
        for layer in cache.layers:
            layer.keys = layer.keys[:, :, ancestors]
            layer.values = layer.values[:, :, ancestors]
        cached_nodes = torch.cat([cached_nodes[ancestors], new_nodes])
        queries = new_nodes[:, None]
        visible = (cached_nodes <= queries) & (queries < subtree_ends[cached_nodes])
        mask = build_additive_mask(visible, model.dtype)
        inputs = {"position_ids": depths[new_nodes][None], "attention_mask": mask[None, None]}
        scores = model(tokens[new_nodes][None], **inputs, cache=cache, use_cache=True).logits
        scores = scores[0].float()
        torch.log_softmax(scores, -1, out=scores)
        in_pass = (label_nodes >= new_nodes[0]) & (label_nodes <= new_nodes[-1])
        log_probs[in_pass] = scores[label_nodes[in_pass] - new_nodes[0], labels[in_pass]]
    return list(log_probs.cpu().split([len(path) for path in paths]))


def _build_trie(rows: list[tuple[int, ...]]) -> tuple[list[list[int]], list[list[int]]]:
    """Return the nodes, as [token, depth, end of subtree], and each row's node indices."""
    nodes: list[list[int]] = []
    path: list[int] = []
    paths = {}
    for row in sorted(set(rows)):
        shared_length = 0
        while shared_length < len(path) and nodes[path[shared_length]][0] == row[shared_length]:
            shared_length += 1
        first_node = len(nodes)
        nodes += [[row[depth], depth, 0] for depth in range(shared_length, len(row))]
        path = paths[row] = [*path[:shared_length], *range(first_node, len(nodes))]
        for node in path:
            nodes[node][2] = len(nodes)
    return nodes, [paths[row] for row in rows]
