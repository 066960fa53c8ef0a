"""Loads the models of a run directory. Each has a `steertext.json`, and weights or an adapter."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lewis.config import CLASSIFIER, DEFAULT_LANGUAGE, STARTER
from lewis.edits.operations import Tag
from lewis.modeling.tagger_adapter import includes_classifier_adapter
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.models.adapters import ADAPTER_FILE, merge_adapter, read_base_revision
from steertext_shared.models.loading import (
    is_offline,
    load_config,
    load_pretrained,
    load_with_auto_class,
)
from steertext_shared.models.metadata import METADATA_FILE, read_metadata

Role = Literal["classifier", "denoiser", "generator", "baseline", "tagger"]


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The settings that inference needs. The field names are keys of `steertext.json`."""

    role: Role
    base_model: str
    """For a tagger, the value `classifier` refers to the classifier of the same run."""
    adapter: bool
    styles: list[str]
    """In the order of the model's outputs."""
    lowercase: bool
    """Whether the model was trained on lowercased text."""
    made_from: str | None = None
    """For a tagger's adapter, the fingerprint of its classifier's `steertext.json`."""
    lang: str = DEFAULT_LANGUAGE
    """The ISO 639-1 code that selects sentence splitting."""

    @property
    def extends_classifier(self) -> bool:
        return self.role == "tagger" and self.base_model == CLASSIFIER


class LoadedModel(NamedTuple):
    model: PreTrainedModel
    """With its adapter, if any, merged in."""
    tokenizer: PreTrainedTokenizerBase
    record: ModelRecord


def resolve_run_directory(name: str | Path) -> Path:
    """`name` is `starter`, a directory, or a hub repository, which is downloaded."""
    if name == STARTER:
        return Path(__file__).parents[1] / STARTER
    if Path(name).is_dir():
        return Path(name)
    try:
        patterns = ["*.json", "*.safetensors"]
        return Path(
            snapshot_download(str(name), allow_patterns=patterns, local_files_only=is_offline(name))
        )
    except OSError, ValueError:
        raise InputError(
            f"found no model at {str(name)!r}; give {STARTER}, or the --output of lewis train"
        ) from None


def read_model_record(directory: Path, role: Role) -> ModelRecord:
    metadata = read_metadata(directory)
    if metadata is None or metadata.get("result") is None:
        command = "train-generator --baseline" if role == "baseline" else f"train-{role}"
        raise InputError(f"{directory} has no finished {role}; run lewis train or lewis {command}")
    try:
        settings = metadata["settings"].items()
        return ModelRecord(**{k: v for k, v in settings if k in ModelRecord.__annotations__})
    except KeyError, TypeError, AttributeError:
        path = directory / METADATA_FILE
        raise InputError(f"{path} is damaged; restore it from a copy") from None


def load_model(
    directory: Path,
    role: Role,
    dtype: torch.dtype,
    config_overrides: Mapping[str, float] | None = None,
    classifier: LoadedModel | None = None,
) -> LoadedModel:
    """For a tagger, pass an already loaded `classifier` to avoid reloading. It is not modified."""
    record = read_model_record(directory, role)
    classifier_directory = directory.with_name(CLASSIFIER)
    if record.made_from and record.made_from != compute_fingerprint(
        read_metadata(classifier_directory)
    ):
        raise InputError(
            f"{directory} was trained from another classifier; delete it, and train again"
        )
    if not record.adapter:
        model, tokenizer = _load_weights(
            role, str(directory), record.styles, dtype, config_overrides, new_head=False
        )
        return LoadedModel(model, tokenizer, record)
    base_record = record
    if record.made_from and includes_classifier_adapter(directory):
        base_model = read_model_record(classifier_directory, "classifier").base_model
        base_record = replace(record, base_model=base_model)
    model, tokenizer = load_base_model(base_record, directory, dtype, config_overrides, classifier)
    merge_adapter(model, directory / ADAPTER_FILE)
    return LoadedModel(model, tokenizer, record)


def load_base_model(
    record: ModelRecord,
    directory: Path,
    dtype: torch.dtype,
    config_overrides: Mapping[str, float] | None,
    classifier: LoadedModel | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the model from which the one in `directory` is trained."""
    if record.extends_classifier:
        classifier = classifier or load_model(
            directory.with_name(CLASSIFIER), "classifier", dtype, config_overrides
        )
        return _build_tagger(classifier.model, record.styles), classifier.tokenizer
    return _load_weights(
        record.role,
        record.base_model,
        record.styles,
        dtype,
        config_overrides,
        new_head=True,
        revision=read_base_revision(directory),
    )


def load_bart_config(
    name: str, config_overrides: Mapping[str, float] | None = None, revision: str | None = None
) -> PreTrainedConfig:
    config = load_config(name, config_overrides, revision=revision)
    if config.model_type != "bart":
        raise InputError(f"{name!r} is not a BART model, as a denoiser or a generator must be")
    return config


def get_head_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the child modules with parameters, other than the encoder."""
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and list(child.parameters())
    ]


def _build_tagger(classifier: PreTrainedModel, styles: list[str]) -> PreTrainedModel:
    """Return a copy of the classifier's encoder with a new token classification head."""
    embeddings = classifier.get_input_embeddings().weight  # shared, since no adapter modifies them
    encoder = copy.deepcopy(classifier.base_model, {id(embeddings): embeddings})
    config = copy.deepcopy(classifier.config)
    _set_labels(config, "tagger", styles)
    with torch.device("meta"):
        tagger = AutoModelForTokenClassification.from_config(config)
    setattr(tagger, tagger.base_model_prefix, encoder)
    tagger.name_or_path = classifier.name_or_path
    tagger.hub_revision = classifier.hub_revision
    for name in get_head_names(tagger):
        for layer in getattr(tagger, name).to_empty(device="cpu").to(embeddings.dtype).modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
    return tagger


def _load_weights(
    role: Role,
    name: str,
    styles: list[str],
    dtype: torch.dtype,
    config_overrides: Mapping[str, float] | None,
    *,
    new_head: bool,
    revision: str | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if role not in ("classifier", "tagger"):
        config = load_bart_config(name, config_overrides, revision)
        return load_pretrained(name, dtype, config, revision=revision)
    config = load_config(name, config_overrides, revision=revision)
    _set_labels(config, role, styles)
    auto_class = (
        AutoModelForTokenClassification if role == "tagger" else AutoModelForSequenceClassification
    )
    description = "encoder, such as RoBERTa or BERT"
    model, tokenizer = load_with_auto_class(
        auto_class, description, name, dtype, config, new_head=new_head, revision=revision
    )
    if config.is_encoder_decoder or tokenizer.mask_token_id is None:
        raise InputError(f"{name!r} cannot be a {role}; give an {description}")
    return model, tokenizer


def _set_labels(config: PreTrainedConfig, role: Role, styles: list[str]) -> None:
    """A classifier has a label for each style, and a tagger for each style and tag."""
    tag_labels = [f"{style} {tag.name}" for style in styles for tag in Tag]
    config.id2label = dict(enumerate(tag_labels if role == "tagger" else styles))
    config.label2id = {label: index for index, label in config.id2label.items()}
