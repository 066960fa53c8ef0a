"""The arguments of the running transformers `generate` call."""

import inspect
from dataclasses import dataclass
from itertools import compress
from typing import Any

from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteria,
)
from transformers.generation import BaseStreamer

from steertext_shared.models.transformers_internals import get_eos_token_tensor

_GENERATE_CODE = inspect.unwrap(GenerationMixin.generate).__code__


@dataclass(frozen=True)
class GenerateCall:
    """Fields have the names of `generate`'s parameters."""

    generation_config: GenerationConfig
    """A new object for each call, with the model's defaults and the caller's keywords merged in."""
    logits_processor: list[LogitsProcessor]
    """The caller's processors, without those that `generate` builds from `generation_config`."""
    stopping_criteria: list[StoppingCriteria]
    """The caller's criteria."""
    streamer: BaseStreamer | None
    assistant_model: PreTrainedModel | None
    inputs: Tensor | None
    kwargs: dict[str, Any]
    """Every other argument that is not None, except `self` and `custom_generate`."""

    @property
    def max_length(self) -> int:
        """The caller's `MaxLengthCriteria` replaces `generation_config.max_length`."""
        lengths = (c.max_length for c in self.stopping_criteria if type(c) is MaxLengthCriteria)
        return int(min(lengths, default=self.generation_config.max_length))

    @property
    def eos_token_ids(self) -> list[int]:
        """The caller's `EosTokenCriteria` replaces `generation_config.eos_token_id`."""
        tensors = [c.eos_token_id for c in self.stopping_criteria if type(c) is EosTokenCriteria]
        tensors = tensors or [get_eos_token_tensor(self.generation_config)]
        return [token for ids in tensors if ids is not None for token in ids.flatten().tolist()]

    @property
    def early_stopping_names(self) -> list[str]:
        """The settings and criteria that can end a text, other than by length or an end token."""
        names = ("max_time", "stop_strings")
        return [name for name in names if getattr(self.generation_config, name) is not None] + [
            type(criterion).__name__
            for criterion in self.stopping_criteria
            if type(criterion) not in (MaxLengthCriteria, EosTokenCriteria)
        ]

    @property
    def rows_per_prompt(self) -> int:
        """How often `generate` repeats each row of its inputs."""
        config = self.generation_config
        return int(max(config.num_beams, config.num_return_sequences))

    def get_prompts(self) -> list[list[int]] | None:
        """Return the model's or its encoder's input ids without padding, if the caller gave any."""
        input_ids = self.kwargs.get("input_ids", self.inputs)
        if input_ids is None or input_ids.is_floating_point():
            return None
        mask = self.kwargs.get("attention_mask")
        if mask is None or mask.shape != input_ids.shape:
            return list(input_ids.tolist())
        return [list(compress(*row)) for row in zip(input_ids.tolist(), mask.tolist(), strict=True)]

    def end_stream(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


def find_generate_call() -> GenerateCall | None:
    """Return the innermost `generate` call on the stack, an assistant model's call excepted.

    `generate` passes neither `streamer` nor `assistant_model` to a `custom_generate` callable, and
    none of its arguments to a logits processor. Its stack frame is the only source of them.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is not _GENERATE_CODE or frame.f_locals["generation_config"].is_assistant:
            continue
        arguments = inspect.getargvalues(frame)
        values = {name: arguments.locals[name] for name in arguments.args}
        for name in ("self", "custom_generate"):
            del values[name]
        return GenerateCall(
            generation_config=values.pop("generation_config"),
            logits_processor=values.pop("logits_processor"),
            stopping_criteria=values.pop("stopping_criteria"),
            streamer=values.pop("streamer"),
            assistant_model=values.pop("assistant_model"),
            inputs=values.pop("inputs"),
            kwargs={
                name: value
                for name, value in (values | arguments.locals["kwargs"]).items()
                if value is not None
            },
        )
    return None
