"""BERTScore (Zhang et al., 2020): the F-measure of greedily matched token embeddings.

Values equal those of the bert-score package under transformers 4. That package is not used
because, as of 0.3.13, under transformers 5 it omits RoBERTa's prefix space and crashes on an
empty text.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.modeling_outputs import BaseModelOutput

from lewis.config import ScoreConfig
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.models.encoder import Encoder, tokenize_within_limit
from steertext_shared.models.loading import load_config, load_with_auto_class

# bert-score 0.3.13's layer for common encoders, by hub name without the organization.
_DEFAULT_LAYERS = {
    "bert-base-chinese": 8,
    "bert-base-multilingual-cased": 9,
    "bert-base-turkish-cased": 10,
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "deberta-large-mnli": 18,
    "deberta-xlarge-mnli": 40,
    "distilbert-base-multilingual-cased": 5,
    "distilbert-base-uncased": 5,
    "distilroberta-base": 5,
    "roberta-base": 10,
    "roberta-large": 17,
    "roberta-large-mnli": 19,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}


class _EmbeddedText(NamedTuple):
    embeddings: Tensor
    """[tokens, hidden_size], each of norm 1."""
    content_mask: Tensor
    """[tokens], false at the CLS and SEP tokens."""


def compute_bertscore(
    hypotheses: Sequence[str],
    reference_sets: Sequence[Sequence[Sequence[str]]],
    config: ScoreConfig,
    device_config: DeviceConfig,
) -> tuple[list[float], str]:
    """Return each reference set's mean F-measure against the best reference, and the signature."""
    layer = _get_layer(config)
    references = (text for reference_set in reference_sets for row in reference_set for text in row)
    texts = list(dict.fromkeys([*hypotheses, *references]))
    embedded = dict(
        zip(texts, _embed_texts(texts, config.bertscore, layer, device_config), strict=True)
    )
    means = [
        fmean(
            max(_compute_f_measure(embedded[hypothesis], embedded[reference]) for reference in row)
            for hypothesis, row in zip(hypotheses, reference_set, strict=True)
        )
        for reference_set in reference_sets
    ]
    baseline = config.bertscore_baseline
    signature = f"model:{config.bertscore}|layer:{layer}|idf:no|baseline:{baseline}"
    return [(mean - baseline) / (1 - baseline) for mean in means], signature


def _get_layer(config: ScoreConfig) -> int:
    if config.bertscore_layer is not None:
        return config.bertscore_layer
    name = config.bertscore.rstrip("/").rpartition("/")[2]
    if name not in _DEFAULT_LAYERS:
        raise InputError(
            f"there is no default BERTScore layer for {config.bertscore!r}; "
            f"set --bertscore-layer, or use one of {', '.join(_DEFAULT_LAYERS)}"
        )
    return _DEFAULT_LAYERS[name]


@preserve_random_state()  # a pooler that the checkpoint lacks is initialized
def _embed_texts(
    texts: Sequence[str], model_name: str, layer: int, device_config: DeviceConfig
) -> list[_EmbeddedText]:
    model_config = load_config(model_name)
    check_range("bertscore_layer", layer, 0, model_config.num_hidden_layers)
    if model_config.is_encoder_decoder:
        raise InputError(
            f"{model_name!r} is an encoder-decoder model; --bertscore needs an encoder"
        )
    model_config.num_hidden_layers = layer
    model, tokenizer = load_with_auto_class(
        AutoModel,
        "encoder",
        model_name,
        device_config.dtype,
        model_config,
        new_head=True,
        fewer_layers=True,
    )
    prefix = " " if model_config.model_type == "roberta" else ""
    rows = tokenize_within_limit(
        model, tokenizer, [text and prefix + text for text in map(str.strip, texts)]
    )
    boundary_ids = {tokenizer.cls_token_id, tokenizer.sep_token_id}

    def normalize_states(output: BaseModelOutput) -> Tensor:
        return nn.functional.normalize(output.last_hidden_state.float(), dim=-1).cpu()

    states = Encoder(model, tokenizer, device_config).map_outputs(rows, normalize_states)
    return [
        _EmbeddedText(state[: len(row)], torch.tensor([token not in boundary_ids for token in row]))
        for row, state in zip(rows, states, strict=True)
    ]


def _compute_f_measure(hypothesis: _EmbeddedText, reference: _EmbeddedText) -> float:
    """CLS and SEP can be matched, but are excluded from the means. An empty text scores 0."""
    if not (hypothesis.content_mask.any() and reference.content_mask.any()):
        return 0.0
    similarities = hypothesis.embeddings @ reference.embeddings.T
    precision = similarities.amax(1)[hypothesis.content_mask].mean()
    recall = similarities.amax(0)[reference.content_mask].mean()
    return float(2 * precision * recall / (precision + recall))
