"""The `xnlg` command, end to end, on a real encoder."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("xnlg"))
PAIRS = [
    (f"The {animal} is in {city}.", f"{german_animal} ist in {city}.")
    for animal, german_animal in (("cat", "Die Katze"), ("dog", "Der Hund"))
    for city in ("Bonn", "Köln", "Ulm", "Kiel", "Graz")
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi", "--model", "m", "--direction", "french"], "is not a direction"),
        (["generate", "--model", "m"], "give either a text"),
        (["run", "cpu", "--output", "out"], "{data} has no value"),
        (["prepare", "parallel", "--lang", "en", "--input", "a", "--output", "b"], "two languages"),
    ],
)
def test_bad_input_is_refused_before_torch_is_loaded(arguments, message):
    command = [sys.executable, "-X", "importtime", COMMAND, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and message in process.stderr
    assert not re.search(r"\| +(torch|transformers)$", process.stderr, re.M)


@pytest.mark.download
def test_readme_commands_train_a_german_headline_model(run_program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    english, german = ("\n".join(side) for side in zip(*PAIRS, strict=True))
    news = "Article,Headline\n" + "".join(f"{text},{text[4:7]}\n" for text, _ in PAIRS)
    (tmp_path / "wikipedia").mkdir()
    files = {"train.en": english, "train.de": german, "wikipedia/wiki_00": german}
    for name, text in (files | {"news.csv": news, "artikel.txt": PAIRS[1][1]}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    readme = (ROOT / "packages/xnlg/README.md").read_text(encoding="utf-8")
    command_lines = re.search(r"```\n(xnlg prepare parallel.*?)```", readme, re.S)[1].splitlines()
    small_model_flags = {
        "init": "--encoder-layers 2 --decoder-layers 1",
        "pretrain-decoder": "--steps 40",
        "finetune": "--steps 4 --train-layers 1,2",
        "generate": "--json",
    }
    for line in command_lines:
        arguments = shlex.split(re.sub(" --steps 4000| --train-layers 1,10", "", line))[1:]
        stdout, stderr = run_program(
            "xnlg", *arguments, *small_model_flags.get(arguments[0], "").split()
        )
    result = json.loads(stdout)
    assert result["direction"] == "de-de" and result["text"] and not stderr
    assert not {"cat", "dog", "The"} & set(result["text"].split())
