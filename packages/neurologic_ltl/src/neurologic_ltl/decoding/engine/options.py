"""Options: the forms of the required phrases, towards which a row can be steered."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.leaf_tables import CompiledFormula, LeafTables
from neurologic_ltl.decoding.engine.state import ConstraintState, gather_rows
from neurologic_ltl.decoding.engine.token_tables import FULL_OPENING, TokenTables
from neurologic_ltl.logic.segments import Tokens

KEYWORD, OPENING, ENDING = range(3)
"""The kinds of option."""
_LEVEL_COUNT = FULL_OPENING + 1
_KINDS_BY_ROLE = {"starts": OPENING, "ends": ENDING}


class SelectedOptions(NamedTuple):
    """Each is [rows, selected options]."""

    tokens: Tensor
    lengths: Tensor
    kinds: Tensor
    gains: Tensor
    """See `RestGraph.gains`."""
    group_changes: Tensor


class OptionTables:
    """Each input has `width` options, sorted by first token and then by length.

    A row's *situation* is its opening level, and whether a nested clause needs a phrase. An
    *effect* describes one option in one rest state of its leaf.
    """

    def __init__(
        self,
        formulas: Sequence[CompiledFormula],
        tokens: TokenTables,
        ban: Sequence[str],
        add_tokens: Callable[[Tokens], int],
    ) -> None:
        """An option that contains a string of `ban` is omitted, if its leaf has others.

        `add_tokens` returns a pointer to its argument.
        """
        # An unused option reads the first effects, with the rest index of its input's first leaf.
        effect_count = max((len(f.leaves[0].graph.states) for f in formulas if f.leaves), default=1)
        effect_blocks = [np.zeros((effect_count, 3), int)]
        leaf_rows: dict[tuple[LeafTables, bool], list[tuple[int, ...]]] = {}
        rows_by_formula = []
        for formula in formulas:
            rows = []
            top_level_leaves = set(formula.clause.children)
            for index, leaf in enumerate(formula.leaves):
                key = leaf, leaf.leaf not in top_level_leaves
                if key not in leaf_rows:
                    leaf_rows[key] = _build_option_rows(leaf, ban, add_tokens, effect_count)
                    effect_blocks.append(_build_effects(*key))
                    effect_count += len(effect_blocks[-1])
                rows += [(*row, index) for row in leaf_rows[key]]
            rows_by_formula.append(sorted(rows))

        self.width = max(1, *map(len, rows_by_formula))
        table = np.zeros((len(formulas), self.width, 6), int)
        is_used = np.zeros(table.shape[:2], bool)
        for index, rows in enumerate(rows_by_formula):
            if rows:
                table[index, -len(rows) :] = rows
                is_used[index, -len(rows) :] = True
        effects = np.concatenate(effect_blocks)
        columns = tokens.to_tensor(table.transpose(2, 0, 1).copy())
        self.tokens, self._lengths, self._kinds, self._next_pointers = columns[:4]
        self._effect_offsets, self._leaf_indices = columns[4:]
        self._situations = tokens.to_tensor(effects[:, 0].astype(np.uint8))
        self._effects = tokens.to_tensor(effects[:, 1:].copy())
        self.priorities = 1e3 * (self._kinds == OPENING)
        """[inputs, width] Added to log-probabilities, when only some options are selected."""

        self._key_stride = tokens.size + 1
        keys = (
            np.where(is_used, table[:, :, 0], -1)
            + self._key_stride * np.arange(len(table))[:, None]
        )
        self._keys = tokens.to_tensor(keys.ravel())
        self.max_count_per_token = int(
            np.unique(keys[is_used], return_counts=True)[1].max(initial=1)
        )

    def find_useful(self, state: ConstraintState) -> Tensor:
        """Return [rows, width]: whether each option fits here and helps."""
        leaf_indices = self._leaf_indices.index_select(0, state.inputs)
        offsets = self._effect_offsets.index_select(0, state.inputs)
        return self._check_situations(
            state, offsets + state.progress.rest_indices.gather(1, leaf_indices)
        )

    def select_options(self, state: ConstraintState, columns: Tensor) -> SelectedOptions:
        """Describe the options at `columns`, [rows, selected options]."""
        indices = columns + self.width * state.inputs[:, None]
        effects = gather_rows(self._effects, self._find_effect_rows(state, indices))
        fields = (
            gather_rows(table.flatten(), indices)
            for table in (self.tokens, self._lengths, self._kinds)
        )
        return SelectedOptions(*fields, *effects.unbind(2))

    def list_following_columns(self, first_columns: Tensor) -> Tensor:
        """Return [rows, max_count_per_token], which covers the options that share a first token."""
        offsets = torch.arange(self.max_count_per_token, device=first_columns.device)
        return (first_columns[:, None] + offsets).clamp_(max=self.width - 1)

    def find_starts(self, state: ConstraintState, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return whether each token starts a useful option, then the fields for partial phrases."""
        keys = state.inputs * self._key_stride + tokens
        first_indices = self.width * state.inputs
        first_columns = torch.searchsorted(self._keys, keys) - first_indices
        indices = self.list_following_columns(first_columns) + first_indices[:, None]
        is_useful = gather_rows(self._keys, indices) == keys[:, None]
        is_useful &= self._check_situations(state, self._find_effect_rows(state, indices))
        pointers = gather_rows(self._next_pointers.flatten(), indices)
        return is_useful.any(1), pointers * is_useful, first_columns

    def _find_effect_rows(self, state: ConstraintState, indices: Tensor) -> Tensor:
        leaf_indices = gather_rows(self._leaf_indices.flatten(), indices)
        offsets = gather_rows(self._effect_offsets.flatten(), indices)
        return offsets + state.progress.rest_indices.gather(1, leaf_indices)

    def _check_situations(self, state: ConstraintState, effect_rows: Tensor) -> Tensor:
        situations = state.opening_level + _LEVEL_COUNT * state.progress.has_unmet_nested
        bits = (state.pending_character[:, 1] == 0).byte() << situations.byte()
        return (gather_rows(self._situations, effect_rows) & bits[:, None]).bool()


def _build_option_rows(
    leaf: LeafTables, ban: Sequence[str], add_tokens: Callable[[Tokens], int], first_effect: int
) -> list[tuple[int, ...]]:
    """Return each option's first token, length, kind, next pointer and effect offset."""
    options = list(enumerate(leaf.options))
    if ban:
        options = [pair for pair in options if not any(s in pair[1].text for s in ban)] or options
    kind = _KINDS_BY_ROLE.get(leaf.leaf.role, KEYWORD)
    rest_count = len(leaf.graph.states)
    return [
        (
            tokens[0],
            len(tokens),
            kind,
            add_tokens(tokens) + 1 if tokens[1:] else 0,
            first_effect + index * rest_count,
        )
        for index, (tokens, *_) in options
    ]


def _build_effects(leaf: LeafTables, is_nested: bool) -> np.ndarray:
    """Return [options * rest states, 3]: a bit set of situations, the gain and the group change."""
    graph = leaf.graph
    all_levels = (1 << _LEVEL_COUNT) - 1
    effects = []
    for _, _, phrase_index, opening_level in leaf.options:
        levels = all_levels >> opening_level << opening_level
        situations = levels << _LEVEL_COUNT | levels * (not is_nested)
        for gains, targets, group in zip(graph.gains, graph.successors, leaf.groups, strict=True):
            gain = gains[phrase_index]
            effects.append(
                (situations * (gain >= 0), gain, leaf.groups[targets[phrase_index]] - group)
            )
    return np.array(effects, int).reshape(-1, 3)
