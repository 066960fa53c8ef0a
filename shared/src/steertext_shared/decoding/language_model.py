"""A model and its tokenizer, prepared for decoding."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from steertext_shared.decoding.longrope import LongRopeState, get_longrope_threshold
from steertext_shared.decoding.state import (
    DecoderState,
    LogitNormalizer,
    Prompt,
    StandardState,
    supports_padding,
)
from steertext_shared.decoding.static_state import StaticState, Workspace
from steertext_shared.decoding.tree_cache import convert_to_tree_state, enable_tree_attention
from steertext_shared.hardware.batching import map_batches
from steertext_shared.hardware.devices import DeviceConfig, resolve_device
from steertext_shared.hardware.kernels import (
    fuse_activations,
    optimize_linear_layers,
    remove_compilation,
)
from steertext_shared.hardware.torch_internals import unwrap_compiled
from steertext_shared.models.adapters import check_adapter_decodable, is_adapted
from steertext_shared.models.features import get_decoder_start_token
from steertext_shared.models.inference import optimize_for_inference
from steertext_shared.models.loading import get_context_window, load_pretrained

# On a CPU, more rows make the logits too large for the allocator to reuse between steps.
_ROWS_PER_BATCH = {"cpu": 160, "mps": 160, "cuda": 1280}


class LanguageModel:
    """Use one of the `from_*` methods: the constructor modifies `model`, which becomes `module`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        generation_config: GenerationConfig | None = None,
    ) -> None:
        self.module: PreTrainedModel = model.eval()
        self.tokenizer = tokenizer
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self.context_window = get_context_window(model)
        self.vocabulary_size: int = model.config.get_text_config(decoder=True).vocab_size
        self.longrope_threshold = get_longrope_threshold(model.config)
        self.uses_tree_cache = enable_tree_attention(model)
        self.uses_static_state = model.device.type == "cuda"
        self._idle_workspaces: deque[Workspace] = deque(maxlen=1)
        fuse_activations(model)
        config = generation_config or model.generation_config
        self.end_tokens = _to_tuple(config.eos_token_id) or _to_tuple(tokenizer.eos_token_id)
        # Marian's padding token is never trained, so its logit is arbitrary.
        banned_sequences = config.bad_words_ids or ()
        self._bans_padding = (
            self.is_encoder_decoder and [tokenizer.pad_token_id] in banned_sequences
        )
        self.forced_end = _to_tuple(config.forced_eos_token_id)
        self.forced_start: tuple[int, ...] = ()
        """New tokens that precede the first search step, such as BART's `<s>`."""
        self.decoder_prefix: list[int] = []
        if self.is_encoder_decoder:
            self.forced_start = _to_tuple(config.forced_bos_token_id)
            self.decoder_prefix = [get_decoder_start_token(config), *self.forced_start]

    @classmethod
    def from_pretrained(
        cls, name: str, *, device: str = "auto", precision: str = "auto"
    ) -> LanguageModel:
        device_config = resolve_device(device, precision)
        return cls.from_owned_model(*load_pretrained(name, device_config.dtype), device_config)

    @classmethod
    def from_owned_model(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device_config: DeviceConfig
    ) -> LanguageModel:
        """Optimize `model` in place. It can then no longer be trained or saved."""
        language_model = cls(model.to(device_config.device), tokenizer)
        uses_tree_cache = language_model.uses_tree_cache
        if uses_tree_cache or device_config.precision == "int8":
            optimize_for_inference(model, tokenizer, device_config, for_decoding=uses_tree_cache)
        return language_model

    @classmethod
    def from_shared_model(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        generation_config: GenerationConfig | None = None,
    ) -> LanguageModel:
        """Leave `model` unchanged, and decode with a copy that shares its tensors."""
        check_adapter_decodable(model)
        model = unwrap_compiled(model)
        if hasattr(model, "get_base_model"):  # a PeftModel; its adapter layers are in the base
            model = unwrap_compiled(model.get_base_model())
        shared_tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        model = copy.deepcopy(model, shared_tensors)
        remove_compilation(model)
        language_model = cls(model, tokenizer, generation_config)
        if language_model.uses_tree_cache and not is_adapted(model):
            optimize_linear_layers(model, pack=False)
        return language_model

    def replace_decoder_prefix(self, tokens: Sequence[int]) -> LanguageModel:
        """Return a shallow copy whose decoder starts with `tokens`, such as a language's code."""
        language_model = copy.copy(self)
        language_model.decoder_prefix = list(tokens)
        language_model.forced_start = tuple(tokens[1:])
        return language_model

    @cached_property
    def _unknown_ids(self) -> Tensor | None:
        """Output ids that the tokenizer lacks, as in a padded vocabulary, and a banned pad."""
        if len(self.tokenizer) >= self.vocabulary_size and not self._bans_padding:
            return None
        known_ids = {*self.tokenizer.get_vocab().values(), *self.end_tokens}
        known_ids -= {self.tokenizer.pad_token_id} if self._bans_padding else set()
        unknown_ids = [token for token in range(self.vocabulary_size) if token not in known_ids]
        return torch.tensor(unknown_ids, dtype=torch.long, device=self.module.device)

    def prefill(self, prompts: Sequence[Prompt], prefix: Sequence[int] = ()) -> DecoderState:
        """Run the model on `prompts`. `prefix` replaces an encoder-decoder's start tokens."""
        prefix = list(prefix) or self.decoder_prefix
        normalizer = LogitNormalizer(self.module.device, self._unknown_ids)
        prefill = partial(StandardState, self.module, prefix=prefix, normalizer=normalizer)
        use_tree = self.uses_tree_cache
        if self.longrope_threshold is not None and not self.is_encoder_decoder:
            return LongRopeState(prompts, prefill, self.longrope_threshold, use_tree=use_tree)
        return convert_to_tree_state(prefill(prompts)) if use_tree else prefill(prompts)

    def prefill_static(
        self, prompts: Sequence[Prompt], width: int, max_new_tokens: int
    ) -> StaticState | None:
        """Run a causal model on `prompts`, for `width` rows each. `None` means: use `prefill`.

        The state reuses the buffers and CUDA graphs of the last one that has been deleted.
        """
        max_length = max(map(len, prompts)) + max_new_tokens
        if (
            not (self.uses_static_state and self.uses_tree_cache)
            or self.is_encoder_decoder
            or max_length > (self.longrope_threshold or max_length)
        ):
            return None
        return StaticState(
            self.module, prompts, width, max_new_tokens, self._unknown_ids, self._idle_workspaces
        )

    def get_default_batch_size(self, rows_per_input: int) -> int:
        return max(1, _ROWS_PER_BATCH[self.module.device.type] // rows_per_input)

    def map_batches[Item, Result](
        self,
        batch_fn: Callable[[Sequence[Item]], list[Result]],
        items: Sequence[Item],
        lengths: Sequence[int],
        batch_size: int,
    ) -> Iterator[Result]:
        """`hardware.batching.map_batches`, with this model's limits on what may share a batch."""
        return map_batches(
            batch_fn,
            items,
            lengths,
            batch_size,
            allow_padding=supports_padding(self.module),
            split_length=self.longrope_threshold,
        )


def _to_tuple(token_ids: int | list[int] | None) -> tuple[int, ...]:
    return (token_ids,) if isinstance(token_ids, int) else tuple(token_ids or ())
