"""The beam search of transformers' `generate`, for requests without a constraint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.loops import AdjustLogProbs
from neurologic_ltl.decoding.results import merge_results, strip_answer
from neurologic_ltl.types import Result
from steertext_shared.decoding.beam_search import Beam, BeamSettings, select_next_tokens
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.search import Selection, run_search
from steertext_shared.decoding.state import DecoderState


def search_plainly(
    language_model: LanguageModel,
    batch: Sequence[EncodedRequest],
    adjust_log_probs: AdjustLogProbs | None,
    early_stopping: bool,
) -> list[Result]:
    config = batch[0].request.config
    conditions = batch[0].stop_conditions
    settings = BeamSettings(
        beam_size=config.beam_size,
        num=config.num,
        min_new_tokens=config.min_new_tokens,
        max_new_tokens=0,
        length_penalty=config.length_penalty,
        no_repeat_ngram_size=config.ngram_size,
        end_tokens=conditions.end_tokens,
        forced_start=language_model.forced_start,
        forced_end=language_model.forced_end,
    )
    stop_fn = conditions.completes_stop_string if conditions.stop_strings else None
    create_beam = partial(Beam, stop_fn=stop_fn, dedup_key_fn=conditions.get_dedup_key)
    beams = [create_beam(replace(settings, max_new_tokens=e.token_budget)) for e in batch]

    def select_tokens(state: DecoderState) -> Selection:
        active_beams = {index: beam for index, beam in enumerate(beams) if len(beam.scores)}
        if adjust_log_probs:
            start = len(settings.forced_start)
            sequences = [(i, beam.sequences[:, start:]) for i, beam in active_beams.items()]
            adjust_log_probs(sequences, state.log_probs)
        if early_stopping:
            blocks = state.log_probs.split([len(beam.scores) for beam in active_beams.values()])
            for beam, log_probs in zip(active_beams.values(), blocks, strict=True):
                if len(beam.finished) >= config.beam_size:
                    log_probs.fill_(-np.inf)  # a beam with no extension is finished
        return select_next_tokens(beams, state)

    run_search(language_model.prefill([encoded.prompt for encoded in batch]), select_tokens)
    return [
        merge_results(
            [
                Result(_decode_text(encoded, tokens, reason), True, score, reason, tokens=tokens)
                for tokens, score, reason in beam.get_results()
            ]
        )
        for encoded, beam in zip(batch, beams, strict=True)
    ]


def _decode_text(encoded: EncodedRequest, tokens: Sequence[int], stop_reason: str) -> str:
    text = encoded.stop_conditions.decode_text(tokens, stop_reason)
    return strip_answer(encoded, text)
