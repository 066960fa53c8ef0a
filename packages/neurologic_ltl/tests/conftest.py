import shlex
import sys

import pytest

from neurologic_ltl import NeuroLogic
from neurologic_ltl.cli import app
from steertext_shared.cli.runner import run_app
from tiny_models import build_tiny_model, build_tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return build_tiny_tokenizer()


@pytest.fixture(scope="session")
def decoder(tokenizer):
    return NeuroLogic.from_model(build_tiny_model("gpt2", len(tokenizer)), tokenizer)


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Run `neurologic` in this process, in `tmp_path`, and return its captured output."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["neurologic", *shlex.split(arguments)])
        monkeypatch.setattr(app, "_config", app._config)
        with pytest.raises(SystemExit) as exit_info:
            run_app(app)
        captured = capsys.readouterr()
        assert exit_info.value.code == expected_status, captured.err
        return captured

    return run


@pytest.fixture
def write_file(tmp_path):
    """Write UTF-8 text below `tmp_path`, without newline translation, and return its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write
