"""Attaches plugins to the caller's model, for transformers' `generate` and for training."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from promptgating.config import KEYWORDS, GenerateConfig, TranslateConfig
from promptgating.integrations.compatibility import check_generation_settings, check_model
from promptgating.modeling.backbone import get_backbone_fingerprint
from promptgating.modeling.gates import Gating
from promptgating.modeling.hooks import GATING_ATTRIBUTE, GatingHooks
from promptgating.plugins.keywords import split_keywords
from promptgating.plugins.library import (
    Library,
    PluginSources,
    check_combination,
    check_start_tokens,
)
from promptgating.plugins.plugin import Plugin, get_base_identities
from promptgating.plugins.serialization import save_plugins
from promptgating.types import Request
from steertext_shared.errors import InputError
from steertext_shared.models.loading import load_tokenizer


class Attached:
    """The handle that `attach` returns. As a context manager, it detaches on exit."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, plugins: list[Plugin]
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.plugins = plugins
        self._library = Library(plugins)
        self._gating = Gating(model, tokenizer, plugins)
        check_start_tokens(plugins)
        base_identities = get_base_identities(plugins)
        for plugin, weight_module in zip(plugins, self._gating.forms, strict=True):
            weight_module.requires_grad_(plugin.identity not in base_identities)
        self._start_ids = self._gating.get_token_ids(plugins[0].start)
        start_id, *forced_ids = self._start_ids
        self._original_generation_config = model.generation_config
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.decoder_start_token_id = start_id
        model.generation_config.forced_bos_token_id = forced_ids[0] if forced_ids else None
        self._hooks = GatingHooks(model, self._gating, self._add_prompts)
        self._original_generate = model.generate
        self._overrides_generate = "generate" in vars(model)
        model.generate = self._check_and_generate
        vars(self._gating)["attached"] = self  # for `detach`

    def inputs(self, rows: Request | Sequence[Request]) -> BatchEncoding:
        """Return arguments for `generate` or `forward`, with separate plugins for each row."""
        rows = [rows] if isinstance(rows, Request) else rows
        if not rows:
            raise InputError("give at least one request")
        if any(row.config not in (None, GenerateConfig(), TranslateConfig()) for row in rows):
            raise InputError(
                "inputs() cannot apply the settings in Request.config; pass them to model.generate"
            )
        plugin_texts = [row.select_plugins(self._library) for row in rows]
        for plugin in (plugin for texts in plugin_texts for plugin in texts):
            if plugin not in self._gating.prompt_ids:
                raise InputError(f"the plugin {plugin.name} is not attached; name it in attach")
        input_ids, mask = self._pad_rows(list(map(self._gating.build_input_ids, plugin_texts)))
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        openings = [self._gating.encode_text(row.opening.rstrip()) for row in rows]
        if len(set(map(len, openings))) > 1:
            raise InputError(
                "transformers' generate needs openings with equally many tokens; "
                "call it once for each, or use Generator"
            )
        if any(openings):
            decoder_ids = [self._start_ids + opening for opening in openings]
            inputs["decoder_input_ids"] = input_ids.new_tensor(decoder_ids)
        return BatchEncoding(inputs)

    def save(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Write the plugins, with their current weights, to one file."""
        save_plugins(self._gating.export_plugins(), path, overwrite=overwrite)

    def _add_prompts(self, input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Add all plugins to plain token ids, which become a free-form plugin's text, if any."""
        has_prompt = (input_ids >= self._gating.vocabulary_size).any(1)
        if has_prompt.all():
            return input_ids, mask
        if has_prompt.any():
            raise InputError(
                "input_ids mixes rows from inputs() with plain tokens; build all rows with inputs()"
            )
        check_combination(self.plugins)
        free_form = [plugin for plugin in self.plugins if plugin.value is None]
        if len(free_form) > 1:
            raise InputError(
                f"{free_form[0].name} and {free_form[1].name} each need a text; "
                "build the input with inputs()"
            )
        rows = [
            self._build_row(row[row_mask].tolist(), free_form[0] if free_form else None)
            for row, row_mask in zip(input_ids, mask.bool(), strict=True)
        ]
        return self._pad_rows(rows)

    def _build_row(self, token_ids: list[int], free_form: Plugin | None) -> list[int]:
        special_ids = self._find_special_tokens(token_ids)
        if free_form and special_ids:
            raise InputError(
                f"input_ids contains {self.tokenizer.convert_ids_to_tokens(min(special_ids))}, "
                f"which cannot be decoded to text for {free_form.name}; pass the text to inputs()"
            )
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True).strip()
        texts = {}
        if free_form and text:
            texts[free_form.aspect] = (
                split_keywords(text) if free_form.aspect == KEYWORDS else [text]
            )
        plain_ids = token_ids if not free_form and (text or special_ids) else []
        plugin_texts = self._library.select_plugins(self.plugins, texts)
        return plain_ids + self._gating.build_input_ids(plugin_texts)

    def _find_special_tokens(self, token_ids: list[int]) -> set[int]:
        """Special tokens that are content, such as `<unk>`, rather than delimiters or padding."""
        tokenizer = self.tokenizer
        delimiter_ids = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        delimiter_ids.update(getattr(tokenizer, "lang_code_to_id", {}).values())
        return set(token_ids).intersection(tokenizer.all_special_ids) - delimiter_ids

    def _check_and_generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Replaces `model.generate`, to validate its settings."""
        input_ids = kwargs.get("input_ids", inputs)
        if input_ids is not None and (input_ids >= self._gating.vocabulary_size).any():
            check_generation_settings(kwargs, (generation_config, self.model.generation_config))
        return self._original_generate(inputs, generation_config, *args, **kwargs)

    def _pad_rows(self, rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Return `input_ids` and `attention_mask`."""
        padded = pad_sequence([torch.tensor(row) for row in rows], True, -1).to(self.model.device)
        return padded.clamp_min(0), (padded >= 0).long()

    def _restore_model(self) -> None:
        self._hooks.remove_hooks()
        del self.model.generate
        if self._overrides_generate:
            self.model.generate = self._original_generate
        self.model.generation_config = self._original_generation_config

    def __enter__(self) -> Attached:
        return self

    def __exit__(self, *_: object) -> None:
        if getattr(self.model, GATING_ATTRIBUTE, None) is self._gating:
            self._restore_model()


def attach(
    model: PreTrainedModel,
    plugins: PluginSources,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    library: PluginSources = (),
) -> Attached:
    """Add `plugins` to a stock BART, mBART or T5, and freeze the model's own weights."""
    check_model(model)
    if hasattr(model, GATING_ATTRIBUTE):
        raise InputError("this model already has plugins; detach them, and attach all in one call")
    loaded_library = Library(library)
    selected = loaded_library.add_bases(loaded_library.find_plugins(plugins))
    if not selected:
        raise InputError("give at least one plugin")
    fingerprint = get_backbone_fingerprint(model)
    for plugin in selected:
        plugin.check_backbone(fingerprint, model.name_or_path)
    return Attached(model, tokenizer or load_tokenizer(model.name_or_path), selected)


def detach(model: PreTrainedModel) -> None:
    """Restore `model` to its state before `attach`."""
    if not hasattr(model, GATING_ATTRIBUTE):
        raise InputError("this model has no plugins attached")
    getattr(model, GATING_ATTRIBUTE).attached._restore_model()
