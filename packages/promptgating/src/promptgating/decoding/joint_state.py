"""Several decoder states that advance together, so that a logits processor sees all their rows."""

from bisect import bisect_left
from collections.abc import Sequence

import torch

from steertext_shared.decoding.state import DecoderState


class JointState(DecoderState):
    """The rows of `states`, concatenated. Their sequences may have different lengths."""

    def __init__(self, states: Sequence[DecoderState]) -> None:
        self.states = states
        self.normalizer = states[0].normalizer
        self.active_states = list(states)
        self.log_probs = torch.cat([state.log_probs for state in states])

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        states = self.active_states
        self.active_states = []
        first_row = 0
        for state in states:
            end_row = first_row + len(state.log_probs)
            # `parents` is sorted by state, though not within one.
            start, end = bisect_left(parents, first_row), bisect_left(parents, end_row)
            if start < end:
                state.advance([row - first_row for row in parents[start:end]], tokens[start:end])
                self.active_states.append(state)
            first_row = end_row
        self.log_probs = torch.cat([state.log_probs for state in self.active_states])

    def fork(self) -> JointState:
        return JointState([state.fork() for state in self.active_states])

    def check_overflow(self) -> None:
        for state in self.states:
            state.check_overflow()
