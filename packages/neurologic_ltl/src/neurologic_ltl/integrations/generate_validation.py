"""Allow lists of the `generate` arguments that `NeuroLogicSearch` handles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import transformers
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel

from neurologic_ltl.integrations.generate_call import GenerateCall
from neurologic_ltl.integrations.logits_processor import (
    SAMPLING_PROCESSORS,
    NeuroLogicLogitsProcessor,
)
from steertext_shared.errors import InputError
from steertext_shared.hardware.torch_internals import get_forward_pre_hooks
from steertext_shared.models.transformers_internals import get_default_generation_settings

_SEARCH_SETTINGS = """
    max_length max_new_tokens min_length min_new_tokens num_beams num_return_sequences
    length_penalty no_repeat_ngram_size early_stopping return_dict_in_generate pad_token_id
    bos_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id
""".split()
_PROCESSOR_SETTINGS = """
    repetition_penalty encoder_repetition_penalty encoder_no_repeat_ngram_size bad_words_ids
    sequence_bias suppress_tokens begin_suppress_tokens exponential_decay_length_penalty
    remove_invalid_values renormalize_logits watermarking_config
""".split()
# `generate` reads these only if do_sample is true, which is refused.
_SAMPLING_SETTINGS = """
    temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff
""".split()
# Checkpoints set these, and they do not affect the result.
_NEUTRAL_SETTINGS = ["use_cache", "transformers_version"]
_SETTINGS = {*_SEARCH_SETTINGS, *_PROCESSOR_SETTINGS, *_SAMPLING_SETTINGS, *_NEUTRAL_SETTINGS}

_CALLER_INPUTS = {"input_ids", "attention_mask", "encoder_outputs"}
_DERIVED_INPUTS = {"cache", "position_ids", "logits_to_keep", "use_cache"}

# Each is a function of input_ids and scores, with no state between steps.
_STATELESS_PROCESSORS = {
    *SAMPLING_PROCESSORS,
    LogitsProcessor,
    transformers.EncoderNoRepeatNGramLogitsProcessor,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.WatermarkLogitsProcessor,
}


def validate_generate_call(
    call: GenerateCall,
    model: PreTrainedModel,
    processors: Sequence[LogitsProcessor],
    model_kwargs: Mapping[str, Any],
) -> None:
    """Raise `InputError` unless the search handles every input, setting and processor."""
    if call.generation_config.do_sample:
        raise InputError(
            "NeuroLogicSearch does not sample; pass do_sample=False, "
            "or use NeuroLogicLogitsProcessor"
        )
    if names := call.early_stopping_names:
        raise InputError(
            f"NeuroLogicSearch does not support {names[0]}; remove it, "
            "and end texts with max_new_tokens or NeuroLogicSearch(stop=...)"
        )
    if name := next(_find_unsupported_inputs(call, model, model_kwargs), None):
        raise InputError(
            f"NeuroLogicSearch does not support {name}; remove it, or use NeuroLogicLogitsProcessor"
        )
    if name := next(_find_unsupported_settings(call, model, processors), None):
        raise InputError(f"NeuroLogicSearch does not support {name}; remove it")


def _find_unsupported_inputs(
    call: GenerateCall, model: PreTrainedModel, model_kwargs: Mapping[str, Any]
) -> Iterator[str]:
    # PEFT inserts virtual tokens by replacing this method for the duration of `generate`.
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if owner is not model:
        yield "PEFT prompt or prefix tuning, or a replaced prepare_inputs_for_generation"
    # PEFT binds per-row arguments to forward hooks, which assume a fixed row order.
    for module in model.modules():
        for hook in get_forward_pre_hooks(module):
            yield from {"adapter_names", "alora_offsets"} & getattr(hook, "keywords", {}).keys()
    if model.main_input_name != "input_ids":
        yield model.main_input_name
    for name, value in call.kwargs.items():
        is_setting = hasattr(call.generation_config, name)
        if not is_setting and name not in _CALLER_INPUTS and value is not False:
            yield name
    for name, value in model_kwargs.items():
        is_empty = value is None or (isinstance(value, dict) and not value)
        if not is_empty and name not in _CALLER_INPUTS | _DERIVED_INPUTS:
            yield name


def _find_unsupported_settings(
    call: GenerateCall, model: PreTrainedModel, processors: Sequence[LogitsProcessor]
) -> Iterator[str]:
    config = call.generation_config
    if call.assistant_model is not None:
        yield "assistant_model"
    if config.early_stopping == "never":
        yield "early_stopping='never'"
    if isinstance(config.decoder_start_token_id, list):
        yield "a list as decoder_start_token_id"
    # `generate` does not read the custom keys of a checkpoint's generation_config.json either.
    standard_settings = vars(GenerationConfig())
    defaults = vars(model.generation_config) | standard_settings
    defaults |= get_default_generation_settings()
    defaults["cache_implementation"] = model.generation_config.cache_implementation
    for name, value in vars(config).items():
        is_unset = name.startswith("_") or value is None or value is False
        if not is_unset and name not in _SETTINGS and value != defaults.get(name):
            yield f"{name}={value!r}"
    for processor in processors:
        if isinstance(processor, NeuroLogicLogitsProcessor) or any(
            base.__module__.startswith("transformers.") and base not in _STATELESS_PROCESSORS
            for base in type(processor).__mro__
        ):
            yield type(processor).__name__
