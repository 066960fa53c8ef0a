"""A choice's text, with OpenAI's stop strings: the text ends before one, and never contains one."""

from collections.abc import Sequence

from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.results import strip_answer
from neurologic_ltl.logic.clauses import Junction, accepts_text
from neurologic_ltl.logic.formula import UnsatisfiableError
from steertext_shared.tokenization.vocabulary import decode_complete_characters


class TextBuffer:
    def __init__(
        self, encoded: EncodedRequest, clause: Junction, stop_strings: Sequence[str]
    ) -> None:
        self.encoded = encoded
        self.stop_strings = [stop.encode() for stop in stop_strings]
        self.tokens: list[int] = []
        self.stop_reason: str | None = None
        """As in `Result`, once the text has ended."""
        self._clause = clause
        self._pieces = encoded.stop_conditions.vocabulary.pieces
        self._data = b""
        self._settled_length = 0
        """No stop string can start before this offset in `_data`."""
        self._released_length = 0

    def find_excluded(self, tokens: Sequence[int]) -> list[bool]:
        """Return whether each token would end the text at a stop string, unsatisfied."""
        texts = [self._truncate_at_stop(self._pieces.get(token, b"")) for token in tokens]
        rejected_texts = {
            data for data in set(texts) if data is not None and not self._is_satisfied(data)
        }
        return [data in rejected_texts for data in texts]

    def append_token(self, token: int, *, is_last: bool) -> str:
        """Return the new part of the text that cannot become part of a stop string."""
        self.tokens.append(token)
        is_end = token in self.encoded.stop_conditions.end_tokens
        piece = b"" if is_end else self._pieces.get(token, b"")
        if (data := self._truncate_at_stop(piece)) is not None:
            self._data = data
            self.stop_reason = "stop"
            if not self._is_satisfied(data):  # only the plan's token was valid
                raise UnsatisfiableError(
                    "no plan fits: the plan that completes the constraint contains a stop string; "
                    "remove that string from stop, or change the constraint"
                )
        else:
            self._data += piece
            self.stop_reason = "end" if is_end else "length" if is_last else None
            if self.stop_reason and not self._is_satisfied(self._data):
                raise RuntimeError(f"a text violates {self.encoded.request.constraint}")
        while self._settled_length < len(self._data) and not self._may_start_stop():
            self._settled_length += 1
        text = self._decode(self._data[: self._settled_length])
        if text.isspace() and not self.stop_reason and not self.encoded.context:
            return ""  # `strip_answer` needs all the leading whitespace
        new_text = text[self._released_length :]
        self._released_length = len(text)
        return new_text

    def _may_start_stop(self) -> bool:
        tail = self._data[self._settled_length :]
        return not self.stop_reason and any(stop.startswith(tail) for stop in self.stop_strings)

    def _truncate_at_stop(self, piece: bytes) -> bytes | None:
        """Return the text before the first stop string that `piece` completes, if there is one."""
        tail = self._data[self._settled_length :] + piece
        offsets = [tail.find(stop) for stop in self.stop_strings if stop in tail]
        return self._data[: self._settled_length] + tail[: min(offsets)] if offsets else None

    def _decode(self, data: bytes) -> str:
        return strip_answer(self.encoded, decode_complete_characters(data))

    def _is_satisfied(self, data: bytes) -> bool:
        return not self._clause.children or accepts_text(self._clause, self._decode(data))
