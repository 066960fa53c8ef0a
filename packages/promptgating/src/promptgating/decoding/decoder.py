"""Batched decoding of tokenized requests, by sampling or by beam search."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import cast

from promptgating.config import KEYWORDS, GenerateConfig, TranslateConfig
from promptgating.decoding.joint_state import JointState
from promptgating.decoding.sampling import (
    ContinuationSampler,
    ProcessedSampler,
    Sample,
    TokenSets,
    truncate_to_sentences,
)
from promptgating.modeling.gates import Gating
from promptgating.plugins.keywords import find_missing_keywords
from promptgating.plugins.library import PluginTexts
from promptgating.types import Result, StopReason
from steertext_shared.decoding.beam_search import Beam, BeamSettings
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import ProcessorBatch, Processors, SearchInput
from steertext_shared.decoding.search import run_search
from steertext_shared.decoding.state import DecoderState
from steertext_shared.models.features import collate_features

TokenIds = tuple[int, ...]

# Samples that share an encoder pass attend over one cache, whose cost grows with their number.
_MAX_SAMPLES_PER_CACHE = 16


@dataclass(frozen=True)
class EncodedRequest:
    index: int
    """The index among the call's requests."""
    opening: str
    opening_ids: list[int]
    plugin_texts: PluginTexts
    input_ids: TokenIds
    """The encoder's input."""
    start_ids: TokenIds
    """The decoder's start tokens."""
    config: GenerateConfig | TranslateConfig
    seeds: Sequence[str] = ()
    """One for each sample. Empty for a translation."""

    @property
    def search_input(self) -> SearchInput:
        return SearchInput(self.index, [*self.start_ids, *self.opening_ids], self.opening.rstrip())

    def build_result(self, text: str, score: float, stop_reason: StopReason) -> Result:
        """`text` includes the opening."""
        plugins = self.plugin_texts
        keywords = tuple(word for p in plugins if p.aspect == KEYWORDS for word in plugins[p])
        missing = tuple(find_missing_keywords(keywords, text.removeprefix(self.opening)))
        names = tuple(sorted(plugin.name for plugin in plugins))
        return Result(text, self.opening, names, keywords, missing, score, stop_reason)


def sample_continuations(
    model: LanguageModel,
    gating: Gating,
    token_sets: TokenSets,
    requests: list[EncodedRequest],
    batch_size: int | None,
    processors: Processors,
) -> Iterator[Result]:
    """Yield one result for each request. `batch_size` counts samples."""

    def prefill_groups(
        batch: Sequence[EncodedRequest], samples: list[Sample]
    ) -> Iterator[tuple[DecoderState, list[Sample]]]:
        """With `processors`, a state's openings have equal lengths, so that they end together."""
        groups = defaultdict(list)
        for index, request in enumerate(batch):
            groups[request.start_ids, len(request.opening_ids) if processors else 0].append(index)
        for (start_ids, _), indices in groups.items():
            inputs, rows = _share_encoder_inputs([batch[index].input_ids for index in indices])
            for index, row in zip(indices, rows, strict=True):
                samples[index].row = row
            yield _prefill_decoder(model, gating, inputs, start_ids), [samples[i] for i in indices]

    def sample_batch(batch: Sequence[tuple[EncodedRequest, str]]) -> list[Sample]:
        samples = [
            Sample(r.opening, r.opening_ids, cast(GenerateConfig, r.config), random.Random(seed))
            for r, seed in batch
        ]
        groups = prefill_groups([request for request, _ in batch], samples)
        if processors:
            inputs = [request.search_input for request, _ in batch]
            processor_batch = ProcessorBatch(processors, inputs, token_sets.eos_id)
            sampler = ProcessedSampler(samples, token_sets, processor_batch)
            run_search(_read_openings(groups, token_sets), sampler)
        else:
            for state, group in groups:
                run_search(state, ContinuationSampler(group, token_sets))
        return samples

    seeded = [(request, seed) for request in requests for seed in request.seeds]
    lengths = [len(request.opening_ids) for request, _ in seeded]
    samples = processors.map_batches(model, sample_batch, seeded, lengths, batch_size, 1)
    for request in requests:
        best, *alternatives = (
            _build_continuation(request, sample, processors)
            for sample in islice(samples, len(request.seeds))
        )
        yield replace(best, alternatives=tuple(alternatives))


def _read_openings(
    groups: Iterable[tuple[DecoderState, list[Sample]]], token_sets: TokenSets
) -> JointState:
    """Advance each state through its samples' openings, and give them their rows in the result."""
    states: list[DecoderState] = []
    for state, samples in groups:
        sampler = ContinuationSampler(samples, token_sets)
        for _ in samples[0].opening_ids:
            state.advance(*sampler(state))
        first_row = sum(len(previous.log_probs) for previous in states)
        for sample in samples:
            sample.row += first_row
        states.append(state)
    return JointState(states)


def _build_continuation(request: EncodedRequest, sample: Sample, processors: Processors) -> Result:
    """A text at the limit is not truncated if that would violate a processor's constraint."""
    texts = [truncate_to_sentences(sample.text)] if sample.stop_reason == "length" else []
    strip = str.rstrip if request.opening[-1:].strip() else str.strip
    text = processors.select_text(
        request.index, sample.token_ids, *map(strip, [*texts, sample.text])
    )
    score = sample.log_prob / len(sample.token_ids)
    return request.build_result(request.opening + text, score, sample.stop_reason)


def search_translations(
    model: LanguageModel,
    gating: Gating,
    requests: list[EncodedRequest],
    batch_size: int | None,
    processors: Processors,
) -> Iterator[Result]:
    """Yield one result for each request, whose `config` must have `max_new_tokens` set."""
    eos_id = model.tokenizer.eos_token_id

    def build_result(request: EncodedRequest, beam: Beam) -> Result:
        results = []
        for token_ids, score, stop_reason in beam.get_results():
            text = model.tokenizer.decode(token_ids, skip_special_tokens=True).strip()
            text = processors.select_text(request.index, token_ids, text)
            results.append(request.build_result(text, score, cast(StopReason, stop_reason)))
        return replace(results[0], alternatives=tuple(results[1:]))

    def translate_batch(batch: Sequence[EncodedRequest]) -> list[Result]:
        beams = [
            Beam(
                BeamSettings(
                    **vars(r.config), end_tokens=(eos_id,), scores_can_increase=bool(processors)
                )
            )
            for r in batch
        ]
        groups = defaultdict(list)
        for index, request in enumerate(batch):
            groups[() if processors else request.start_ids].append(index)
        for indices in groups.values():
            group = [batch[index] for index in indices]
            states = [
                _prefill_decoder(model, gating, [request.input_ids for request in run], start_ids)
                for start_ids, run in groupby(group, lambda request: request.start_ids)
            ]
            inputs = [request.search_input for request in group]
            rule = processors.build_rule([beams[i] for i in indices], inputs, eos_id, beam_size)
            run_search(JointState(states) if len(states) > 1 else states[0], rule)
        return list(map(build_result, batch, beams, strict=True))

    beam_size = max(cast(TranslateConfig, request.config).beam_size for request in requests)
    lengths = [len(request.input_ids) for request in requests]
    return processors.map_batches(model, translate_batch, requests, lengths, batch_size, beam_size)


def _share_encoder_inputs(inputs: list[TokenIds]) -> tuple[list[TokenIds], list[int]]:
    """Return the rows to encode, and the row index of each of `inputs`."""
    # All caches are padded to the largest, so no row gets more than the mean number of samples.
    samples_per_row = min(_MAX_SAMPLES_PER_CACHE, len(inputs) // len(set(inputs)))
    rows: dict[tuple[TokenIds, int], int] = {}
    counts: Counter[TokenIds] = Counter()
    row_indices = []
    for input_ids in inputs:
        key = input_ids, counts[input_ids] // samples_per_row
        row_indices.append(rows.setdefault(key, len(rows)))
        counts[input_ids] += 1
    return [input_ids for input_ids, _ in rows], row_indices


def _prefill_decoder(
    model: LanguageModel, gating: Gating, inputs: Sequence[TokenIds], start_ids: TokenIds
) -> DecoderState:
    batch = collate_features([{"input_ids": list(ids), "mask": [1] * len(ids)} for ids in inputs])
    tensors = (tensor.to(model.module.device) for tensor in batch.values())
    states = gating(model.module.get_encoder(), *tensors)
    unpadded = [row[: len(ids)] for row, ids in zip(states, inputs, strict=True)]
    return model.prefill(unpadded, start_ids)
