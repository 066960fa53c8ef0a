"""Imports the XLM and XNLG authors' `.pth` checkpoints, without running code from them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch

from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.files import read_lines
from steertext_shared.models.checkpoint_io import InertObject, open_checkpoint
from steertext_shared.training.runs import check_directory_unused, lock_directory
from xnlg.config import UNTRAINED, Reading
from xnlg.modeling import tokenization, weights
from xnlg.modeling.serialization import ModelBundle
from xnlg.modeling.weights import StateDict

# The classes that a checkpoint may refer to, by module. None of them is instantiated.
_INERT_CLASSES = {
    "argparse": "Namespace",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
}
_DICT_CLASSES = ("src.utils.AttrDict", "xlm.utils.AttrDict")
_PAPER_READINGS = {
    "questions": Reading(max_source=230, max_answer=20, highlight=False),
    "headlines": Reading(max_source=120, highlight=False),
}


@preserve_random_state()
def import_checkpoint(
    path: Path,
    codes: Path,
    output: Path,
    *,
    task: Literal["translation", "questions", "headlines"] | None = None,
) -> ModelBundle:
    """Save the checkpoint `path` as a model in `output`. `codes` has its fastBPE merges.

    An encoder-only checkpoint takes no `task`, and gets an untrained decoder.
    """
    check_directory_unused(output)
    merges = _read_merges(codes)
    torch.manual_seed(0)  # for the weights that an encoder-only checkpoint lacks
    with open_checkpoint(path, "XLM or XNLG checkpoint", _INERT_CLASSES, _DICT_CLASSES) as contents:
        if "decoder" in contents and not task:
            raise InputError(
                f"{path} has a decoder; give its --task: translation, questions or headlines"
            )
        if "decoder" not in contents and task:
            raise InputError(f"{path} has no decoder; leave out --task")
        params = _convert_to_dict(contents["params"])
        params |= _convert_to_dict(contents.get("enc_params", {}))
        if unsupported := [name for name in ("asm", "use_memory") if params.get(name)]:
            raise InputError(f"{path} was trained with {unsupported[0]}, which is not supported")
        encoder_state = _convert_stack(contents["encoder" if task else "model"], params)
        decoder_state = _convert_stack(contents["decoder"], params) if task else {}
        dimensions = weights.infer_dimensions(encoder_state)
        tokens = [
            tokenization.convert_fastbpe_token(contents["dico_id2word"][token_id])
            for token_id in range(dimensions["vocab_size"])
        ]
        tokenizer = tokenization.build_bpe_tokenizer(tokens, merges)
        encoder_layers = weights.count_layers(encoder_state)
        model = weights.create_model(
            tokenizer,
            **dimensions,
            head_count=params["n_heads"],
            encoder_layers=encoder_layers,
            decoder_layers=weights.count_layers(decoder_state) if task else min(6, encoder_layers),
            decoder_attention_heads=_convert_to_dict(contents.get("dec_params", params))["n_heads"],
            activation_function="gelu" if params["gelu_activation"] else "relu",
            dropout=params.get("dropout", 0.1),
            attention_dropout=params.get("attention_dropout", 0.1),
            languages=sorted(params["lang2id"], key=params["lang2id"].get),
            spelling="xlm",
            do_lowercase_and_remove_accent=not _is_cased(tokens),
            base_model=path.name,
            task=task or UNTRAINED,
            reading=asdict(_PAPER_READINGS[task]) if task in _PAPER_READINGS else {},
        )
        weights.load_weights(model.encoder, encoder_state)
        if task:
            weights.load_weights(model.decoder, decoder_state)
        else:
            weights.initialize_decoder(model, encoder_state)
    if not _match_merges(tokens, merges):
        raise InputError(f"{codes} does not produce most tokens of {path}; give the matching codes")
    bundle = ModelBundle(model, tokenizer)
    with lock_directory(output):
        check_directory_unused(output)
        bundle.save(output)
    return bundle


def _is_cased(tokens: list[str]) -> bool:
    """A checkpoint does not record its preprocessing, so infer it from the vocabulary."""
    return sum(token != token.lower() for token in tokens) > len(tokens) / 100


def _match_merges(tokens: list[str], merges: list[tuple[str, str]]) -> bool:
    """Whether `merges` produce at least half of the non-special, multi-character `tokens`."""
    merged_tokens = {left + right for left, right in merges}
    long_tokens = [token for token in tokens if len(token.removesuffix(tokenization.WORD_END)) > 1]
    match_count = sum(token in merged_tokens for token in long_tokens)
    return match_count >= (len(long_tokens) - tokenization.XLM_SPECIAL_TOKEN_COUNT) / 2


def _convert_to_dict(params: InertObject | dict[str, Any]) -> dict[str, Any]:
    return dict(params.state if isinstance(params, InertObject) else params)


def _convert_stack(state_dict: StateDict, params: dict[str, Any]) -> StateDict:
    state_dict = weights.convert_xlm_weights(state_dict)
    embeddings = state_dict[weights.TOKEN_EMBEDDINGS]
    if not torch.equal(state_dict.get("pred_layer.proj.weight", embeddings), embeddings):
        raise InputError("the checkpoint has an untied output layer, which is not supported")
    vocab_size, hidden_size = embeddings.shape
    state_dict.setdefault(weights.OUTPUT_BIAS, torch.zeros(vocab_size))
    if len(params["lang2id"]) == 1 or not params.get("use_lang_emb", True):
        state_dict[weights.LANGUAGE_EMBEDDINGS] = torch.zeros(len(params["lang2id"]), hidden_size)
    return state_dict


def _read_merges(path: Path) -> list[tuple[str, str]]:
    merges = []
    for line in read_lines(path):
        if len(fields := line.text.strip(" ").split(" ")) != 3 or not fields[2].isdecimal():
            raise line.build_error("expected a fastBPE merge: two tokens and a count")
        merges.append((fields[0], fields[1]))
    return list(dict.fromkeys(merges))
