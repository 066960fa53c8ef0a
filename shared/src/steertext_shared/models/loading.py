"""Loading a model and its tokenizer from the hub or a directory, without running its code."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, get_session, is_offline_mode
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging
from transformers.utils.hub import resolve_revision

from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.models.adapters import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    LABELS_FILE,
    count_labels,
    merge_adapter,
    read_adapter_config,
)
from steertext_shared.models.metadata import read_metadata, resolve_model_name
from steertext_shared.models.transformers_internals import (
    fetch_optional_file,
    reset_kernel_implementations,
)

_FULL_WEIGHTS = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")
# Unless this is set, transformers sends the name of a hub model with .bin weights to a Space.
_DISABLE_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def is_offline(name: Path | str) -> bool:
    """Whether to use local files only. Otherwise, with no network, each file takes 20 s to fail."""
    return Path(name).exists() or is_offline_mode() or not _is_hub_reachable(time.time() // 60)


@lru_cache(1)
def _is_hub_reachable(minute: float) -> bool:
    """`minute` is the cache key, so that the result expires."""
    try:
        get_session().head(constants.ENDPOINT, timeout=10, follow_redirects=False)
    except Exception:  # each client and proxy raises different exceptions
        return False
    return True


@dataclass(frozen=True)
class _Repository:
    """A local directory, or one commit of a hub repository."""

    name: str
    revision: str | None
    local_files_only: bool

    @classmethod
    def from_name(cls, name: str, revision: str | None = None) -> _Repository:
        local_files_only = is_offline(name)
        resolved = resolve_revision(name, revision, local_files_only=local_files_only)
        return cls(name, resolved, local_files_only)

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.local_files_only}

    def fetch_file(self, filename: str) -> Path | None:
        return fetch_optional_file(self.name, filename, **self.options)

    @cached_property
    def base(self) -> _Repository | None:
        """The base model, if this repository is a PEFT adapter."""
        if (path := self.fetch_file(ADAPTER_CONFIG_FILE)) is None:
            return None
        if any(_FULL_WEIGHTS.fullmatch(file.name) for file in Path(self.name).glob("*")):
            raise InputError(f"{self.name} has both full weights and an adapter; move one of them")
        config = read_adapter_config(path.parent)
        return self.from_name(config["base_model_name_or_path"], config.get("revision"))

    def fetch_adapter_weights(self) -> Path:
        path = self.fetch_file(ADAPTER_FILE) or self.fetch_file("adapter_model.bin")
        if path is None:
            raise InputError(f"{self.name} has no {ADAPTER_FILE}; restore it from a copy")
        return path


@contextmanager
def _wrap_loading_errors(name: str, subject: str = "the model") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise nearly any exception
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load {subject} {name!r}; give a hub name or a model directory ({cause})"
        ) from error


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """transformers warns of each missing or unused weight. The caller checks them instead."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


@contextmanager
def _disable_conversion() -> Iterator[None]:
    previous_value = os.environ.get(_DISABLE_CONVERSION)
    os.environ[_DISABLE_CONVERSION] = "1"
    try:
        yield
    finally:
        del os.environ[_DISABLE_CONVERSION]
        if previous_value is not None:
            os.environ[_DISABLE_CONVERSION] = previous_value


def load_config(
    name: str, changes: Mapping[str, Any] | None = None, *, revision: str | None = None
) -> PreTrainedConfig:
    """Keys of `changes` that the architecture lacks are ignored."""
    read_metadata(Path(name))  # refuses a newer format
    with _wrap_loading_errors(name):
        config = _load_config(_Repository.from_name(name, revision))
    config.update({key: value for key, value in (changes or {}).items() if hasattr(config, key)})
    return config


def _load_config(repository: _Repository) -> PreTrainedConfig:
    if (base := repository.base) is None:
        return AutoConfig.from_pretrained(
            repository.name, trust_remote_code=False, **repository.options
        )
    config = _load_config(base)
    labels_path = repository.fetch_file(LABELS_FILE)
    if labels_path and isinstance(labels := json.loads(labels_path.read_bytes()), list):
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in config.id2label.items()}
    elif label_count := count_labels(repository.fetch_adapter_weights()):
        config.num_labels = label_count
    return config


def _disable_hub_kernels(config: PreTrainedConfig, name: str) -> None:
    """Reset or refuse each setting that makes transformers download a kernel, which is code."""
    settings = config.to_dict()
    if settings.get("quantization_config"):
        raise InputError(
            f"{name!r} has a quantization_config, which can make transformers download code; "
            "give the unquantized model, with a lower --precision to save memory"
        )
    if "_implementation" in str(settings.get("per_layer_config")):
        raise InputError(f"{name!r} selects a kernel in per_layer_config; remove that setting")
    if config.model_type in ("mra", "rwkv", "yoso") and torch.cuda.is_available():
        raise InputError(
            f"{name!r} is a {config.model_type} model, which downloads code where CUDA is "
            'available; set CUDA_VISIBLE_DEVICES=""'
        )
    reset_kernel_implementations(config)
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            _disable_hub_kernels(value, name)


def load_pretrained(
    name: str,
    dtype: torch.dtype = torch.float32,
    config: PreTrainedConfig | None = None,
    *,
    revision: str | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return a causal or encoder-decoder model on the CPU, and its tokenizer."""
    config = config or load_config(name, revision=revision)
    is_masked_lm = any("MaskedLM" in architecture for architecture in config.architectures or ())
    if is_masked_lm and not config.is_encoder_decoder and not getattr(config, "is_decoder", False):
        raise InputError(f"{name!r} is an encoder; give a causal or encoder-decoder model")
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    description = "causal or encoder-decoder model"
    model, tokenizer = load_with_auto_class(
        auto_class, description, name, dtype, config, revision=revision
    )
    ordinary_token_count = tokenizer.vocab_size - len(tokenizer.all_special_ids)
    if ordinary_token_count > len(model.get_input_embeddings().weight):
        raise InputError(f"the tokenizer of {name!r} is another model's; restore it from a copy")
    return model, tokenizer


def load_with_auto_class(
    auto_class: type[AutoModel],
    description: str,
    name: str,
    dtype: torch.dtype,
    config: PreTrainedConfig,
    *,
    new_head: bool = False,
    fewer_layers: bool = False,
    revision: str | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load `name` with a transformers `auto_class`. `description` names its type in errors.

    With `new_head`, only the base model needs weights. With `fewer_layers`, the file may have more
    layers than `config`. A LoRA adapter is merged into its base model. The model's `name_or_path`
    and `hub_revision` identify what was loaded, in any working directory.
    """
    with _wrap_loading_errors(name), _suppress_warnings(), _disable_conversion():
        _disable_hub_kernels(config, name)
        repository = _Repository.from_name(name, revision)
        tokenizer = _load_tokenizer(repository)
        model, report = _load_weights(repository, auto_class, dtype, config)
    model.name_or_path = resolve_model_name(name)
    model.hub_revision = getattr(repository.revision, "resolved", None)
    prefix = f"{model.base_model_prefix}."
    base_pattern = "(?!pooler)" if model.base_model is model else prefix
    is_required = re.compile(base_pattern if new_head else "").match
    if mismatched := sorted(key for key, *_ in report["mismatched_keys"] if is_required(key)):
        raise InputError(
            f"{name!r} has {mismatched[0]} in another size than its config.json; restore it"
        )
    if missing := sorted(filter(is_required, report["missing_keys"])):
        raise InputError(
            f"{name!r} has no weights for {missing[0]} ({len(missing)} missing in all); "
            f"give a complete {description}"
        )
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name!r} has no tokenizer files; save the tokenizer in its directory")
    model_keys = {key.removeprefix(prefix) for key in model.state_dict()}
    for key in () if fewer_layers else sorted(report["unexpected_keys"]):
        if re.sub(r"\.\d+\.", ".0.", key.removeprefix(prefix), count=1) in model_keys:
            raise InputError(f"{name!r} has {key}, in more layers than its config.json; restore it")
    return model, tokenizer


def _load_weights(
    repository: _Repository,
    auto_class: type[AutoModel],
    dtype: torch.dtype,
    config: PreTrainedConfig,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Return the model, and transformers' report of missing and unused weights."""
    if (base := repository.base) is None:
        # transformers substitutes defaults for a file that it cannot parse. Fetching it before
        # the weights also keeps an interrupted download from looking complete when offline.
        if repository.fetch_file("generation_config.json"):
            GenerationConfig.from_pretrained(repository.name, **repository.options)
        model, report = auto_class.from_pretrained(
            repository.name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            adapter_kwargs={"local_files_only": repository.local_files_only},
            trust_remote_code=False,
            use_kernels=False,
            **repository.options,
        )
        return model, report
    weights_path = repository.fetch_adapter_weights()
    with preserve_random_state():  # a head and added embeddings are initialized, then overwritten
        model, report = _load_weights(base, auto_class, dtype, config)
        restored_keys = merge_adapter(model, weights_path)
    report["missing_keys"] = set(report["missing_keys"]) - restored_keys
    report["mismatched_keys"] = [
        entry for entry in report["mismatched_keys"] if entry[0] not in restored_keys
    ]
    return model, report


def _load_tokenizer(repository: _Repository) -> PreTrainedTokenizerBase:
    if (base := repository.base) and not repository.fetch_file("tokenizer_config.json"):
        return _load_tokenizer(base)
    tokenizer = AutoTokenizer.from_pretrained(
        repository.name, trust_remote_code=False, **repository.options
    )
    if tokenizer.chat_template == "" and repository.fetch_file("chat_template.jinja"):
        raise ValueError("chat_template.jinja is empty")
    return tokenizer


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with _wrap_loading_errors(name, "the tokenizer of"):
        return _load_tokenizer(_Repository.from_name(name))


def get_context_window(model: PreTrainedModel) -> int | None:
    """The maximum sequence length of `model`, or `None` if it has no limit."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
