"""A row's state after a token: its DFA states, and the cheapest plan that it then has."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from neurologic_ltl.decoding.engine.leaf_tables import COMPLETION_COLUMN
from neurologic_ltl.decoding.engine.planning import ClosedTexts, find_plans
from neurologic_ltl.decoding.engine.state import (
    ConstraintState,
    Progress,
    drop_padding,
    find_possible_rows,
    gather_rows,
    may_have_any,
    select_rows,
)
from neurologic_ltl.decoding.engine.tables import LENGTH_BITS, Tables
from neurologic_ltl.decoding.engine.token_tables import NO_CHARACTER, SAME_CONTEXT, Pieces
from neurologic_ltl.logic.additive_planner import UNBOUNDED
from neurologic_ltl.logic.symbols import PADDING


def find_phrase_pointers(
    tables: Tables, state: ConstraintState, tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return whether each token continues a phrase, and whether it starts one.

    Then return the next `phrase_pointers` and `first_option`.
    """
    is_next, next_pointers = _follow_pointers(tables, state.phrase_pointers, tokens[:, None])
    is_continuation = is_next.any(1)
    is_start, start_pointers, first_options = tables.options.find_starts(state, tokens)
    return (
        is_continuation,
        is_start,
        torch.where(is_continuation[:, None], next_pointers, start_pointers),
        torch.where(is_continuation, state.first_option, first_options),
    )


def _follow_pointers(tables: Tables, pointers: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each token is the one at its pointer, and if so the next pointer, or 0."""
    is_next = (pointers > 0) & (gather_rows(tables.segment_tokens, pointers) == tokens)
    has_successor = is_next & (gather_rows(tables.segment_counts, pointers) > 1)
    return is_next, (pointers + 1) * has_successor


class Cursor(NamedTuple):
    """The part of a row's state that reading symbols changes."""

    inputs: Tensor
    dfa_states: Tensor
    lengths: Tensor
    context: Tensor
    is_valid: Tensor

    def read_pieces(self, tables: Tables, *pieces: Pieces) -> Cursor:
        """Append each of `pieces`, which has a row for each row of the cursor."""
        context = self.context
        is_valid = self.is_valid
        parts = []
        for first_kinds, symbols, contexts in pieces:
            indices = context * tables.tokens.may_follow.shape[1] + first_kinds
            is_valid = is_valid & tables.tokens.may_follow.flatten().index_select(0, indices)
            parts += [tables.tokens.boundaries.flatten(0, 1).index_select(0, indices), symbols]
            context = torch.where(contexts == SAME_CONTEXT, context, contexts)
        states, entries = self._read_symbols(tables, drop_padding(torch.cat(parts, 1)))
        increments = gather_rows(tables.length_increments, entries[:, :, 0]).sum(0)
        shifts = torch.arange(0, 3 * LENGTH_BITS, LENGTH_BITS, device=context.device)
        lengths = self.lengths + (increments[:, None] >> shifts & (1 << LENGTH_BITS) - 1)
        return Cursor(self.inputs, states, lengths, context, is_valid)

    def close_word(self, tables: Tables, remaining_tokens: Tensor) -> ClosedTexts:
        states, _ = self._read_symbols(tables, tables.tokens.closings.index_select(0, self.context))
        return ClosedTexts(
            self.inputs, states, self.lengths, self.context, remaining_tokens, self.is_valid
        )

    def _read_symbols(self, tables: Tables, symbols: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next states, and the table entries that were read: [length, rows, DFAs]."""
        entries = gather_rows(tables.columns, symbols.T + 256 * self.inputs)
        states = self.dfa_states.flatten()
        for offsets in entries.flatten(1):
            states = tables.transitions.index_select(0, offsets.add_(states))
        return states.view(self.dfa_states.shape), entries


def read_tokens(tables: Tables, state: ConstraintState, tokens: Tensor) -> tuple[Cursor, Tensor]:
    """Return the cursor and the pending character after `tokens`."""
    vocabulary = tables.tokens
    is_valid = vocabulary.flags.is_usable.index_select(0, tokens)
    pending = state.pending_character
    pieces = [vocabulary.pieces.select_rows(tokens)]
    if may_have_any(vocabulary.flags.is_partial.index_select(0, tokens) | (pending[:, 1] > 0)):
        fragments = vocabulary.fragments.index_select(0, tokens)
        head_count, head_bits, is_only_head = fragments[:, :3].unbind(1)
        bits = pending[:, 0] << 6 * head_count | head_bits
        missing_count = pending[:, 1] - head_count
        is_valid &= (missing_count == 0) | ((missing_count > 0) & (is_only_head > 0))
        is_complete = (head_count > 0) & (missing_count == 0)
        is_valid &= ~is_complete | ((pending[:, 2] <= bits) & (bits < NO_CHARACTER))
        code_points = bits.masked_fill(~(is_complete & is_valid), NO_CHARACTER)
        pieces.insert(0, vocabulary.characters.select_rows(code_points))
        unfinished = torch.stack([bits, missing_count, pending[:, 2]], 1)
        pending = torch.where(missing_count[:, None] > 0, unfinished, fragments[:, 3:])
    cursor = Cursor(state.inputs, state.dfa_states, state.lengths, state.context, is_valid)
    return cursor.read_pieces(tables, *pieces), pending


class PlanChoice(NamedTuple):
    costs: Tensor
    pointers: Tensor
    tokens: Tensor
    counter_phases: Tensor
    progress: Progress


def choose_plans(
    tables: Tables,
    parent: ConstraintState,
    tokens: Tensor,
    cursor: Cursor,
    pending: Tensor,
    phrase_pointers: Tensor,
) -> PlanChoice:
    """Choose the cheapest of three plans for each row that has read one of `tokens`.

    They start by closing the last word, by completing the partial phrase or character, and with
    the rest of the parent's plan. The last one is why the parent's `plan_token` is always valid.
    """
    row_count = len(tokens)
    remaining_tokens = parent.remaining_tokens - 1
    has_pending = pending[:, 1] > 0
    texts = cursor._replace(is_valid=cursor.is_valid & ~has_pending).close_word(
        tables, remaining_tokens
    )
    shortest = (phrase_pointers > 0).byte().argmax(1, keepdim=True)
    suffix_pointers = phrase_pointers.gather(1, shortest)[:, 0]
    if tables.has_completions:
        completions = gather_rows(tables.transitions, cursor.dfa_states + COMPLETION_COLUMN).amax(1)
        suffix_pointers = torch.where(
            suffix_pointers > 0, suffix_pointers, completions * ~has_pending
        )
    has_suffix = cursor.is_valid & ((suffix_pointers > 0) | has_pending)
    rows = find_possible_rows(has_suffix)
    if len(rows):
        suffix = _build_suffixes(tables, suffix_pointers[rows], pending[rows])
        start = select_rows(cursor, rows)._replace(is_valid=has_suffix[rows] & suffix.is_valid)
        end = start.read_pieces(tables, suffix.pieces)
        completed_texts = end.close_word(tables, remaining_tokens[rows] - suffix.token_counts)
        texts = ClosedTexts(*map(torch.cat, zip(texts, completed_texts, strict=True)))
    plans = find_plans(tables, texts)

    costs = plans.costs[:row_count]
    is_closable = costs < UNBOUNDED
    pointers = plans.pointers[:row_count]
    is_planned, parent_pointers = _follow_pointers(tables, parent.plan_pointer, tokens)
    is_inherited = is_planned & (parent_pointers > 0) & (parent.plan_cost - 1 < costs)
    costs = torch.where(is_inherited, parent.plan_cost - 1, costs)
    pointers = torch.where(is_inherited, parent_pointers, pointers)
    filler_tokens = tables.parameters.filler_token.index_select(0, parent.inputs)
    next_tokens = torch.where(
        pointers > 0, tables.segment_tokens.index_select(0, pointers), filler_tokens
    )
    if len(rows):
        suffix_costs = plans.costs[row_count:] + suffix.token_counts
        is_cheaper = suffix_costs < costs[rows]
        costs[rows] = torch.where(is_cheaper, suffix_costs, costs[rows])
        pointers[rows] = torch.where(is_cheaper, suffix_pointers[rows], pointers[rows])
        next_tokens[rows] = torch.where(is_cheaper, suffix.first_tokens, next_tokens[rows])

    # A text that cannot close its last word is inside a phrase or a character: it has no progress.
    progress = Progress._make(
        torch.where(is_closable.view(-1, *[1] * (new.dim() - 1)), new[:row_count], old)
        for new, old in zip(plans.progress, parent.progress, strict=True)
    )
    return PlanChoice(costs, pointers, next_tokens, plans.counter_phases[:row_count], progress)


class _Suffixes(NamedTuple):
    pieces: Pieces
    token_counts: Tensor
    first_tokens: Tensor
    is_valid: Tensor


def _build_suffixes(tables: Tables, pointers: Tensor, pending: Tensor) -> _Suffixes:
    """Return the text at each pointer. Without one, complete the lowest possible character."""
    has_pointer = pointers > 0
    pieces = tables.segment_pieces.select_rows(pointers)
    token_counts = tables.segment_counts.index_select(0, pointers)
    first_tokens = tables.segment_tokens.index_select(0, pointers)
    if not tables.tokens.can_complete_characters or not may_have_any(~has_pointer):
        return _Suffixes(pieces, token_counts, first_tokens, has_pointer)
    bits, missing_counts, lowest_code_points = pending.unbind(1)
    code_points = torch.maximum(bits << 6 * missing_counts, lowest_code_points)
    is_valid = (code_points >> 6 * missing_counts == bits) & (code_points < NO_CHARACTER)
    characters = tables.tokens.characters.select_rows(code_points.clamp(max=NO_CHARACTER))
    next_bits = code_points >> 6 * (missing_counts - 1).clamp_min(0) & 0x3F
    width = max(pieces.symbols.shape[1], characters.symbols.shape[1])
    segment_symbols, character_symbols = (
        pad(p.symbols, (0, width - p.symbols.shape[1]), value=PADDING[0])
        for p in (pieces, characters)
    )
    return _Suffixes(
        Pieces(
            torch.where(has_pointer, pieces.first_kinds, characters.first_kinds),
            torch.where(has_pointer[:, None], segment_symbols, character_symbols),
            torch.where(has_pointer, pieces.contexts, characters.contexts),
        ),
        torch.where(has_pointer, token_counts, missing_counts),
        torch.where(has_pointer, first_tokens, tables.tokens.continuation_tokens[next_bits]),
        has_pointer | is_valid,
    )
