"""The constrained requests of an inference engine, which start, pause and end at any step."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.decoding.engine.constraints import DEFAULT_CANDIDATE_COUNT
from neurologic_ltl.decoding.reasoning_tags import get_reasoning_tags
from neurologic_ltl.integrations.row_batch import RowBatch
from neurologic_ltl.logic.formula import Formula, UnsatisfiableError
from neurologic_ltl.modeling import SearchVocabulary

_MAX_IDLE_STEPS = 64
"""An engine does not report that a request has ended, so its tensors are released after this."""
_RETAINED_PLANNER_COUNT = 256


class ConstraintRequest(NamedTuple):
    formula: Formula
    config: SearchConfig
    max_new_tokens: int
    end_tokens: tuple[int, ...]


class ScoreRow(NamedTuple):
    row_index: int
    output_length: int
    """The number of new tokens before the one that this row scores, draft tokens included."""
    last_token: int


@dataclass
class _Slot:
    request: ConstraintRequest
    last_step: int
    rows: dict[int, tuple[RowBatch, int]] = field(default_factory=dict)
    """The batch and the index of each row of the request's latest step, by output length."""
    initial_batch: RowBatch | None = None
    """Keeps the request's entry in `RequestPool._joint_batches` alive."""


type _Part = tuple[list[int], RowBatch]
"""A batch, and the slot of each of its rows."""


class RequestPool:
    """Requests with compatible settings share the tensor operations of a step."""

    def __init__(self, vocabulary: SearchVocabulary) -> None:
        self.vocabulary = vocabulary
        self._get_compiler = lru_cache(4)(partial(ConstraintCompiler, vocabulary))
        self._slots: dict[int, _Slot] = {}
        self._errors: dict[int, Exception] = {}
        self._step = 0
        # A new joint planner may not find the plans on which a preempted request's tokens relied.
        self._joint_batches: WeakValueDictionary[Hashable, RowBatch] = WeakValueDictionary()
        self._retained_batches: deque[RowBatch] = deque(maxlen=_RETAINED_PLANNER_COUNT)

    def check_request(self, request: ConstraintRequest, prompt: Sequence[int]) -> None:
        """Raise `UnsatisfiableError` unless a plan fits the request's budget."""
        self._compile_request(request, prompt, torch.zeros(1, max(self.vocabulary.pieces) + 1))

    def add_request(self, slot: int, request: ConstraintRequest) -> None:
        self.remove_request(slot)
        self._slots[slot] = _Slot(request, self._step)

    def remove_request(self, slot: int) -> None:
        if (previous := self._slots.pop(slot, None)) and previous.initial_batch:
            self._retained_batches.append(previous.initial_batch)

    def constrain_scores(
        self,
        scores: Tensor,
        rows: Mapping[int, Sequence[ScoreRow]],
        read_tokens: Callable[[int], list[int]],
    ) -> dict[int, Exception]:
        """Modify `scores` in place. Return the error of each slot that failed, and remove it.

        `rows` has each slot's row for the next token, and then one for each draft token.
        `read_tokens` returns a slot's prompt and output. It is called for a request that is new,
        or whose previous step is unknown.
        """
        self._step += 1
        self._errors = {}
        for depth, depth_rows in enumerate(zip_longest(*rows.values())):
            current_rows = {
                slot: row
                for slot, row in zip(rows, depth_rows, strict=True)
                if row and slot not in self._errors
            }
            groups: dict[Hashable, list[_Part]] = defaultdict(list)
            for slots, batch in self._advance_rows(scores, current_rows, read_tokens):
                groups[batch.merge_key].append((slots, batch))
            for slot in () if depth else rows:
                self._slots[slot].rows.clear()
                self._slots[slot].last_step = self._step
            for parts in groups.values():
                self._constrain_group(scores, parts, current_rows)
        for slot in self._errors:
            self.remove_request(slot)
        for entry in self._slots.values():
            if self._step - entry.last_step > _MAX_IDLE_STEPS:
                entry.rows.clear()
        return self._errors

    def _advance_rows(
        self, scores: Tensor, rows: Mapping[int, ScoreRow], read_tokens: Callable[[int], list[int]]
    ) -> list[_Part]:
        """Return the state before each of `rows`."""
        parts = []
        parents: dict[RowBatch, dict[int, int]] = defaultdict(dict)
        for slot, row in rows.items():
            if parent := self._slots[slot].rows.get(row.output_length - 1):
                batch, index = parent
                parents[batch][slot] = index
                continue
            with self._record_error([slot]):
                row_scores = scores[row.row_index, None]
                batch = self._start_text(slot, read_tokens(slot), row.output_length, row_scores)
                parts.append(([slot], batch))
        for batch, indices in parents.items():
            with self._record_error(list(indices)):
                # A draft token of -1 is padding, which the engine rejects.
                tokens = torch.tensor([max(rows[slot].last_token, 0) for slot in indices])
                selected = batch.select_rows(torch.tensor(list(indices.values())))
                parts.append((list(indices), selected.append_tokens(tokens)))
        return parts

    def _constrain_group(
        self, scores: Tensor, parts: Sequence[_Part], rows: Mapping[int, ScoreRow]
    ) -> None:
        slots = [slot for part_slots, _ in parts for slot in part_slots]
        with self._record_error(slots):
            indices = torch.tensor([rows[slot].row_index for slot in slots], device=scores.device)
            # A row of NaN logits has no valid candidate, so it follows its plan.
            group_scores = scores[indices].nan_to_num_(-torch.inf, neginf=-torch.inf)
            merged_batch = RowBatch.from_batches([batch for _, batch in parts])
            output, batch = merged_batch.constrain_scores(group_scores, DEFAULT_CANDIDATE_COUNT)
            scores[indices] = output
            for index, slot in enumerate(slots):
                self._slots[slot].rows[rows[slot].output_length] = batch, index

    def _start_text(
        self, slot: int, tokens: Sequence[int], output_length: int, scores: Tensor
    ) -> RowBatch:
        """Compile the slot's request, and append the output that it had when it was preempted."""
        entry = self._slots[slot]
        prompt = tuple(tokens[: len(tokens) - output_length])
        output = tokens[len(prompt) :]
        if output:  # its first token has decided whether the model reasons
            scores = torch.zeros_like(scores)
            scores[0, output[0]] = 1
        opening_token = get_reasoning_tags(self.vocabulary).opening_token
        is_opening = int(scores.argmax()) == opening_token
        batch = None
        if is_opening:
            with suppress(UnsatisfiableError):  # the budget may suffice without reasoning
                batch = self._get_initial_batch(entry, prompt, scores, is_opening=True)
        if not batch:
            if opening_token is not None:
                scores[0, opening_token] = -torch.inf
            batch = self._get_initial_batch(entry, prompt, scores, is_opening=False)
        for token in output:
            batch = batch.append_tokens(torch.tensor([token]))
        return batch

    def _get_initial_batch(
        self, entry: _Slot, prompt: tuple[int, ...], scores: Tensor, *, is_opening: bool
    ) -> RowBatch:
        key = entry.request, prompt, is_opening
        batch = self._joint_batches.get(key) or self._compile_request(entry.request, prompt, scores)
        if batch.constraints.tables.joint_planners:
            entry.initial_batch = self._joint_batches[key] = batch
        return batch

    def _compile_request(
        self, request: ConstraintRequest, prompt: Sequence[int], scores: Tensor
    ) -> RowBatch:
        text = self.vocabulary.decode(prompt)
        context = text if self.vocabulary.is_continued(prompt) else ""
        spec = ConstraintSpec(request.formula, request.max_new_tokens, context, text)
        compiler = self._get_compiler(request.end_tokens)
        return RowBatch.from_specs(compiler, [spec], request.config, [prompt], scores)

    @contextmanager
    def _record_error(self, slots: Sequence[int]) -> Iterator[None]:
        """An exception that reached the engine would end all of its requests."""
        try:
            yield
        except Exception as error:
            self._errors |= dict.fromkeys(slots, error)
