"""Prepares requests for a model: their token budgets and their compiled constraints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from neurologic_ltl.decoding.engine import CompiledConstraints, ConstraintSpec
from neurologic_ltl.decoding.reasoning_tags import OPENING_TAG, get_reasoning_tags
from neurologic_ltl.decoding.stop_conditions import StopConditions
from neurologic_ltl.types import Request
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.state import Prompt
from steertext_shared.errors import InputError

_TRANSLATION_LENGTH_RATIO = 2


@dataclass(frozen=True, eq=False)
class EncodedRequest:
    """A request, with the values that depend on the model."""

    request: Request
    prompt: Prompt
    context: str
    """The text that the new tokens continue. It is empty if they answer the prompt."""
    stop_conditions: StopConditions
    token_budget: int
    max_token_budget: int
    """The limit up to which a long constraint raises `token_budget`."""


def encode_request(
    language_model: LanguageModel,
    request: Request,
    prompt: Prompt,
    stop_conditions: StopConditions,
    *,
    continues_prompt: bool,
) -> EncodedRequest:
    """Raise `InputError` if `prompt` and the new tokens exceed the model's context window."""
    config = request.config
    window = language_model.context_window or 1 << 20
    available_count = window - 1 if language_model.is_encoder_decoder else window - len(prompt)
    required_count = config.max_new_tokens or max(1, config.min_new_tokens)
    if len(prompt) > window or required_count > available_count:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, {required_count} new tokens are requested, and "
            f"the context window is {window}; shorten the prompt or lower max_new_tokens"
        )
    if config.include_prompt and get_reasoning_tags(stop_conditions.vocabulary).is_open(prompt):
        raise InputError(
            f"include_prompt cannot apply to a prompt that ends in {OPENING_TAG}; remove it"
        )
    default_budget = request.default_token_budget + config.min_new_tokens
    if request.is_translation:
        default_budget += _TRANSLATION_LENGTH_RATIO * len(prompt)
    default_budget = min(available_count, default_budget)
    return EncodedRequest(
        request,
        prompt,
        context=request.text if continues_prompt else "",
        stop_conditions=stop_conditions,
        token_budget=config.max_new_tokens or default_budget,
        max_token_budget=config.max_new_tokens or available_count,
    )


def compile_batch(
    language_model: LanguageModel, batch: Sequence[EncodedRequest]
) -> CompiledConstraints:
    conditions = batch[0].stop_conditions
    config = batch[0].request.config
    prefix_length = len(language_model.forced_start)
    specs = [
        ConstraintSpec(
            encoded.request.constraint,
            max(1, encoded.max_token_budget - prefix_length),
            encoded.context,
            encoded.request.text,
            None if config.max_new_tokens else encoded.token_budget - prefix_length,
        )
        for encoded in batch
    ]
    return conditions.compiler.compile(
        specs,
        replace(
            config,
            stop=tuple(stop.decode() for stop in conditions.stop_strings),
            min_new_tokens=max(0, config.min_new_tokens - prefix_length),
        ),
        device=language_model.module.device,
        follows_source=language_model.is_encoder_decoder,
        is_single_text=config.temperature is not None or config.beam_size == 1,
    )
