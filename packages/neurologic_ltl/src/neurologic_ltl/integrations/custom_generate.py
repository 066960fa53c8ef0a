"""The search as a `custom_generate` for transformers' `generate`."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)
from transformers.generation.utils import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
)

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.encoding import EncodedRequest, encode_request
from neurologic_ltl.decoding.loops import Sequences
from neurologic_ltl.decoding.reasoning import search_with_reasoning
from neurologic_ltl.decoding.stop_conditions import StopConditions
from neurologic_ltl.integrations.generate_call import GenerateCall, find_generate_call
from neurologic_ltl.integrations.generate_validation import validate_generate_call
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.parser import parse_row_constraints
from neurologic_ltl.modeling import SearchVocabulary
from neurologic_ltl.types import Request, Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError

_PROMPT_SETTINGS = ("thinking", "source_language", "target_language")
# The search implements the settings from which `generate` builds these processors.
_BUILT_IN_PROCESSORS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
)
# Each `SearchConfig` field that is inherited, and the arguments of `generate` that set it.
_GENERATE_ARGUMENTS = {
    "beam_size": {"num_beams"},
    "num": {"num_return_sequences"},
    "max_new_tokens": {"max_new_tokens", "max_length", "MaxLengthCriteria"},
    "min_new_tokens": {"min_new_tokens", "min_length"},
    "length_penalty": {"length_penalty"},
    "no_repeat_ngram_size": {"no_repeat_ngram_size"},
}


class NeuroLogicSearch:
    """`model.generate(**inputs, custom_generate=NeuroLogicSearch(tokenizer, "a & !b"))`.

    `constraints` has one formula for each row. `settings` are fields of `SearchConfig`; the
    beam size, lengths, length penalty and n-gram blocking default to those of `generate`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        constraint: object = None,
        *,
        constraints: Sequence[object] | None = None,
        **settings: Any,
    ) -> None:
        if unknown_names := settings.keys() - {field.name for field in fields(SearchConfig)}:
            raise InputError(f"{min(unknown_names)} is not a field of SearchConfig; remove it")
        if settings.get("chat"):
            raise InputError(
                "NeuroLogicSearch receives token ids, so chat=True cannot apply; "
                "build the inputs with tokenizer.apply_chat_template"
            )
        if prompt_names := [name for name in _PROMPT_SETTINGS if settings.get(name)]:
            raise InputError(
                f"NeuroLogicSearch receives token ids, so {prompt_names[0]} cannot apply; "
                "set it in the tokenizer and in generate"
            )
        self.vocabulary = SearchVocabulary(tokenizer)
        self._get_stop_conditions = lru_cache(4)(partial(StopConditions, self.vocabulary))
        self._parse_formulas = partial(parse_row_constraints, constraint, constraints)
        self.settings = {name: value for name, value in settings.items() if value is not None}
        self.results: list[Result] = []
        """The results of the last call."""

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor | GenerateBeamDecoderOnlyOutput | GenerateBeamEncoderDecoderOutput:
        self.results = []
        call = find_generate_call()
        if call is None:
            raise InputError("pass NeuroLogicSearch to model.generate as custom_generate")
        try:
            validate_generate_call(call, model, logits_processor, model_kwargs)
            config = self._build_config(call, logits_processor, input_ids.shape[1])
            language_model = LanguageModel.from_shared_model(
                model, self.vocabulary.tokenizer, _resolve_special_tokens(call)
            )
            prompt_ids = input_ids[:: call.rows_per_prompt]
            batch = self._encode_requests(call, language_model, config, prompt_ids, model_kwargs)
            self.results = _run_search(call, language_model, batch, input_ids, logits_processor)
            return _build_output(call, language_model, self.results, prompt_ids, config.num)
        finally:
            call.end_stream()

    def _build_config(
        self, call: GenerateCall, processors: Sequence[LogitsProcessor], prompt_length: int
    ) -> SearchConfig:
        generation_config = call.generation_config
        max_new_tokens = call.max_length - prompt_length
        min_length = max(map(_get_min_length, processors), default=0)
        inherited = {
            "beam_size": generation_config.num_beams,
            "num": generation_config.num_return_sequences,
            "max_new_tokens": max_new_tokens,
            "min_new_tokens": max(0, min(max_new_tokens, min_length - prompt_length)),
            "length_penalty": generation_config.length_penalty,
            "no_repeat_ngram_size": generation_config.no_repeat_ngram_size or 0,
        }
        passed_names = {*call.kwargs, *(type(c).__name__ for c in call.stopping_criteria)}
        for name, value in inherited.items():
            conflicts = _GENERATE_ARGUMENTS[name] & passed_names
            if conflicts and self.settings.get(name, value) != value:
                raise InputError(
                    f"NeuroLogicSearch has {name}={self.settings[name]}, and generate's "
                    f"{min(conflicts)} sets it to {value}; remove one of them"
                )
        if any(type(p) is transformers.NoRepeatNGramLogitsProcessor for p in call.logits_processor):
            inherited["no_repeat_ngram_size"] = 0  # as in `generate`, the processor replaces it
        if "temperature" in self.settings and inherited.pop("beam_size") > 1:
            raise InputError("NeuroLogicSearch samples if temperature is set; pass num_beams=1")
        return SearchConfig(**(inherited | self.settings))

    def _encode_requests(
        self,
        call: GenerateCall,
        language_model: LanguageModel,
        config: SearchConfig,
        prompt_ids: Tensor,
        model_kwargs: dict[str, Any],
    ) -> list[EncodedRequest]:
        is_causal = not language_model.is_encoder_decoder
        if config.include_prompt and not is_causal:
            raise InputError("include_prompt=True requires a causal model; remove it")
        rows = slice(None, None, call.rows_per_prompt)
        prompts = list(prompt_ids if is_causal else model_kwargs["encoder_outputs"][0][rows])
        if (mask := model_kwargs.get("attention_mask")) is not None:
            prompts = [row[keep.bool()] for row, keep in zip(prompts, mask[rows], strict=True)]
        stop_conditions = self._get_stop_conditions(language_model.end_tokens, config.stop)
        # `generate` has replaced an encoder's input by its hidden states.
        token_lists = [p.tolist() for p in prompts] if is_causal else call.get_prompts()
        batch = []
        for index, formula in enumerate(self._parse_formulas(len(prompts))):
            tokens = token_lists[index] if token_lists else []
            is_continued = config.include_prompt or self.vocabulary.is_continued(tokens)
            batch.append(
                encode_request(
                    language_model,
                    Request(self.vocabulary.decode(tokens), formula, config, index=index),
                    tokens if is_causal else prompts[index],
                    stop_conditions,
                    continues_prompt=is_causal and is_continued,
                )
            )
        return batch


def _get_min_length(processor: LogitsProcessor) -> int:
    """Return the length, prompt included, below which `processor` bans the end tokens."""
    if isinstance(processor, transformers.MinLengthLogitsProcessor):
        return processor.min_length
    if isinstance(processor, transformers.MinNewTokensLengthLogitsProcessor):
        return processor.prompt_length_to_skip + processor.min_new_tokens
    return 0


def _resolve_special_tokens(call: GenerateCall) -> GenerationConfig:
    """Return the call's config with the token ids of the caller's criteria and processors."""
    generation_config = copy.copy(call.generation_config)
    generation_config.eos_token_id = call.eos_token_ids
    for processor in call.logits_processor:
        if isinstance(processor, transformers.ForcedBOSTokenLogitsProcessor):
            generation_config.forced_bos_token_id = processor.bos_token_id
    return generation_config


def _run_search(
    call: GenerateCall,
    language_model: LanguageModel,
    batch: list[EncodedRequest],
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
) -> list[Result]:
    built_in_types: tuple[type, ...] = _BUILT_IN_PROCESSORS
    if language_model.forced_start:
        built_in_types += (transformers.ForcedBOSTokenLogitsProcessor,)
        start_ids = input_ids.new_tensor(language_model.forced_start)
        input_ids = torch.cat([input_ids, start_ids.expand(len(input_ids), -1)], 1)
    processors = [
        processor
        for processor in logits_processor
        if processor in call.logits_processor or not isinstance(processor, built_in_types)
    ]
    if processors and batch[0].request.config.temperature is not None:
        raise InputError(
            f"NeuroLogicSearch with temperature does not support {type(processors[0]).__name__}; "
            "remove one of them, or use NeuroLogicLogitsProcessor"
        )

    def search_part(part: Sequence[EncodedRequest]) -> list[Result]:
        def adjust_log_probs(sequences: Sequences, log_probs: Tensor) -> None:
            sequences = [(part[index].request.index, tokens) for index, tokens in sequences]
            _apply_processors(processors, input_ids, call.rows_per_prompt, sequences, log_probs)

        return search_with_reasoning(
            language_model,
            part,
            adjust_log_probs if processors else None,
            early_stopping=bool(call.generation_config.early_stopping),
        )

    lengths = [len(encoded.prompt) for encoded in batch]
    return list(language_model.map_batches(search_part, batch, lengths, len(batch)))


def _apply_processors(
    processors: Sequence[LogitsProcessor],
    input_ids: Tensor,
    rows_per_prompt: int,
    sequences: Sequences,
    log_probs: Tensor,
) -> None:
    """Update `log_probs` in place. `sequences` has each active prompt's index and new tokens.

    Processors expect exactly `rows_per_prompt` rows for each prompt, all of one length. A beam may
    have more, and reasoning makes lengths differ, so they run on chunks, padded with copies.
    """
    prompt_indices = np.concatenate([[index] * len(token_ids) for index, token_ids in sequences])
    beam_indices = np.concatenate([np.arange(len(token_ids)) for _, token_ids in sequences])
    new_ids = [row for _, token_ids in sequences for row in token_ids]
    chunk_keys = np.column_stack([beam_indices // rows_per_prompt, list(map(len, new_ids))])
    for key in np.unique(chunk_keys, axis=0):
        selected = (chunk_keys == key).all(1).nonzero()[0]
        targets = (
            prompt_indices[selected] * rows_per_prompt + beam_indices[selected] % rows_per_prompt
        )
        rows, slots = input_ids.new_tensor(np.stack([selected, targets]))
        sources = np.full(len(input_ids), selected[0])
        sources[targets] = selected
        chunk_ids = input_ids.new_tensor(np.stack([new_ids[source] for source in sources]))
        full_ids = torch.cat([input_ids, chunk_ids], 1)
        scores = log_probs[input_ids.new_tensor(sources)]
        for processor in processors:
            scores = processor(full_ids, scores)
        log_probs[rows] = scores[slots]


def _build_output(
    call: GenerateCall,
    language_model: LanguageModel,
    results: list[Result],
    prompt_ids: Tensor,
    num: int,
) -> Tensor | GenerateBeamDecoderOnlyOutput | GenerateBeamEncoderDecoderOutput:
    """Return what `generate` returns, after sending the new tokens to the call's streamer."""
    for index, result in enumerate(results):
        if result.error:
            raise UnsatisfiableError(f"{result.error} (row {index})")
        if (text_count := 1 + len(result.alternatives)) < num:
            raise InputError(
                f"found only {text_count} different texts for row {index}; "
                "lower num_return_sequences"
            )
    all_results = [result for best in results for result in (best, *best.alternatives)]
    pad_token_id = call.generation_config.pad_token_id
    new_ids = torch.nn.utils.rnn.pad_sequence(
        [prompt_ids.new_tensor(result.tokens) for result in all_results],
        batch_first=True,
        padding_value=language_model.end_tokens[0] if pad_token_id is None else pad_token_id,
    )
    if call.streamer is not None:
        for step_ids in new_ids.cpu().T:
            call.streamer.put(step_ids)
    sequences = torch.cat([prompt_ids.repeat_interleave(num, 0), new_ids], 1)
    if not call.generation_config.return_dict_in_generate:
        return sequences
    scores = torch.tensor([result.score for result in all_results], device=prompt_ids.device)
    if language_model.is_encoder_decoder:
        return GenerateBeamEncoderDecoderOutput(sequences=sequences, sequences_scores=scores)
    return GenerateBeamDecoderOnlyOutput(sequences=sequences, sequences_scores=scores)
