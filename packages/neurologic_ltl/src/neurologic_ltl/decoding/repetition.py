"""Repetition control, on a history of fixed width whose last column is the latest token."""

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.state import gather_rows
from neurologic_ltl.decoding.engine.token_tables import TokenTables
from neurologic_ltl.logic.symbols import GAP

STUTTER_WINDOW = 6
_STUTTER_PENALTY = 8.0


def create_history(row_count: int, length: int, device: torch.device) -> Tensor:
    return torch.full((row_count, length), -1, device=device)


def pad_history(history: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(history, (length - history.shape[1], 0), value=-1)


def append_tokens(history: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([history[:, 1:], tokens[:, None]], 1)


def find_repeating_tokens(history: Tensor, ngram_size: int) -> Tensor | None:
    """Return [rows, any]: the tokens that would repeat an n-gram, padded with -1."""
    ngram_count = history.shape[1] - ngram_size + 1
    if not ngram_size or ngram_count < 1:
        return None
    is_match = history[:, :ngram_count] >= 0
    for offset in range(ngram_size - 1):
        end = offset + ngram_count
        is_match &= history[:, offset:end] == history[:, end, None]
    return history[:, ngram_size - 1 :].masked_fill(~is_match, -1)


def compute_stutter_penalties(tables: TokenTables, history: Tensor, tokens: Tensor) -> Tensor:
    """Penalize each of `tokens`, [rows, candidates], that starts a word as the last word starts, or
    as two words in the last `STUTTER_WINDOW` tokens do. Letter case is ignored.
    """
    recent_tokens = history[:, -STUTTER_WINDOW:].flip(1) % tables.size
    tokens = tokens.clamp(max=tables.size - 1)
    recent_ids, ids = (gather_rows(tables.word_ids, part) for part in (recent_tokens, tokens))
    has_space, recent_has_space = (
        gather_rows(tables.pieces.first_kinds, part) == GAP for part in (tokens, recent_tokens)
    )
    ends_scan = (recent_has_space | (recent_ids < 0)).long()
    is_in_last_word = ends_scan.cumsum(1) == ends_scan
    is_match = ids[:, :, None] == recent_ids[:, None]
    is_stutter = (is_match & is_in_last_word[:, None]).any(2) | (is_match.sum(2) >= 2)
    return _STUTTER_PENALTY * (is_stutter & has_space & (ids >= 0))
