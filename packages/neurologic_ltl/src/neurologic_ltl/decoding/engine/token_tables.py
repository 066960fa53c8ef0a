"""Each token's symbols and properties, and the same for characters that span several tokens."""

import codecs
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor

from neurologic_ltl.logic.segments import Tokens
from neurologic_ltl.logic.symbols import (
    BOUNDARIES,
    KIND_PATTERNS,
    NEXT_CONTEXT,
    PADDING,
    SPECIAL_SYMBOLS,
    close_context,
    encode_character,
    encode_text,
)
from neurologic_ltl.modeling import SearchVocabulary

MAX_TOKEN_SYMBOLS = 40
"""A step's length is that of the longest token, so longer ones are not generated."""
NO_CHARACTER = 0x110000
"""A code point that has no symbols."""
# Two more kinds of character: that of an empty text, and that of one which may not be generated.
EMPTY_KIND, INVALID_KIND = range(len(NEXT_CONTEXT), len(NEXT_CONTEXT) + 2)
SAME_CONTEXT = -1
NO_OPENING, SENTENCE_OPENING, FULL_OPENING = range(3)
"""After `SENTENCE_OPENING` a phrase may be capitalized. After `FULL_OPENING` it needs no space."""

_MAX_CHARACTER_SYMBOLS = 8
_LAST_LETTER = 0x3FFFF
_MIN_CODE_POINTS = (0, 0, 0x80, 0x800, 0x10000)
"""By the length in UTF-8."""
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHANGED_CHARACTER = regex.compile(r"[[\p{dt=canonical}\p{CWCF}\s]--[\uac00-\ud7a3]]", regex.V1)
_TERMINATOR = regex.compile(r"""[.!?。！？]["'”’)]*\s*""")


class Pieces(NamedTuple):
    """A table of `EncodedText`s."""

    first_kinds: Tensor
    symbols: Tensor
    """[pieces, length], padded."""
    contexts: Tensor

    def select_rows(self, rows: Tensor) -> Pieces:
        return Pieces(*(column.index_select(0, rows) for column in self))


class SegmentPosition(NamedTuple):
    """A token of a segment, and the `EncodedText` from its first character to the segment's end."""

    token: int
    remaining_count: int
    first_kind: int
    symbols: bytes
    context: int


class TokenFlags(NamedTuple):
    """Each is [tokens] and boolean."""

    is_usable: Tensor
    is_end: Tensor
    is_terminator: Tensor
    has_newline: Tensor
    is_partial: Tensor
    """Whether it starts or ends inside a character."""


def get_opening_level(data: bytes) -> int:
    """Return what may follow the text `data`."""
    if data[-1:] in b'\n "([>*':
        return FULL_OPENING
    return SENTENCE_OPENING if data[-1] in b".!?" else NO_OPENING


def pad_symbols(rows: Sequence[bytes], width: int = 1) -> np.ndarray:
    width = max(width, *map(len, rows))
    data = bytearray(b"".join([row.ljust(width, PADDING) for row in rows]))
    return np.frombuffer(data, np.uint8).reshape(-1, width)


class TokenTables:
    """Each table has a last row for the token ids that the tokenizer lacks."""

    def __init__(
        self, vocabulary: SearchVocabulary, end_tokens: Sequence[int], device: torch.device
    ) -> None:
        self.vocabulary = vocabulary
        self.end_tokens = tuple(end_tokens)
        self.device = device
        self.size = max([*vocabulary.pieces, *end_tokens]) + 2
        arrays = _build_token_arrays(vocabulary, self.size)
        self.pieces = Pieces(*map(self.to_tensor, arrays.pieces))
        self.fragments = self.to_tensor(arrays.fragments)
        """[tokens, 6] See `_split_piece`."""
        self.opening_levels = self.to_tensor(arrays.opening_levels)
        is_end = np.isin(np.arange(self.size), self.end_tokens)
        is_usable, *other_flags = arrays.flags
        self.usable_tokens: list[bool] = (is_usable & ~is_end).tolist()
        self.flags = TokenFlags(*map(self.to_tensor, (is_usable & ~is_end, is_end, *other_flags)))

        boundaries = [[*row, b"", None] for row in BOUNDARIES]
        rows = [boundary or b"" for row in boundaries for boundary in row]
        self.boundaries = self.to_tensor(pad_symbols(rows)).view(len(boundaries), -1, 2)
        """[contexts, kinds, 2]"""
        self.may_follow = self.to_tensor(np.array(boundaries, object) != None)  # noqa: E711
        """[contexts, kinds]"""
        self.closings = self.to_tensor(
            pad_symbols([close_context(c) for c in range(len(BOUNDARIES))])
        )
        """[contexts, 1]"""
        byte_tokens = [self.encode_bytes(bytes([byte])) for byte in _CONTINUATION_BYTES]
        self.can_complete_characters = all(byte_tokens)
        self.continuation_tokens = self.to_tensor(np.array([(t or (0,))[0] for t in byte_tokens]))
        """[64] The token of each continuation byte."""
        closers = (self.encode_bytes(text.encode()) or () for text in (".", "。", "\n", "\n\n"))
        closing_tokens = [*end_tokens, *(tokens[0] for tokens in closers if len(tokens) == 1)]
        self.closing_tokens = self.to_tensor(np.array(list(dict.fromkeys(closing_tokens)), int))
        """The end tokens, then the full stops and line breaks. They are always candidates."""
        self.list_positions = lru_cache(1 << 16)(self._list_positions)
        self.encode_shortest = lru_cache(1 << 16)(self._encode_shortest)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def encode_bytes(self, data: bytes) -> Tokens | None:
        return self._keep_usable(self.vocabulary.encode_shortest(data))

    def encode_canonically(self, texts: Sequence[str]) -> list[Tokens | None]:
        """Prefer the tokenizer's own encodings, which the model finds likeliest."""
        encodings = self.vocabulary.encode_exactly(texts)
        pairs = zip(texts, map(self._keep_usable, encodings), strict=True)
        return [tokens or self.encode_shortest(text) for text, tokens in pairs]

    @cached_property
    def word_ids(self) -> Tensor:
        """[tokens] Equal for the same letters, a leading space and case aside. Otherwise -1."""
        ids = np.full(self.size, -1)
        indices: dict[str, int] = {}
        for token, piece in self.vocabulary.pieces.items():
            if (word := piece.removeprefix(b" ").decode(errors="replace")).isalpha():
                ids[token] = indices.setdefault(word.lower(), len(indices))
        return self.to_tensor(ids)

    @cached_property
    def characters(self) -> Pieces:
        """By code point, up to `NO_CHARACTER`."""
        return Pieces(*map(self.to_tensor, _build_character_arrays()))

    def _list_positions(self, tokens: Tokens) -> list[SegmentPosition]:
        data = self.vocabulary.decode_bytes(tokens)
        positions = []
        offset = 0
        for index, token in enumerate(tokens):
            start = offset
            while data[start] in _CONTINUATION_BYTES:
                start -= 1
            text = encode_text(data[start:].decode())
            positions.append(SegmentPosition(token, len(tokens) - index, *text))
            offset += len(self.vocabulary.pieces[token])
        return positions

    def _keep_usable(self, tokens: Tokens | None) -> Tokens | None:
        return tokens if tokens and all(self.usable_tokens[token] for token in tokens) else None

    def _encode_shortest(self, text: str) -> Tokens | None:
        if (tokens := self.encode_bytes(text.encode())) or len(text) == 1:
            return tokens
        halves = [
            self.encode_shortest(text[: len(text) // 2]),
            self.encode_shortest(text[len(text) // 2 :]),
        ]
        return halves[0] and halves[1] and halves[0] + halves[1]


class _TokenArrays(NamedTuple):
    pieces: tuple[np.ndarray, ...]
    fragments: np.ndarray
    flags: np.ndarray
    opening_levels: np.ndarray


@lru_cache(4)
def _build_token_arrays(vocabulary: SearchVocabulary, size: int) -> _TokenArrays:
    kinds = np.full(size, EMPTY_KIND)
    contexts = np.full(size, SAME_CONTEXT)
    symbols = [b""] * size
    fragments = np.zeros((size, 6), int)
    flags = [(False,) * 4] * size
    opening_levels = np.zeros(size, int)
    for token, piece in vocabulary.pieces.items():
        text, fragment = (piece.decode(), None) if piece.isascii() else _split_piece(piece)
        if text is None or not piece:
            continue
        encoded = encode_text(text)
        if max(len(encoded.symbols), len(piece)) > MAX_TOKEN_SYMBOLS:
            continue
        if text:
            kinds[token], symbols[token], contexts[token] = encoded
        if fragment:
            fragments[token] = fragment
        is_terminator = not text[-1:].isalnum() and _TERMINATOR.fullmatch(text) is not None
        opening_levels[token] = get_opening_level(piece)
        flags[token] = True, is_terminator, "\n" in text, bool(fragment)
    return _TokenArrays(
        (kinds, pad_symbols(symbols), contexts), fragments, np.array(flags).T.copy(), opening_levels
    )


def _split_piece(piece: bytes) -> tuple[str | None, tuple[int, ...] | None]:
    """Return its complete characters, or `None` if it is not part of any UTF-8 text.

    If it has incomplete ones, also return: the number and the bits of its leading continuation
    bytes; whether it has no others; and, for its incomplete last character, the bits so far, the
    number of missing bytes, and the lowest code point of that length.
    """
    body = piece.lstrip(_CONTINUATION_BYTES)
    head = piece[: len(piece) - len(body)]
    try:
        text, consumed_count = codecs.utf_8_decode(body, "strict", False)
    except UnicodeDecodeError:
        return None, None
    tail = body[consumed_count:]
    if len(head) > 3 or not (head or tail):
        return None if head else text, None
    length = 0 if not tail else 2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4
    tail_bits = _join_bits(bytes([tail[0] & 0x7F >> length]) + tail[1:]) if tail else 0
    missing_count = length - len(tail)
    return text, (
        len(head),
        _join_bits(head),
        not body,
        tail_bits,
        missing_count,
        _MIN_CODE_POINTS[length],
    )


def _join_bits(data: bytes) -> int:
    return sum((byte & 0x3F) << 6 * index for index, byte in enumerate(reversed(data)))


@cache
def _build_character_arrays() -> tuple[np.ndarray, ...]:
    """Equal to `encode_character` for each code point outside ASCII, which would take seconds."""
    characters = np.arange(NO_CHARACTER, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    symbols = np.full((NO_CHARACTER + 1, _MAX_CHARACTER_SYMBOLS), PADDING[0], np.uint8)
    starts = _MIN_CODE_POINTS[2:]
    for length, start, stop in zip((2, 3, 4), starts, (*starts[1:], NO_CHARACTER), strict=True):
        data = characters[start:stop].encode("utf-8", "surrogatepass")
        symbols[start:stop, :length] = np.frombuffer(data, np.uint8).reshape(-1, length)
    kinds = np.zeros(NO_CHARACTER + 1, int)
    for kind, source in KIND_PATTERNS.items():
        for run in regex.finditer(f"{source}+", characters[:_LAST_LETTER], regex.V1):
            kinds[run.start() : run.end()] = kind
    changed = _CHANGED_CHARACTER.findall(characters[:_LAST_LETTER])
    for character in (*changed, *SPECIAL_SYMBOLS):
        encoded = encode_character(character)[1]
        if len(encoded) > _MAX_CHARACTER_SYMBOLS:
            kinds[ord(character)] = INVALID_KIND
        else:
            symbols[ord(character)] = list(encoded.ljust(_MAX_CHARACTER_SYMBOLS, PADDING))
    kinds[0xD800:0xE000] = INVALID_KIND
    kinds[NO_CHARACTER] = EMPTY_KIND
    return kinds, symbols, np.array([*NEXT_CONTEXT, SAME_CONTEXT, SAME_CONTEXT])[kinds]
