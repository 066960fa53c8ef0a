"""The token sequence of a masked document, for each of the paper's tasks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

from ilm.config import DEFAULT_LANGUAGE, Task
from ilm.data.examples import Example, InvalidMaskError
from ilm.data.splitting import split_example
from ilm.modeling.tokenization import TokenSpan, align_spans, encode_text, tokenize_with_offsets
from steertext_shared.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_END_MARKER_CANDIDATES = (" §", " ¶", " |", " ~", "|", "~")


class Role(IntEnum):
    """The category of a token, which decides the losses and perplexities that include it."""

    GIVEN = 0
    """A marker or a cue, which is never predicted."""
    MASKED = 1
    """Masked text. These tokens are the same in all tasks."""
    SPAN_END = 2
    """The token after a span."""
    COPIED = 3
    """Unmasked text, in a task that generates the whole document."""
    CONTEXT = 4
    """Unmasked text around the blanks."""


type _Segment = tuple[list[int], Role]


class EncodedExample(NamedTuple):
    token_ids: list[int]
    roles: list[Role]


@dataclass(frozen=True)
class Markers:
    """The token ids that delimit a sequence. The field names are keys of steertext.json."""

    begin: list[int]
    """The beginning-of-sequence token, if the tokenizer adds one."""
    blanks: dict[str, list[int]]
    """By blank type, the tokens that replace a span in the context."""
    start: list[int]
    """Separates the context from the answers."""
    end: int
    """Terminates each answer."""
    cue: int = 0
    """The number of tokens before a blank that are repeated before its answer."""
    hint: int = 0
    """The number of tokens after a blank that are repeated, with its marker, before the cue."""

    def get_blank_ids(self, blank_type: str) -> list[int]:
        if blank_type not in self.blanks:
            supported = ", ".join(f"[{name}]" for name in self.blanks)
            raise InputError(f"the model was not trained on [{blank_type}] blanks; use {supported}")
        return self.blanks[blank_type]

    @classmethod
    def for_cued_layout(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        blank_types: Sequence[str],
        cue: int = 3,
        hint: int = 0,
    ) -> Markers:
        """Use ordinary text as markers, so that their embeddings are pretrained."""
        encodings = (encode_text(tokenizer, text) for text in _END_MARKER_CANDIDATES)
        end_ids = (ids[0] for ids in encodings if len(ids) == 1 and ids != [tokenizer.unk_token_id])
        if (end_id := next(end_ids, tokenizer.eos_token_id)) is None:
            raise InputError("the tokenizer has no token that can end a fill; use --layout paper")
        blanks = {name: encode_text(tokenizer, f" [{name}]") for name in blank_types}
        start_ids = encode_text(tokenizer, "\nMissing:")
        return cls(_get_bos_ids(tokenizer), blanks, start_ids, end_id, cue, hint)

    @classmethod
    def for_paper_layout(
        cls, tokenizer: PreTrainedTokenizerBase, blank_types: Sequence[str]
    ) -> Markers:
        """Add one special token for each marker to `tokenizer`."""
        tokens = ["<|startofinfill|>", "<|endofinfill|>"]
        tokens += [f"<|infill_{name}|>" for name in blank_types]
        tokenizer.add_tokens(tokens, special_tokens=True)
        start_id, end_id, *blank_ids = tokenizer.convert_tokens_to_ids(tokens)
        blanks = {name: [token] for name, token in zip(blank_types, blank_ids, strict=True)}
        return cls(_get_bos_ids(tokenizer), blanks, [start_id], end_id)


def _get_bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


@dataclass(frozen=True)
class Layout:
    tokenizer: PreTrainedTokenizerBase
    markers: Markers
    task: Task
    max_length: int
    language: str = DEFAULT_LANGUAGE

    def split_documents(
        self, examples: Iterable[Example], skip_counts: Counter[str], max_tokens: int | None = None
    ) -> tuple[list[Example], list[int]]:
        """Return pieces of at most `max_tokens` tokens, and their approximate token counts.

        The default reserves a quarter of `max_length` for the markers.
        """
        max_tokens = max_tokens or self.max_length * 3 // (8 if self.task == "lmall" else 4)
        all_pieces = []
        lengths = []
        for batch in batched(examples, 1000, strict=False):
            encoding = tokenize_with_offsets(self.tokenizer, [example.text for example in batch])
            for example, offsets in zip(batch, encoding.offset_mapping, strict=True):
                starts = [start for start, _ in offsets]
                pieces = split_example(example, starts, max_tokens, self.language)
                skip_counts["long documents split"] += len(pieces) > 1
                all_pieces += pieces
                lengths += [len(starts) * len(piece.text) // len(example.text) for piece in pieces]
        return all_pieces, lengths

    def encode_example(self, example: Example) -> EncodedExample:
        """Raise `InvalidMaskError` if `example` cannot be encoded without truncation."""
        token_ids, spans = align_spans(self.tokenizer, example)
        segments = [(self.markers.begin, Role.GIVEN)]
        if self.task in ("ilm", "lmall"):
            segments += self._build_context(token_ids, spans)
        segments.append((self.markers.start, Role.GIVEN))
        if self.task in ("ilm", "no-context"):
            segments += self._build_answers(token_ids, spans)
        else:
            segments += self._build_document(token_ids, spans)
        roles = [role for ids, role in segments for _ in ids]
        if len(roles) > self.max_length:
            raise InvalidMaskError("the markers make it longer than --max-length")
        return EncodedExample([token for ids, _ in segments for token in ids], roles)

    def build_prompt(self, token_ids: list[int], spans: Sequence[TokenSpan]) -> list[int]:
        """Return the tokens that precede the answer to `spans[0]`."""
        context = [token for ids, _ in self._build_context(token_ids, spans) for token in ids]
        cue = self._build_cue(token_ids, *spans[:2])
        return [*self.markers.begin, *context, *self.markers.start, *cue]

    def _build_context(self, token_ids: list[int], spans: Sequence[TokenSpan]) -> list[_Segment]:
        segments = []
        offset = 0
        for span in spans:
            segments.append((self._escape_markers(token_ids[offset : span.start]), Role.CONTEXT))
            segments.append((self.markers.get_blank_ids(span.type), Role.GIVEN))
            offset = span.end
        return [*segments, (self._escape_markers(token_ids[offset:]), Role.CONTEXT)]

    def _build_answers(self, token_ids: list[int], spans: list[TokenSpan]) -> list[_Segment]:
        segments = []
        for index, span in enumerate(spans):
            answer = token_ids[span.start : span.end]
            if self.markers.end in answer:
                raise InvalidMaskError("a span holds the marker that ends a fill")
            if self.task == "ilm":
                segments.append((self._build_cue(token_ids, *spans[index : index + 2]), Role.GIVEN))
            segments += [(answer, Role.MASKED), ([self.markers.end], Role.SPAN_END)]
        return segments

    def _build_cue(
        self, token_ids: list[int], span: TokenSpan, next_span: TokenSpan | None = None
    ) -> list[int]:
        """Return the hint and the cue, which directly precede the answer to `span`."""
        markers = self.markers
        cue = token_ids[max(0, span.start - markers.cue) : span.start]
        if not markers.hint:
            return cue
        right_context = token_ids[span.end : next_span.start if next_span else None]
        hint = self._escape_markers(right_context[: markers.hint])
        return [*markers.get_blank_ids(span.type), *hint, *markers.start[:1], *cue]

    def _build_document(self, token_ids: list[int], spans: list[TokenSpan]) -> list[_Segment]:
        roles = [Role.COPIED] * len(token_ids)
        for start, end, _ in spans:
            roles[start:end] = [Role.MASKED] * (end - start)
        step = -1 if self.task == "lmrev" else 1
        token_ids = [*token_ids[::step], self.markers.end]
        roles = [*roles[::step], Role.COPIED]
        return [
            ([token], Role.SPAN_END if (previous, role) == (Role.MASKED, Role.COPIED) else role)
            for token, previous, role in zip(token_ids, [Role.GIVEN, *roles], roles, strict=False)
        ]

    def _escape_markers(self, token_ids: list[int]) -> list[int]:
        """Where ordinary text spells a blank's marker, remove the first token, its bracket."""
        markers = self.markers.blanks.values()
        first_ids = {marker[0] for marker in markers}
        return [
            token
            for index, token in enumerate(token_ids)
            if token not in first_ids
            or all(token_ids[index : index + len(marker)] != marker for marker in markers)
        ]
