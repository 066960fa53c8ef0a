"""Converts fairseq's RoBERTa classifiers and BART models, without running code from the files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    PreTrainedTokenizerBase,
    RobertaConfig,
    RobertaForSequenceClassification,
)

from lewis.config import BART, GPT2
from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.files import read_lines
from steertext_shared.models.checkpoint_io import InertObject, open_checkpoint
from steertext_shared.models.loading import load_tokenizer
from steertext_shared.training.runs import check_directory_unused, lock_directory

StateDict = dict[str, Tensor]

_SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")
_ROBERTA_KEY_PATTERNS = (
    (r"^(en|de)coder\.sentence_encoder\.", "roberta."),
    (r"embed_tokens", "embeddings.word_embeddings"),
    (r"embed_positions", "embeddings.position_embeddings"),
    (r"layernorm_embedding|emb_layer_norm", "embeddings.LayerNorm"),
    (r"layers\.", "encoder.layer."),
    (r"self_attn\.q_proj", "attention.self.query"),
    (r"self_attn\.k_proj", "attention.self.key"),
    (r"self_attn\.v_proj", "attention.self.value"),
    (r"self_attn\.out_proj", "attention.output.dense"),
    (r"self_attn_layer_norm", "attention.output.LayerNorm"),
    (r"fc1", "intermediate.dense"),
    (r"fc2", "output.dense"),
    (r"final_layer_norm", "output.LayerNorm"),
    (r"^classification_heads\.[^.]+\.", "classifier."),
)
_ACTIVATIONS = {
    "gelu": "gelu",
    "relu": "relu",
    "gelu_accurate": "gelu_new",
    "gelu_fast": "gelu_new",
}
# The classes that fairseq's versions pickle, by module. Each is loaded as an `InertObject`.
_INERT_CLASSES = {
    "argparse": "Namespace",
    "fairseq.meters": "AverageMeter TimeMeter StopwatchMeter",
    "fairseq.logging.meters": "AverageMeter SumMeter TimeMeter StopwatchMeter",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "numpy": "dtype",
    "numpy.core.multiarray": "scalar",
    "collections": "defaultdict",
    "typing": "Any",
    "builtins": "dict list int str",
}


@preserve_random_state()  # a model is initialized before its weights are loaded
def import_checkpoint(
    path: Path, dictionary: Path, output: Path, *, labels: Sequence[str] = (), tokenizer: str = BART
) -> str:
    """Save a transformers model and its tokenizer in `output`, and return its description."""
    check_directory_unused(output)
    weights, settings = _read_checkpoint(path)
    is_roberta = any(".sentence_encoder." in name for name in weights)
    if labels and not is_roberta:
        raise InputError(f"{path} is not a RoBERTa classifier; remove --labels")
    target_tokenizer = load_tokenizer(tokenizer)
    try:
        known_token_mask = _reorder_embeddings(weights, dictionary, target_tokenizer)
        if is_roberta:
            model = _build_roberta(weights, settings, labels)
        else:
            model = _build_bart(weights, settings, known_token_mask)
    except (KeyError, RuntimeError, TypeError, StopIteration) as error:
        raise InputError(
            f"{path} is not a standard RoBERTa classifier or BART ({str(error).strip()[-200:]})"
        ) from None
    with lock_directory(output):
        check_directory_unused(output)
        model.save_pretrained(output)
        target_tokenizer.save_pretrained(output)
    return "a RoBERTa classifier" if is_roberta else "a BART model"


def _read_checkpoint(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Return the weights, with fused QKV projections split, and the model's settings."""
    with open_checkpoint(path, "fairseq checkpoint", _INERT_CLASSES) as checkpoint:
        weights: StateDict = {}
        for name, weight in checkpoint["model"].items():
            if match := re.fullmatch(r"(.*)in_proj_(weight|bias)", name):
                for projection, chunk in zip("qkv", weight.chunk(3), strict=True):
                    weights[f"{match[1]}{projection}_proj.{match[2]}"] = chunk.float()
            elif not name.endswith("version"):
                weights[name] = weight.float()
        settings = _unwrap_config(
            checkpoint.get("args") or _unwrap_config(checkpoint["cfg"])["model"]
        )
        return weights, {key: _unwrap_config(value) for key, value in settings.items()}


def _unwrap_config(value: Any) -> Any:  # noqa: ANN401 (unpickled data)
    """Return the contents of an argparse namespace or an omegaconf node."""
    while isinstance(value, InertObject) and isinstance(state := value.state, dict):
        value = state.get("_content", state.get("_val", state))
    return value


def _reorder_embeddings(
    weights: StateDict, dictionary: Path, target_tokenizer: PreTrainedTokenizerBase
) -> Tensor:
    """Reorder rows by token id, in place. Return a mask of the tokens that `dictionary` has."""
    gpt2_tokens = {str(index): token for token, index in load_tokenizer(GPT2).get_vocab().items()}
    symbols = [*_SPECIAL_TOKENS]
    for line in read_lines(dictionary):
        if len(fields := line.text.split()) < 2 or not fields[1].isdecimal():
            raise line.build_error("expected a symbol and its count")
        symbols.append(gpt2_tokens.get(fields[0], fields[0]))
    embedding_keys = [name for name in weights if re.search("embed_tokens|output_projection", name)]
    row_count = len(weights[next(iter(embedding_keys))])
    if row_count == len(symbols) + 1:
        symbols.append("<mask>")
    if row_count != len(symbols):
        raise InputError(
            f"{dictionary} makes {len(symbols)} tokens, but the model has {row_count}; "
            "give the dict.txt that it was trained with"
        )
    rows = {symbol: row for row, symbol in enumerate(symbols)}
    tokens = target_tokenizer.convert_ids_to_tokens(range(len(target_tokenizer)))
    row_indices = torch.tensor([rows.get(token, rows["<unk>"]) for token in tokens])
    weights.update({name: weights[name][row_indices] for name in embedding_keys})
    return torch.tensor([token in rows for token in tokens])


def _build_roberta(
    weights: StateDict, settings: dict[str, Any], labels: Sequence[str]
) -> RobertaForSequenceClassification:
    renamed = {}
    for name, weight in weights.items():
        if ".lm_head." not in name:
            for pattern, replacement in _ROBERTA_KEY_PATTERNS:
                name = re.sub(pattern, replacement, name)
            renamed[name] = weight
    if "classifier.out_proj.bias" not in renamed:
        raise InputError("this RoBERTa has no classification head; give a fine-tuned one")
    if len(set(labels)) != (class_count := len(renamed["classifier.out_proj.bias"])):
        raise InputError(
            f"this classifier has {class_count} classes; name them with --labels, "
            "in the order of the dict.txt in its data's label directory"
        )
    if settings.get("pooler_activation_fn", "tanh") != "tanh":
        raise InputError("this classifier's head does not use tanh, as transformers' does")
    vocab_size, hidden_size = renamed["roberta.embeddings.word_embeddings.weight"].shape
    renamed["roberta.embeddings.token_type_embeddings.weight"] = torch.zeros(1, hidden_size)
    config = RobertaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        num_hidden_layers=settings["encoder_layers"],
        num_attention_heads=settings["encoder_attention_heads"],
        intermediate_size=settings["encoder_ffn_embed_dim"],
        hidden_act=_ACTIVATIONS[settings["activation_fn"]],
        max_position_embeddings=len(renamed["roberta.embeddings.position_embeddings.weight"]),
        type_vocab_size=1,
        layer_norm_eps=1e-5,
        id2label=dict(enumerate(labels)),
    )
    model = RobertaForSequenceClassification(config)
    model.load_state_dict(renamed)
    return model


def _build_bart(
    weights: StateDict, settings: dict[str, Any], known_token_mask: Tensor
) -> BartForConditionalGeneration:
    embeddings = weights["encoder.embed_tokens.weight"]
    lm_head = weights.pop("decoder.output_projection.weight", embeddings)
    if not (
        torch.equal(embeddings, lm_head)
        and torch.equal(embeddings, weights["decoder.embed_tokens.weight"])
    ):
        raise InputError("this BART does not share all its embeddings, as transformers' does")
    renamed = {f"model.{n}": w for n, w in weights.items() if not n.startswith("classification_")}
    renamed |= {"model.shared.weight": embeddings, "lm_head.weight": embeddings}
    renamed["final_logits_bias"] = torch.where(known_token_mask, 0.0, -1e4)[None]
    stacks = ("encoder", "decoder")
    config = BartConfig(
        vocab_size=len(embeddings),
        d_model=embeddings.shape[1],
        max_position_embeddings=len(weights["encoder.embed_positions.weight"]) - 2,
        activation_function=_ACTIVATIONS[settings["activation_fn"]],
        scale_embedding=not settings.get("no_scale_embedding", True),
        **{f"{stack}_ffn_dim": settings[f"{stack}_ffn_embed_dim"] for stack in stacks},
        **{
            f"{stack}_{key}": settings[f"{stack}_{key}"]
            for stack in stacks
            for key in ("layers", "attention_heads")
        },
    )
    model = BartForConditionalGeneration(config)
    model.load_state_dict(renamed)
    return model
