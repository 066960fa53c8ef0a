"""Write format_1.tar.xz and format_1.json, the fixtures of tests/test_released.py.

The archive holds what commit dd5ef5a stores, and the JSON file holds each test's command line and
that commit's results. Install its five packages, with all extras, in a separate environment, and
run this script with that environment's interpreter:

    PYTHONHASHSEED=0 OMP_NUM_THREADS=1 RELEASE/bin/python tests/released/write_fixtures.py

Two runs on one machine write identical files. The script calls private code of dd5ef5a, so do not
port it to later versions, and never regenerate the fixtures to make a test pass.

The archive's directories:

    hub/                a Hugging Face cache with the base models, so that no run records a path
    inputs/             input files, including ILM examples and XNLG's prepared data
    finished/           models and plugins, which are also the results of the uninterrupted runs
    interrupted/CASE/   a training run, a sweep or an output file after Ctrl-C
"""

import importlib
import io
import itertools
import json
import os
import shlex
import shutil
import sys
import tarfile
from contextlib import chdir, contextmanager, redirect_stderr
from hashlib import sha1
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from unittest import mock

import torch
import transformers
from huggingface_hub import constants
from steertext_shared.batch import Batch
from steertext_shared.testing import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from neurologic_ltl.decoder import NeuroLogic
from steertext_shared import cli

FIXTURE_DIRECTORY = Path(__file__).resolve().parent
TIMESTAMP = 1_700_000_000
FINISHED_ROW_COUNT = 2
MOODS = {"glad": ["good", "fine"], "sad": ["bad", "cold"]}
NOUNS = {"cat": "chat", "dog": "chien", "fox": "renard", "hen": "poule"}

INPUTS = {
    "prompts.txt": "the cat\na dog is\n\none fox was\nthe hen\n",
    "shards.txt": "a dog\na fox\na hen\nthe dog\nthe cat\none fox is\nthe hen was\none dog\n",
    "constraints.jsonl": """\
{"text": "the cat", "constraint": "good & !now", "references": ["is good ."], "concepts": ["good"]}
{"text": "a dog", "constraint": "was before cold", "references": ["was cold ."], "id": "é"}
{"text": "one fox", "constraint": "fine | bad", "references": ["is fine now ."]}
{"text": "the hen", "constraint": "\\"cold now\\"", "references": ["was cold now ."]}
""",
    "constraints.csv": "text,constraint\nthe cat,good\na dog,was & now\none fox,\nthe hen,!bad\n",
    "blanks.txt": "the cat is ___ .\na [word] was bad .\none fox [ngram] now .\nthe hen ___ .\n",
    "blanks.jsonl": """\
{"text": "the cat is ___ .", "fill": ["good", "cold"], "temperature": 0}
{"text": "a [word] was [word] .", "fill": [["dog", "bad"]], "seed": 3, "num": 2}
{"text": "one fox [ngram] now .", "fill": "is fine", "samples": 2}
{"text": "the hen ___ .", "fill": "was cold"}
""",
    "blanks.csv": "text,fill\nthe cat is ___ .,good\na ___ .,dog\n___ now .,fox\nthe ___ .,hen\n",
    "sentences.txt": "the cat is good .\na dog was bad now .\n\na fox is fine .\na hen is cold .\n",
    "transfers.jsonl": """\
{"text": "the cat is good .", "to": "sad", "protect": ["cat"]}
{"text": "a dog was bad now .", "to": "glad", "strength": 0.75}
{"text": "one fox is fine .", "beam_size": 2}
{"text": "the hen was good now ."}
""",
    "sentences.csv": """\
text;to;direction;beam_size
the cat is good .;sad;en-fr;
a dog was bad now .;glad;en-fr;2
"one fox is fine .";sad;;
the hen was cold .;glad;en-fr;1
""",
    "openings.jsonl": """\
{"text": "the", "plugin": "glad", "temperature": 0}
{"text": "a", "keywords": ["dog"], "seed": 3}
{"text": "one", "plugin": ["glad"], "keywords": "fox", "num": 2}
{"text": "the hen", "plugin": "glad", "top_k": 3}
""",
    "translations.jsonl": """\
{"text": "the cat is good .", "direction": "en-fr", "num": 2}
{"text": "le chien now .", "direction": "fr-en", "beam_size": 2}
{"text": "one fox is fine .", "length_penalty": 1}
{"text": "the hen was cold ."}
""",
    "recipe.toml": """\
[data]
command = "prepare parallel"
lang = "en-fr"
column = "text"
input = "inputs/rows.jsonl"
output = "{run}/data"

[stage1]
command = "pretrain-encoder"
model = "finished/xnlg-init"
data = "{run}/data"
output = "{run}/stage1"
steps = 40
batch_size = 8
checkpoint_steps = 30
device = "cpu"
precision = "fp32"
""",
}

COMPUTE = "--device cpu --precision fp32"
TRAIN = f"--output {{output}} --checkpoint-steps 30 {COMPUTE}"
EPOCHS = f"--epochs 3.5 --batch-size 16 --learning-rate 0.03 {TRAIN}"
STEPS = f"--steps 40 --batch-size 8 --learning-rate 0.03 {TRAIN}"
PLUGIN = (
    "promptgating train --input inputs/rows.jsonl --prompt-length 2 --steps 40 --batch-size 16 "
    f"--learning-rate 0.01 {TRAIN}"
)
XNLG = (
    "--data inputs/xnlg --steps 130 --checkpoint-steps 110 --batch-size 8 --learning-rate 0.02 "
    f"--output {{output}} {COMPUTE}"
)


def build_lewis_command(lora_rank, denoiser, generator, denoiser_steps):
    learning_rate = 0.03 if lora_rank else 0.01
    stages = {
        "classifier": ("fixtures/roberta", 120),
        "denoiser": (denoiser, denoiser_steps),
        "generator": (generator, 40),
        "tagger": ("classifier", 40),
    }
    flags = (
        f"--{stage}.model {model} --{stage}.steps {steps} --{stage}.epochs 99 "
        f"--{stage}.batch-size 16 --{stage}.lora {lora_rank} "
        f"--{stage}.learning-rate {learning_rate}"
        for stage, (model, steps) in stages.items()
    )
    synthesis = "--synthesis.confidence 0.5 --synthesis.beam-size 2 --synthesis.sentences 40"
    return f"lewis train inputs/styles {synthesis} {' '.join(flags)} {TRAIN}"


# By the name of the result in finished/, in dependency order. A run keeps its best checkpoint, so
# the validation loss must still fall after the interruption, or the resumed steps go untested.
TRAINING_COMMANDS = {
    "neurologic": f"neurologic finetune --model fixtures/gpt2 --input inputs/pairs.jsonl {EPOCHS}",
    "ilm-full": "ilm train --model fixtures/gpt2 --input inputs/documents.txt --train-context "
    f"--word-probability 0.3 {EPOCHS}",
    "ilm-lora": "ilm train --model fixtures/ilm-full --input inputs/examples.jsonl --lora 2 "
    + EPOCHS,
    "lewis-full": build_lewis_command(0, "fixtures/bart", "fixtures/bart", 210),
    "lewis-lora": build_lewis_command(4, "fixtures/bart-{style}", "fixtures/bart-glad", 10),
    "base.safetensors": f"{PLUGIN} --aspect base --value plain --base none "
    "--model fixtures/bart-sad",
    "glad.safetensors": f"{PLUGIN} --aspect mood --value glad --base finished/base.safetensors",
    "keywords.safetensors": f"{PLUGIN} --aspect keywords --base finished/base.safetensors",
    "source.safetensors": f"{PLUGIN} --aspect source --model fixtures/mbart --source text "
    "--column fr --language en_XX --target-language fr_XX",
    "promptgating-classifier": "promptgating train-classifier --model fixtures/roberta "
    "--aspect mood --input inputs/rows.jsonl --steps 130 --checkpoint-steps 110 --batch-size 16 "
    f"--learning-rate 0.01 --output {{output}} {COMPUTE}",
    "xnlg-stage1": f"xnlg pretrain-encoder --model finished/xnlg-init --data inputs/xnlg {STEPS}",
    "xnlg-stage2": f"xnlg pretrain-decoder --model finished/xnlg-stage1 {XNLG}",
    "xnlg-finetuned": f"xnlg finetune --task headlines --model finished/xnlg-stage2 {XNLG}",
    "xnlg-recipe": "xnlg run inputs/recipe.toml --output {output} --set run={output}",
}
# Trained models that later commands load from the hub cache, as pretrained base models.
PRETRAINED_MODELS = {
    "neurologic": {"neurologic": "."},
    "ilm-full": {"ilm-full": "."},
    "lewis-full": {"bart-glad": "denoisers/glad", "bart-sad": "denoisers/sad"},
}
# By test id: a key of TRAINING_COMMANDS, the directory that gets the checkpoint (relative to the
# output's parent), and an input file that the run's fingerprints must cover.
INTERRUPTED_RUNS = {
    "neurologic-finetune": ("neurologic", "neurologic", "pairs.jsonl"),
    "ilm-documents": ("ilm-full", "ilm-full", "documents.txt"),
    "ilm-examples": ("ilm-lora", "ilm-lora", "examples.jsonl"),
    "lewis-full-tagger": ("lewis-full", "lewis-full/tagger", "styles/glad/train.txt"),
    "lewis-lora-generator": ("lewis-lora", "lewis-lora/generator", "styles/sad/train.txt"),
    "lewis-lora-tagger": ("lewis-lora", "lewis-lora/tagger", "styles/glad/train.txt"),
    "promptgating-label": ("glad.safetensors", "glad.run", "rows.jsonl"),
    "promptgating-source": ("source.safetensors", "source.run", "rows.jsonl"),
    "promptgating-classifier": ("promptgating-classifier", "promptgating-classifier", "rows.jsonl"),
    "xnlg-stage2": ("xnlg-stage2", "xnlg-stage2", "xnlg/parallel.en-fr.train.jsonl"),
    "xnlg-finetune": ("xnlg-finetuned", "xnlg-finetuned", "xnlg/headlines.en.train.jsonl"),
    "xnlg-recipe": ("xnlg-recipe", "xnlg-recipe/stage1", None),
}

NEUROLOGIC = "neurologic generate --model finished/neurologic --beam-size 3 --max-new-tokens 8"
INFILL = "ilm infill --samples 3 --model"
TRANSFER = "lewis transfer --to sad --beam-size 3 --templates 2 --fluency-model none --model"
CLASSIFY = "lewis classify --json --model"
GENERATE = "promptgating generate --max-new-tokens 8"
TRANSLATE = "promptgating translate --max-new-tokens 6 --plugin finished/source.safetensors"
XNLG_GENERATE = "xnlg generate --max-new-tokens 12 --model"
SCORE = "ilm score --json --input inputs/blanks.jsonl --model"
SENTENCES = "--json --input inputs/sentences.txt"
PROMPTS = "--json --input inputs/prompts.txt"

# By test id: a command that loads a stored model or file.
MODEL_COMMANDS = {
    "neurologic-finetuned": f"{NEUROLOGIC} --constraint good {PROMPTS}",
    "ilm-full": f"{SCORE} finished/ilm-full",
    "ilm-lora": f"{SCORE} finished/ilm-lora",
    "ilm-imported": f"{SCORE} finished/ilm-imported",
    "ilm-examples": "ilm evaluate --json --model finished/ilm-full --input inputs/examples.jsonl",
    "lewis-full": f"{TRANSFER} finished/lewis-full {SENTENCES}",
    "lewis-lora": f"{TRANSFER} finished/lewis-lora {SENTENCES}",
    "promptgating-base": f"{GENERATE} --plugin finished/base.safetensors {PROMPTS}",
    "promptgating-label": f"{GENERATE} --plugin finished/glad.safetensors {PROMPTS}",
    "promptgating-free-form": f"{GENERATE} --plugin finished/keywords.safetensors "
    f"--keywords now {PROMPTS}",
    "promptgating-imported": f"{GENERATE} --plugin finished/imported.safetensors {PROMPTS}",
    "promptgating-trimmed": f"{TRANSLATE} --model finished/promptgating-trimmed {SENTENCES}",
    "promptgating-classifier": "promptgating evaluate --json --library finished/glad.safetensors "
    "--judge mood=finished/promptgating-classifier --fluency-model none --samples 4 "
    "--max-new-tokens 8 --openings inputs/prompts.txt --input inputs/rows.jsonl",
    "xnlg-stage2": f"{XNLG_GENERATE} finished/xnlg-stage2 --direction en-fr {SENTENCES}",
    "xnlg-finetuned": f"{XNLG_GENERATE} finished/xnlg-finetuned --direction en-en {SENTENCES}",
    "xnlg-imported": f"{XNLG_GENERATE} finished/xnlg-imported --direction en-fr --no-vocabulary "
    + SENTENCES,
}
# By test id: a generating command, its input file, and flags that change its results.
OUTPUT_COMMANDS = {
    "neurologic-generate-text": (
        f"{NEUROLOGIC} --constraint 'good | bad' --constraint '!now' --stop .",
        "prompts.txt",
        "--length-penalty 0.5",
    ),
    "neurologic-generate-jsonl": (f"{NEUROLOGIC} --json --num 2", "constraints.jsonl", "--inflect"),
    "neurologic-generate-csv": (NEUROLOGIC, "constraints.csv", "--constraint is"),
    "neurologic-generate-shard": (
        "neurologic generate --model fixtures/neurologic --beam-size 2 --max-new-tokens 6 --json "
        "--shards 2 --shard 1",
        "shards.txt",
        "--ban now",
    ),
    "ilm-infill-text": (f"{INFILL} finished/ilm-full", "blanks.txt", "--seed 1"),
    "ilm-infill-jsonl": (f"{INFILL} finished/ilm-lora --json", "blanks.jsonl", "--temperature 1"),
    "ilm-score-jsonl": (
        "ilm score --json --model finished/ilm-lora",
        "blanks.jsonl",
        "--precision int8",
    ),
    "ilm-score-csv": (
        "ilm score --json --fill now --model finished/ilm-full",
        "blanks.csv",
        "--fill bad",
    ),
    "lewis-transfer-text": (f"{TRANSFER} finished/lewis-full", "sentences.txt", "--protect dog"),
    "lewis-transfer-jsonl": (
        f"{TRANSFER} finished/lewis-lora --json",
        "transfers.jsonl",
        "--confidence 0.8",
    ),
    "lewis-transfer-csv": (f"{TRANSFER} finished/lewis-full", "sentences.csv", "--strength 0.25"),
    "lewis-classify-text": (f"{CLASSIFY} finished/lewis-full", "sentences.txt", "--shards 2"),
    "lewis-classify-csv": (f"{CLASSIFY} finished/lewis-lora", "sentences.csv", "--precision int8"),
    "promptgating-generate-text": (
        f"{GENERATE} --plugin finished/glad.safetensors --num 2",
        "prompts.txt",
        "--seed 1",
    ),
    "promptgating-generate-jsonl": (
        f"{GENERATE} --library finished/bundle.safetensors --json",
        "openings.jsonl",
        "--keywords now",
    ),
    "promptgating-translate-text": (f"{TRANSLATE} --json", "sentences.txt", "--num 2"),
    "promptgating-translate-csv": (
        f"{TRANSLATE} --model finished/promptgating-trimmed",
        "sentences.csv",
        "--length-penalty 0.5",
    ),
    "xnlg-generate-text": (
        f"{XNLG_GENERATE} finished/xnlg-finetuned --direction en-en",
        "sentences.txt",
        "--num 2",
    ),
    "xnlg-generate-jsonl": (
        f"{XNLG_GENERATE} finished/xnlg-stage2 --direction en-fr --json",
        "translations.jsonl",
        "--no-vocabulary",
    ),
    "xnlg-generate-csv": (
        f"{XNLG_GENERATE} finished/xnlg-stage2 --direction en-fr",
        "sentences.csv",
        "--min-new-tokens 2",
    ),
}
SWEEP_COMMAND = (
    "neurologic sweep --model finished/neurologic --input inputs/constraints.jsonl --beam-size 3 "
    f"--max-new-tokens 8 --prune-factors 10 100 {COMPUTE} --output {{output}}"
)


def run_command(command_line, expected_statuses=(0,)):
    """Run a command in this process, and return its exit status."""
    print(command_line)
    name, *arguments = shlex.split(command_line)
    app = importlib.import_module(f"{name.replace('neurologic', 'neurologic_ltl')}.cli").app
    with (
        mock.patch.object(sys, "argv", [name, *arguments]),
        mock.patch.object(app, "_config", app._config),
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            cli.run(app)
        except SystemExit as system_exit:
            status = system_exit.code
    assert status in expected_statuses, f"exit status {status}: {stderr.getvalue()}"
    return status


def write_inputs():
    """Write inputs/, and return the training rows."""
    rows = [
        {
            "text": f"{article} {noun} {verb} {adjective}{adverb} .",
            "fr": f"le {NOUNS[noun]}{adverb} .",
            "mood": mood,
            "headline": f"{noun}{adverb}",
        }
        for mood, adjectives in MOODS.items()
        for article, noun, verb, adjective, adverb in itertools.product(
            ("the", "a", "one"), NOUNS, ("is", "was"), adjectives, ("", " now")
        )
    ]
    word_lists = (row["text"].split() for row in rows)
    pairs = [{"text": " ".join(w[:2]), "references": [" ".join(w[2:])]} for w in word_lists]
    contents = INPUTS | {
        "rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "pairs.jsonl": "".join(json.dumps(pair) + "\n" for pair in pairs),
        "documents.txt": "\n\n\n".join(row["text"] for row in rows),
    }
    for mood in MOODS:
        texts = (row["text"] for row in rows if row["mood"] == mood)
        contents[f"styles/{mood}/train.txt"] = "\n".join(texts)
    for name, content in contents.items():
        path = Path("inputs", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    run_command(
        "ilm examples --input inputs/documents.txt --masks 1 --word-probability 0.3 "
        "--min-spans 1 --output inputs/examples.jsonl"
    )
    paths = "--input inputs/rows.jsonl --output inputs/xnlg"
    run_command(f"xnlg prepare parallel --lang en-fr --column text {paths}")
    run_command(f"xnlg prepare headlines --lang en {paths}")
    return rows


def create_hub_snapshot(name):
    """Add the repository fixtures/`name` to hub/, and return its empty snapshot directory."""
    repository = Path("hub", f"models--fixtures--{name}")
    revision = sha1(name.encode()).hexdigest()
    (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    return snapshot


def write_base_models(rows):
    def save_model(name, model, tokenizer):
        snapshot = create_hub_snapshot(name)
        model.save_pretrained(snapshot)
        tokenizer.save_pretrained(snapshot)

    def build_seq2seq_sizes(width):
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": width}
        keys = itertools.product(("encoder", "decoder"), sizes)
        per_side = {f"{side}_{key}": sizes[key] for side, key in keys}
        return per_side | {"d_model": width, "max_position_embeddings": 128}

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([row["text"] for row in rows], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_model("gpt2", tiny_model("gpt2", len(tokenizer), n_positions=128, **sizes), tokenizer)

    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 1), True, False
    )
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer),
        pad_token_id=0,
        intermediate_size=8,
        max_position_embeddings=64,
        initializer_range=0.2,
        **sizes,
    )
    save_model("roberta", transformers.RobertaForMaskedLM(config), tokenizer)
    bart = tiny_model("bart", len(tokenizer), init_std=0.1, **build_seq2seq_sizes(16))
    save_model("bart", type(bart)(bart.config), tokenizer)

    words = {word for row in rows for word in f"{row['text']} {row['fr']}".split()}
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz."]
    pieces += [f"▁{word}" for word in ["unused", *sorted(words)]]
    tokenizer = transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    token_ids = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": tokenizer.bos_token_id}
    mbart = tiny_model("mbart", len(tokenizer), **token_ids, **build_seq2seq_sizes(8))
    save_model("mbart", mbart, tokenizer)


@contextmanager
def record_optimizer_steps(checkpoint_directory=None):
    """Yield a list with an item per step. A checkpoint in `checkpoint_directory` raises Ctrl-C."""
    steps = []

    def record_step(*_):
        if checkpoint_directory and any(checkpoint_directory.glob("*/complete")):
            raise KeyboardInterrupt
        steps.append(None)

    with register_optimizer_step_pre_hook(record_step):
        yield steps


def write_training_runs():
    run_command(
        "xnlg init --model scratch --encoder-layers 1 --decoder-layers 1 --width 16 --heads 2 "
        "--vocabulary-size 330 --data inputs/xnlg --output finished/xnlg-init"
    )
    step_counts = {}
    for name, template in TRAINING_COMMANDS.items():
        with record_optimizer_steps() as steps:
            run_command(template.replace("{output}", f"finished/{name}"))
        step_counts[name] = len(steps)
        for hub_name, subdirectory in PRETRAINED_MODELS.get(name, {}).items():
            shutil.copytree(
                Path("finished", name, subdirectory),
                create_hub_snapshot(hub_name),
                ignore=shutil.ignore_patterns("steertext.json"),
                dirs_exist_ok=True,
            )
    cases = {}
    for case_id, (name, run_directory, input_name) in INTERRUPTED_RUNS.items():
        directory = Path("interrupted", case_id)
        command_line = TRAINING_COMMANDS[name].replace("{output}", str(directory / name))
        checkpoint_directory = directory / run_directory / "checkpoints"
        with record_optimizer_steps(checkpoint_directory) as steps:
            run_command(command_line, [130])
        cases[case_id] = {
            "command": command_line,
            "input": input_name and f"inputs/{input_name}",
            "output": str(directory / name),
            "expected_output": f"finished/{name}",
            "remaining_step_count": step_counts[name] - len(steps),
        }
    return cases


def write_imported_models(directory):
    """Build checkpoints in the layouts of the papers' authors in `directory`, and import them."""
    torch.manual_seed(0)
    marker_count = 7
    vocabulary_size = transformers.AutoConfig.from_pretrained("fixtures/gpt2").vocab_size
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    gpt2 = tiny_model("gpt2", vocabulary_size + marker_count, n_positions=128, **sizes)
    gpt2.config.save_pretrained(directory)
    torch.save(gpt2.state_dict(), directory / "pytorch_model.bin")
    run_command(
        f"ilm import-checkpoint {directory} --tokenizer fixtures/gpt2 "
        "--output finished/ilm-imported"
    )

    bart = transformers.AutoModel.from_pretrained("fixtures/bart-sad")
    state = {f"mbart_{key}": weight for key, weight in bart.state_dict().items()}
    width = bart.config.d_model
    shapes = {"mbart_encoder.embed_segments.embeds.0.weight": (1, width)}
    for table, head in (
        ("prompt_enc.new_embedding", "prompt_enc.new_mlp_head"),
        ("gating_enc.new_adding_wte", "gating_enc.new_adding"),
        ("gating_enc.new_gating_wte", "gating_enc.new_gating"),
    ):
        shapes[f"{table}.0.weight"] = (2, width)
        for index in (0, 2):
            shapes[f"{head}.0.{index}.weight"] = (width, width)
            shapes[f"{head}.0.{index}.bias"] = (width,)
    state |= {key: 0.2 * torch.randn(shape) for key, shape in shapes.items()}
    torch.save({"model": state}, directory / "model-1.pt")
    run_command(
        f"promptgating import-checkpoint {directory}/model-1.pt --model fixtures/bart-sad "
        "--aspect mood --value glad --text good --shared-segment 0 "
        "--output finished/imported.safetensors"
    )

    tokens = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{index}>" for index in range(10))]
    letters = "abcdefghilnostwx."
    tokens += ["cat", *letters, *(f"{letter}@@" for letter in letters)]
    config = transformers.XLMConfig(
        vocab_size=len(tokens), emb_dim=8, n_layers=1, n_heads=2, n_langs=2
    )
    config.max_position_embeddings = 64
    encoder, decoder = (
        {
            key: 0.3 * torch.randn_like(weight) + ("norm" in key and key.endswith("weight"))
            for key, weight in transformers.XLMModel(config).state_dict().items()
        }
        for _ in range(2)
    )
    for key, weight in encoder.items():
        if "_lin" in key or "norm1" in key:
            decoder[key.replace("attentions", "encoder_attn").replace("norm1", "norm15")] = weight
    checkpoint = {
        "encoder": encoder,
        "decoder": decoder,
        "dico_id2word": dict(enumerate(tokens)),
        "params": {"n_heads": 2, "lang2id": {"en": 0, "fr": 1}, "gelu_activation": True},
    }
    torch.save(checkpoint, directory / "xnlg.pth")
    (directory / "codes").write_text("c a 9\nca t</w> 8\n")
    run_command(
        f"xnlg import-checkpoint {directory}/xnlg.pth --codes {directory}/codes "
        "--task translation --output finished/xnlg-imported"
    )


def record_output(command_line, directory):
    """Run a command without interruption, and return its exit status and output lines."""
    path = directory / "output"
    status = run_command(f"{command_line} --output {path} --overwrite", [0, 1])
    lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    return {
        "status": status,
        "lines": list(map(json.loads, lines)) if "--json" in command_line else lines,
    }


def interrupt_after(items, count):
    yield from itertools.islice(items, count)
    raise KeyboardInterrupt


def write_interrupted_outputs(directory):
    write_rows = Batch.write

    def write_first_rows(batch, results, format_row):
        return write_rows(batch, interrupt_after(results, FINISHED_ROW_COUNT), format_row)

    cases = {}
    for case_id, (command_line, input_name, changed_flags) in OUTPUT_COMMANDS.items():
        command_line += f" --input inputs/{input_name} --device cpu"
        output = Path("interrupted", case_id, "output")
        output.parent.mkdir()
        with mock.patch.object(Batch, "write", write_first_rows):
            run_command(f"{command_line} --output {output}", [130])
        cases[case_id] = {
            "command": f"{command_line} --output {output}",
            "input": f"inputs/{input_name}",
            "output": str(output),
            "changed_flags": changed_flags,
            **record_output(command_line, directory),
        }
    return cases


def write_interrupted_sweep(directory):
    output = "interrupted/neurologic-sweep/sweep"
    command_line = SWEEP_COMMAND.format(output=output)
    calls = interrupt_after([NeuroLogic.stream], 1)
    with mock.patch.object(NeuroLogic, "stream", lambda *a, **k: next(calls)(*a, **k)):
        run_command(command_line, [130])
    run_command(SWEEP_COMMAND.format(output=directory / "sweep"))
    return {
        "command": command_line,
        "input": "inputs/constraints.jsonl",
        "output": output,
        "table": (directory / "sweep/table.tsv").read_text().splitlines(),
    }


def write_archive():
    """Archive the working directory. Files with equal names are adjacent, and compress better."""
    paths = sorted((p for p in Path().rglob("*") if p.is_file()), key=lambda p: (p.name, p))
    with tarfile.open(FIXTURE_DIRECTORY / "format_1.tar.xz", "w:xz", preset=9) as archive:
        for path in paths:
            content = path.read_bytes()
            for prefix in (gettempdir(), sys.prefix, Path.home(), FIXTURE_DIRECTORY):
                assert f"{prefix}/".encode() not in content, f"{path} contains {prefix}"
            member = tarfile.TarInfo(str(path))
            member.size = len(content)
            member.mtime = TIMESTAMP
            archive.addfile(member, io.BytesIO(content))


def write_fixtures(temporary_directory):
    write_base_models(write_inputs())
    cases = {"runs": write_training_runs()}
    write_imported_models(temporary_directory)
    run_command(
        "promptgating merge finished/glad.safetensors finished/keywords.safetensors "
        "--output finished/bundle.safetensors"
    )
    run_command(
        "promptgating trim fixtures/mbart --input inputs/rows.jsonl --source text --column fr "
        "--output finished/promptgating-trimmed"
    )
    # An interrupted output's fingerprint includes the modification times of the model's weights.
    for path in Path("finished").rglob("*"):
        os.utime(path, (TIMESTAMP, TIMESTAMP))
    cases["models"] = {}
    for case_id, command_line in MODEL_COMMANDS.items():
        command_line += " --device cpu"
        output = record_output(command_line, temporary_directory)
        cases["models"][case_id] = {"command": command_line, **output}
    cases["outputs"] = write_interrupted_outputs(temporary_directory)
    cases["sweep"] = write_interrupted_sweep(temporary_directory)
    write_archive()
    text = json.dumps(cases, indent=1, ensure_ascii=False) + "\n"
    (FIXTURE_DIRECTORY / "format_1.json").write_text(text, encoding="utf-8")


def main():
    assert not sys.flags.hash_randomization, "set PYTHONHASHSEED=0: adapter configs store a set"
    with (
        TemporaryDirectory() as archive_directory,
        TemporaryDirectory() as temporary_directory,
        chdir(archive_directory),
        mock.patch.multiple(constants, HF_HUB_CACHE="hub", HF_HUB_OFFLINE=True),
        mock.patch("time.time", lambda: TIMESTAMP),  # checkpoints record durations
    ):
        write_fixtures(Path(temporary_directory))


if __name__ == "__main__":
    main()
