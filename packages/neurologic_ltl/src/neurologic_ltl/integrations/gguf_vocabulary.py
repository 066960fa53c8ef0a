"""The vocabulary of a GGUF file, from the `Llama` object that has loaded it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import llama_cpp
from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from neurologic_ltl.modeling import SearchVocabulary

_PLACEHOLDER_MESSAGE = "placeholdermessage"
_ADDED_TOKEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class GgufTokenizer:
    """The part of transformers' tokenizer interface that the engine uses."""

    def __init__(self, llama: Llama) -> None:
        self._llama = llama
        vocab = llama_cpp.llama_model_get_vocab(llama.model)
        tokens = range(llama.n_vocab())
        self.end_tokens = tuple(t for t in tokens if llama_cpp.llama_vocab_is_eog(vocab, t))
        self.added_tokens_decoder = {
            token: self.decode([token])
            for token in tokens
            if llama_cpp.llama_vocab_get_attr(vocab, token) & _ADDED_TOKEN
        }

    def __call__(self, texts: Sequence[str], **_: bool) -> dict[str, list[list[int]]]:
        return {"input_ids": [self._llama.tokenize(t.encode(), add_bos=False) for t in texts]}

    def decode(self, tokens: list[int]) -> str:
        return self._llama.detokenize(tokens, special=True).decode(errors="replace")

    def get_added_vocab(self) -> dict[str, int]:
        return {text: token for token, text in self.added_tokens_decoder.items()}


class GgufVocabulary(SearchVocabulary):
    """A token's bytes are those that llama-cpp-python adds to a completion."""

    def __init__(self, llama: Llama) -> None:
        self.tokenizer = GgufTokenizer(llama)
        pieces = {token: llama.detokenize([token]) for token in range(llama.n_vocab())}
        self.pieces = {
            token: piece
            for token, piece in pieces.items()
            if piece and token not in self.tokenizer.end_tokens
        }
        self.encode_shortest = lru_cache(1 << 16)(self._encode_shortest)
        self._chat_template: str = llama.metadata.get("tokenizer.chat_template", "")
        self._eos_text = self.tokenizer.added_tokens_decoder.get(llama.token_eos(), "")

    @cached_property
    def _generation_prompt(self) -> str:
        with suppress(Exception):  # the template may reject a single text message
            formatter = Jinja2ChatFormatter(self._chat_template, self._eos_text, bos_token="")
            prompt = formatter(messages=[{"role": "user", "content": _PLACEHOLDER_MESSAGE}]).prompt
            return prompt.partition(_PLACEHOLDER_MESSAGE)[2]
        return ""
