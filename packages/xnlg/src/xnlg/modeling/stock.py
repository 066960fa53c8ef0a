"""Runs a stock encoder-decoder with its output layer restricted to some tokens."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from steertext_shared.errors import InputError
from steertext_shared.models.loading import load_pretrained

STOCK_CONFIG_FILE = "xnlg.json"
_FORMAT_VERSION = 1
_BART_ATTENTION_TYPES = ("m2m_100", "marian")


@dataclass
class StockConfig:
    """The contents of `xnlg.json`. The defaults describe a model that has no such file."""

    languages: list[str] = field(default_factory=list)
    task: str = "translation"
    reading: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Reading`. Empty unless the model is fine-tuned."""
    weights: str | None = None
    """The model that has the weights, if the directory has neither weights nor an adapter."""
    revision: str | None = None
    """The hub commit of `weights`."""
    format_version: int = _FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            config = cls(**values) if values["format_version"] <= _FORMAT_VERSION else None
        except ValueError, KeyError, TypeError:
            raise InputError(f"{path} is damaged; restore it from a copy") from None
        if config is None:
            raise InputError(f"{path.parent} was written by a newer steertext; upgrade to open it")
        return config

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n", "utf-8")


def load_stock_model(
    name: str, dtype: torch.dtype, revision: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model, tokenizer = load_pretrained(name, dtype, revision=revision)
    if model.config.model_type in _BART_ATTENTION_TYPES:
        model.attention_model_type = "bart"  # enables the shared tree cache
    return model, tokenizer


def get_output_parameters(model: PreTrainedModel) -> tuple[Tensor, Tensor | None]:
    """Return the output layer's weight, [vocabulary, hidden size], and its bias."""
    bias = getattr(model, "final_logits_bias", None)
    return model.lm_head.weight, None if bias is None else bias[0]


def get_output_scale(model: PreTrainedModel) -> float:
    """The original T5 multiplies the decoder's output by this before its output layer."""
    config = model.config
    return config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0


def compute_stock_logits(
    model: PreTrainedModel, inputs: dict[str, Tensor], candidate_ids: Tensor | None
) -> Tensor:
    """Return the logits of `model(**inputs)` for `candidate_ids`, by default for all tokens."""
    source_mask = inputs["attention_mask"]
    encoded = model.get_encoder()(input_ids=inputs["input_ids"], attention_mask=source_mask)
    hidden_states = model.get_decoder()(
        input_ids=inputs["decoder_input_ids"],
        encoder_hidden_states=encoded[0],
        encoder_attention_mask=source_mask,
        use_cache=False,
    )[0]
    weight, bias = select_output_rows(*get_output_parameters(model), candidate_ids)
    return nn.functional.linear(hidden_states * get_output_scale(model), weight, bias).float()


def select_output_rows(
    weight: Tensor, bias: Tensor | None, candidate_ids: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Restrict an output layer to the sorted `candidate_ids`. All tokens need no copy."""
    if candidate_ids is None or len(candidate_ids) == len(weight):
        return weight, bias
    return weight.index_select(0, candidate_ids), None if bias is None else bias[candidate_ids]
