"""OpenAI's response bodies and stream chunks."""

import json
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from uuid import uuid4

from neurologic_ltl.integrations.server.bodies import Body
from neurologic_ltl.integrations.server.errors import ApiError
from neurologic_ltl.integrations.server.service import Delta, Usage

type Event = Delta | Usage | ApiError
"""A request's events are its deltas, followed by either its usage or an error."""


def format_response(body: Body, deltas: Iterable[Delta], usage: Usage) -> dict[str, object]:
    choices: dict[int, Delta] = {}
    for index, text, reasoning, finish_reason in deltas:
        old = choices.get(index, Delta(index))
        choices[index] = Delta(index, old.text + text, old.reasoning + reasoning, finish_reason)
    return _build_header(body) | {
        "choices": [_format_choice(body, choices[i], is_first=True) for i in sorted(choices)],
        "usage": _format_usage(usage),
    }


async def iterate_chunks(body: Body, events: AsyncIterable[Event]) -> AsyncIterator[str]:
    """Yield server-sent events."""
    header = _build_header(body)
    if body.stream_options.include_usage:
        header["usage"] = None
    # OpenAI's client accumulates choices by position, so each must first appear in index order.
    for index in range(body.n) if body.is_chat else ():
        choice = _format_choice(body, Delta(index), is_first=True)
        yield _format_event(header | {"choices": [choice]})
    async for event in events:
        if isinstance(event, ApiError):
            yield _format_event(event.to_json())
        elif isinstance(event, Delta):
            yield _format_event(header | {"choices": [_format_choice(body, event, is_first=False)]})
        elif body.stream_options.include_usage:
            yield _format_event(header | {"choices": [], "usage": _format_usage(event)})
    yield "data: [DONE]\n\n"


def _format_event(data: dict[str, object]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _build_header(body: Body) -> dict[str, object]:
    chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid4().hex}",
        "object": chat_object if body.is_chat else "text_completion",
        "created": int(time.time()),
        "model": body.model,
    }


def _format_choice(body: Body, delta: Delta, *, is_first: bool) -> dict[str, object]:
    choice: dict[str, object] = {
        "index": delta.choice_index,
        "logprobs": None,
        "finish_reason": delta.finish_reason,
    }
    reasoning = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
    if not body.is_chat:
        return choice | {"text": delta.text} | reasoning
    message = {"role": "assistant"} if is_first else {}
    if is_first or delta.text:
        message["content"] = delta.text
    return choice | {"delta" if body.stream else "message": message | reasoning}


def _format_usage(usage: Usage) -> dict[str, object]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
