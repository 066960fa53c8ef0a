"""`ilm serve`."""

import socket

from ilm.cli.options import ModelName, load_infiller
from ilm.config import AUTO, check_language
from steertext_shared.cli.console import print_warning
from steertext_shared.cli.options import ComputeOptions, ConfigFile
from steertext_shared.errors import InputError, check_range, require_extra


def serve(
    *,
    model: ModelName = AUTO,
    port: int = 7860,
    lang: str | None = None,
    config: ConfigFile = None,
    compute: ComputeOptions = ComputeOptions(),
) -> None:
    """Serve an editor that fills blanks, on the loopback address.

    Parameters
    ----------
    port
        The TCP port on 127.0.0.1.
    lang
        ISO 639 code for sentence splitting. Defaults to the model's training language, or en.
    """
    check_range("port", port, 1, 65535)
    check_language(lang)
    require_extra("ilm", "serve", "fastapi", "uvicorn")
    try:  # before the model loads, so that a port in use is reported at once
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"cannot listen: {error.strerror}; choose another --port") from None
    with listener:
        from ilm.integrations.editing import EditorService
        from ilm.integrations.web_ui import create_server

        infiller = load_infiller(model, compute)
        service = EditorService(infiller, language=lang, batch_size=compute.batch_size)
        print_warning(f"Open http://127.0.0.1:{port} in a browser. Ctrl+C stops it.")
        create_server(service).run([listener])
