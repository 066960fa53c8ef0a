"""Reduces a SentencePiece model's vocabulary to the tokens of given texts."""

import json
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import torch
from transformers import PreTrainedModel

from promptgating.data.tense import TENSE_TEXT, TENSES, UNDECIDED
from promptgating.modeling.backbone import load_backbone
from steertext_shared.errors import InputError
from steertext_shared.training.runs import check_directory_unused


def trim_vocabulary(name: str, texts: Sequence[str], output_directory: Path) -> tuple[int, int]:
    """Save a trimmed stock model, and return its vocabulary size and the original one.

    Single characters are kept, so that unseen words can be encoded. Plugins work on both models.
    """
    check_directory_unused(output_directory)
    model, tokenizer = load_backbone(name, torch.float32)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    if backend["model"]["type"] != "Unigram":
        raise InputError(
            f"{name} has no SentencePiece vocabulary; only mBART and T5 can be trimmed"
        )
    pieces = [tuple(piece) for piece in backend["model"]["vocab"]]
    used_ids = {token_id for token_id, (piece, _) in enumerate(pieces) if len(piece) == 1}
    used_ids.update(tokenizer.added_tokens_decoder, tokenizer.all_special_ids)
    for batch in batched([*texts, TENSE_TEXT, *TENSES, UNDECIDED], 10_000, strict=False):
        used_ids.update(*tokenizer(list(batch), verbose=False).input_ids)
    trimmed_tokenizer = type(tokenizer)(
        vocab=[piece for token_id, piece in enumerate(pieces) if token_id in used_ids],
        model_max_length=tokenizer.model_max_length,
    )
    trimmed_tokenizer.backend_tokenizer.normalizer = tokenizer.backend_tokenizer.normalizer
    tokens = trimmed_tokenizer.convert_ids_to_tokens(range(len(trimmed_tokenizer)))
    _select_embeddings(model, tokenizer.convert_tokens_to_ids(tokens))
    model.save_pretrained(output_directory)
    trimmed_tokenizer.save_pretrained(output_directory)
    return len(trimmed_tokenizer), len(tokenizer)


@torch.no_grad()
def _select_embeddings(model: PreTrainedModel, old_ids: list[int]) -> None:
    """`old_ids[i]` is the original id of the new token `i`."""
    for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        weight[: len(old_ids)] = weight[old_ids]
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias[:, : len(old_ids)] = model.final_logits_bias[:, old_ids]
    model.resize_token_embeddings(len(old_ids))
    for config in (model.config, model.generation_config):
        for key, token_id in config.to_dict().items():
            if key.endswith("_token_id") and isinstance(token_id, int):
                setattr(config, key, old_ids.index(token_id))
