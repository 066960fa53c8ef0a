"""The input formats of stock encoder-decoders. Each family names languages in its own way."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, ClassVar

from tokenizers import decoders

from steertext_shared.errors import InputError
from xnlg.text import locales
from xnlg.text.codec import Codec
from xnlg.text.languages import Direction
from xnlg.text.respelling import Respellings, find_respellings, transliterate_characters

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_DECODER = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
_MASK_TOKENS = ("<mask>", "▁<extra_id_0>", "<extra_id_0>")
_FREQUENT_ID_LIMIT = 1000  # SentencePiece sorts its tokens by frequency
_TASK_NOUNS = {"questions": "question", "headlines": "headline"}


class StockCodec(Codec):
    """A SentencePiece vocabulary. A character that it lacks is transliterated to ASCII."""

    language_pattern: ClassVar[str]
    """Matches a language token, with its language code in the group `code`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        model_config: PreTrainedConfig,
    ) -> None:
        super().__init__(tokenizer, config)
        self.model_config = model_config
        self.vocab_size = model_config.vocab_size
        self.eos_id = tokenizer.eos_token_id
        token_ids = self.ids_by_token
        self.mask_id = next((token_ids[t] for t in _MASK_TOKENS if t in token_ids), self.unk_id)
        matches = map(re.compile(self.language_pattern).fullmatch, token_ids)
        self.language_tokens = list(filter(None, matches))
        text_ids = {index for token, index in token_ids.items() if "<extra_id_" not in token}
        text_ids -= {*tokenizer.all_special_ids, *(token_ids[m[0]] for m in self.language_tokens)}
        self._special_ids = set(range(self.vocab_size)) - text_ids
        self.suppressed_ids = sorted(self._special_ids - {self.eos_id})
        self._is_unknown = cache(
            lambda character: self.unk_id in self._tokenize_texts([character])[0]
        )
        self._encode_prompt = cache(lambda prompt: self.encode([prompt], "en")[0])
        self._find_language_id = cache(self._search_language_id)
        self.separator_ids = self._encode_prompt("answer:")

    @cached_property
    def ids_by_token(self) -> dict[str, int]:
        return _get_token_ids(self.tokenizer)

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(texts, **options).input_ids if texts else []

    def _find_unknown_characters(self, text: str) -> set[str]:
        return set(filter(self._is_unknown, set(text)))

    def encode(self, texts: Sequence[str], language: str) -> list[list[int]]:
        texts = [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]
        unknown_characters = self._find_unknown_characters("".join(texts))
        rows = self._tokenize_texts(
            [transliterate_characters(t, unknown_characters) for t in texts]
        )
        return [[part for token in row for part in self._split_special(token)] for row in rows]

    def _split_special(self, token_id: int) -> list[int]:
        """A Unigram model matches a literal `</s>` or `fr_XX`. Encode it by character instead."""
        if token_id == self.unk_id or token_id not in self._special_ids:
            return [token_id]
        token = self.tokenizer.convert_ids_to_tokens(token_id)
        return [self.ids_by_token.get(character, self.unk_id) for character in token]

    def find_respellings(self, text: str) -> Respellings:
        def is_frequent(word: str) -> bool:
            return self.ids_by_token.get(f"▁{word}", _FREQUENT_ID_LIMIT) < _FREQUENT_ID_LIMIT

        text = unicodedata.normalize("NFC", text)
        return find_respellings(text, self._find_unknown_characters(text), is_frequent)

    def join_tokens(self, token_ids: Sequence[int]) -> str:
        text_ids = [token for token in token_ids if token not in self._special_ids]
        return _DECODER.decode(self.tokenizer.convert_ids_to_tokens(text_ids)).strip()

    def serialize_vocabulary(self) -> str:
        return repr((type(self).__name__, sorted(self.ids_by_token.items())))

    def check_direction(self, direction: Direction) -> None:
        """A model that `init` has not seen has no `languages`, and accepts all it can name."""
        if self.config.languages:
            super().check_direction(direction)
        self.frame_source([], direction, self.config.task)
        self.get_decoder_prefix(direction.target)

    def _search_language_id(self, language: str) -> int:
        """Of several tokens for `language`, return that of its most common script."""
        code = locales.normalize_code(language)
        matches = [m for m in self.language_tokens if locales.normalize_code(m["code"]) == code]
        if not matches:
            raise InputError(
                f"the model has no token for the language {language!r}; its tokens are "
                + ", ".join(sorted(match[0] for match in self.language_tokens))
            )
        script = locales.get_script(code)
        return self.ids_by_token[min(matches, key=lambda match: script not in match[0])[0]]

    def _prepend_task(self, token_ids: list[int], task: str) -> list[int]:
        """The task's name distinguishes it from the translation and denoising of replay."""
        noun = _TASK_NOUNS.get(task)
        return [*self._encode_prompt(f"{noun}:"), *token_ids] if noun else token_ids


class T5Codec(StockCodec):
    """An English prompt names the task and the languages. MADLAD translates after `<2fr>`."""

    language_pattern = r"<2(?P<code>[a-z]{2,3})>"

    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        source, target = map(locales.get_english_name, direction)
        if task in _TASK_NOUNS:
            prompt_ids = self._encode_prompt(f"Write a {_TASK_NOUNS[task]} in {target}:")
        elif source == target:
            prompt_ids = self._encode_prompt(f"denoise {target}:")
        elif self.language_tokens:
            prompt_ids = [self.ids_by_token["▁"], self._find_language_id(direction.target)]
        else:
            prompt_ids = self._encode_prompt(f"translate {source} to {target}:")
        return [*prompt_ids, *token_ids, self.eos_id]

    def get_decoder_prefix(self, language: str) -> list[int]:
        return [self.model_config.decoder_start_token_id]

    def check_direction(self, direction: Direction) -> None:
        super().check_direction(direction)
        for language in direction:
            name = locales.get_native_name(language)
            if 2 * sum(map(self._is_unknown, name)) > len(name):
                raise InputError(
                    f"the model's vocabulary lacks the script of {language} ({name}); "
                    "use a multilingual model, such as mT5 or NLLB"
                )
        # FLAN-T5, which has gated activations, inherits this list but has learned more directions.
        tasks = getattr(self.model_config, "task_specific_params", None) or {}
        pairs = ["-".join(pair) for pair in re.findall(r"translation_(\w+)_to_(\w+)", str(tasks))]
        is_original = pairs and not self.config.languages and not self.model_config.is_gated_act
        if is_original and str(direction) not in pairs:
            raise InputError(f"the model translates {', '.join(pairs)}, not {direction}")


class M2M100Codec(StockCodec):
    """The source starts with its language's token, and the output with EOS and its own."""

    language_pattern = r"__(?P<code>[a-z]{2,3})__"

    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        language_id = self._find_language_id(direction.source)
        return [language_id, *self._prepend_task(token_ids, task), self.eos_id]

    def get_decoder_prefix(self, language: str) -> list[int]:
        return [self.eos_id, self._find_language_id(language)]


class NllbCodec(M2M100Codec):
    language_pattern = r"(?P<code>[a-z]{3})_[A-Z][a-z]{3}"


class MBart50Codec(M2M100Codec):
    language_pattern = r"(?P<code>[a-z]{2})_[A-Z]{2}"


class MBartCodec(MBart50Codec):
    """The source ends with its language's token, and the output starts with its own."""

    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        language_id, *source_ids = super().frame_source(token_ids, direction, task)
        return [*source_ids, language_id]

    def get_decoder_prefix(self, language: str) -> list[int]:
        return [self._find_language_id(language)]


class MarianCodec(StockCodec):
    """For translation only. With several output languages, a token such as `>>fra<<` is first."""

    language_pattern = r">>(?P<code>[a-z]{2,3})(_\w+)?<<"

    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        prefix = [self._find_language_id(direction.target)] if self.language_tokens else []
        return [*prefix, *token_ids, self.eos_id]

    def get_decoder_prefix(self, language: str) -> list[int]:
        return [self.model_config.decoder_start_token_id]

    def check_direction(self, direction: Direction) -> None:
        super().check_direction(direction)
        pair = Direction(self.tokenizer.source_lang or "", self.tokenizer.target_lang or "")
        checked_codes = pair[:1] if self.language_tokens else pair
        for expected, code in zip(checked_codes, direction, strict=False):
            # The code of a language group, such as roa or mul, has no native name.
            is_language = locales.get_native_name(expected)
            if is_language and locales.normalize_code(expected) != locales.normalize_code(code):
                raise InputError(f"the model translates {pair}, not {direction}")


# For each model type, its codecs, each with a token that identifies its vocabulary.
CODEC_CLASSES: dict[str, dict[str, type[StockCodec]]] = {
    "t5": {"▁": T5Codec},
    "mt5": {"▁": T5Codec},
    "umt5": {"▁": T5Codec},
    "mbart": {"af_ZA": MBart50Codec, "en_XX": MBartCodec},
    "m2m_100": {"eng_Latn": NllbCodec, "__en__": M2M100Codec},
    "marian": {"▁": MarianCodec},
}


def create_stock_codec(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, model_config: PreTrainedConfig
) -> StockCodec:
    codec_classes = CODEC_CLASSES[model_config.model_type]
    token_ids = _get_token_ids(tokenizer)
    if getattr(tokenizer, "separate_vocabs", False):
        raise InputError("the model has separate source and target vocabularies; give another")
    for token, codec_class in codec_classes.items():
        if token in token_ids:
            return codec_class(tokenizer, config, model_config)
    raise InputError(
        f"the tokenizer of this {model_config.model_type} model has no token "
        f"{' or '.join(codec_classes)}; give a model with its family's SentencePiece vocabulary"
    )


def _get_token_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """M2M100's tokenizer keeps its language tokens in a separate table."""
    return tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
