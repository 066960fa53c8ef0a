"""The biases that close sentences, paragraphs and the text in time for its limits."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.state import ConstraintState, gather_rows, select_rows
from neurologic_ltl.decoding.engine.tables import Tables

DECISIVE_BIAS = 30.0
"""More than the gap between any two plausible tokens."""
WORDS_PER_TOKEN = 0.75
WORDS_PER_SENTENCE = 20
_MAX_TERMINATOR_BIAS = 12.0
_CLOSING_WORDS = 10
"""The bias on a full stop starts this many words before a limit."""


class Capacity(NamedTuple):
    """How much a row can still write. Each is [rows]."""

    words: Tensor
    """Before the word limit, or before the token budget if the text must close within it."""
    sentence_length: Tensor
    """The number of words that another sentence would need."""
    is_sentence_end: Tensor
    is_full: Tensor
    """Whether another word would exceed a limit."""
    is_last: Tensor
    """Whether the next sentence is the last that the limit allows."""
    deficits: Tensor
    """[rows, 3] What the minimum lengths still need, the next word and the ending aside."""


def is_sentence_end(tables: Tables, state: ConstraintState) -> Tensor:
    has_words = (state.lengths[:, 0] > 0) & (state.pending_character[:, 1] == 0)
    return tables.is_sentence_end.index_select(0, state.counter_phase) & has_words


def measure_capacity(tables: Tables, state: ConstraintState, is_single_text: bool) -> Capacity:
    parameters = select_rows(tables.parameters, state.inputs)
    margins = parameters.highs - state.lengths
    words = margins[:, 0] - parameters.ending_lengths[:, 0] * ~state.is_satisfied
    budget_words = WORDS_PER_TOKEN * (state.remaining_tokens - 2 - parameters.ending_cost)
    closes_at_budget = parameters.has_ending | is_single_text
    words = torch.where(closes_at_budget, torch.minimum(words, budget_words), words)
    pending = tables.counter_phases[:, 0].index_select(0, state.counter_phase)
    return Capacity(
        words,
        ((words + state.lengths[:, 0]) / 2).clamp(1, WORDS_PER_SENTENCE),
        is_sentence_end(tables, state),
        (pending > margins).any(1),
        margins[:, 1] - parameters.ending_lengths[:, 1] <= 1,
        (parameters.lows - state.lengths - pending - parameters.ending_lengths).clamp_min(0),
    )


def _compute_shortage(capacity: Capacity) -> Tensor:
    """From 0, if another sentence fits, to 1."""
    return (4 * (1 - capacity.words / capacity.sentence_length)).clamp(0, 1)


def compute_gap(end_log_probs: Tensor, log_probs: Tensor) -> Tensor:
    """Return [rows, 1]: the bias that makes the best of `log_probs` as likely as an end token."""
    return (end_log_probs - log_probs.amax(1, keepdim=True)).nan_to_num(0, 0, 0).clamp_min(0)


def compute_ending_bias(
    state: ConstraintState, capacity: Capacity, end_log_probs: Tensor, ending_log_probs: Tensor
) -> Tensor:
    """Start the ending where the model would end, or where no other sentence fits. [rows, 1]"""
    is_ready = (state.progress.unmet_count == 0) & (capacity.deficits == 0).all(1)
    gap = compute_gap(end_log_probs, ending_log_probs)[:, 0]
    is_last_sentence = capacity.is_sentence_end & (
        capacity.is_last | (_compute_shortage(capacity) > 0.5)
    )
    biases = torch.where(is_last_sentence | (capacity.words < 1), DECISIVE_BIAS, gap)
    return (biases * is_ready)[:, None]


def compute_closing_biases(
    tables: Tables,
    state: ConstraintState,
    capacity: Capacity,
    tokens: Tensor,
    is_end: Tensor,
    end_log_probs: Tensor,
) -> Tensor:
    """Return the bias on each of `tokens`, [rows, candidates]."""
    flags = tables.tokens.flags
    has_ending = tables.parameters.has_ending.index_select(0, state.inputs)
    has_ended = has_ending & state.is_satisfied & ((state.last_bias > 0) | capacity.is_sentence_end)
    words_per_sentence = capacity.words / (1 + capacity.deficits[:, 1])
    closing_words = capacity.sentence_length.clamp(max=_CLOSING_WORDS)
    # A text is not cut off if the model ends it unaided, or after a full stop as in "plan B."
    is_terminated = gather_rows(flags.is_terminator, state.tokens.clamp_min(0))
    is_complete = is_terminated | (end_log_probs[:, 0].exp() > 0.5)
    closeness = (1 - words_per_sentence / closing_words).clamp(0, 1) * ~is_complete
    terminator_bias = _MAX_TERMINATOR_BIAS * closeness**2 * (state.progress.unmet_count == 0)
    terminator_bias = (
        terminator_bias.masked_fill(has_ended & ~is_terminated, DECISIVE_BIAS)
        * ~capacity.is_sentence_end
    )
    shortage = torch.maximum(_compute_shortage(capacity), capacity.is_full)
    is_at_limit = is_terminated & (capacity.words < 1)
    end_bias = DECISIVE_BIAS * torch.where(
        capacity.is_sentence_end | is_at_limit, shortage, -closeness
    )
    end_bias = end_bias.masked_fill(has_ended, DECISIVE_BIAS) * state.is_satisfied
    biases = gather_rows(flags.is_terminator, tokens) * terminator_bias[:, None]
    if tables.has_length_bounds:
        paragraph_words = capacity.words / capacity.deficits[:, 2].clamp_min(1)
        written_words = state.lengths[:, 0] / state.lengths[:, 2].clamp_min(1)
        is_due = (
            capacity.is_sentence_end
            & (capacity.deficits[:, 2] > 0)
            & (paragraph_words < 2 * written_words + WORDS_PER_SENTENCE)
        )
        biases += gather_rows(flags.has_newline, tokens) * (is_due * _MAX_TERMINATOR_BIAS)[:, None]
    return torch.where(is_end, end_bias[:, None], biases)
