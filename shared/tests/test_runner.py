import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, tempfile, threading, time
from cyclopts import App
from steertext_shared.cli.runner import run_process

atexit.register(print, "early handler")
directory = tempfile.TemporaryDirectory(dir=sys.argv.pop())
app = App(name="some")

@app.default
def run_command(status: int):
    atexit.register(print, "late handler")
    threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
    return status

run_process(app)
"""


@pytest.mark.parametrize("status", [0, 1])
def test_exit_waits_for_threads_and_exit_handlers(tmp_path, status):
    command = [sys.executable, "-c", PROGRAM, str(status), tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (status, "")
    assert process.stdout.splitlines() == ["thread", "late handler", "early handler"]
    assert not list(tmp_path.iterdir())
