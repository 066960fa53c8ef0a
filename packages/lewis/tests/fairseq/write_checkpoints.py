"""Writes the tiny checkpoints in this directory with fairseq, and their expected logits.

fairseq needs Python 3.10, so this has an environment of its own: `tox run -e fairseq`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from fairseq import checkpoint_utils
from omegaconf import OmegaConf

FIXTURE_DIRECTORY = Path(__file__).parent
# GPT-2's ids of "the food was good .", "the soup was bad ." and "good soup".
TEXTS = ["1169 2057 373 922 764", "1169 17141 373 2089 764", "11274 17141"]
COMMON_FLAGS = (
    "--encoder-layers 2 --encoder-embed-dim 8 --encoder-ffn-embed-dim 16 "
    "--encoder-attention-heads 2 --optimizer adam --lr 0.1 --max-update 6 --batch-size 3 --cpu "
    "--no-epoch-checkpoints --num-workers 0 --required-batch-size-multiple 1 --log-format none"
)
FLAGS_BY_KIND = {
    "roberta": "--task sentence_prediction --arch roberta_base --criterion sentence_prediction "
    "--num-classes 2 --init-token 0 --separator-token 2 --max-positions 64",
    "bart": "--task denoising --arch bart_base --criterion cross_entropy --decoder-layers 2 "
    "--decoder-embed-dim 8 --decoder-ffn-embed-dim 16 --decoder-attention-heads 2 --mask 0.3 "
    "--replace-length 1 --rotate 0 --sample-break-mode eos --tokens-per-sample 32 "
    "--max-source-positions 64 --max-target-positions 64",
}


def run_fairseq(tool, arguments):
    subprocess.run([sys.executable, "-m", f"fairseq_cli.{tool}", *arguments.split()], check=True)


def preprocess_lines(lines, directory):
    directory.mkdir(parents=True)
    (text := directory / "text").write_text("".join(f"{line}\n" for line in lines))
    run_fairseq(
        "preprocess", f"--only-source --trainpref {text} --validpref {text} --destdir {directory}"
    )


def compute_outputs(kind, model, dictionary):
    tokens = torch.tensor([[0, *dictionary.encode_line(TEXTS[1], add_if_not_exist=False).tolist()]])
    source = tokens.clone()
    source[0, 4] = dictionary.index("<mask>")
    if kind == "roberta":
        head = "sentence_classification_head"
        return model(source, features_only=True, classification_head_name=head)[0].tolist()
    return model(source, None, tokens.roll(1, 1))[0].log_softmax(-1).tolist()


def write_older_layouts(state):
    """Earlier releases stored `args`, fused projections and other keys, or omegaconf's nodes."""
    settings = state["cfg"]["model"]
    settings = settings if isinstance(settings, dict) else vars(settings)
    nodes = {**state, "cfg": OmegaConf.create({"model": json.loads(json.dumps(settings))})}
    torch.save(nodes, FIXTURE_DIRECTORY / "roberta-omegaconf.pt")
    weights = {}
    for name, weight in state["model"].items():
        old = name.replace("encoder.", "decoder.", name.startswith("encoder."))
        if ".q_proj." in name:
            parts = [state["model"][name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            weights[old.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif ".k_proj." not in name and ".v_proj." not in name:
            weights[old.replace("layernorm_embedding", "emb_layer_norm")] = weight
    legacy = {"args": argparse.Namespace(**settings), "model": weights}
    torch.save(legacy, FIXTURE_DIRECTORY / "roberta-2019.pt", _use_new_zipfile_serialization=False)


with tempfile.TemporaryDirectory() as temporary_directory:
    root = Path(temporary_directory)
    preprocess_lines(TEXTS, root / "roberta" / "input0")
    preprocess_lines(["pos", "neg", "pos"], root / "roberta" / "label")
    preprocess_lines(TEXTS, root / "bart")
    shutil.copy(root / "bart" / "dict.txt", FIXTURE_DIRECTORY)
    expected = {}
    for kind, arguments in FLAGS_BY_KIND.items():
        run_fairseq(
            "train", f"{root / kind} {arguments} {COMMON_FLAGS} --save-dir {root / 'saved' / kind}"
        )
        path = shutil.copy(
            root / "saved" / kind / "checkpoint_last.pt", FIXTURE_DIRECTORY / f"{kind}.pt"
        )
        (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
        expected[kind] = compute_outputs(kind, model.eval(), task.source_dictionary)
    write_older_layouts(torch.load(FIXTURE_DIRECTORY / "roberta.pt"))
    (FIXTURE_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
