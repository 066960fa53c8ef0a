"""The language codes of translation models: Marian, mBART, mBART-50, M2M100 and NLLB."""

import logging
import re
from difflib import get_close_matches
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from neurologic_ltl.config import SearchConfig
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_LISTED_CODES = 5

logger = logging.getLogger("steertext")


def select_target_language(language_model: LanguageModel, config: SearchConfig) -> LanguageModel:
    """Return a model whose decoder starts with the code of `config.target_language`."""
    tokenizer = language_model.tokenizer
    if not _is_multilingual(tokenizer):
        return language_model
    if config.target_language is None:
        if not {*language_model.decoder_prefix} & {*_get_code_tokens(tokenizer).values()}:
            logger.warning("this model has language codes; set source_language and target_language")
        return language_model
    token = _get_code_token(tokenizer, "target_language", config.target_language)
    if type(tokenizer).__name__ == "MBartTokenizer":  # the code is mBART-25's start token
        return language_model.replace_decoder_prefix([token])
    return language_model.replace_decoder_prefix([language_model.decoder_prefix[0], token])


def add_language_codes(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], config: SearchConfig
) -> list[int]:
    """Return `prompt` with the code that the encoder needs. `tokenizer` is not modified."""
    source = config.source_language
    target = config.target_language
    if source is None and target is None:
        return prompt
    if hasattr(tokenizer, "spm_target"):
        return _add_marian_code(tokenizer, prompt, source, target)
    if not _is_multilingual(tokenizer):
        raise InputError(
            "this model has no language codes; remove source_language and target_language, and "
            'name the languages in a template such as "translate English to German: {text}"'
        )
    if source is None or target is None:
        raise InputError("this model needs both source_language and target_language")
    token = _get_code_token(tokenizer, "source_language", source)
    if tokenizer.prefix_tokens:
        return [token, *prompt[1:]]
    return [*prompt[:-1], token]


def _add_marian_code(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], source: str | None, target: str | None
) -> list[int]:
    """Only a model with several target languages has codes, and none is for the source."""
    if target is not None and tokenizer.supported_language_codes:
        return [_get_code_token(tokenizer, "target_language", target), *prompt]
    for name, code, expected in (
        ("source_language", source, tokenizer.source_lang),
        ("target_language", target, tokenizer.target_lang),
    ):
        if code not in (None, expected):
            raise InputError(f"this model has no code for {name} {code!r}; remove {name}")
    return prompt


def _is_multilingual(tokenizer: PreTrainedTokenizerBase) -> bool:
    return hasattr(tokenizer, "set_src_lang_special_tokens")


@lru_cache(4)
def _get_code_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    if hasattr(tokenizer, "spm_target"):
        codes = tokenizer.supported_language_codes
        return {code.strip("<>"): tokenizer.encoder[code] for code in codes}
    if hasattr(tokenizer, "lang_code_to_id"):
        return dict(tokenizer.lang_code_to_id)
    added_tokens = tokenizer.get_added_vocab().items()
    return {code: token for code, token in added_tokens if _NLLB_CODE.fullmatch(code)}


def _get_code_token(tokenizer: PreTrainedTokenizerBase, name: str, code: str) -> int:
    tokens = _get_code_tokens(tokenizer)
    if code in tokens:
        return tokens[code]
    similar_codes = [known for known in tokens if known.lower().startswith(code.lower()[:2])]
    similar_codes = get_close_matches(code, similar_codes or tokens, _LISTED_CODES, cutoff=0)
    raise InputError(
        f"{name} {code!r:.40} is not among this model's {len(tokens)} codes; "
        f"the most similar are {', '.join(similar_codes)}"
    )
