"""Maps tokens to the bytes that they decode to, and bytes to tokens."""

import codecs
import re
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from steertext_shared.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE_TEXT = "the unsnowmobiled cat"


class Vocabulary:
    """`pieces` has each token's bytes. It omits special tokens, except `visible_special_tokens`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, visible_special_tokens: Collection[str] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.pieces = _get_token_bytes(tokenizer)
        for token, added in tokenizer.added_tokens_decoder.items():
            if added.special and added.content not in visible_special_tokens:
                self.pieces.pop(token, None)
            elif not _BYTE_TOKEN.fullmatch(added.content):
                self.pieces[token] = (" " * added.lstrip + added.content).encode()
        for token, name in zip(
            tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False
        ):
            if name not in visible_special_tokens:
                self.pieces.pop(token, None)
        self.encode_shortest = lru_cache(1 << 16)(self._encode_shortest)
        probe = tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)
        if self.decode(probe).split() != tokenizer.decode(probe, skip_special_tokens=True).split():
            raise InputError(
                f"{type(tokenizer).__name__} cannot decode a text token by token; "
                "use a model with a byte-level, SentencePiece or WordPiece tokenizer"
            )

    def decode_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces.get(token, b"") for token in tokens])

    def decode(self, tokens: Iterable[int]) -> str:
        return decode_complete_characters(self.decode_bytes(tokens))

    @cached_property
    def _ids_by_piece(self) -> dict[bytes, int]:
        # Of a byte-fallback token and an ordinary one with the same bytes, the later id is used.
        return {piece: token for token, piece in sorted(self.pieces.items())}

    def _encode_shortest(self, data: bytes) -> tuple[int, ...] | None:
        """The fewest tokens that decode to `data`, or `None` if there are none."""
        shortest: dict[int, tuple[int, ...]] = {0: ()}
        for end in range(1, len(data) + 1):
            encodings = [
                (*shortest[start], self._ids_by_piece[data[start:end]])
                for start in range(max(0, end - 64), end)
                if start in shortest and data[start:end] in self._ids_by_piece
            ]
            if encodings:
                shortest[end] = min(encodings, key=len)
        return shortest.get(len(data))


def decode_complete_characters(data: bytes) -> str:
    """Decode UTF-8, and drop an incomplete last character."""
    return codecs.utf_8_decode(data, "replace", False)[0]


def _get_token_bytes(tokenizer: PreTrainedTokenizerBase) -> dict[int, bytes]:
    token_ids: dict[str, int] = tokenizer.get_vocab()
    join = tokenizer.convert_tokens_to_string
    if join(["a", "Ġa"]) == "a a":  # byte-level: each character represents a byte
        table = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        return {
            token: name.translate(table).encode("latin-1", "replace")
            for name, token in token_ids.items()
        }
    # Each token is decoded between two others, since spaces are stripped at the ends of a text.
    separator = join(["a", "a"])[1:-1]
    return {
        token: bytes.fromhex(byte[1])
        if (byte := _BYTE_TOKEN.fullmatch(name))
        else join(["a", name, "a"])[1:-1].removesuffix(separator).encode()
        for name, token in token_ids.items()
    }
