"""Converting a checkpoint of the ILM authors, without running code from its files."""

import json
import re
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from ilm.config import GPT2, Task
from ilm.data.pickles import read_pickle
from ilm.mask.hierarchical import GRANULARITIES
from ilm.modeling.layout import Markers
from ilm.modeling.serialization import ModelRecord
from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.files import open_text
from steertext_shared.models.checkpoint_io import open_checkpoint
from steertext_shared.models.loading import load_tokenizer
from steertext_shared.models.metadata import write_metadata
from steertext_shared.training.runs import open_run

_ARCHITECTURE_KEYS = ("n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon")
_OBSOLETE_BUFFERS = (".attn.bias", ".attn.masked_bias")
_PAPER_MAX_LENGTH = 256


@preserve_random_state()
def import_checkpoint(
    directory: Path, output: Path, *, task: Task = "ilm", verse: bool = False, tokenizer: str = GPT2
) -> None:
    """The checkpoint in `directory` does not record `task`, `verse` or `tokenizer`."""
    model = _load_gpt2(directory)
    extended_tokenizer = load_tokenizer(tokenizer)
    blank_types = _read_blank_types(directory / "additional_ids_to_tokens.pkl")
    markers = Markers.for_paper_layout(extended_tokenizer, blank_types)
    if len(extended_tokenizer) != model.config.vocab_size:
        raise InputError(
            f"{directory} has {model.config.vocab_size} embeddings, but the tokenizer has "
            f"{len(extended_tokenizer)} tokens with the markers; "
            "add the additional_ids_to_tokens.pkl that it was trained with"
        )
    record = ModelRecord(
        base_model=tokenizer,
        adapter=False,
        task=task,
        markers=markers,
        verse=verse,
        max_length=min(_PAPER_MAX_LENGTH, model.config.n_positions),
    )
    with open_run(output, record.to_settings()):
        model.save_pretrained(output)
        extended_tokenizer.save_pretrained(output)
        write_metadata(output, record.to_settings(), {"imported": True})


def _load_gpt2(directory: Path) -> GPT2LMHeadModel:
    path = directory / "pytorch_model.bin"
    with open_text(directory / "config.json") as file:
        text = file.read()
    with open_checkpoint(path, "GPT-2 of the shape in config.json", {}) as weights:
        shape = {key: value for key, value in json.loads(text).items() if key in _ARCHITECTURE_KEYS}
        weights = {
            name: value for name, value in weights.items() if not name.endswith(_OBSOLETE_BUFFERS)
        }
        embeddings = weights["transformer.wte.weight"]
        weights.setdefault("lm_head.weight", embeddings)
        is_tied = torch.equal(weights["lm_head.weight"], embeddings)
        config = GPT2Config(vocab_size=len(embeddings), tie_word_embeddings=is_tied, **shape)
        model = GPT2LMHeadModel(config)
        model.load_state_dict(weights)
    return model


def _read_blank_types(path: Path) -> list[str]:
    """The authors' evaluation checkpoints lack `path`, and use the hierarchical mask's types."""
    if not path.exists():
        return list(GRANULARITIES)
    tokens_by_id = read_pickle(path)
    try:
        tokens = " ".join(tokens_by_id[token_id] for token_id in sorted(tokens_by_id))
    except TypeError, IndexError:
        tokens = ""
    if not re.fullmatch(r"<\|startofinfill\|> <\|endofinfill\|>( <\|infill_\w+\|>)+", tokens):
        raise InputError(f"{path} must list the start, end and blank tokens, in that order")
    return re.findall(r"<\|infill_(\w+)\|>", tokens)
