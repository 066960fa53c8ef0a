"""End tokens and stop strings, as they apply to a complete token sequence."""

from collections.abc import Sequence
from functools import cached_property

from neurologic_ltl.decoding.engine import ConstraintCompiler
from neurologic_ltl.decoding.reasoning_tags import CLOSING_TAG
from neurologic_ltl.modeling import SearchVocabulary
from steertext_shared.tokenization.vocabulary import decode_complete_characters


class StopConditions:
    def __init__(
        self,
        vocabulary: SearchVocabulary,
        end_tokens: Sequence[int],
        stop_strings: Sequence[str],
    ) -> None:
        """A stop string that is a special token becomes an additional end token."""
        self.vocabulary = vocabulary
        added_ids = vocabulary.tokenizer.get_added_vocab()
        special_strings = [
            stop
            for stop in stop_strings
            if stop in added_ids and added_ids[stop] not in vocabulary.pieces
        ]
        self.end_tokens = (*end_tokens, *(added_ids[stop] for stop in special_strings))
        self.stop_strings = [stop.encode() for stop in stop_strings if stop not in special_strings]
        self.compiler = ConstraintCompiler(vocabulary, self.end_tokens)

    @cached_property
    def for_reasoning(self) -> StopConditions:
        return StopConditions(self.vocabulary, self.end_tokens, [CLOSING_TAG])

    @cached_property
    def terminal_tokens(self) -> frozenset[int]:
        """The end tokens, and every token that contains the last byte of a stop string."""
        pieces = self.vocabulary.pieces.items()
        last_bytes = {stop[-1] for stop in self.stop_strings}
        tokens = (token for byte in last_bytes for token, piece in pieces if byte in piece)
        return frozenset((*self.end_tokens, *tokens))

    def truncate_at_stop(self, data: bytes, piece: bytes) -> bytes | None:
        """Return `piece` through the first stop string that it completes after `data`, if any."""
        end_offsets = []
        for stop in self.stop_strings:
            overlap = data[max(0, len(data) - len(stop) + 1) :]
            if (start := (overlap + piece).find(stop)) >= 0:
                end_offsets.append(start + len(stop) - len(overlap))
        return piece[: min(end_offsets)] if end_offsets else None

    def completes_stop_string(self, tokens: Sequence[int]) -> bool:
        if tokens[-1] not in self.terminal_tokens:
            return False
        decode_bytes = self.vocabulary.decode_bytes
        piece = decode_bytes(tokens[-1:])
        return self.truncate_at_stop(decode_bytes(tokens[:-1]), piece) is not None

    def decode_text(self, tokens: Sequence[int], stop_reason: str) -> str:
        """Decode without the end token, and without any bytes after a stop string."""
        data = self.vocabulary.decode_bytes(tokens[:-1])
        piece = self.vocabulary.decode_bytes(tokens[-1:])
        if stop_reason == "stop":
            piece = self.truncate_at_stop(data, piece) or piece
        return decode_complete_characters(data if stop_reason == "end" else data + piece)

    def get_dedup_key(self, tokens: Sequence[int]) -> str:
        """The key is equal for texts that differ only in tokenization or whitespace."""
        stop_reason = "end" if tokens and tokens[-1] in self.end_tokens else "stop"
        return " ".join(self.decode_text(tokens, stop_reason).split())
