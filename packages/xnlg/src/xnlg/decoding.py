"""Beam search restricted to a decoding vocabulary.

The beam itself, with its pruning, is `steertext_shared.decoding.beam_search.Beam`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from steertext_shared.decoding.beam_search import Beam, BeamSettings, FinishedHypothesis
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import Processors, SearchInput
from steertext_shared.decoding.search import Selection, run_search
from steertext_shared.decoding.state import DecoderState, StandardState
from steertext_shared.decoding.tree_cache import convert_to_tree_state
from steertext_shared.hardware.kernels import optimize_linear_layers
from xnlg.modeling.seq2seq import XnlgForConditionalGeneration
from xnlg.modeling.stock import get_output_parameters, get_output_scale, select_output_rows
from xnlg.text.languages import Direction
from xnlg.text.respelling import Respellings

_MAX_RESTRICTED_SHARE = 0.9


class EncodedRequest(NamedTuple):
    source_ids: list[int]
    is_truncated: bool
    direction: Direction
    uses_vocabulary: bool
    copyable_ids: list[int]
    """Source tokens that are allowed in addition to the decoding vocabulary."""
    settings: BeamSettings
    search_input: SearchInput
    respellings: Respellings


def run_beam_search(
    language_model: LanguageModel,
    requests: Sequence[EncodedRequest],
    vocabularies: Sequence[Tensor],
    processors: Processors,
) -> list[list[FinishedHypothesis]]:
    """Return each request's best hypotheses. `vocabularies` has its allowed ids, including EOS.

    Without `processors`, which need a score for every token, all `vocabularies` must be equal.
    """
    model = language_model.module
    scored_ids = vocabularies[0]
    # Scoring all tokens needs no copy of their output embeddings.
    if processors or len(scored_ids) > _MAX_RESTRICTED_SHARE * model.config.vocab_size:
        scored_ids = torch.arange(model.config.vocab_size, device=model.device)
    is_xnlg = isinstance(model, XnlgForConditionalGeneration)
    decoder_class = _RestrictedXnlgDecoder if is_xnlg else _RestrictedDecoder
    decoder = decoder_class(model, requests, vocabularies, scored_ids)
    candidate_ids = decoder.candidate_ids.tolist()
    prefix = list(map(candidate_ids.index, requests[0].search_input.prompt_ids))
    eos_index = candidate_ids.index(model.config.eos_token_id)
    beams = [Beam(replace(request.settings, end_tokens=(eos_index,))) for request in requests]
    inputs = [request.search_input for request in requests]
    width = max(request.settings.beam_size for request in requests)
    rule = processors.build_rule(beams, inputs, eos_index, width)

    def select_tokens(state: DecoderState) -> Selection:
        parents, tokens = rule(state)
        decoder.request_indices = decoder.request_indices[parents]
        return parents, tokens

    prompts = [
        states[: len(request.source_ids)]
        for states, request in zip(decoder.encoder_states, requests, strict=True)
    ]
    state = StandardState(decoder, prompts, prefix)
    uses_tree_cache = language_model.uses_tree_cache
    run_search(convert_to_tree_state(state) if uses_tree_cache else state, select_tokens)
    return [
        [
            hypothesis._replace(tokens=tuple(candidate_ids[index] for index in hypothesis.tokens))
            for hypothesis in beam.get_results()
        ]
        for beam in beams
    ]


class _RestrictedDecoder:
    """The model interface of a `DecoderState`, whose tokens are indices in `candidate_ids`.

    This class runs a stock encoder-decoder.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        requests: Sequence[EncodedRequest],
        vocabularies: Sequence[Tensor],
        scored_ids: Tensor,
    ) -> None:
        self.model = model
        self.config = model.config
        self.device = model.device
        rows = [torch.tensor(request.source_ids) for request in requests]
        source_ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(self.device)
        self.request_indices = torch.arange(len(requests))  # of each hypothesis
        prefixes = [request.search_input.prompt_ids for request in requests]
        self.prefix_ids = source_ids.new_tensor(prefixes)  # [requests, prefix length]

        copyable_ids = [source_ids.new_tensor(request.copyable_ids) for request in requests]
        input_ids = [source_ids[source_ids >= 0], self.prefix_ids.flatten()]
        self.candidate_ids = torch.cat([scored_ids, *copyable_ids, *input_ids]).unique()
        masks = {ids: ~torch.isin(self.candidate_ids, ids) for ids in set(vocabularies)}
        self.is_banned = torch.stack([masks[ids] for ids in vocabularies])
        for is_banned, token_ids in zip(self.is_banned, copyable_ids, strict=True):
            is_banned[torch.searchsorted(self.candidate_ids, token_ids)] = False
        self.output_layer = _build_output_layer(*self._get_output_parameters(), self.candidate_ids)
        self.encoder_states = self._encode_sources(source_ids, requests)

    def _get_output_parameters(self) -> tuple[Tensor, Tensor | None]:
        return get_output_parameters(self.model)

    def _encode_sources(self, source_ids: Tensor, requests: Sequence[EncodedRequest]) -> Tensor:
        """`source_ids` is [requests, length], with -1 for padding."""
        is_token = source_ids >= 0
        input_ids = source_ids.where(is_token, self.config.pad_token_id)
        return self.model.get_encoder()(input_ids=input_ids, attention_mask=is_token.long())[0]

    def _run_decoder(self, input_ids: Tensor, **options: Any) -> tuple[Tensor, Cache]:
        """Return the logits of the last position, [hypotheses, 1, candidates], and the cache."""
        output = self.model.get_decoder()(input_ids=input_ids, **options)
        hidden_states = output[0][:, -1:] * get_output_scale(self.model)
        return self.output_layer(hidden_states).float(), output.cache

    def forward(
        self,
        decoder_input_ids: Tensor,
        encoder_outputs: BaseModelOutput,
        attention_mask: Tensor,
        decoder_attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **options: Any,
    ) -> Seq2SeqLMOutput:
        """The first call, which has no `cache`, reads each request's own decoder prefix."""
        logits, cache = self._run_decoder(
            self.prefix_ids if cache is None else self.candidate_ids[decoder_input_ids],
            attention_mask=decoder_attention_mask,
            encoder_hidden_states=encoder_outputs[0],
            encoder_attention_mask=attention_mask,
            cache=cache,
            use_cache=True,
            **options,
        )
        logits.masked_fill_(self.is_banned[self.request_indices, None], -torch.inf)
        return Seq2SeqLMOutput(logits=logits, cache=cache)

    __call__ = forward


class _RestrictedXnlgDecoder(_RestrictedDecoder):
    """Adds the language embeddings and the pointer network of `XnlgForConditionalGeneration`."""

    def _get_output_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.model.decoder.embed_tokens.weight, self.model.decoder.output_bias

    def _encode_sources(self, source_ids: Tensor, requests: Sequence[EncodedRequest]) -> Tensor:
        decoder = self.model.decoder
        is_token = source_ids >= 0
        source_languages, target_languages = source_ids.new_tensor(
            [list(map(self.config.languages.index, request.direction)) for request in requests]
        ).T
        encoded = self.model.encoder(source_ids.clamp_min(0), is_token.long(), source_languages)
        encoder_states = decoder.add_source_positions(encoded[0])
        self.language_tags = decoder.get_language_tags(source_languages, target_languages)
        if decoder.pointer:
            self.pointer_keys = decoder.pointer.key(encoder_states)
            source_indices = torch.searchsorted(self.candidate_ids, source_ids)
            self.source_indices = source_indices.masked_fill(~is_token, -1)
        return encoder_states

    def _run_decoder(self, input_ids: Tensor, **options: Any) -> tuple[Tensor, Cache]:
        rows = self.request_indices
        output = self.model.decoder(input_ids, self.language_tags[rows], **options)
        logits = self.output_layer(output[0]).float()
        if pointer := self.model.decoder.pointer:
            indices = torch.searchsorted(self.candidate_ids, input_ids)
            keys = self.pointer_keys[rows]
            logits = pointer(logits, output[0], indices, keys, self.source_indices[rows])
        return logits, output.cache


def _build_output_layer(weight: Tensor, bias: Tensor | None, candidate_ids: Tensor) -> nn.Module:
    weight, bias = select_output_rows(weight, bias, candidate_ids)
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    output_layer = nn.Sequential(layer)
    optimize_linear_layers(output_layer, pack=False)
    return output_layer
