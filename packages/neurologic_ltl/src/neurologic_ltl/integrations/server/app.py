"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from socket import socket
from types import FrameType
from typing import override

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from neurologic_ltl.integrations.server.access import check_access
from neurologic_ltl.integrations.server.bodies import Body, ChatBody, CompletionBody
from neurologic_ltl.integrations.server.config import MAX_BODY_BYTES
from neurologic_ltl.integrations.server.errors import ApiError, convert_error
from neurologic_ltl.integrations.server.responses import Event, format_response, iterate_chunks
from neurologic_ltl.integrations.server.service import Delta, Service

_SHUTDOWN_TIMEOUT = 5
"""Seconds that requests get to finish after a signal, and then their clients to read the error."""


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, model_name: str, api_key: str | None) -> None:
        app = create_app(service, model_name, api_key)
        timeout = 2 * _SHUTDOWN_TIMEOUT
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=timeout)
        )
        self.service = service

    @override
    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_SHUTDOWN_TIMEOUT, self.service.cancel_requests)
        await super().shutdown(sockets)

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal cancels all requests at once."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self.service.cancel_requests)
        super().handle_exit(sig, frame)
        self.force_exit = False  # it would skip the lifespan's exit, and log a traceback


def create_app(service: Service, model_name: str, api_key: str | None) -> FastAPI:
    start_time = int(time.time())
    model_info = {"id": model_name, "object": "model", "created": start_time, "owned_by": "local"}

    @asynccontextmanager
    async def run_scheduler(_: FastAPI) -> AsyncIterator[None]:
        with service.scheduler.start_thread():
            yield

    async def authorize_request(request: Request) -> None:
        check_access(request, api_key)

    app = FastAPI(
        lifespan=run_scheduler,
        dependencies=[Depends(authorize_request)],
        exception_handlers={ApiError: _send_error, HTTPException: _send_error},
        openapi_url=None,
    )

    def check_model(name: str) -> None:
        if name != model_name:
            message = f"the model {name!r:.200} does not exist; this server has {model_name!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def complete_request(request: Request, body_type: type[Body]) -> Response:
        try:
            body = body_type.model_validate_json(await _read_body(request))
        except ValueError as error:
            raise convert_error(error) from None
        check_model(body.model)
        return await _build_response(body, _iterate_events(service, body, request))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_info]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        check_model(name)
        return JSONResponse(model_info)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await complete_request(request, ChatBody)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await complete_request(request, CompletionBody)

    return app


async def _send_error(request: Request, error: ApiError | HTTPException) -> Response:
    if not isinstance(error, ApiError):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.to_json(), error.status, headers)


async def _read_body(request: Request) -> bytearray:
    """Starlette's own size limit answers in plain text, not in OpenAI's shape."""
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                message = f"the body exceeds {MAX_BODY_BYTES} bytes; shorten the prompt"
                raise ApiError(413, message, code="request_too_large")
    except ClientDisconnect:
        raise ApiError(400, "the body is incomplete") from None
    return data


async def _iterate_events(service: Service, body: Body, request: Request) -> AsyncIterator[Event]:
    """Generation runs in its own task, so a slow reader does not delay it. A disconnect ends it."""
    events: asyncio.Queue[Event] = asyncio.Queue()

    def put_last_event(_: object) -> None:
        listener.cancel()
        if generation.cancelled():  # or else the client has disconnected, and reads nothing
            events.put_nowait(ApiError(503, "the server is shutting down; try again later"))
        elif error := generation.exception():
            events.put_nowait(convert_error(error))
        else:
            events.put_nowait(generation.result())

    generation = service.start_request(body, events.put_nowait)
    generation.add_done_callback(put_last_event)
    listener = asyncio.create_task(request.receive())  # only a disconnect follows the body
    listener.add_done_callback(lambda _: generation.cancel())
    while isinstance(event := await events.get(), Delta):
        yield event
    yield event


async def _build_response(body: Body, events: AsyncIterator[Event]) -> Response:
    """A stream starts with its first delta, so that an earlier error has its own status."""
    deltas: list[Delta] = []
    async for event in events:
        if isinstance(event, ApiError):
            raise event
        if body.stream:
            chunks = iterate_chunks(body, _prepend_event(event, events))
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")
        if not isinstance(event, Delta):
            return JSONResponse(format_response(body, deltas, event))
        deltas.append(event)
    raise AssertionError("the last event is a usage or an error")


async def _prepend_event(first: Event, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    yield first
    async for event in events:
        yield event
