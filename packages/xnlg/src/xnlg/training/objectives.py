"""The training objectives, which turn corpus examples into model inputs and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import ClassVar

from steertext_shared.io.fingerprints import compute_files_fingerprint, compute_fingerprint
from xnlg.config import MAX_TOKENS, TARGET_FIELDS
from xnlg.data.directory import Corpus, Example
from xnlg.data.noise import IGNORE_INDEX, add_noise, mask_tokens
from xnlg.data.sources import EncodedSource, encode_source
from xnlg.text.codec import Codec, XnlgCodec
from xnlg.text.languages import Direction
from xnlg.types import Request

Features = dict[str, list[int]]
TokenPair = tuple[list[int], list[int]]
"""The token ids of a source and its target."""


@dataclass(frozen=True)
class Objective:
    """An objective on one corpus, for one language or direction."""

    kind: ClassVar[str]
    codec: Codec
    direction: Direction
    corpus: Corpus
    max_length: int

    @property
    def name(self) -> str:
        """Part of the metric names, and of the seed that shuffles the corpus."""
        return f"{self.direction}_{self.kind}"

    @property
    def paths(self) -> list[Path]:
        return [value.path for value in vars(self).values() if isinstance(value, Corpus)]

    def compute_cache_key(self) -> str:
        """Hash the inputs of `compute_lengths`. Both directions of a corpus have the same key."""
        data = compute_files_fingerprint(self.paths)
        return compute_fingerprint(
            (self.kind, self.max_length, data, self.codec.serialize_vocabulary())
        )

    def read_examples(self, indices: Sequence[int]) -> list[Example]:
        return self.corpus.read_examples(indices)

    def encode_pairs(self, examples: Sequence[Example]) -> list[TokenPair]:
        sources, targets = (
            self.codec.encode([example[code] for example in examples], code)
            for code in self.direction
        )
        return list(zip(sources, targets, strict=True))

    def compute_lengths(self, examples: Sequence[Example]) -> list[int]:
        """Return lengths for batching: 0 to skip an example, negative if it is truncated."""
        return [
            sum(map(len, pair)) if all(0 < len(ids) <= self.max_length for ids in pair) else 0
            for pair in self.encode_pairs(examples)
        ]

    def build_features(self, indices: Sequence[int], rng: Random) -> list[Features]:
        pairs = self.encode_pairs(self.read_examples(indices))
        return [self.build_pair_features(source, target, rng) for source, target in pairs]

    def build_pair_features(self, source: list[int], target: list[int], rng: Random) -> Features:
        source = self.codec.frame_source(source, self.direction, "translation")
        return self._build_seq2seq_features(source, target)

    def read_requests(self, indices: Sequence[int]) -> list[tuple[Request, str]]:
        """Return requests and their references, for validation BLEU."""
        source, target = self.direction
        return [(Request(row[source]), row[target]) for row in self.read_examples(indices)]

    def _get_language_ids(self) -> list[int]:
        return [self.codec.config.languages.index(code) for code in self.direction.languages]

    def _build_seq2seq_features(self, source: list[int], target: list[int]) -> Features:
        source_language_id, target_language_id = self._get_language_ids()
        prefix = self.codec.get_decoder_prefix(self.direction.languages.target)
        return {
            "input_ids": source,
            "attention_mask": [1] * len(source),
            "language_ids": [source_language_id],
            "decoder_input_ids": [*prefix, *target],
            "decoder_language_ids": [target_language_id],
            "labels": [*[IGNORE_INDEX] * (len(prefix) - 1), *target, self.codec.eos_id],
        }

    def _build_mlm_features(self, segments: Sequence[list[int]], rng: Random) -> Features:
        """Concatenate `segments`. Each has its own language, and positions that start at 0."""
        token_ids = [token for segment in segments for token in segment]
        inputs, labels = mask_tokens(token_ids, self.codec.mask_id, self.codec.vocab_size, rng)
        languages = zip(self._get_language_ids(), segments, strict=False)
        return {
            "input_ids": inputs,
            "attention_mask": [1] * len(inputs),
            "language_ids": [language_id for language_id, segment in languages for _ in segment],
            "segment_position_ids": [i for segment in segments for i in range(len(segment))],
            "labels": labels,
        }


class TranslationObjective(Objective):
    """The paper's cross-lingual auto-encoding (XAE)."""

    kind = "mt"


class CrossLingualMlmObjective(Objective):
    """The paper's XMLM, also known as translation language modeling (TLM)."""

    kind = "mlm"
    codec: XnlgCodec

    def compute_lengths(self, examples: Sequence[Example]) -> list[int]:
        lengths = super().compute_lengths(examples)
        return [length if length <= MAX_TOKENS - 2 else 0 for length in lengths]

    def build_pair_features(self, source: list[int], target: list[int], rng: Random) -> Features:
        segments = list(map(self.codec.add_special_tokens, (source, target)))
        return self._build_mlm_features(segments, rng)


class _MonolingualObjective(Objective):
    @property
    def name(self) -> str:
        return f"{self.direction.source}_{self.kind}"

    def encode_pairs(self, examples: Sequence[Example]) -> list[TokenPair]:
        rows = self.codec.encode([example["text"] for example in examples], self.direction.source)
        return [(token_ids, token_ids) for token_ids in rows]


class DenoisingObjective(_MonolingualObjective):
    """The paper's denoising auto-encoding (DAE)."""

    kind = "dae"

    def build_pair_features(self, source: list[int], target: list[int], rng: Random) -> Features:
        return super().build_pair_features(add_noise(source, self.codec.mask_id, rng), target, rng)


class MlmObjective(_MonolingualObjective):
    """Masked language modeling on windows of `max_length` tokens of the concatenated corpus."""

    kind = "mlm"
    codec: XnlgCodec

    def compute_lengths(self, examples: Sequence[Example]) -> list[int]:
        return [len(token_ids) + 1 for token_ids, _ in self.encode_pairs(examples)]

    def build_window_features(self, indices: Sequence[int], offset: int, rng: Random) -> Features:
        """Build the window that starts `offset` tokens into the sentences `indices`."""
        pairs = self.encode_pairs(self.read_examples(indices))
        token_ids = [token for sentence, _ in pairs for token in (*sentence, self.codec.eos_id)]
        window = token_ids[offset : offset + self.max_length - 1]
        return self._build_mlm_features([[self.codec.bos_id, *window]], rng)


@dataclass(frozen=True)
class TaskObjective(Objective):
    """Question or headline generation. `target_corpus` is aligned by row with `corpus`."""

    kind = "task"
    target_corpus: Corpus

    def compute_cache_key(self) -> str:
        key = super().compute_cache_key()
        return compute_fingerprint((key, str(self.direction), self.codec.config.reading))

    def read_examples(self, indices: Sequence[int]) -> list[Example]:
        field = TARGET_FIELDS[self.codec.config.task]
        sources = self.corpus.read_examples(indices)
        targets = self.target_corpus.read_examples(indices)
        pairs = zip(sources, targets, strict=True)
        return [source | {"target": target[field]} for source, target in pairs]

    def encode_pairs(self, examples: Sequence[Example]) -> list[TokenPair]:
        return [(source.token_ids, target) for source, target in self._encode_examples(examples)]

    def compute_lengths(self, examples: Sequence[Example]) -> list[int]:
        lengths = []
        for (source, is_truncated, _), target in self._encode_examples(examples):
            length = len(source) + 2 * len(target) if 0 < len(target) <= self.max_length else 0
            lengths.append(-length if is_truncated else length)
        return lengths

    def build_pair_features(self, source: list[int], target: list[int], rng: Random) -> Features:
        return self._build_seq2seq_features(source, target)

    def read_requests(self, indices: Sequence[int]) -> list[tuple[Request, str]]:
        return [(Request.from_example(row), row["target"]) for row in self.read_examples(indices)]

    def _encode_examples(
        self, examples: Sequence[Example]
    ) -> Iterator[tuple[EncodedSource, list[int]]]:
        direction = self.direction.languages
        requests = map(Request.from_example, examples)
        sources = [encode_source(self.codec, request, direction) for request in requests]
        targets = self.codec.encode([example["target"] for example in examples], direction.target)
        return zip(sources, targets, strict=True)
