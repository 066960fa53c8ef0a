"""Which tokens a row considers, and the bias on each. Biases are in units of log-probability.

Steering affects only which valid text is chosen. The guarantee does not depend on it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.closing import (
    DECISIVE_BIAS,
    WORDS_PER_SENTENCE,
    WORDS_PER_TOKEN,
    compute_closing_biases,
    compute_ending_bias,
    compute_gap,
    measure_capacity,
)
from neurologic_ltl.decoding.engine.options import ENDING, KEYWORD, OPENING, SelectedOptions
from neurologic_ltl.decoding.engine.state import ConstraintState, gather_rows
from neurologic_ltl.decoding.engine.tables import Tables
from neurologic_ltl.logic.symbols import LETTER, MARK
from steertext_shared.decoding.search import compute_top_k

_MAX_PHRASE_CANDIDATES = 32
_MIN_PLAN_LOG_PROB = -1e3
"""Replaces -inf, so that a row that must follow its plan keeps a finite score."""

_MAX_DEADLINE_BONUS = 12.0
_EXPECTED_TOKENS_PER_PLAN_TOKEN = 3
_SENTENCE_END_RESERVE = (8, 24)
"""The range of tokens reserved for ending the sentence after the last phrase."""
_MAX_TOKENS_PER_PHRASE = 120
"""The limit on a phrase's share of the budget."""
_LAG_BONUS = 6.0
"""The bonus when the tokens since the last phrase equal an even share of the budget."""
_MAX_LAG_BONUS = 14.0
_COOLDOWN_TOKENS = 4
"""After a phrase, a single text's bonus rises from 0 to its full value in this many tokens."""
_COMMITMENT_FACTOR = 3.0
"""A partial phrase's next token gets this multiple of the bias on its previous one."""


class SteeringParameters(NamedTuple):
    """Each tensor is [inputs]."""

    pace: Tensor
    is_prompted: Tensor
    """Whether the prompt names most of the required phrases."""
    token_budget: Tensor
    min_new_tokens: Tensor
    is_enabled: bool
    is_single_text: bool
    """False in a beam, which compares alternatives and can return to an earlier sentence end."""
    follows_source: bool
    """Whether a source text decides where sentences end, as in translation."""


class Candidates(NamedTuple):
    """Each is [rows, candidates]. A row has each token once, with a finite log-probability."""

    tokens: Tensor
    log_probs: Tensor
    biases: Tensor
    is_phrase_token: Tensor
    gains: Tensor
    """The predicted decrease of the unmet count, once the phrase is complete."""
    group_changes: Tensor
    unmatched_counts: Tensor
    """The number of the phrase's tokens that would remain."""
    phrase_lengths: Tensor


class Proposal(NamedTuple):
    candidates: Candidates
    plan_log_probs: Tensor
    """[rows] Those of `ConstraintState.plan_token`."""
    would_end: Tensor
    """[rows] Whether an end token is likelier than not, though the formula does not allow one."""
    would_stop: Tensor
    """[rows] The same for a full stop, if `follows_source`. Any other token extends a sentence."""


def compute_phrase_bonus(
    tables: Tables, steering: SteeringParameters, state: ConstraintState
) -> Tensor:
    """Return [rows]: `pace`, plus a term for a near deadline or a long time without a phrase."""
    progress = state.progress
    token_budgets = steering.token_budget.index_select(0, state.inputs)
    tokens_left = state.remaining_tokens - (token_budgets // 10).clamp(*_SENTENCE_END_RESERVE)
    tokens_left = tokens_left - tables.parameters.ending_cost.index_select(0, state.inputs)
    if tables.has_length_bounds:
        margins = tables.parameters.highs.index_select(0, state.inputs) - state.lengths
        words_left = torch.minimum(margins[:, 0] - 3, (margins[:, 1] + 0.7) * WORDS_PER_SENTENCE)
        tokens_left = torch.minimum(tokens_left, words_left / WORDS_PER_TOKEN)
    tokens_left = tokens_left.clamp_min(1)
    expected_tokens = _EXPECTED_TOKENS_PER_PLAN_TOKEN * (progress.phrase_cost + 1)
    bonus = _MAX_DEADLINE_BONUS * (expected_tokens / tokens_left).clamp(max=1) ** 4
    if steering.is_single_text:
        share = (tokens_left + state.idle_count) / (progress.unmet_count + 1)
        lag = state.idle_count / share.clamp(max=_MAX_TOKENS_PER_PHRASE)
        bonus = torch.maximum(bonus, (_LAG_BONUS * lag**2).clamp(max=_MAX_LAG_BONUS))
    bonus = bonus + steering.pace.index_select(0, state.inputs)
    if steering.is_single_text:
        bonus = bonus * (state.idle_count / _COOLDOWN_TOKENS).clamp(max=1)
    return bonus * steering.is_enabled


def propose_candidates(
    tables: Tables,
    steering: SteeringParameters,
    state: ConstraintState,
    log_probs: Tensor,
    top_k: int,
    phrase_bonus: Tensor,
    blocked_tokens: Tensor | None,
) -> Proposal:
    """See `CompiledConstraints.propose_candidates`."""
    flags = tables.tokens.flags
    next_tokens = gather_rows(tables.segment_tokens, state.phrase_pointers)
    plan_log_probs, phrase_log_probs, columns, other_tokens, other_log_probs = _read_log_probs(
        tables, state, log_probs, top_k, next_tokens, blocked_tokens
    )
    options = tables.options.select_options(state, columns)
    partial_columns = tables.options.list_following_columns(state.first_option)
    partials = tables.options.select_options(state, partial_columns)
    partial_count = partial_columns.shape[1]

    other_ids = other_tokens.clamp(max=tables.tokens.size - 1)
    is_end = gather_rows(flags.is_end, other_ids)
    end_log_probs = other_log_probs.masked_fill(~is_end, -torch.inf).amax(1, keepdim=True)
    phrase_biases = _compute_phrase_biases(state, options, phrase_bonus[:, None])
    biases = torch.zeros_like(other_log_probs)
    if steering.is_single_text:  # a beam verifies its extensions instead
        biases -= _compute_suffix_penalties(tables, state, other_ids)
    is_short = state.progress.unmet_count > 0
    is_ending = options.kinds == ENDING
    if steering.is_single_text or tables.has_length_bounds or tables.has_ending:
        capacity = measure_capacity(tables, state, steering.is_single_text)
        is_short |= (capacity.deficits > 0).any(1)
        biases += compute_closing_biases(tables, state, capacity, other_ids, is_end, end_log_probs)
        option_log_probs = phrase_log_probs[:, partial_count:]
        ending_log_probs = option_log_probs.masked_fill(~is_ending, -torch.inf)
        ending_bias = compute_ending_bias(state, capacity, end_log_probs, ending_log_probs)
        phrase_biases = torch.where(is_ending, ending_bias, phrase_biases)
        if steering.is_single_text:
            # Where the model would end the text, a needed phrase inherits that probability.
            is_needed = (options.gains > 0) & ~is_ending
            gap = compute_gap(end_log_probs, option_log_probs.masked_fill(~is_needed, -torch.inf))
            phrase_biases = torch.maximum(phrase_biases, gap * is_needed)
    partial_gains = partials.gains.clamp_min(0) * (partials.kinds != ENDING)
    commitment = _compute_commitment(state, partials, steering.is_single_text)
    phrase_biases *= ~((state.phrase_pointers > 0) & (commitment > 0)).any(1, keepdim=True)

    length = steering.token_budget.index_select(0, state.inputs) - state.remaining_tokens
    is_too_short = length < steering.min_new_tokens.index_select(0, state.inputs)
    other_log_probs.masked_fill_(is_end & (is_too_short | ~state.is_satisfied)[:, None], -torch.inf)
    zeros = torch.zeros_like(other_tokens)
    next_counts = gather_rows(tables.segment_counts, state.phrase_pointers)
    columns_by_field = (  # of the partial phrases, the options and the other tokens
        (next_tokens, options.tokens, other_tokens),
        (phrase_log_probs, other_log_probs),
        (phrase_bonus[:, None] * partial_gains + commitment, phrase_biases, biases),
        (torch.ones_like(phrase_log_probs, dtype=torch.bool), zeros.bool()),
        (partial_gains, options.gains.clamp_min(0) * ~is_ending, zeros),
        (partials.group_changes, options.group_changes, zeros),
        (next_counts - 1, options.lengths - 1, zeros),
        (partials.lengths.clamp_min(1), options.lengths.clamp_min(1), zeros + 1),
    )
    candidates = Candidates(*(torch.cat(parts, 1) for parts in columns_by_field))
    would_stop = torch.zeros_like(is_short)
    if steering.follows_source:
        is_terminator = gather_rows(flags.is_terminator, other_ids)
        would_stop = is_short & ((other_log_probs.exp() * is_terminator).sum(1) > 0.5)
    return Proposal(
        candidates._replace(biases=candidates.biases * steering.is_enabled),
        plan_log_probs[:, 0].clamp_min(_MIN_PLAN_LOG_PROB),
        (end_log_probs[:, 0].exp() > 0.5) & is_short,
        would_stop,
    )


def _compute_suffix_penalties(tables: Tables, state: ConstraintState, tokens: Tensor) -> Tensor:
    """Penalize each of `tokens` that would turn a phrase that just ended into another word."""
    first_kinds = gather_rows(tables.tokens.pieces.first_kinds, tokens)
    penalties = state.last_bias.clamp_min(0) * ((state.idle_count == 0) & (state.context == LETTER))
    return penalties[:, None] * ((first_kinds == LETTER) | (first_kinds == MARK))


def _compute_commitment(
    state: ConstraintState, partials: SelectedOptions, is_single_text: bool
) -> Tensor:
    """Return the additional bias on the next token of each partial phrase.

    A beam keeps other hypotheses, so it commits only to an opening or an ending.
    """
    # After "shovel", the longer form "shoveling" is allowed and not rewarded.
    last_biases = state.last_bias * ((state.idle_count > 0) & ~state.is_satisfied)
    commitment = (_COMMITMENT_FACTOR * last_biases).clamp(0, DECISIVE_BIAS)[:, None]
    return commitment if is_single_text else commitment * (partials.kinds != KEYWORD)


def _compute_phrase_biases(
    state: ConstraintState, options: SelectedOptions, bonus: Tensor
) -> Tensor:
    # The start of a phrase earns half as much for each start that was abandoned.
    start_bonus = bonus * 0.5 ** state.abandoned_count[:, None]
    is_rewarded = (options.gains > 0) & (options.tokens != state.tokens[:, None])
    biases = torch.where(options.lengths > 1, start_bonus, bonus) * is_rewarded
    return biases.masked_fill_(options.kinds == OPENING, DECISIVE_BIAS)


def _read_log_probs(
    tables: Tables,
    state: ConstraintState,
    log_probs: Tensor,
    top_k: int,
    next_tokens: Tensor,
    blocked_tokens: Tensor | None,
) -> tuple[Tensor, ...]:
    """This is the only access to `log_probs`, which may be on another device than `state`.

    `next_tokens` continue the partial phrases.
    Return the log-probabilities of the plan token and of the phrase tokens, the columns of the
    options among those, the other tokens, and their log-probabilities.
    """
    device = log_probs.device
    options = tables.options
    is_partial = state.phrase_pointers > 0
    is_shared = (next_tokens[:, :, None] == next_tokens[:, None]) & is_partial[:, None]
    is_partial &= ~is_shared.tril(-1).any(2)
    is_useful = options.find_useful(state).to(device)
    option_tokens = options.tokens.index_select(0, state.inputs).to(device) * is_useful
    plan_log_probs = log_probs.gather(1, state.plan_token.to(device)[:, None])
    next_log_probs = _take_log_probs(log_probs, next_tokens.to(device), is_partial.to(device))
    priorities = log_probs.gather(1, option_tokens).masked_fill_(~is_useful, -torch.inf)
    priorities += options.priorities.index_select(0, state.inputs).to(device)
    # Of the options that share a first token, only the shortest counts towards the limit.
    is_repeated = (option_tokens[:, 1:] == option_tokens[:, :-1]) & is_useful[:, :-1]
    priorities[:, 1:].masked_fill_(is_repeated, -torch.inf)
    priorities, columns = priorities.topk(min(_MAX_PHRASE_CANDIDATES, options.width))
    option_tokens = option_tokens.gather(1, columns)
    is_selected = priorities > -torch.inf
    is_selected[:, 1:] &= option_tokens[:, 1:] != option_tokens[:, :-1]  # shared first tokens
    option_log_probs = _take_log_probs(log_probs, option_tokens, is_selected)
    if blocked_tokens is not None:
        blocked_tokens = blocked_tokens.to(device)
        penalties = torch.where(blocked_tokens >= 0, -torch.inf, 0.0)
        log_probs.scatter_add_(1, blocked_tokens.clamp_min(0), penalties)
    if (exclusions := tables.exclusions) is not None:
        width = min(log_probs.shape[1], tables.tokens.size - 1)
        exclusions = exclusions[:, :width].to(device)
        if len(exclusions) > 1:
            exclusions = exclusions[tables.exclusion_indices[state.inputs].to(device)]
        log_probs[:, :width].add_(exclusions)
    closing_tokens = tables.tokens.closing_tokens.to(device)
    closing_log_probs = log_probs.index_select(1, closing_tokens)
    top_log_probs, top_tokens = compute_top_k(
        log_probs.index_fill_(1, closing_tokens, -torch.inf), top_k
    )
    tokens = torch.cat([closing_tokens.expand(len(log_probs), -1), top_tokens], 1)
    parts = [plan_log_probs, next_log_probs, option_log_probs, columns, tokens]
    values = torch.cat([*parts, closing_log_probs, top_log_probs], 1)  # fp32 holds an id exactly
    sizes = [
        1,
        next_tokens.shape[1] + columns.shape[1],
        columns.shape[1],
        tokens.shape[1],
        tokens.shape[1],
    ]
    plan_log_probs, phrase_log_probs, columns, tokens, other_log_probs = values.to(
        state.inputs.device
    ).split(sizes, 1)
    return plan_log_probs, phrase_log_probs, columns.long(), tokens.long(), other_log_probs


def _take_log_probs(log_probs: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """Return those of `tokens`, or -inf outside `mask`. Exclude them from later candidates."""
    values = log_probs.gather(1, tokens).masked_fill_(~mask, -torch.inf)
    log_probs.scatter_add_(1, tokens, torch.where(mask, -torch.inf, 0.0))
    return values
