"""A logits processor for vLLM, which loads it by class name."""

import difflib
import threading
from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.integrations.call_stack import find_caller_locals
from neurologic_ltl.integrations.request_pool import ConstraintRequest, RequestPool, ScoreRow
from neurologic_ltl.integrations.row_batch import DEFAULT_NGRAM_SIZE
from neurologic_ltl.integrations.server.config import parse_limited_constraint
from neurologic_ltl.logic.formula import Formula, UnsatisfiableError
from neurologic_ltl.modeling import SearchVocabulary
from steertext_shared.errors import InputError
from steertext_shared.io.records import Record

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import ModelConfig, VllmConfig

_CONSTRAINT_KEYS = ("constraint", "banned", "allowed")
_SETTING_KEYS = ("inflect", "case_sensitive", "pace", "steering", "no_repeat_ngram_size")
_REFUSED_PARAMETERS = {
    "stop": "can end a text before it satisfies the constraint",
    "repetition_detection": "can end a text before it satisfies the constraint",
    "ignore_eos": "continues a text after it has ended",
    "include_stop_str_in_output": "adds the end token to the text",
    "min_tokens": "can mask the only valid token; write words() >= N",
    "bad_words": "can mask the only valid token; pass them as banned",
    "logit_bias": "can suppress the only valid token",
    "allowed_token_ids": "can mask the only valid token; pass words as allowed",
    "structured_outputs": "can mask the only valid token",
    "thinking_token_budget": "forces tokens after the constraint is applied",
    "trace_decode_token_ids": "forces tokens after the constraint is applied",
}
_MAX_LIST_CHARACTERS = 100_000
_EXACT_REJECTION_METHODS = ("standard", "block")

_logger = init_logger(f"vllm.{__name__}")  # only a child of `vllm` has its handler
_admission_lock = threading.Lock()
"""vLLM validates requests in a thread pool, and the compiler's caches are not thread-safe."""


class VllmLogitsProcessor(LogitsProcessor):
    """Enforces a request's `extra_args["constraint"]`, and ignores other requests."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        _validate_engine(vllm_config)
        self._states = req_states
        self._max_model_len = vllm_config.model_config.max_model_len
        self._pool = RequestPool(_get_admission_pool(vllm_config.model_config).vocabulary)
        self._end_tokens: dict[int, int] = {}
        """By slot, for each constrained request."""
        self._failed_slots: set[int] = set()

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raise `ValueError` unless the request's text will satisfy its constraint."""
        if not _is_constrained(sampling_params):
            for key in sampling_params.extra_args or ():
                if difflib.get_close_matches(str(key).lower(), ["constraint"], cutoff=0.85):
                    raise InputError(f'"{key}" would be ignored; name it "constraint"')
            return
        formula, config = _parse_params(sampling_params)
        # vLLM passes neither the model nor the prompt, which decide whether a plan fits.
        if arguments := find_caller_locals("InputProcessor.process_inputs"):
            try:
                with _admission_lock:
                    _check_admission(formula, config, sampling_params, arguments)
            except UnsatisfiableError as error:
                raise InputError(str(error).replace("max_new_tokens", "max_tokens")) from None

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._pool.remove_request(req_idx)
        self._failed_slots.discard(req_idx)
        self._end_tokens.pop(req_idx, None)
        if not _is_constrained(sampling_params):
            return False
        end_tokens = _list_end_tokens(sampling_params.eos_token_id, sampling_params)
        self._end_tokens[req_idx] = next(iter(end_tokens or sampling_params.all_stop_token_ids), 0)
        free_count = self._max_model_len - int(self._states.prompt_len.np[req_idx])
        try:
            formula, config = _parse_params(sampling_params)
            budget = min(sampling_params.max_tokens or free_count, free_count)
            self._pool.add_request(req_idx, ConstraintRequest(formula, config, budget, end_tokens))
        except Exception as error:  # a frontend may have skipped `validate_params`
            self._fail_request(req_idx, error)
        return True

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        if self._end_tokens.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        rows = self._read_rows(ctx)

        def read_tokens(slot: int) -> list[int]:
            length = self._states.prompt_len.np[slot] + rows[slot][0].output_length
            return self._states.all_token_ids.gpu[slot, :length].tolist()

        live_rows = {slot: rows[slot] for slot in rows if slot not in self._failed_slots}
        for slot, error in self._pool.constrain_scores(logits, live_rows, read_tokens).items():
            self._fail_request(slot, error)
        for slot in self._failed_slots & rows.keys():
            for row in rows[slot]:
                logits[row.row_index] = -torch.inf
                logits[row.row_index, self._end_tokens[slot]] = 0
        return logits

    def _read_rows(self, ctx: LogitsContext) -> dict[int, list[ScoreRow]]:
        """Return the rows of each constrained slot, with one transfer from the device."""
        columns = ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.pos, ctx.input_ids
        values = torch.column_stack([column.long() for column in columns]).tolist()
        rows = defaultdict(list)
        for index, (slot, draft_count, position, token) in enumerate(values):
            # vLLM discards what it samples after any chunk of a prefill but the last.
            is_discarded = position + 1 - draft_count < self._states.prefill_len.np[slot]
            if slot in self._end_tokens and not is_discarded:
                output_length = position + 1 - int(self._states.prompt_len.np[slot])
                rows[slot].append(ScoreRow(index, output_length, token))
        return dict(rows)

    def _fail_request(self, slot: int, error: Exception) -> None:
        """A processor cannot return an error for one request, so that request gets an end token."""
        _logger.error("Ending a request whose constraint cannot be enforced: %r", error)
        self._failed_slots.add(slot)


def _validate_engine(vllm_config: VllmConfig) -> None:
    speculative_config = vllm_config.speculative_config
    method = speculative_config.rejection_sample_method if speculative_config else "standard"
    if method not in _EXACT_REJECTION_METHODS:
        raise InputError(
            f"rejection_sample_method={method!r} accepts draft tokens that the constraint masks; "
            f"use one of {_EXACT_REJECTION_METHODS}"
        )
    if vllm_config.model_config.is_diffusion:
        raise InputError("VllmLogitsProcessor needs an autoregressive model, not a diffusion model")
    for processor in (vllm_config.model_config.logits_processors or ())[:-1]:
        if VllmLogitsProcessor.__name__ in str(processor):
            raise InputError(
                "a later processor can override the constraint; "
                "put VllmLogitsProcessor last in logits_processors, and only once"
            )


def _get_admission_pool(model_config: ModelConfig) -> RequestPool:
    tokenizer = cached_tokenizer_from_config(model_config)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            "VllmLogitsProcessor needs a transformers tokenizer; "
            "set tokenizer_mode=hf, and remove skip_tokenizer_init"
        )
    return _create_pool(tokenizer, model_config.get_vocab_size())


@lru_cache(4)
def _create_pool(tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> RequestPool:
    return RequestPool(SearchVocabulary(tokenizer, vocabulary_size))


def _is_constrained(params: SamplingParams) -> bool:
    return any((params.extra_args or {}).get(key) is not None for key in _CONSTRAINT_KEYS)


def _list_end_tokens(eos_token_id: int | None, params: SamplingParams) -> tuple[int, ...]:
    """Return the tokens at which vLLM's scheduler ends a request."""
    tokens = [eos_token_id, *sorted(params.stop_token_ids_set)]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _parse_params(params: SamplingParams) -> tuple[Formula, SearchConfig]:
    for name, reason in _REFUSED_PARAMETERS.items():
        if (value := getattr(params, name)) or (name == "thinking_token_budget" and value == 0):
            raise InputError(f"remove {name} from a request that has a constraint: it {reason}")
    arguments = params.extra_args
    scalars = {key: arguments[key] for key in _SETTING_KEYS if key in arguments}
    settings = Record(0, None, "plain", scalars, "text").parse_settings(SearchConfig)
    lists = Record(0, None, "plain", arguments, "text")
    settings |= {
        key: lists.get_strings(key)
        for key in ("banned", "allowed")
        if arguments.get(key) is not None
    }
    settings.setdefault("no_repeat_ngram_size", DEFAULT_NGRAM_SIZE)
    config = SearchConfig(**settings)
    if (length := sum(map(len, config.banned + (config.allowed or ())))) > _MAX_LIST_CHARACTERS:
        raise InputError(
            f"banned and allowed may have {_MAX_LIST_CHARACTERS} characters in all, not {length}"
        )
    return parse_limited_constraint(arguments.get("constraint")), config


def _check_admission(
    formula: Formula, config: SearchConfig, params: SamplingParams, arguments: dict[str, Any]
) -> None:
    """`arguments` are those of `InputProcessor.process_inputs`."""
    model_config = arguments["self"].model_config
    pool = _get_admission_pool(model_config)
    if arguments["resumable"]:
        raise InputError("a constraint cannot apply to streaming input; send the whole prompt")
    if text_tokens := params.stop_token_ids_set & pool.vocabulary.pieces.keys():
        raise InputError(
            f"remove {sorted(text_tokens)} from stop_token_ids: with a constraint, "
            "it may have only special tokens, because vLLM adds others to the text"
        )
    inputs = arguments["prompt"] if isinstance(arguments["prompt"], dict) else {}
    prompt = inputs.get("decoder_prompt", inputs).get("prompt_token_ids")
    if prompt is None:
        raise InputError("a constraint needs the prompt's tokens; pass it as prompt_token_ids")
    free_count = model_config.max_model_len - len(prompt)
    budget = params.max_tokens or free_count
    if not 0 < budget <= free_count:
        raise InputError(
            f"max_tokens={params.max_tokens} does not fit: the prompt has {len(prompt)} tokens and "
            f"max_model_len is {model_config.max_model_len}; lower max_tokens or shorten the prompt"
        )
    end_tokens = _list_end_tokens(arguments["self"].renderer.get_eos_token_id(), params)
    if not end_tokens:
        raise InputError(
            "this model has no end token, which a constraint needs; set stop_token_ids"
        )
    pool.check_request(ConstraintRequest(formula, config, budget, end_tokens), prompt)
