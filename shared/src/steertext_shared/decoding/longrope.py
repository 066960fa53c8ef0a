"""LongRoPE (Phi-3), whose rotary frequencies depend on the length of a sequence.

transformers selects the long frequencies for a whole batch if any row exceeds a threshold. For a
row not to depend on its batch, rows on each side of the threshold need separate forward passes.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedConfig

from steertext_shared.decoding.state import DecoderState, Prompt, StandardState
from steertext_shared.decoding.tree_cache import convert_to_tree_state


def get_longrope_threshold(config: PreTrainedConfig) -> int | None:
    """The greatest length that uses the short frequencies, or `None` without LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for entry in (parameters, *parameters.values()):  # they may be given per layer type
        if isinstance(entry, dict) and entry.get("rope_type") == "longrope":
            return int(entry["original_max_position_embeddings"])
    return None


class LongRopeState(DecoderState):
    """A `DecoderState` made of one for the rows above `threshold` and one for the others."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        prefill: Callable[[Sequence[Prompt]], StandardState],
        threshold: int,
        *,
        use_tree: bool,
    ) -> None:
        """The states that `prefill` returns must share one `normalizer`."""
        self.prefill = prefill
        self.threshold = threshold
        self.sequences: list[list[int]] = [torch.as_tensor(prompt).tolist() for prompt in prompts]
        self.groups = self._group_rows()
        self.states: dict[bool, DecoderState] = {}
        for is_long, rows in self.groups.items():
            state = prefill([self.sequences[row] for row in rows])
            self.normalizer = state.normalizer
            self.states[is_long] = convert_to_tree_state(state) if use_tree else state
        self._gather_log_probs()

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        self.sequences = [
            [*self.sequences[parent], token] for parent, token in zip(parents, tokens, strict=True)
        ]
        previous_groups = self.groups
        self.groups = self._group_rows()
        states = {}
        for is_long, rows in self.groups.items():
            indices = {row: index for index, row in enumerate(previous_groups.get(is_long, ()))}
            if all(parents[row] in indices for row in rows):
                states[is_long] = self.states[is_long]
                states[is_long].advance(
                    [indices[parents[row]] for row in rows], [tokens[row] for row in rows]
                )
            else:  # a row has crossed the threshold, which invalidates its cached keys
                states[is_long] = self.prefill([self.sequences[row] for row in rows])
        self.states = states
        self._gather_log_probs()

    def fork(self) -> LongRopeState:
        forked = copy.copy(self)
        forked.states = {is_long: state.fork() for is_long, state in self.states.items()}
        return forked

    def _group_rows(self) -> dict[bool, list[int]]:
        groups: dict[bool, list[int]] = {}
        for row, sequence in enumerate(self.sequences):
            groups.setdefault(len(sequence) > self.threshold, []).append(row)
        return groups

    def _gather_log_probs(self) -> None:
        parts = [state.log_probs for state in self.states.values()]
        self.log_probs = parts[0]
        if len(parts) > 1:
            order = torch.tensor([row for rows in self.groups.values() for row in rows])
            self.log_probs = torch.cat(parts)[order.argsort()]
