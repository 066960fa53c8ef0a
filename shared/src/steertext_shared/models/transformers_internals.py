"""Every use of a private name of transformers or accelerate. Review it when upgrading them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

if TYPE_CHECKING:
    from transformers import TrainingArguments


def get_attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Unlike `PreTrainedModel.set_attn_implementation`, this accepts every architecture."""
    config._attn_implementation = name


def reset_kernel_implementations(config: PreTrainedConfig) -> None:
    """Restore the default attention and experts kernels. Eager attention is kept."""
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    config._experts_implementation = None


def get_default_generation_settings() -> dict[str, Any]:
    """The values that `generate` uses for the fields of a `GenerationConfig` that are `None`."""
    return GenerationConfig._get_default_generation_params()


def get_eos_token_tensor(generation_config: GenerationConfig) -> Tensor | None:
    """The end tokens that `generate` has resolved for the current call."""
    return generation_config._eos_token_tensor


def fetch_optional_file(
    name: str, filename: str, *, revision: str | None, local_files_only: bool
) -> Path | None:
    """The local path of `filename` in the model repository `name`, or `None` if it is absent."""
    path = cached_file(
        name,
        filename,
        revision=revision,
        local_files_only=local_files_only,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=not local_files_only,
    )
    return Path(path) if path else None


def disable_data_parallel(arguments: TrainingArguments) -> None:
    """By default, a single process wraps its model in `nn.DataParallel` over all GPUs."""
    arguments._n_gpu = min(1, arguments.n_gpu)


@contextmanager
def preserve_accelerate_state() -> Iterator[None]:
    """On exit, restore accelerate's singletons, which fix the device and precision of a process."""
    from unittest import mock

    from accelerate import state  # type: ignore[import-untyped]

    with ExitStack() as stack:
        for singleton in (state.AcceleratorState, state.GradientState, state.PartialState):
            stack.enter_context(mock.patch.dict(singleton._shared_state))
        yield
