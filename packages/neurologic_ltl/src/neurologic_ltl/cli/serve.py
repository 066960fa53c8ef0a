"""`neurologic serve`."""

import gc
import os
import socket
from typing import Annotated, Literal

from cyclopts import Parameter

from neurologic_ltl.cli.options import load_decoder
from neurologic_ltl.integrations.server.config import API_KEY_VARIABLE, ServerConfig, is_loopback
from steertext_shared.cli.console import print_warning
from steertext_shared.cli.options import ComputeOptions, ConfigFile
from steertext_shared.errors import InputError, check_range, require_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GC_THRESHOLD = 2000  # Python's default


def serve(
    *,
    model: str = DEFAULT_MODEL,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto",
    config: ConfigFile = None,
    server: Annotated[ServerConfig, Parameter(name="*", group="Server")] = ServerConfig(),
) -> None:
    """Serve OpenAI's chat and completion API, with one more field: constraint.

    Parameters
    ----------
    model
        A causal model: a hub name or a directory. Requests must give the same name.
    host
        The address to listen on. Other than loopback, it needs a key in NEUROLOGIC_API_KEY.
    port
        The TCP port. 0 selects a free one.
    device
        auto, cpu, cuda, cuda:N or mps.
    precision
        auto is bf16 on CUDA, and fp32 elsewhere.
    """
    check_range("port", port, 0, 65535)
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    if not (api_key or is_loopback(host)):
        raise InputError(
            f"--host {host!r} is not a loopback address, so it needs an API key; "
            f"set the environment variable {API_KEY_VARIABLE}"
        )
    require_extra("neurologic_ltl", "serve", "fastapi", "uvicorn")
    with _create_listener(host, port) as listener:
        from neurologic_ltl.integrations.server.app import HttpServer
        from neurologic_ltl.integrations.server.service import Service

        decoder = load_decoder(model, ComputeOptions(device=device, precision=precision))
        http_server = HttpServer(Service(decoder, server), model, api_key)
        _collect_garbage_promptly()
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/v1"
        print_warning(f"Serving {model} at {url}. Ctrl+C stops it.")
        http_server.run([listener])


def _collect_garbage_promptly() -> None:
    """Undo the threshold that speeds up imports: a reference cycle can hold a request's tensors."""
    gc.freeze()
    gc.collect()  # resets the count of old objects, which decides when they are examined
    gc.set_threshold(_GC_THRESHOLD)


def _create_listener(host: str, port: int) -> socket.socket:
    """This precedes loading the model, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen: {error.strerror}; change --host or --port") from None
