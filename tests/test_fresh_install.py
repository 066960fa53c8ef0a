"""Each install route, in a new virtual environment, followed by the package's main command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.fresh_install

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
# NeuroLogic repeats the prompt only in a terminal.
README_EXAMPLES = [
    (command_line, output.removeprefix("The chef "))
    for command_line, output in re.findall(r"^\$ (.+)\n(.+)$", README, re.M)[:4]
]
PACKAGES = ["neurologic_ltl", "ilm", "lewis", "promptgating", "xnlg"]
ROUTES = ["directory", "git", "wheels"]


def run_subprocess(*arguments, directory, **variables):
    process = subprocess.run(
        list(map(str, arguments)),
        capture_output=True,
        text=True,
        cwd=directory,
        env=os.environ | variables,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def copy_working_tree(directory):
    """Make `directory` a git repository of the tracked files, with their uncommitted changes."""
    for name in run_subprocess("git", "ls-files", directory=ROOT).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run_subprocess(*git, *arguments, directory=directory)
    return directory


@pytest.fixture(scope="module")
def get_pip_targets(tmp_path_factory):
    """Returns pip's arguments for a route and a package name."""
    checkout = copy_working_tree(tmp_path_factory.mktemp("steertext"))
    # Release wheels must not depend on the checkout that built them, so that one is deleted.
    build_checkout = copy_working_tree(tmp_path_factory.mktemp("steertext"))
    run_subprocess("make", "wheels", f"PYTHON={sys.executable}", directory=build_checkout)
    wheel_directory = (build_checkout / "dist").move_into(tmp_path_factory.mktemp("release"))
    shutil.rmtree(build_checkout)
    return lambda route, name: {
        "directory": [checkout / "packages" / name],
        "git": [f"git+{checkout.as_uri()}#subdirectory=packages/{name}"],
        "wheels": [*wheel_directory.glob("*_shared-*"), *wheel_directory.glob(f"*_{name}-*")],
    }[route]


@pytest.fixture(scope="module")
def examples(tiny_assets, train_model):
    """Each package's command line and output. XNLG has no starter, so it uses a tiny model."""
    train_model("stage2")
    command_line = "xnlg generate 'the cat is good .' --direction en-fr"
    command_line += f" --model {tiny_assets}/trained/stage2"
    program, *arguments = shlex.split(command_line)
    executable = Path(sys.executable).with_name(program)
    stdout = run_subprocess(executable, *arguments, directory=tiny_assets)
    xnlg_example = (command_line, stdout.removesuffix("\n"))
    return dict(zip(PACKAGES, [*README_EXAMPLES, xnlg_example], strict=True))


@pytest.fixture
def run_in_environment(tmp_path):
    """Runs a command line in a new virtual environment that has only pip and torch."""
    bin_directory = tmp_path / "venv/bin"
    run_subprocess(sys.executable, "-m", "venv", bin_directory.parent, directory=tmp_path)
    # uv links torch from its cache, whereas pip would unpack 6 GB for each test.
    uv_options = ["-c", ROOT / "shared/constraints.txt", "--python", bin_directory / "python"]
    run_subprocess(
        sys.executable, "-m", "uv", "pip", "install", *uv_options, "torch", directory=tmp_path
    )

    def run_command_line(command_line, **variables):
        program, *arguments = shlex.split(command_line)
        variables |= {"CUDA_VISIBLE_DEVICES": ""}
        return run_subprocess(bin_directory / program, *arguments, directory=tmp_path, **variables)

    yield run_command_line
    shutil.rmtree(bin_directory.parent)


def build_install_command(targets):
    return shlex.join(["pip", "install", "--no-compile", *map(str, dict.fromkeys(targets))])


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("route", ROUTES)
def test_installs_one_package_alone(get_pip_targets, examples, run_in_environment, route, name):
    run_in_environment(build_install_command(get_pip_targets(route, name)))
    command_line, expected = examples[name]
    assert run_in_environment(command_line) == f"{expected}\n"


@pytest.mark.parametrize("route", ROUTES)
def test_installs_all_packages_and_runs_offline(
    get_pip_targets, examples, run_in_environment, route
):
    targets = [target for name in PACKAGES for target in get_pip_targets(route, name)]
    run_in_environment(build_install_command(targets))
    run_in_environment("pip check")
    for command_line, expected in examples.values():
        assert run_in_environment(command_line, HF_HUB_OFFLINE="1") == f"{expected}\n"


def test_prints_the_readme_outputs_in_the_demo(tmp_path):
    checkout = copy_working_tree(tmp_path)
    stdout = run_subprocess("make", "demo", f"PYTHON={sys.executable}", directory=checkout)
    assert all(expected in stdout for _, expected in README_EXAMPLES)
