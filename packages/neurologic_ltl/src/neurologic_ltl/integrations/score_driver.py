"""Drives a `RowBatch` with the `input_ids` and `scores` that transformers gives to a processor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.integrations.row_batch import RowBatch


class ScoreDriver:
    """One batch of texts. After the constructor, no method reads a tensor from the device."""

    def __init__(
        self,
        compiler: ConstraintCompiler,
        specs: Sequence[ConstraintSpec],
        config: SearchConfig,
        input_ids: Tensor,
        scores: Tensor,
    ) -> None:
        """Each of `specs` is for an equal number of consecutive rows."""
        rows_per_spec = len(input_ids) // len(specs)
        prompts = input_ids[::rows_per_spec].tolist()
        batch = RowBatch.from_specs(compiler, specs, config, prompts, scores[::rows_per_spec])
        self.batch = batch.select_rows(batch.state.inputs.repeat_interleave(rows_per_spec))
        self.constraints = batch.constraints
        self.is_end_token = batch.columns.is_end_token
        self.step = 0
        self.input_ids = input_ids.clone()

    def find_parents(self, input_ids: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
        """Return the previous row that each row extends within its group, and whether it exists."""
        previous_ids = self.input_ids.unflatten(0, (group_count, -1))
        prefixes = input_ids[:, :-1].unflatten(0, (group_count, -1))
        has_parent, parents = (prefixes[:, :, None] == previous_ids[:, None]).all(3).max(2)
        groups = torch.arange(group_count, device=parents.device)[:, None]
        return (parents + groups * previous_ids.shape[1]).flatten(), has_parent.flatten()

    def append_tokens(self, input_ids: Tensor, parents: Tensor) -> None:
        self.batch = self.batch.select_rows(parents).append_tokens(input_ids[:, -1])
        self.step += 1
        self.input_ids = input_ids.clone()

    def constrain_scores(self, scores: Tensor, top_k: int) -> Tensor:
        output, self.batch = self.batch.constrain_scores(scores, top_k)
        return output
