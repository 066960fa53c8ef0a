"""Validates chat messages, as transformers and OpenAI's API write them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from neurologic_ltl.types import Message
from steertext_shared.errors import InputError, check_text

type Conversation = Sequence[Mapping[str, object] | Message]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Clients send an earlier answer back with its reasoning, which chat templates omit from history.
_ACCEPTED_KEYS = ("role", "content", "reasoning", "reasoning_content")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def is_single_prompt(prompt: object) -> bool:
    """Whether `prompt` is a string or a list of messages, and not a list of such prompts."""
    if isinstance(prompt, Mapping | Message):
        raise InputError(f"messages must be a list, such as [{_EXAMPLE}]")
    if isinstance(prompt, list | tuple):
        return any(isinstance(item, Mapping | Message) for item in prompt)
    return isinstance(prompt, str)


def parse_messages(conversation: object) -> tuple[Message, ...]:
    """Raise `InputError` unless all messages are text, and the last is not the assistant's."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InputError(f"messages must be a non-empty list, such as [{_EXAMPLE}]")
    messages = tuple(
        _parse_message(message, f"messages[{index}]") for index, message in enumerate(conversation)
    )
    check_text("".join(message.content for message in messages))
    if messages[-1].role == "assistant":
        raise InputError(
            'the last message has the role "assistant"; remove it, or add a "user" message'
        )
    return messages


def _parse_message(message: object, name: str) -> Message:
    if isinstance(message, Message):
        message = asdict(message)
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be an object, such as {_EXAMPLE}")
    role = message.get("role")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise InputError(f'{name} needs a "role" among {", ".join(_ROLES)}, not {role!r:.40}')
    for key, value in message.items():
        if key not in _ACCEPTED_KEYS and value not in (None, "", []):
            raise InputError(f"{name} has {key!r:.40}; only role and content are supported")
    return Message(_ROLES[role.lower()], _parse_content(message.get("content"), name))


def _parse_content(content: object, name: str) -> str:
    """Join a list of text parts with line breaks."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    raise InputError(
        f'{name} needs "content": a string, or a list of {{"type": "text", "text": "..."}} parts'
    )


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
