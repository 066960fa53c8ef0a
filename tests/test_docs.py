"""The manual's links resolve, its commands and flags exist, and its examples give its results."""

import importlib
import json
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from cyclopts import CycloptsError, UnknownCommandError, UnknownOptionError

from neurologic_ltl import satisfies
from steertext_shared.errors import InputError

ROOT = Path(__file__).parents[1]
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("packages/*/README.md"),
    *ROOT.glob("packages/*/src/**/*.md"),
]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_resolves_links_and_parses_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in read_anchors(target)), (name, anchor)
    code = "".join(re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S)).replace("\\\n", "")
    pattern = r"^(?:\$ )?(neurologic|ilm|lewis|promptgating|xnlg) ([a-z][^$\n]*)$"
    for program, arguments in re.findall(pattern, code, re.M):
        app = importlib.import_module(f"{program.replace('neurologic', 'neurologic_ltl')}.cli").app
        with suppress(InputError):  # a placeholder such as MODEL can be an invalid value
            try:
                app.parse_args(
                    shlex.split(arguments, comments=True), exit_on_error=False, print_error=False
                )
            except CycloptsError as error:
                assert not isinstance(error, UnknownOptionError | UnknownCommandError), arguments


# test_lewis.py runs the LEWIS example, in a terminal.
@pytest.mark.download
@pytest.mark.parametrize("program", ["neurologic", "ilm", "promptgating"])
def test_prints_the_output_that_the_readme_shows(program):
    readme = (ROOT / "README.md").read_text("utf-8")
    argument_text, expected = re.search(rf"^\$ {program} (.+)\n(.+)$", readme, re.M).groups()
    arguments = [Path(sys.executable).with_name(program), *shlex.split(argument_text)]
    process = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=1800)
    assert (process.returncode, process.stderr) == (0, "")
    # NeuroLogic repeats the prompt only in a terminal.
    assert process.stdout == expected.removeprefix("The chef ") + "\n"


def check_readme(reply, **_):
    assert f"# {reply.text}\n" in (ROOT / "README.md").read_text("utf-8")


def check_neurologic_readme(result, results, **_):
    assert satisfies(result.text, "bees & count & !flowers") and not result.forced
    assert satisfies(results[0].text, "garlic") and satisfies(results[1].text, "park before ball")


def check_neurologic_formulas(stdout, **_):
    assert stdout == "True\n"


def check_neurologic_chat(reply, stdout, **_):
    assert satisfies(reply.text, "omelette & sentences() == 1")
    assert satisfies(stdout, "pan & !butter & words() <= 30")


def check_neurologic_glossaries(stdout, **_):
    assert stdout == "Die Kampagne Clintons hat Steuererklärungen veröffentlicht.\n['campaign']\n"


def check_neurologic_hooks(search, tokenizer, output, ad, searched_ad, ad_formula, **_):
    assert satisfies(ad, ad_formula) and satisfies(searched_ad, ad_formula)
    assert satisfies(search.results[0].text, "garlic & (pan | skillet) & !butter")
    assert satisfies(tokenizer.decode(output[0], skip_special_tokens=True), "garlic before serve")


def check_ilm_readme(result, results, scored, **_):
    texts = {candidate.text for candidate in (result, *result.alternatives)}
    assert len(texts) == 3
    assert all(re.fullmatch(r"The chair was so un.+able that I stood\.", text) for text in texts)
    assert results[0].text == "The capital of France is Paris."
    assert scored[0].score > scored[1].score


def check_ilm_blank(stdout, constrained, **_):
    assert satisfies(constrained.fills[0].text, "tea & !tired")
    assert stdout.startswith("It was late. Nobody ") and satisfies(stdout, "!home")
    assert 5 <= len(stdout.removeprefix("It was late.").split()) <= 10


def check_ilm_mask(**variables):
    assert variables["MaskNumbers"](p=1).mask("7 of 12") == [("number", 0, 1), ("number", 5, 2)]


def check_lewis_readme(result, results, **_):
    assert "Luigi's" in result.text and result.probability > 0.5 and not result.failed
    assert result.edits and all(edit.new in result.text for edit in result.edits)
    assert [row.failed for row in results] == [False, False]


def check_lewis_manual(constrained, **_):
    assert constrained.text == "The food was amazing."


def check_promptgating_readme(result, **_):
    assert result.text.startswith("The hotel ") and satisfies(result.text, "pool & will")


def check_promptgating_manual(stdout, result, constrained, formulas, **_):
    for row, formula in zip(constrained, formulas, strict=True):
        assert satisfies(row.text.removeprefix(row.opening), formula)
    _, batch_line, plain_line, attached_line = stdout.splitlines()
    assert result.text.startswith("The soup ") and len(result.alternatives) == 2
    assert "will" in batch_line and "pizza" in plain_line.lower() and "rain" in attached_line


def check_xnlg_readme(stdout, result, **_):
    assert (stdout, result.direction) == (f"{result.text}\n", "fr-fr")


def check_xnlg_manual(stdout, result, **_):
    assert (result.direction, len(result.alternatives)) == ("en-zh", 1)
    assert stdout.count("]\n") == 2


# Each function receives the variables that the page's code defines, and its stdout.
EXAMPLE_CHECKS = {
    "README.md": check_readme,
    "docs/neurologic/generate.md": check_neurologic_chat,
    "docs/neurologic/glossaries.md": check_neurologic_glossaries,
    "packages/neurologic_ltl/README.md": check_neurologic_readme,
    "docs/neurologic/formulas.md": check_neurologic_formulas,
    "docs/neurologic/transformers.md": check_neurologic_hooks,
    "packages/ilm/README.md": check_ilm_readme,
    "docs/ilm/infill.md": check_ilm_blank,
    "docs/ilm/training.md": check_ilm_mask,
    "packages/lewis/README.md": check_lewis_readme,
    "docs/lewis/transfer.md": check_lewis_manual,
    "packages/promptgating/README.md": check_promptgating_readme,
    "docs/promptgating/generate.md": check_promptgating_manual,
    "packages/xnlg/README.md": check_xnlg_readme,
    "docs/xnlg/generate.md": check_xnlg_manual,
}


@pytest.mark.download
@pytest.mark.parametrize(
    "page_name",
    [
        page.relative_to(ROOT).as_posix()
        for page in PAGES
        # NeuroLogic's test_serve_api.py runs the example of serving.md, against a server.
        if "```python" in page.read_text("utf-8") and page.name != "serving.md"
    ],
)
def test_gets_the_documented_results_from_python_examples(
    page_name, runs_directory, monkeypatch, capsys
):
    monkeypatch.chdir(runs_directory.parent)
    page_text = (ROOT / page_name).read_text("utf-8")
    variables = {}
    capsys.readouterr()
    torch.manual_seed(0)
    exec("".join(re.findall(r"```python\n(.*?)```", page_text, re.S)), variables)
    EXAMPLE_CHECKS[page_name](**variables, stdout=capsys.readouterr().out)


@pytest.fixture(scope="module")
def runs_directory(run_command, tmp_path_factory):
    """Tiny XNLG models, at the paths that the manual's examples load."""
    runs_directory = tmp_path_factory.mktemp("manual") / "runs"
    row = {"en": "a cat", "fr": "un chat", "zh": "一只猫", "text": "a cat sat"}
    row |= {"answer": "cat", "question": "who sat?"}
    rows_path = runs_directory.with_name("rows.jsonl")
    rows_path.write_text(f"{json.dumps(row)}\n" * 4)
    for kind in ("parallel --lang en-fr", "parallel --lang en-zh", "questions --lang en"):
        run_command(f"xnlg prepare {kind} --input {rows_path} --output {runs_directory}/data")
    size_flags = "--encoder-layers 1 --decoder-layers 1 --width 8 --heads 2 --vocabulary-size 300"
    for stage, initial_model, name in (
        (f"init {size_flags}", "scratch", "init"),
        ("pretrain-decoder --steps 1", runs_directory / "init", "stage2"),
        ("finetune --task questions --steps 1", runs_directory / "stage2", "questions"),
    ):
        path_flags = f"--data {runs_directory}/data --output {runs_directory}/{name}"
        run_command(f"xnlg {stage} --model {initial_model} {path_flags}")
    return runs_directory


def test_shows_the_same_examples_in_the_demo_and_the_readmes():
    examples = re.findall(r"^\$ (.+)\n(.+)$", (ROOT / "README.md").read_text("utf-8"), re.M)
    makefile = re.sub(r"\\\n\s*", "", (ROOT / "Makefile").read_text("utf-8"))
    assert len(examples) >= 4 and all(command_line in makefile for command_line, _ in examples[:4])
    for command_line, output in examples[1:]:
        package_readme = ROOT / "packages" / command_line.split()[0] / "README.md"
        assert f"$ {command_line}\n{output}\n" in package_readme.read_text("utf-8")
