"""A tagger's LoRA adapter that was trained on top of the classifier's LoRA adapter.

PEFT loads one adapter over one base model, so the tagger is saved with both updates: its factors
are the concatenation of the two adapters' factors, and its rank is the sum of their ranks.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from lewis.config import CLASSIFIER
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.models.adapters import ADAPTER_CONFIG_FILE, ADAPTER_FILE, read_adapter_config
from steertext_shared.models.metadata import read_metadata

_RANK_DIMENSIONS = {"lora_A": 0, "lora_B": 1}


def concatenate_classifier_adapter(tagger_directory: Path) -> None:
    """Rewrite the adapter in `tagger_directory`. Both adapters must have `lora_alpha == r`."""
    classifier_directory = tagger_directory.with_name(CLASSIFIER)
    classifier_weights = load_file(classifier_directory / ADAPTER_FILE)
    weights = {}
    for key, weight in load_file(tagger_directory / ADAPTER_FILE).items():
        if (dimension := _RANK_DIMENSIONS.get(key.split(".")[-2])) is None:
            weights[key] = weight.clone()  # the file is about to be replaced
        elif ".pooler." not in key:  # a token classifier has no pooler
            weights[key] = torch.cat([classifier_weights[key], weight], dimension)
    save_file(weights, tagger_directory / ADAPTER_FILE)
    config = read_adapter_config(tagger_directory)
    rank = config["r"] + read_adapter_config(classifier_directory)["r"]
    config |= {"r": rank, "lora_alpha": rank}
    write_text_atomically(
        tagger_directory / ADAPTER_CONFIG_FILE, json.dumps(config, indent=2) + "\n"
    )


def includes_classifier_adapter(tagger_directory: Path) -> bool:
    """Whether the saved rank exceeds the trained rank. It does not in older runs."""
    metadata = read_metadata(tagger_directory)
    return bool(
        metadata and read_adapter_config(tagger_directory)["r"] > metadata["settings"]["lora"]
    )
