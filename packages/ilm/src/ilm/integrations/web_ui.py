"""The HTTP server of `ilm serve`: the files in `static/`, and the routes that they call."""

import mimetypes
import signal
from pathlib import Path
from types import FrameType
from typing import override

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from ilm import InputError
from ilm.integrations.editing import EditorService

_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"),
    ("Cache-Control", "no-cache"),  # an upgrade must not leave older scripts in the browser
]
_MAX_BODY_BYTES = 1_000_000


class _StatelessServer(uvicorn.Server):
    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Exit at once. A graceful shutdown would wait for a search, which cannot be cancelled."""
        signal.signal(sig, signal.SIG_DFL)
        signal.raise_signal(sig)


def create_server(service: EditorService) -> uvicorn.Server:
    """A POST needs a JSON content type, which a page of another origin cannot send without CORS."""
    app = FastAPI(
        openapi_url=None,
        strict_content_type=True,
        max_body_size=_MAX_BODY_BYTES,
        # An exporter that the environment configures would receive drafts in error logs.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    # Rejects DNS rebinding, where another site's host name resolves to 127.0.0.1.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.exception_handler(InputError)(_send_refusal)
    app.exception_handler(RequestValidationError)(_send_refusal)
    app.get("/api/blank-types")(service.list_blank_types)
    app.post("/api/fill")(service.fill_blanks)
    app.post("/api/alternatives")(service.find_alternatives)
    app.post("/api/escape")(service.escape_text)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry can map it to text/plain
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return _StatelessServer(uvicorn.Config(app, headers=_HEADERS, log_level="warning"))


def _send_refusal(_: Request, error: InputError | RequestValidationError) -> JSONResponse:
    message = str(error)
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        message = f"{'.'.join(map(str, first_error['loc']))} is invalid: {first_error['msg']}"
    return JSONResponse({"error": message}, 422)
