"""Looking up token ids by their bytes."""

from bisect import bisect_left
from functools import cached_property, lru_cache

import regex
from transformers import PreTrainedTokenizerBase

from steertext_shared.tokenization.vocabulary import Vocabulary
from steertext_shared.tokenization.words import UNSPACED

_FALLBACK_TEXTS = (".", ",", "s", " a", " the", " it", " and", " then", " more", "a", " ")
_SPACE_BEFORE_UNSPACED = regex.compile(rf" [{UNSPACED}，。、；：！？]", regex.V1)


class TokenIndex:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        if tokenizer.convert_tokens_to_string(["a", "##a"]) == "aa":
            # WordPiece decodes a space before each Chinese character.
            for token, piece in self.vocabulary.pieces.items():
                if _SPACE_BEFORE_UNSPACED.match(piece.decode(errors="replace")):
                    self.vocabulary.pieces[token] = piece[1:]
        self.pieces = {
            token: piece
            for token, piece in self.vocabulary.pieces.items()
            if piece and token < vocabulary_size
        }
        encodings = (self.vocabulary.encode_shortest(text.encode()) for text in _FALLBACK_TEXTS)
        self.fallback_token_ids = {ids[0] for ids in encodings if ids}
        """Candidates at every step, so that a fill can continue if the top k are invalid."""
        self.find_endings = lru_cache(64)(self._find_endings)

    @cached_property
    def _sorted_pieces(self) -> list[tuple[bytes, int]]:
        return sorted((piece, token) for token, piece in self.pieces.items())

    def find_extensions(self, data: bytes) -> list[int]:
        """Return the tokens whose bytes start with `data`."""
        return self._find_range(data, data + b"\xff\xff")

    def find_prefixes(self, data: bytes) -> list[int]:
        """Return the tokens whose bytes are a proper prefix of `data`."""
        prefixes = (data[:length] for length in range(1, min(len(data), 64)))
        return [token for prefix in prefixes for token in self._find_range(prefix, prefix + b"\0")]

    def _find_endings(self, data: bytes) -> list[int]:
        """Return the tokens whose bytes end with `data`."""
        return [token for token, piece in self.pieces.items() if piece.endswith(data)]

    def _find_range(self, low: bytes, high: bytes) -> list[int]:
        start = bisect_left(self._sorted_pieces, (low,))
        stop = bisect_left(self._sorted_pieces, (high,))
        return [token for _, token in self._sorted_pieces[start:stop]]
