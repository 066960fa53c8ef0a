"""The search loop, and the top-k candidates that selection rules choose from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steertext_shared.decoding.state import DecoderState

Selection = tuple[list[int], list[int]]
"""The parent row and the next token of each new row. The search ends when they are empty."""

TokenIndices = tuple[np.ndarray, np.ndarray]
"""Row indices and token ids of equal length, which index `log_probs`."""

NO_TOKEN_INDICES: TokenIndices = (np.empty(0, int), np.empty(0, int))
_BLOCK_SIZE = 64


def run_search(state: DecoderState, rule: Callable[[DecoderState], Selection]) -> None:
    while (selection := rule(state))[0]:
        state.advance(*selection)
    state.check_overflow()


class TopKQuery(NamedTuple):
    """The scores that one input needs. Its row indices start at 0."""

    row_count: int
    top_k: int
    banned: TokenIndices = NO_TOKEN_INDICES
    """Tokens that are excluded from the top k."""
    requested: TokenIndices = NO_TOKEN_INDICES
    """Tokens to score even if they are banned or outside the top k."""


class TopKCandidates(NamedTuple):
    first_row: int
    """The index in the batch of the input's row 0."""
    tokens: np.ndarray
    """[rows, top_k], most probable first. `log_probs` has the same shape."""
    log_probs: np.ndarray
    requested_log_probs: np.ndarray


def get_top_candidates(
    log_probs: Tensor, queries: Sequence[TopKQuery], banned_ids: Tensor | None = None
) -> list[TopKCandidates]:
    """Answer all `queries` together. `banned_ids` applies to every row.

    Banned entries of `log_probs`, [rows, vocabulary], are set to -inf in place.
    """
    first_rows = np.cumsum([0, *(query.row_count for query in queries)]).tolist()[:-1]

    def flatten_indices(indices_by_query: list[TokenIndices]) -> Tensor:
        flat_indices = [
            (rows + first_row) * log_probs.shape[1] + tokens
            for (rows, tokens), first_row in zip(indices_by_query, first_rows, strict=True)
        ]
        return torch.from_numpy(np.concatenate(flat_indices)).to(log_probs.device)

    requested = log_probs.take(flatten_indices([query.requested for query in queries]))
    banned_indices = flatten_indices([query.banned for query in queries])
    log_probs.view(-1).index_fill_(0, banned_indices, -torch.inf)
    if banned_ids is not None:
        log_probs.index_fill_(1, banned_ids, -torch.inf)
    top_k = compute_top_k(log_probs, max(query.top_k for query in queries))
    values, tokens, requested_values = (tensor.cpu().numpy() for tensor in (*top_k, requested))
    candidates = []
    start = 0
    for query, first_row in zip(queries, first_rows, strict=True):
        block = slice(first_row, first_row + query.row_count), slice(query.top_k)
        end = start + len(query.requested[0])
        candidates.append(
            TopKCandidates(first_row, tokens[block], values[block], requested_values[start:end])
        )
        start = end
    return candidates


def compute_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`. On a CPU, only the `count` blocks with the highest maxima are read."""
    row_count, column_count = scores.shape
    if scores.device.type != "cpu" or count * _BLOCK_SIZE * 4 > column_count:
        return scores.topk(min(count, column_count))
    tail_start = column_count - column_count % _BLOCK_SIZE
    blocks = scores[:, :tail_start].unflatten(1, (-1, _BLOCK_SIZE))
    block_indices = blocks.amax(-1).topk(count, sorted=False).indices
    top_blocks = blocks[torch.arange(row_count)[:, None], block_indices].flatten(1)
    values, indices = torch.cat([top_blocks, scores[:, tail_start:]], 1).topk(count)
    block_starts = torch.nn.functional.pad(block_indices * _BLOCK_SIZE, (0, 1), value=tail_start)
    return values, block_starts.gather(1, indices // _BLOCK_SIZE) + indices % _BLOCK_SIZE
