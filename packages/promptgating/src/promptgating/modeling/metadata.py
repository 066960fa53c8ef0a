"""The metadata of a new plugin: its bases, constraint text, backbone and start tokens."""

from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from promptgating.config import BASE, KEYWORDS, SOURCE, TENSE, VIA, PluginConfig
from promptgating.data.tense import TENSE_TEXT, TENSES, UNDECIDED
from promptgating.modeling.backbone import get_backbone_fingerprint, get_start_tokens
from promptgating.plugins.library import Library, check_combination, load_starters
from promptgating.plugins.plugin import PLACEHOLDER, Plugin, get_base_identities
from steertext_shared.errors import InputError
from steertext_shared.models.metadata import resolve_model_name


def load_explicit_bases(config: PluginConfig) -> list[Plugin]:
    """Return the bases of the plugin `config.base`, followed by that plugin."""
    if config.base in ("auto", "none"):
        return []
    library = Library()
    plugins = library.add_bases(library.find_plugins(config.base))
    base_identities = get_base_identities(plugins)
    if sum(plugin.identity not in base_identities for plugin in plugins) != 1:
        raise InputError(f"{config.base} holds several plugins; give --base the file of one")
    return sorted(plugins, key=lambda plugin: plugin.identity not in base_identities)


def load_default_bases(config: PluginConfig, model: PreTrainedModel) -> list[Plugin]:
    """Return the starters' base, if `config.base` is auto and `model` is its backbone."""
    if config.base != "auto" or config.aspect.strip().lower() in (BASE, SOURCE, VIA):
        return []
    fingerprint = get_backbone_fingerprint(model)
    return [p for p in load_starters() if p.aspect == BASE and p.matches_backbone(fingerprint)]


def create_plugin(
    config: PluginConfig,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    bases: Sequence[Plugin],
    **overrides: Any,
) -> Plugin:
    """`overrides` has fields of `Plugin`, at least `name`. `config.text` takes precedence."""
    aspect = config.aspect.strip().lower()
    fingerprint = get_backbone_fingerprint(model)
    for base in bases:
        base.check_backbone(fingerprint, model.name_or_path)
    text, separator = ("", " ") if config.value else get_default_template(aspect, tokenizer)
    fields: dict[str, Any] = {
        "aspect": aspect,
        "value": config.value and normalize("NFC", config.value.strip()),
        "text": text,
        "separator": separator,
        "choices": (*TENSES, UNDECIDED) if aspect == TENSE and not config.value else (),
        "backbone": resolve_model_name(model.name_or_path),
        "fingerprint": fingerprint,
        "language": config.language,
        "base": (bases[-1].name, bases[-1].identity) if bases else (),
    }
    if bases and config.target_language in (None, bases[0].start[-1]):
        fields["start"] = bases[0].start
    else:
        fields["start"] = get_start_tokens(model, tokenizer, config.target_language)
    if config.text is not None:
        overrides["text"] = config.text
    plugin = Plugin(**(fields | overrides))
    check_combination([*bases, plugin])
    if any(base.name.casefold() == plugin.name.casefold() for base in bases):
        raise InputError(f"the base is named {plugin.name} too; choose another name")
    return plugin


def get_default_template(aspect: str, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """Return the default `text` and `separator` of a free-form plugin."""
    if aspect == KEYWORDS and (mask := tokenizer.mask_token):  # the format of denoising inputs
        return f"{tokenizer.bos_token or ''}{mask} {PLACEHOLDER}{mask}", f"{mask} "
    return TENSE_TEXT if aspect == TENSE else PLACEHOLDER, " "
