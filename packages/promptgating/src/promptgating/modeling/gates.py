"""The encoder pass with plugins.

A row of token ids selects its plugins: ids beyond the vocabulary denote prompt positions, and each
plugin's text follows its prompt. Prompts have no position embedding, and each text's positions
start at zero, so the order of the plugins in a row has no effect.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from promptgating.data.tense import TENSE_TEXT, UNDECIDED, UNDECIDED_TEXT
from promptgating.modeling.backbone import EncoderStack, has_language_prefix
from promptgating.modeling.parameters import DirectWeights, Weights
from promptgating.plugins.library import PluginTexts
from promptgating.plugins.plugin import PLACEHOLDER, PRE_ENCODER_PREFIX, Plugin
from steertext_shared.errors import InputError

_T5_MAX_LENGTH = 1024
# On a CPU, padding costs as much as text, so rows are sorted by length and encoded in slices.
_CPU_SLICE_SIZE = 24


class Gating(nn.Module):
    """Holds the weights of several plugins, and runs a backbone's encoder with them."""

    # [prompt positions of all plugins]: the index of the plugin that each belongs to.
    prompt_owners: Tensor
    # [plugins]: whether `Plugin.slot` is set.
    has_slot: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        plugins: Iterable[Plugin],
        new_plugin: tuple[Plugin, nn.Module] | None = None,
    ) -> None:
        """`new_plugin` is a plugin to train, with the module that computes its weights."""
        super().__init__()
        modules: dict[Plugin, nn.Module] = {p: DirectWeights.from_plugin(p) for p in plugins}
        modules |= dict([new_plugin] if new_plugin else [])
        self.plugins = list(modules)
        # One weight module for each plugin. The name is a state-dict key in stored checkpoints.
        self.forms = nn.ModuleList(modules.values())
        self.tokenizer = tokenizer
        self.vocabulary_size = len(model.get_input_embeddings().weight)
        self.max_length = getattr(model.config, "max_position_embeddings", _T5_MAX_LENGTH)
        lengths = [len(weights["prompt"]) for weights in self._compute_weights()]
        bounds = pairwise(accumulate(lengths, initial=self.vocabulary_size))
        self.prompt_ids = {p: range(*bound) for p, bound in zip(modules, bounds, strict=True)}
        owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        self.register_buffer("prompt_owners", owners, persistent=False)
        has_slot = torch.tensor([plugin.slot is not None for plugin in modules])
        self.register_buffer("has_slot", has_slot, persistent=False)
        self.to(model.device)

    def build_input_ids(self, plugin_texts: PluginTexts) -> list[int]:
        input_ids: list[int] = []
        for plugin in sorted(plugin_texts, key=lambda plugin: (plugin.slot or 0, plugin.aspect)):
            input_ids += self.prompt_ids[plugin]
            input_ids += self.encode_constraint(plugin, plugin_texts[plugin])
        return input_ids

    def encode_constraint(self, plugin: Plugin, texts: Sequence[str]) -> list[int]:
        """Insert `texts` into `plugin.text`. Only the latter can contain special tokens."""
        is_undecided = plugin.text == TENSE_TEXT and list(texts) == [UNDECIDED]
        template = UNDECIDED_TEXT if is_undecided else plugin.text
        prefix, _, suffix = template.partition(PLACEHOLDER if texts else "\0")
        token_ids: list[int] = []
        for text in texts:
            token_ids += self.encode_text(prefix.rstrip(" "), allow_special=True)
            token_ids += self.encode_text(" " * prefix.endswith(" ") + text)
            prefix = plugin.separator
        token_ids += self.encode_text(suffix if texts else prefix, allow_special=True)
        token_ids.append(self.tokenizer.eos_token_id)
        language_ids = self.get_token_ids([plugin.language] if plugin.language else [])
        # A plugin whose `start` is the language code alone was trained in mBART-25's layout.
        if has_language_prefix(self.tokenizer) and len(plugin.start) > 1:
            token_ids = language_ids + token_ids
        else:
            token_ids += language_ids
        if len(token_ids) > self.max_length:
            raise InputError(
                f"the {plugin.aspect} text has {len(token_ids)} tokens, and the model reads "
                f"{self.max_length}; give a shorter one"
            )
        return token_ids

    def get_token_ids(self, tokens: Sequence[str]) -> list[int]:
        token_ids: list[int] = self.tokenizer.convert_tokens_to_ids(list(tokens))
        for token, token_id in zip(tokens, token_ids, strict=True):
            if token_id in (None, self.tokenizer.unk_token_id):
                raise InputError(
                    f"the model has no token {token!r}; give one of its language codes"
                )
        return token_ids

    def encode_text(self, text: str, *, allow_special: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": not allow_special}
        return self.tokenizer.encode(text, verbose=False, **options) if text else []

    def forward(self, encoder: PreTrainedModel, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Return states [rows, n, d], which are 0 at padding. Equal rows are encoded once."""
        unique_rows, inverse = input_ids.masked_fill(mask == 0, -1).unique(
            dim=0, return_inverse=True
        )
        stack = EncoderStack(encoder)
        weights = self._compute_weights()
        width = input_ids.shape[1]
        lengths = ((unique_rows >= 0) * torch.arange(1, width + 1, device=input_ids.device)).amax(1)
        order = lengths.argsort(stable=True)
        slices = []
        for row_indices in order.split(_CPU_SLICE_SIZE if input_ids.is_cpu else len(order)):
            rows = unique_rows[row_indices, : lengths[row_indices[-1]]]
            states = self._encode_rows(stack, weights, rows.clamp_min(0), rows >= 0)
            slices.append(nn.functional.pad(states, (0, 0, 0, width - rows.shape[1])))
        if len(order) == 1:
            return slices[0].expand(len(input_ids), -1, -1)
        return torch.cat(slices)[order.argsort()[inverse]]

    def compute_layer_outputs(
        self, encoder: PreTrainedModel, input_ids: Tensor, mask: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """transformers' `hidden_states` and `attentions`. Only eager attention returns weights."""
        layer_inputs: list[Tensor] = []
        attentions: list[Tensor | None] = []
        stack = EncoderStack(encoder, layer_inputs)
        with ExitStack() as hooks:
            for layer in stack.layers:
                attention = layer.layer[0].SelfAttention if stack.is_t5 else layer.self_attn
                hooks.enter_context(
                    attention.register_forward_hook(lambda *call: attentions.append(call[2][-1]))
                )
            states = self._encode_rows(stack, self._compute_weights(), input_ids * mask, mask != 0)
        return (*layer_inputs, states), tuple(item for item in attentions if item is not None)

    @torch.no_grad()
    def export_plugins(self) -> list[Plugin]:
        """Return the plugins with their current weights, in fp16."""
        was_training = self.training
        all_weights = self.eval()._compute_weights()
        self.train(was_training)
        return [
            replace(plugin, weights={key: w.half().cpu().numpy() for key, w in weights.items()})
            for plugin, weights in zip(self.plugins, all_weights, strict=True)
        ]

    def _compute_weights(self) -> list[Weights]:
        return [module() for module in self.forms]

    def _encode_rows(
        self, stack: EncoderStack, all_weights: list[Weights], input_ids: Tensor, mask: Tensor
    ) -> Tensor:
        # Each tensor in this block is [rows, n].
        in_prompt = input_ids >= self.vocabulary_size
        in_text = mask & ~in_prompt
        prompt_indices = (input_ids - self.vocabulary_size).clamp_min(0)
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        last_prompt_column = (in_prompt * columns).cummax(1).values
        has_owner = in_prompt.cummax(1).values  # text before any prompt belongs to no plugin
        owners = self.prompt_owners[prompt_indices.gather(1, last_prompt_column)]
        owners = owners.masked_fill(~has_owner, -1)
        text_counts = in_text.cumsum(1)
        positions = text_counts - text_counts.gather(1, last_prompt_column) * has_owner - 1

        hidden = stack.embed_tokens(input_ids * in_text, positions.clamp_min(0))
        for index, weights in enumerate(all_weights):
            hidden = _apply_pre_encoder(stack, hidden, in_text & (owners == index), weights)
        shares_segment = (self.has_slot[owners] & has_owner).all(1, keepdim=True)
        segments = torch.stack([weights["segment"] for weights in all_weights]).to(hidden.dtype)
        segment_indices = torch.where(shares_segment, owners[:, :1], owners)
        hidden = hidden + segments[segment_indices] * has_owner[..., None]
        coordinates = in_prompt.nonzero(as_tuple=True)
        prompt_indices = prompt_indices[in_prompt]
        prompts = torch.cat([weights["prompt"] for weights in all_weights])
        hidden[coordinates] = prompts[prompt_indices].to(hidden.dtype)

        gates = _concatenate_by_layer(all_weights, "gates", 1.0, len(stack.layers))
        offsets = _concatenate_by_layer(all_weights, "offsets", 0.0, len(stack.layers))

        def apply_gates(layer_index: int, states: Tensor) -> None:
            """h ← h ⊙ G + A, at the prompt positions."""
            states[coordinates] = torch.addcmul(
                offsets[layer_index][prompt_indices],
                states[coordinates],
                gates[layer_index][prompt_indices],
            ).to(states.dtype)

        return stack.run_layers(hidden, mask, owners * 2 + in_prompt, apply_gates) * mask[..., None]


def _concatenate_by_layer(
    all_weights: list[Weights], name: str, default: float, layer_count: int
) -> tuple[Tensor, ...]:
    """Return [prompt positions, d] for each layer. A plugin without `name` gets `default`."""
    tensors = []
    for weights in all_weights:
        prompt = weights["prompt"]
        shape = len(prompt), layer_count, prompt.shape[1]
        tensors.append(weights[name] if name in weights else prompt.new_full(shape, default))
    return torch.cat(tensors).unbind(1)


def _apply_pre_encoder(
    stack: EncoderStack, hidden: Tensor, in_text: Tensor, weights: Weights
) -> Tensor:
    """Run a plugin's pre-encoder, if it has one, on the positions where `in_text` is true."""
    layers: dict[int, Weights] = defaultdict(dict)
    for key in sorted(key for key in weights if key.startswith(PRE_ENCODER_PREFIX)):
        _, index, name = key.split(".", 2)
        layers[int(index)][name] = weights[key]
    if not layers or not in_text.any():
        return hidden
    lengths = in_text.sum(1)[in_text.any(1)]
    mask = torch.arange(int(lengths.max()), device=in_text.device) < lengths[:, None]
    texts = hidden.new_zeros(*mask.shape, hidden.shape[2]).index_put((mask,), hidden[in_text])
    states = stack.run_pre_encoder(texts, mask, [layers[index] for index in sorted(layers)])
    return hidden.index_put((in_text,), states[mask].to(hidden.dtype))
