"""Masking and encoding examples into the features that the trainer reads."""

import random
from collections import Counter
from dataclasses import dataclass

from ilm.data.examples import Example, InvalidMaskError
from ilm.data.masking import MaskSampler
from ilm.modeling.layout import Layout, Role
from steertext_shared.errors import InputError
from steertext_shared.io.formatting import format_counts
from steertext_shared.models.features import TARGET, Features, build_causal_features
from steertext_shared.training.trainer import FeatureDataset

_MAX_VALIDATION_EXAMPLES = 512
_MAX_MASK_ATTEMPTS = 64
_ANSWER_PARTS = {Role.MASKED: TARGET, Role.SPAN_END: TARGET}

type _Parts = dict[Role, int]
"""The roles that have labels, and their parts. The loss is the sum of each part's mean."""


@dataclass(frozen=True)
class FeatureBuilder:
    layout: Layout
    sampler: MaskSampler
    seed: int
    skip_counts: Counter[str]

    def build_dataset(
        self, sized_examples: list[tuple[Example, int]], *, train_context: bool
    ) -> FeatureDataset:
        """Documents are masked on access. One without a valid mask is replaced by the next."""
        parts = _ANSWER_PARTS | {Role.COPIED: TARGET}
        if train_context:
            parts[Role.CONTEXT] = TARGET + 1
        usable = [
            (example, length)
            for example, length in sized_examples
            if example.spans is None or self._try_encode(example, parts)
        ]
        self._check_not_empty(len(usable))

        def build_features(index: int, epoch: int) -> Features:
            for offset in range(len(usable)):
                example, _ = usable[(index + offset) % len(usable)]
                if features := self._try_encode(example, parts, epoch, is_counted=offset == 0):
                    return features
            raise InputError("the mask gives no valid example for any of the documents")

        return FeatureDataset(build_features, [length for _, length in usable])

    def build_validation_features(self, examples: list[Example]) -> list[Features]:
        """Encode a random subset of `examples`, with labels on the answers only."""
        count = min(_MAX_VALIDATION_EXAMPLES, len(examples))
        subset = random.Random(self.seed).sample(examples, count)
        rows = [row for example in subset if (row := self._try_encode(example, _ANSWER_PARTS))]
        self._check_not_empty(len(rows))
        return rows

    def _check_not_empty(self, example_count: int) -> None:
        if not example_count:
            raise InputError(f"no example can be used ({format_counts(self.skip_counts)})")

    def _try_encode(
        self, example: Example, parts: _Parts, epoch: int = 0, *, is_counted: bool = True
    ) -> Features | None:
        """Return `None` for a dropped example, which `skip_counts` includes if `is_counted`."""

        def encode_masked(masked: Example) -> Features:
            token_ids, roles = self.layout.encode_example(masked)
            features = build_causal_features(token_ids, [parts.get(role, 0) for role in roles])
            if not any(features["parts"]):
                raise InvalidMaskError("nothing is masked")
            return features

        try:
            if example.spans is not None:
                return encode_masked(example)
            seed = (self.seed, epoch)
            return self.sampler.sample_example(example, seed, encode_masked, _MAX_MASK_ATTEMPTS)
        except InvalidMaskError as error:
            self.skip_counts[error.counter_key] += is_counted
            return None
