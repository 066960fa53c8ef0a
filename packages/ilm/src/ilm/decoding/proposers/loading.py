"""Choosing the proposer for a model, from its record, its configuration and its tokenizer."""

from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForMaskedLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from ilm.decoding.proposers.base import Proposer
from ilm.decoding.proposers.denoising import BartProposer, SentinelProposer, find_sentinel_ids
from ilm.decoding.proposers.masked import MaskedProposer
from ilm.decoding.proposers.prompted import (
    FimProposer,
    InstructionProposer,
    find_fim_ids,
    render_instruction,
)
from ilm.decoding.proposers.trained import TrainedProposer
from ilm.modeling.serialization import find_record, load_model
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.models.encoder import Encoder
from steertext_shared.models.loading import (
    load_config,
    load_pretrained,
    load_tokenizer,
    load_with_auto_class,
)

type _GeneratingProposer = BartProposer | SentinelProposer | FimProposer | InstructionProposer


def load_proposer(name: str, device_config: DeviceConfig) -> Proposer:
    """An unsupported model is refused before its weights are downloaded."""
    dtype = device_config.dtype
    if record := find_record(name):
        model = LanguageModel.from_owned_model(*load_model(name, dtype), device_config)
        return TrainedProposer(model, record)
    config = load_config(name)
    tokenizer = load_tokenizer(name)
    if not tokenizer.is_fast:
        raise InputError(f"{name!r} has no fast tokenizer; add its tokenizer.json")
    if _is_masked_model(config, tokenizer):
        module, tokenizer = load_with_auto_class(
            AutoModelForMaskedLM, "masked language model", name, dtype, config
        )
        tokenizer.clean_up_tokenization_spaces = False  # with ModernBERT's value, decoding warns
        return MaskedProposer(Encoder(module, tokenizer, device_config))
    if (proposer_class := _select_proposer_class(config, tokenizer)) is None:
        raise InputError(
            f"{name!r} cannot fill blanks without training; give a masked language model, BART, "
            "T5, a model with fill-in-the-middle tokens or a chat template, or run ilm train on it"
        )
    module, tokenizer = load_pretrained(name, dtype, config)
    return proposer_class(LanguageModel.from_owned_model(module, tokenizer, device_config))


def _is_masked_model(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    has_mask = tokenizer.mask_token_id is not None
    return has_mask and not is_decoder and type(config) in MODEL_FOR_MASKED_LM_MAPPING


def _select_proposer_class(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> type[_GeneratingProposer] | None:
    if config.is_encoder_decoder:
        if len(find_sentinel_ids(tokenizer)) > 1:
            return SentinelProposer
        is_bart = config.model_type == "bart" and tokenizer.mask_token_id is not None
        return BartProposer if is_bart else None
    if tokenizer.eos_token is None:
        return None
    # Some base models have a chat template. Only a tuned one ends a message with its end token.
    is_tuned = tokenizer.chat_template and tokenizer.eos_token in render_instruction(tokenizer)
    if find_fim_ids(tokenizer) and not is_tuned:
        return FimProposer
    return InstructionProposer if tokenizer.chat_template else None
