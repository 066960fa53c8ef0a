"""Tokenization of prompts, and the vocabulary of the search."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from neurologic_ltl.data.requests import VISIBLE_SPECIAL_TOKENS
from neurologic_ltl.types import Message
from steertext_shared.errors import InputError, check_text
from steertext_shared.tokenization.vocabulary import Vocabulary

_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>.*?)(?P=quote)\s*\)""")
_PLACEHOLDER_MESSAGE = "placeholdermessage"
_TAIL_TOKENS = 64
_CHECKED_WORDS = 16


class SearchVocabulary(Vocabulary):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int | None = None) -> None:
        """`size` is the width of the model's logits. Tokens beyond it are omitted."""
        super().__init__(_get_output_tokenizer(tokenizer), VISIBLE_SPECIAL_TOKENS)
        if size is not None:
            self.pieces = {token: piece for token, piece in self.pieces.items() if token < size}

    def encode_exactly(self, texts: Sequence[str]) -> list[tuple[int, ...] | None]:
        """Return the tokenizer's encoding of each text, if it decodes to exactly that text."""
        encodings: dict[str, tuple[int, ...]] = {}
        for prefix in ("", " "):  # SentencePiece adds the space itself
            if missing := [text for text in texts if text not in encodings]:
                sources = [text.removeprefix(prefix) for text in missing]
                rows = self.tokenizer(
                    sources, add_special_tokens=False, return_attention_mask=False
                )
                for text, tokens in zip(missing, rows["input_ids"], strict=True):
                    is_exact = self.decode_bytes(tokens) == text.encode()
                    if is_exact and all(token in self.pieces for token in tokens):
                        encodings[text] = tuple(tokens)
        return list(map(encodings.get, texts))

    def decode_tail(self, prompt: Sequence[int] | Tensor) -> str:
        """Decode the last tokens of `prompt`, special tokens included."""
        return str(self.tokenizer.decode(list(map(int, prompt[-_TAIL_TOKENS:]))))

    def is_continued(self, prompt: Sequence[int]) -> bool:
        """False if `prompt` ends in a special token or in the chat template's generation prompt."""
        if not prompt or prompt[-1] not in self.pieces:
            return False
        suffix = self._generation_prompt
        return not suffix.strip() or not self.decode_tail(prompt).endswith(suffix)

    @cached_property
    def _generation_prompt(self) -> str:
        """What the chat template appends to a user's message."""
        with suppress(Exception):  # there is no template, or it rejects a single text message
            tokens = encode_prompt(self.tokenizer, _PLACEHOLDER_MESSAGE, chat=True)
            return self.decode_tail(tokens).partition(_PLACEHOLDER_MESSAGE)[2]
        return ""


def _get_output_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Marian splits its output with another SentencePiece model than its input."""
    if not hasattr(tokenizer, "spm_target"):
        return tokenizer
    if tokenizer.separate_vocabs:
        raise InputError("a Marian model with separate_vocabs is not supported; use a joint one")
    output_tokenizer = copy.copy(tokenizer)
    output_tokenizer.spm_source = tokenizer.spm_target
    output_tokenizer.current_spm = tokenizer.spm_target
    return output_tokenizer


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    *,
    chat: bool = False,
    template_time: datetime | None = None,
) -> list[int]:
    """Return a prompt's tokens: one user turn if `chat` is true, otherwise text to continue."""
    check_text(text)
    if not chat:
        return _encode_text(tokenizer, text, add_special_tokens=True)
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template; turn chat off")
    return encode_messages(tokenizer, [Message("user", text)], template_time=template_time)


def encode_messages(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Message],
    *,
    thinking: bool = False,
    template_time: datetime | None = None,
) -> list[int]:
    """Return the tokens of a conversation, up to the start of the assistant's answer.

    A chat template that prints the date prints `template_time`, by default the current time.
    """
    if not tokenizer.chat_template:
        raise InputError(
            "this model has no chat template, which messages, system and thinking need; "
            "use an instruction-tuned model, such as HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    template = tokenizer.get_chat_template()
    if template_time:
        # transformers passes only plain data to a template, so each call becomes a literal.
        template = _STRFTIME_CALL.sub(
            lambda call: repr(template_time.strftime(call["format"])), template
        )
    try:
        text = tokenizer.apply_chat_template(
            list(map(asdict, messages)),
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=thinking,
        )
    except Exception as error:  # a template is a program, and may raise any type
        raise InputError(f"the model's chat template refuses these messages: {error}") from error
    assert isinstance(text, str)
    for index, message in enumerate(messages):
        # Templates trim a system prompt, and some remove switches such as /no_think from it.
        words = [word for word in message.content.split() if word.isalnum()]
        if message.role == "system" and not all(word in text for word in words[:_CHECKED_WORDS]):
            raise InputError(
                f"the model's chat template omits the system message at index {index}; "
                "move its content to a user message"
            )
    return _encode_text(tokenizer, text, add_special_tokens=False)


def _encode_text(
    tokenizer: PreTrainedTokenizerBase, text: str, *, add_special_tokens: bool
) -> list[int]:
    tokens: list[int] = tokenizer(
        text, add_special_tokens=add_special_tokens, verbose=False
    ).input_ids
    if tokens:
        return tokens
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if start is None:
        raise InputError("this model has no BOS or EOS token, so the prompt must not be empty")
    return [start]
