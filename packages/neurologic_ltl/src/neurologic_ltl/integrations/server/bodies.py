"""OpenAI's request bodies, with `constraint` and `top_k`. A field is either honoured or refused."""

import json
import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.messages import Conversation
from neurologic_ltl.data.requests import build_request
from neurologic_ltl.integrations.server.config import (
    MAX_MESSAGES,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_TOP_K,
    parse_limited_constraint,
)
from neurologic_ltl.integrations.server.errors import ApiError
from neurologic_ltl.logic.formula import UNCONSTRAINED, Formula
from neurologic_ltl.types import Request
from steertext_shared.errors import InputError

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "metadata": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}
"""The values at which an unsupported field has no effect. So has null, for every field."""

_AsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
type _StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def check_fields(cls, data: object) -> object:
        """Refuse the unsupported fields, and drop those that are null."""
        if not isinstance(data, dict):
            return data
        for name, value in data.items():
            if not (value is None or name in cls.model_fields or _is_neutral(name, value)):
                message = f"this server does not support {name!r:.60}; remove it"
                if neutral_values := _NEUTRAL_VALUES.get(name):
                    message += f", or set it to {json.dumps(neutral_values[0])}"
                raise ApiError(400, message, code="unsupported_parameter", param=name[:60])
        return {name: value for name, value in data.items() if value is not None}


def _is_neutral(name: str, value: object) -> bool:
    """0 is not false: `logprobs=0` asks for the log-probabilities of the sampled tokens."""
    return any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL_VALUES.get(name, ())
    )


class StreamOptions(_StrictModel):
    include_usage: bool = False


class Body(_StrictModel):
    is_chat: ClassVar[bool]
    default_token_budget: ClassVar[int]

    model: str
    constraint: Any = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    stop: Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS), _AsList] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(SearchConfig.top_k, ge=1, le=MAX_TOP_K)
    top_p: float = Field(1.0, ge=0, le=1)
    # These identify the caller or hint at caching, and never affect a response.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @abstractmethod
    def get_prompts(self) -> Sequence[str | Conversation]: ...

    def get_max_tokens(self) -> int | None:
        return self.max_tokens

    def build_requests(self, *, thinking: bool) -> list[Request]:
        formula = self._parse_constraint()
        is_constrained = formula != UNCONSTRAINED
        config = SearchConfig(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed % 2**63,
            num=self.n,
            max_new_tokens=self.get_max_tokens(),
            chat=self.is_chat,
            thinking=thinking and self.is_chat,
            steering=is_constrained,
            no_repeat_ngram_size=None if is_constrained else 0,
        )
        return [
            replace(
                build_request(prompt, formula, config, index=index),
                extra_stop_strings=(),
                default_token_budget=self.default_token_budget,
            )
            for index, prompt in enumerate(self.get_prompts())
        ]

    def _parse_constraint(self) -> Formula:
        try:
            return parse_limited_constraint(self.constraint)
        except InputError as error:
            raise ApiError(400, str(error), code="invalid_constraint", param="constraint") from None


class CompletionBody(Body):
    is_chat = False
    default_token_budget = 16

    prompt: Annotated[list[str], Field(min_length=1), _AsList]

    def get_prompts(self) -> list[str]:
        return self.prompt


class ChatBody(Body):
    is_chat = True
    default_token_budget = 1024

    messages: list[Any] = Field(max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)

    def get_prompts(self) -> list[Conversation]:
        return [self.messages]

    def get_max_tokens(self) -> int | None:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            message = "max_tokens and max_completion_tokens differ; remove max_tokens"
            raise ApiError(400, message, param="max_tokens")
        return next(iter(limits), None)
