"""Encodes a request as the encoder's input, for training and for generation."""

from typing import NamedTuple

from steertext_shared.errors import InputError
from xnlg.config import MAX_TOKENS, Reading
from xnlg.text.codec import Codec
from xnlg.text.languages import Direction
from xnlg.types import Request


class EncodedSource(NamedTuple):
    token_ids: list[int]
    """Includes the special tokens and the prompt."""
    is_truncated: bool
    text_ids: list[int]
    """The tokens of the text and the answer alone."""


def check_answer(request: Request, task: str) -> None:
    """Require an answer if `task` is "questions", and refuse one otherwise."""
    if task == "questions" and not request.has_answer:
        raise InputError("this model generates questions; give each passage its answer")
    if task != "questions" and request.has_answer:
        raise InputError(f"this model is for {task}, and takes no answer")


def encode_source(codec: Codec, request: Request, direction: Direction) -> EncodedSource:
    """Encode `request` for `codec.config.task`. A sentence to translate is never truncated."""
    check_answer(request, codec.config.task)
    if codec.config.task == "questions":
        return _encode_passage(codec, request, direction)
    token_ids = codec.encode([request.text], direction.source)[0]
    max_length = codec.config.reading.get("max_source", len(token_ids))
    if max_length > MAX_TOKENS:
        raise InputError(
            f"a sentence has {len(token_ids)} tokens, and the maximum is {MAX_TOKENS}; split it"
        )
    text_ids = token_ids[:max_length]
    source_ids = codec.frame_source(text_ids, direction, codec.config.task)
    return EncodedSource(source_ids, len(token_ids) > max_length, text_ids)


def _encode_passage(codec: Codec, request: Request, direction: Direction) -> EncodedSource:
    """Join the passage, truncated around the answer, to the answer."""
    reading = Reading(**codec.config.reading)
    context = request.get_answer_context()
    before, after = context or ("", request.text)
    texts = [before, after, request.answer or "", "" if reading.highlight else request.text]
    left, right, answer, passage = codec.encode(texts, direction.source)
    center = len(left)
    if reading.highlight:
        passage = [*left, *[codec.mask_id] * bool(context), *right]
    elif context:
        center += len(answer) // 2
    start = max(0, min(center - reading.max_source // 2, len(passage) - reading.max_source))
    window = passage[start : start + reading.max_source]
    answer_ids = answer[: reading.max_answer]
    source_ids = codec.frame_source(
        [*window, *codec.separator_ids, *answer_ids], direction, codec.config.task
    )
    is_truncated = len(passage) > reading.max_source or len(answer) > reading.max_answer
    return EncodedSource(source_ids, is_truncated, [*window, *answer_ids])
