"""`NeuroLogic`, the package's main class."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, overload

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from neurologic_ltl.config import DEFAULT_MODEL, SearchConfig
from neurologic_ltl.data.glossary import GlossarySource, resolve_glossary
from neurologic_ltl.data.messages import Conversation, is_single_prompt, parse_messages
from neurologic_ltl.data.requests import build_request
from neurologic_ltl.decoding.encoding import EncodedRequest, compile_batch, encode_request
from neurologic_ltl.decoding.engine import CompiledConstraints
from neurologic_ltl.decoding.glossary_search import search_with_glossary
from neurologic_ltl.decoding.languages import add_language_codes, select_target_language
from neurologic_ltl.decoding.reasoning import prepare_answers
from neurologic_ltl.decoding.results import iterate_pieces
from neurologic_ltl.decoding.search import sample_batch
from neurologic_ltl.decoding.stop_conditions import StopConditions
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.parser import parse_constraint, parse_row_constraints
from neurologic_ltl.modeling import SearchVocabulary, encode_messages, encode_prompt
from neurologic_ltl.types import Message, Request, Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.files import with_line_context


class NeuroLogic:
    """Generates text that satisfies a formula over words, with any language model."""

    def __init__(self, language_model: LanguageModel) -> None:
        self.language_model = language_model
        self.vocabulary = SearchVocabulary(language_model.tokenizer, language_model.vocabulary_size)
        self._get_stop_conditions = lru_cache(8)(
            partial(StopConditions, self.vocabulary, language_model.end_tokens)
        )

    @classmethod
    def from_pretrained(
        cls, model: str | Path = DEFAULT_MODEL, *, device: str = "auto", precision: str = "auto"
    ) -> NeuroLogic:
        """Load a causal or encoder-decoder model, by its hub name or from a directory."""
        return cls(LanguageModel.from_pretrained(str(model), device=device, precision=precision))

    @classmethod
    def from_model(cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> NeuroLogic:
        """Share the weights of a loaded transformers model, without modifying it."""
        return cls(LanguageModel.from_shared_model(model, tokenizer))

    @overload
    def generate(
        self, prompt: str | Conversation, constraint: object = None, **settings: Any
    ) -> Result: ...

    @overload
    def generate(
        self, prompt: Sequence[str | Conversation], constraint: object = None, **settings: Any
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: str | Conversation | Sequence[str | Conversation],
        constraint: object = None,
        *,
        constraints: Sequence[object] | None = None,
        system: str | None = None,
        template: str | None = None,
        glossary: GlossarySource | None = None,
        config: SearchConfig | None = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> Result | list[Result]:
        """Generate a text for one prompt, or for each prompt of a list.

        A prompt is a string, or a list of messages with `role` and `content`. `constraint` is a
        formula, or the authors' list of clauses, for all prompts. `constraints` has one for each
        prompt. `system` is a system message, and `template` has `{text}` for the prompt or its
        last message. `glossary` is a `Glossary`, its file's path, or a dict of sources and targets.
        `settings` override fields of `config`.

        For one prompt, an unsatisfiable constraint raises `UnsatisfiableError`. For a list, that
        prompt's result has `satisfied=False`, and the other results are unaffected.
        """
        is_single = is_single_prompt(prompt)
        prompts: Sequence[Any] = [prompt] if is_single else prompt
        formulas = parse_row_constraints(constraint, constraints, len(prompts))
        config = replace(config or SearchConfig(), **settings)
        request_fn = partial(
            build_request, system=system, template=template, glossary=resolve_glossary(glossary)
        )
        requests = [
            request_fn(row, formula, config, index=index)
            for index, (row, formula) in enumerate(zip(prompts, formulas, strict=True))
        ]
        results = list(self.stream(requests, batch_size=batch_size))
        if not is_single:
            return results
        if results[0].error:
            raise UnsatisfiableError(results[0].error)
        return results[0]

    def stream_text(
        self,
        prompt: str | Conversation,
        constraint: object = None,
        *,
        system: str | None = None,
        template: str | None = None,
        config: SearchConfig | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """Sample one text, and return an iterator over its pieces, which are never taken back.

        They join to the text that `generate` returns. `temperature` must be set. A reasoning
        model's reasoning is generated by this call, and is not part of the text.
        """
        if "glossary" in settings:
            raise InputError("a glossary may replace a whole text; use generate, not stream_text")
        config = replace(config or SearchConfig(), **settings)
        formula = parse_constraint(constraint)
        return self.stream_pieces(
            build_request(prompt, formula, config, system=system, template=template)
        )

    def stream_pieces(self, request: Request) -> Iterator[str]:
        """`stream_text` for a request."""
        if not request.is_streamable:
            raise InputError("stream_text samples one text; set temperature, and leave num at 1")
        encoded = self.encode_request(request)
        language_model = select_target_language(self.language_model, request.config)
        (answer,) = prepare_answers(language_model, [encoded])
        constraints = compile_batch(language_model, [answer.encoded])
        if error := answer.error or constraints.errors[0]:
            raise UnsatisfiableError(error)
        return _iterate_pieces(language_model, answer.encoded, constraints)

    def stream(
        self, requests: Iterable[Request], *, batch_size: int | None = None
    ) -> Iterator[Result]:
        """Validate all requests, then return an iterator over their results, in order.

        Only consecutive requests whose configs are equal, `max_new_tokens` aside, share a batch.
        """
        check_range("batch_size", batch_size, 1)
        result_streams = []
        for (config, _), group in groupby(requests, key=_get_batch_key):
            encoded_requests = list(map(self.encode_request, group))
            language_model = select_target_language(self.language_model, config)
            results = language_model.map_batches(
                partial(search_with_glossary, language_model, self.encode_request),
                encoded_requests,
                [len(encoded.prompt) for encoded in encoded_requests],
                batch_size or language_model.get_default_batch_size(config.rows_per_input),
            )
            result_streams.append(results)
        return chain.from_iterable(result_streams)

    def continues_prompt(self, config: SearchConfig) -> bool:
        """Whether the new text continues the prompt. Otherwise it answers the prompt."""
        return not self._uses_chat_template(config) and not self.language_model.is_encoder_decoder

    def _uses_chat_template(self, config: SearchConfig) -> bool:
        has_template = bool(self.language_model.tokenizer.chat_template)
        return has_template if config.chat is None else config.chat

    def encode_request(self, request: Request) -> EncodedRequest:
        """Tokenize the prompt and set the token budget. Raise `InputError` if either fails."""
        config = request.config
        tokenizer = self.language_model.tokenizer
        continues_prompt = self.continues_prompt(config) and not request.messages
        with with_line_context(request.line):
            if config.include_prompt and not continues_prompt:
                raise InputError(
                    "include_prompt needs a causal model that continues the prompt, with chat off"
                )
            return encode_request(
                self.language_model,
                request,
                add_language_codes(tokenizer, self._encode_prompt(request), config),
                self._get_stop_conditions(config.stop + request.extra_stop_strings),
                continues_prompt=continues_prompt,
            )

    def _encode_prompt(self, request: Request) -> list[int]:
        tokenizer = self.language_model.tokenizer
        config = request.config
        if not (request.messages or config.thinking):
            return encode_prompt(tokenizer, request.text, chat=self._uses_chat_template(config))
        if config.chat is False:
            raise InputError("messages, system and thinking need the chat template; leave chat on")
        messages = request.messages or parse_messages([Message("user", request.text)])
        return encode_messages(tokenizer, messages, thinking=config.thinking)


@torch.inference_mode()
def _iterate_pieces(
    language_model: LanguageModel, encoded: EncodedRequest, constraints: CompiledConstraints
) -> Iterator[str]:
    steps = sample_batch(language_model, [encoded], constraints)
    tokens = chain(language_model.forced_start, (step[0].token for step in steps))
    yield from iterate_pieces(encoded, tokens)


def _get_batch_key(request: Request) -> tuple[SearchConfig, tuple[str, ...]]:
    config = request.config
    if config.max_new_tokens:
        config = replace(config, max_new_tokens=max(1, config.min_new_tokens))
    return config, request.extra_stop_strings
