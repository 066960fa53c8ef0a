"""Decodes sentences with a BART model: a denoiser, the generator or the baseline."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

from lewis.decoding.slot_search import Fills, SlotBeam, TokenIds
from lewis.edits.operations import split_template
from lewis.edits.words import MASK, Words, is_within_limit, split_words
from lewis.modeling.serialization import LoadedModel
from lewis.modeling.tokenization import Seq2SeqInput, encode_prompts
from steertext_shared.decoding.beam_search import Beam, BeamSettings
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import Processors, SearchInput
from steertext_shared.decoding.search import run_search
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.models.features import get_decoder_start_token

_EXTRA_TOKENS = 12
"""The fills' token budget, in addition to twice the number of tokens that they replace."""


class Seq2SeqGenerator:
    def __init__(self, loaded: LoadedModel, device_config: DeviceConfig) -> None:
        model, tokenizer, record = loaded
        model.generation_config.forced_bos_token_id = tokenizer.bos_token_id
        self.language_model = LanguageModel.from_owned_model(model, tokenizer, device_config)
        self.tokenizer = tokenizer
        self._start_ids = [get_decoder_start_token(model.generation_config), tokenizer.bos_token_id]
        self.lowercase = record.lowercase
        self.encode = lru_cache(1 << 14)(self._encode)
        vocabulary = tokenizer.get_vocab()
        self._word_start_ids = {i for token, i in vocabulary.items() if token.startswith("Ġ")}
        self._special_ids = set(tokenizer.all_special_ids)

    def _encode(self, text: str) -> TokenIds:
        return tuple(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def generate(
        self,
        inputs: Sequence[Seq2SeqInput],
        beam_size: int,
        batch_size: int | None = None,
        processors: Processors | None = None,
    ) -> list[list[Words]]:
        """Return each input's distinct rewrites, best first. All contain its template's words."""
        processors = processors or Processors(None, self.tokenizer, len(inputs))
        pending = [item for item in inputs if item.template is None or MASK in item.template]
        prompts = encode_prompts(self.tokenizer, pending)
        mean_row_count = math.ceil(beam_size / 2)  # forced tokens and pruning shrink most beams
        outputs = self.language_model.map_batches(
            partial(self._search_batch, beam_size=beam_size, processors=processors),
            list(zip(pending, prompts, strict=True)),
            list(map(len, prompts)),
            batch_size or self.language_model.get_default_batch_size(mean_row_count),
        )
        return [
            next(outputs) if item.template is None or MASK in item.template else [item.template]
            for item in inputs
        ]

    def _search_batch(
        self,
        batch: Sequence[tuple[Seq2SeqInput, list[int]]],
        beam_size: int,
        processors: Processors,
    ) -> list[list[Words]]:
        inputs, prompts = zip(*batch, strict=True)
        beams = [self._build_beam(item, beam_size) for item in inputs]
        search_inputs = [SearchInput(item.input_index, self._start_ids) for item in inputs]
        rule = processors.build_rule(beams, search_inputs, self.tokenizer.eos_token_id, beam_size)
        run_search(self.language_model.prefill(prompts), rule)
        return list(map(self._decode_results, inputs, beams, strict=True))

    def _build_beam(self, item: Seq2SeqInput, beam_size: int) -> SlotBeam | Beam:
        eos_token_id = self.tokenizer.eos_token_id
        source_length = len(self.encode(" ".join(item.source or ())))
        max_length = (self.language_model.context_window or 1024) - 4
        if item.template is None:
            settings = BeamSettings(
                beam_size=beam_size,
                num=beam_size,
                max_new_tokens=min(max_length, 2 * source_length + _EXTRA_TOKENS),
                min_new_tokens=3,
                end_tokens=(eos_token_id,),
                forced_start=self.language_model.forced_start,
            )
            return Beam(settings)
        first, *rest = map(" ".join, split_template(item.template))
        segments = [self.encode(first), *(self.encode(text and f" {text}") for text in rest)]
        segments[-1] += (eos_token_id,)
        unspaced_second = self.encode(rest[0]) + (eos_token_id,) * (len(rest) == 1)
        template_length = sum(map(len, segments))
        replaced_length = max(source_length - template_length, item.template.count(MASK))
        available_length = max_length - template_length - len(unspaced_second)
        return SlotBeam(
            segments,
            unspaced_second,
            beam_size=beam_size,
            token_budget=min(2 * replaced_length + _EXTRA_TOKENS, available_length),
            word_start_ids=self._word_start_ids,
            banned_ids=self._special_ids,
        )

    def _decode_results(self, item: Seq2SeqInput, beam: SlotBeam | Beam) -> list[Words]:
        """Rewrites that are empty, over `MAX_BYTES` or invalid UTF-8 are dropped."""
        results: list[Fills]
        if isinstance(beam, Beam):
            results = [(result.tokens,) for result in beam.get_results() if result.reason == "end"]
        else:
            results = [fills for _, fills in beam.get_results()]
        segments = split_template(item.template or (MASK,))  # the baseline fills a single slot
        rewrites = []
        for fills in results:
            texts = self.tokenizer.backend_tokenizer.decode_batch(list(map(list, fills)))
            words = segments[0]
            for text, segment in zip(texts, segments[1:], strict=True):
                words += split_words(text, lowercase=self.lowercase).words + segment
            if words and is_within_limit(words) and not any("\ufffd" in text for text in texts):
                rewrites.append(words)
        return list(dict.fromkeys(rewrites))
