"""Translates examples into a third language, with any translation model."""

from collections.abc import Iterator, Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from promptgating.config import get_translation_limit
from promptgating.modeling.backbone import get_start_tokens
from steertext_shared.decoding.beam_search import Beam, BeamSettings, select_next_tokens
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.search import run_search
from steertext_shared.errors import InputError
from steertext_shared.models.encoder import tokenize_within_limit


def translate_texts(
    model: LanguageModel,
    texts: Sequence[str],
    *,
    prefix: str = "",
    language: str | None = None,
    source_language: str | None = None,
    batch_size: int | None = None,
) -> Iterator[str]:
    """Translate greedily. `language` is a multilingual model's token for the target language.

    `source_language` is the language of `texts`, which becomes the tokenizer's `src_lang`.
    A translation that does not end within the limit is empty.
    """
    tokenizer = model.tokenizer
    if not model.is_encoder_decoder:
        name = model.module.name_or_path
        raise InputError(f"{name} is not a translation model; give an encoder-decoder")
    _set_source_language(tokenizer, source_language)
    start_ids = _get_start_ids(model, language)
    inputs = tokenize_within_limit(model.module, tokenizer, [prefix + text for text in texts])
    token_budget = (model.context_window or 1 << 20) - 4

    def translate_batch(batch: Sequence[list[int]]) -> list[str]:
        limits = (min(get_translation_limit(len(input_ids)), token_budget) for input_ids in batch)
        beams = [
            Beam(BeamSettings(beam_size=1, max_new_tokens=limit, end_tokens=model.end_tokens))
            for limit in limits
        ]
        run_search(model.prefill(batch, start_ids), partial(select_next_tokens, beams))
        return [
            tokenizer.decode(best.tokens, skip_special_tokens=True).strip()
            if best.reason == "end"
            else ""
            for best in (beam.get_results()[0] for beam in beams)
        ]

    batch_size = batch_size or model.get_default_batch_size(1)
    return model.map_batches(translate_batch, inputs, list(map(len, inputs)), batch_size)


def _set_source_language(tokenizer: PreTrainedTokenizerBase, language: str | None) -> None:
    name = tokenizer.name_or_path
    if not hasattr(tokenizer, "src_lang"):
        if language:
            raise InputError(f"{name} takes no source language; remove --via-source-language")
        return
    advice = f"set --via-source-language to the code of the texts, such as {tokenizer.src_lang}"
    if not language:
        raise InputError(f"{name} is multilingual; {advice}")
    try:
        tokenizer.src_lang = language
    except KeyError:  # M2M100 raises; mBART and NLLB substitute the unknown token
        is_known = False
    else:
        is_known = tokenizer.unk_token_id not in tokenizer("").input_ids
    if not is_known:
        raise InputError(f"{name} has no source language {language!r}; {advice}")


def _get_start_ids(language_model: LanguageModel, language: str | None) -> list[int]:
    """The decoder prefix that selects `language`. Empty selects the model's own prefix."""
    model = language_model.module
    tokenizer = language_model.tokenizer
    decoder_start_id = model.generation_config.decoder_start_token_id
    if not language:
        default_ids = {decoder_start_id, *language_model.forced_start}
        delimiter_ids = {None, tokenizer.bos_token_id, tokenizer.eos_token_id}
        if hasattr(tokenizer, "src_lang") and default_ids <= delimiter_ids:
            raise InputError(
                f"{model.name_or_path} has no default target language; set --via-language"
            )
        return []
    language_id = tokenizer.convert_tokens_to_ids(language)
    if language_id in (None, tokenizer.unk_token_id):
        raise InputError(f"{model.name_or_path} has no language token {language!r}")
    if model.config.model_type == "mbart":
        return tokenizer.convert_tokens_to_ids(get_start_tokens(model, tokenizer, language))
    return [decoder_start_id, language_id]
