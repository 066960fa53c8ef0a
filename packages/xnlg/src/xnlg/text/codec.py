"""Converts between raw text and a model's token ids."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import regex
from tokenizers import Tokenizer

from xnlg.text.languages import Direction, get_language_id
from xnlg.text.respelling import Respellings
from xnlg.text.typesetting import detokenize_words, tokenize_like_xlm, typeset_text

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_CASED_WORD = regex.compile(r"[\p{LC}\p{M}\p{Nd}]+")


class Codec(ABC):
    """All that training and generation need to know about a model's input and output format."""

    vocab_size: int
    eos_id: int
    mask_id: int
    separator_ids: list[int]
    """Between a passage and its answer."""
    suppressed_ids: list[int]
    """The special tokens except EOS. They are never generated."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        """`config` has `languages`, `task` and `reading`."""
        self.tokenizer = tokenizer
        self.config = config
        self.unk_id = tokenizer.unk_token_id

    @cached_property
    def ids_by_token(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    @abstractmethod
    def encode(self, texts: Sequence[str], language: str) -> list[list[int]]:
        """Return each text's token ids, without special tokens."""

    @abstractmethod
    def join_tokens(self, token_ids: Sequence[int]) -> str:
        """Join the tokens other than special ones, with no language-specific processing."""

    @abstractmethod
    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        """Return the encoder's input. Denoising is the `task` "translation" in one language."""

    @abstractmethod
    def get_decoder_prefix(self, language: str) -> list[int]:
        """Return the decoder's input before the first token of a text in `language`."""

    @abstractmethod
    def serialize_vocabulary(self) -> str:
        """Return a text that differs between codecs whose `encode` differs."""

    def decode(self, token_ids: Sequence[int], language: str) -> str:
        return typeset_text(self.join_tokens(token_ids), language)

    def check_direction(self, direction: Direction) -> None:
        for language in direction:
            get_language_id(self.config.languages, language)

    def find_respellings(self, text: str) -> Respellings:
        """Return the words of `text` that `encode` respells."""
        return Respellings()

    def is_frequent(self, word: str, language: str, frequent_ids: Container[int]) -> bool:
        token_ids = self.encode([word], language)[0]
        return len(token_ids) == 1 and token_ids[0] in frequent_ids

    def encode_names(self, text: str, language: str, frequent_ids: Container[int]) -> list[int]:
        """Return the tokens of the capitalized words and numbers in `text`.

        Each word is encoded both after a space and after punctuation. A title-case word whose
        lower-case form is in `frequent_ids` is taken to start a sentence, and is omitted.
        """
        words = set(_CASED_WORD.findall(text))
        candidates = [word for word in words if not word.isalpha() or word != word.lower()]
        names = [
            word
            for word in candidates
            if not (word.istitle() and self.is_frequent(word.lower(), language, frequent_ids))
        ]
        encodings = self.encode([*names, *(f"({name}" for name in names), "("], language)
        return list({token for token_ids in encodings for token in token_ids} - {*encodings[-1]})


class XnlgCodec(Codec):
    """The format of `XnlgForConditionalGeneration`, whose languages are separate inputs.

    `config.spelling` selects the language-specific processing.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(tokenizer, config)
        self.vocab_size = config.vocab_size
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True  # a literal "</s>" in the input is plain text
        self.bos_id = config.bos_token_id
        self.eos_id = config.eos_token_id
        self.mask_id = tokenizer.mask_token_id
        self.separator_ids = [self.eos_id, self.eos_id]
        self.suppressed_ids = sorted({*tokenizer.added_tokens_decoder} - {self.eos_id})

    def encode(self, texts: Sequence[str], language: str) -> list[list[int]]:
        if self.config.spelling == "xlm":
            lowercase = self.config.do_lowercase_and_remove_accent
            texts = [tokenize_like_xlm(text, language, lowercase=lowercase) for text in texts]
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        # BPE merges can produce tokens that have no embedding.
        return [
            [token if token < self.vocab_size else self.unk_id for token in encoding.ids]
            for encoding in encodings
        ]

    def join_tokens(self, token_ids: Sequence[int]) -> str:
        return self.backend.decode(list(token_ids))

    def decode(self, token_ids: Sequence[int], language: str) -> str:
        text = self.join_tokens(token_ids)
        if self.config.spelling != "raw":
            text = detokenize_words(text, language)
        return typeset_text(text, language)

    def add_special_tokens(self, token_ids: list[int]) -> list[int]:
        return [self.bos_id, *token_ids, self.eos_id]

    def frame_source(self, token_ids: list[int], direction: Direction, task: str) -> list[int]:
        return self.add_special_tokens(token_ids)

    def get_decoder_prefix(self, language: str) -> list[int]:
        return [self.bos_id]

    def serialize_vocabulary(self) -> str:
        return self.backend.to_str()
