"""Runs a command, and turns its failures into one-line messages and exit statuses."""

import atexit
import gc
import logging
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import override

from cyclopts import App, CycloptsError

from steertext_shared.cli.console import print_note, print_warning
from steertext_shared.cli.paths import protect_inputs
from steertext_shared.cli.settings import load_config_sources
from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import enable_process_tuning
from steertext_shared.io.records import logger

# torch, safetensors and tokenizers write files in compiled code, and raise no `OSError`.
_WRITE_FAILED = re.compile(r"inline_container|basic_ios|os error (13|27|28|30|122)\)")


def run_process(app: App) -> None:
    """The entry point of a console script: tune the process, call `run_app`, and exit."""
    gc.set_threshold(200_000)  # importing torch makes a million long-lived objects
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors cause fewer page faults
    enable_process_tuning()
    try:
        run_app(app)
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            atexit.register(_exit_immediately, system_exit.code)
        raise


def _exit_immediately(status: int) -> None:
    """Run the exit handlers, and skip interpreter teardown, which takes seconds with torch."""
    atexit.unregister(_exit_immediately)
    atexit._run_exitfuncs()
    with suppress(OSError):  # `run_app` has reported it
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def run_app(app: App) -> None:
    """Exit with the command's status: 0, 1 if some work was not done, or 2 for bad input."""
    _silence_libraries()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    logger.handlers = [_NoteHandler(app.name[0])]
    logger.propagate = False
    logger.setLevel(logging.WARNING)
    problem = None
    try:
        app.config = (*load_config_sources(), *(app.config or ()))
        command, bound, _ = app.parse_args(exit_on_error=False, print_error=False)
        with protect_inputs(bound.arguments):
            status = command(*bound.args, **bound.kwargs) or 0
        sys.stdout.flush()
    except (InputError, CycloptsError) as error:
        status, problem = 2, str(error)
    except KeyboardInterrupt:
        status, problem = 130, "interrupted"
    except OSError as error:
        status, problem = 1, None if isinstance(error, BrokenPipeError) else str(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit would flush again
    except Exception as error:
        if not _WRITE_FAILED.search(str(error)):
            raise
        status = 1
        problem = "cannot write a file; if the disk is full, free some space and run this again"
    if problem:
        print_warning(f"{app.name[0]}: {' '.join(problem.split())}")
    sys.exit(status)


class _NoteHandler(logging.Handler):
    def __init__(self, command: str) -> None:
        super().__init__()
        self.command = command

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_note(f"{self.command}: {record.getMessage()}")


def _silence_libraries() -> None:
    """Hide libraries' warnings. Download progress stays visible in a terminal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.simplefilter("ignore")
    logging.getLogger().setLevel(logging.ERROR)
