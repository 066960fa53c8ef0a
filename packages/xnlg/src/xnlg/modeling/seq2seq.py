"""The encoder-decoder: BART's encoder and decoder, with language embeddings and a pointer network.

The fields of `XnlgConfig` are keys of `config.json`, and submodule names are state-dict keys.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, BartConfig, Cache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.models.bart.modeling_bart import BartDecoder, BartEncoder, BartPreTrainedModel
from transformers.utils import ModelOutput

from xnlg.config import UNTRAINED

FORMAT_VERSION = 1

type Stack = XnlgEncoder | XnlgDecoder


@strict
class XnlgConfig(BartConfig):
    model_type = "xnlg"

    format_version: int = FORMAT_VERSION
    base_model: str = ""
    languages: list[str] = field(default_factory=list)
    layer_norm_eps: float = 1e-12
    pointer_size: int = 0
    """The size of the pointer network's keys, or 0 for a model without one."""
    same_language: bool = False
    """Whether the decoder has an extra language embedding for all same-language directions."""
    spelling: str = "raw"
    """Text processing: raw (none), words (detokenize the output) or xlm (also Moses tokenize)."""
    do_lowercase_and_remove_accent: bool = True
    """Applies only if `spelling` is xlm. False for a cased XLM, such as XLM-17 or XLM-100."""
    task: str = UNTRAINED
    """After training: translation, questions or headlines."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Reading`. Empty unless the model is fine-tuned."""
    tie_word_embeddings: bool = False
    """The encoder and decoder share no weights. Each uses its embeddings as its output layer."""


@dataclass
class XnlgEncoderOutput(BaseModelOutput):
    source_ids: Tensor | None = None
    """The encoder's `input_ids`, which the pointer network copies from."""


def _extend_stack(stack: Stack, config: XnlgConfig, language_count: int) -> None:
    stack.embed_languages = nn.Embedding(language_count, config.d_model)
    stack.output_bias = nn.Parameter(torch.zeros(config.vocab_size))
    for module in stack.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config.layer_norm_eps


def _require_language_ids(language_ids: Tensor | None) -> Tensor:
    if language_ids is None:
        raise ValueError("give language_ids and decoder_language_ids: indices in config.languages")
    return language_ids


def _embed_inputs(stack: Stack, input_ids: Tensor, language_ids: Tensor) -> Tensor:
    language_ids = language_ids.view(len(language_ids), -1)
    return stack.embed_tokens(input_ids) + stack.embed_languages(language_ids)


def compute_vocabulary_logits(
    stack: Stack, hidden_states: Tensor, candidate_ids: Tensor | None = None
) -> Tensor:
    """Return logits for the tokens `candidate_ids`, by default for the whole vocabulary."""
    weight = stack.embed_tokens.weight
    bias = stack.output_bias
    if candidate_ids is not None:
        weight = weight.index_select(0, candidate_ids)
        bias = bias[candidate_ids]
    return nn.functional.linear(hidden_states, weight, bias).float()


class XnlgEncoder(BartEncoder):
    def __init__(self, config: XnlgConfig) -> None:
        super().__init__(config)
        _extend_stack(self, config, len(config.languages))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        language_ids: Tensor | None = None,
        segment_position_ids: Tensor | None = None,
        **options: Any,
    ) -> XnlgEncoderOutput:
        """`language_ids` is [batch], or [batch, length] for one language per token.

        `segment_position_ids` [batch, length] replaces the positions. Cross-lingual MLM uses it
        to restart them at the second sentence.
        """
        embeddings = _embed_inputs(self, input_ids, _require_language_ids(language_ids))
        if segment_position_ids is not None:
            # `BartEncoder.forward` adds the default position embeddings, so subtract them here.
            positions = self.embed_positions(input_ids, position_ids=segment_position_ids)[0]
            embeddings = embeddings + positions - self.embed_positions(input_ids)
        output = super().forward(inputs_embeds=embeddings, attention_mask=attention_mask, **options)
        return XnlgEncoderOutput(**output, source_ids=input_ids)


class XnlgDecoder(BartDecoder):
    def __init__(self, config: XnlgConfig) -> None:
        super().__init__(config)
        _extend_stack(self, config, len(config.languages) + config.same_language)
        self.pointer = Pointer(config.d_model, config.pointer_size) if config.pointer_size else None

    def forward(self, input_ids: Tensor, language_tags: Tensor, **options: Any) -> ModelOutput:
        embeddings = _embed_inputs(self, input_ids, language_tags)
        return super().forward(inputs_embeds=embeddings, **options)

    def get_language_tags(
        self, source_language_ids: Tensor | None, target_language_ids: Tensor | None
    ) -> Tensor:
        """Return each row's index in `embed_languages`.

        With `config.same_language`, all rows whose two languages are equal get the last index.
        Otherwise a small decoder learns the task only for the training language's embedding.
        """
        targets = _require_language_ids(target_language_ids)
        if not self.config.same_language:
            return targets
        is_same = targets.view(-1, 1) == _require_language_ids(source_language_ids).view(-1, 1)
        return targets.view(-1, 1).where(~is_same, len(self.config.languages))

    def add_source_positions(self, encoder_states: Tensor) -> Tensor:
        """Copying needs word order, which the top layers of a sentence encoder do not retain."""
        if not self.pointer:
            return encoder_states
        return encoder_states + self.pointer.places(self.embed_positions(encoder_states)) / 4


class Pointer(nn.Module):
    """Scores each source position in one softmax with the vocabulary, as in CopyNet.

    A position gets a learned bonus if the source token before it equals the last generated token.
    The bonus is language-independent, so it transfers to languages not seen in fine-tuning.
    """

    def __init__(self, hidden_size: int, key_size: int) -> None:
        super().__init__()
        self.query = nn.Linear(hidden_size, key_size + 1)  # feature 0 is the bonus
        self.key = nn.Linear(hidden_size, key_size)
        # Normalizes the source's position embeddings. The name is a key of stored checkpoints.
        self.places = nn.LayerNorm(hidden_size)

    def forward(
        self,
        logits: Tensor,
        hidden_states: Tensor,
        decoder_input_ids: Tensor,
        keys: Tensor,
        source_ids: Tensor,
    ) -> Tensor:
        """Add the copy probabilities to `logits` [batch, target_length, candidates].

        `decoder_input_ids` [batch, target_length] and `source_ids` [batch, source_length] index the
        last dimension of `logits`, with -1 for padding. `keys` is `self.key(encoder_states)`.
        """
        query = self.query(hidden_states)
        scores = (query[..., 1:] @ keys.mT).float() * keys.shape[-1] ** -0.5
        is_continuation = decoder_input_ids[:, :, None] == source_ids.roll(1, 1)[:, None]
        scores = scores + query[..., :1] * is_continuation
        scores = scores.masked_fill(source_ids[:, None] < 0, -torch.inf)
        # Sum the probabilities of all occurrences of a token into its first position.
        first_positions = (source_ids[:, :, None] == source_ids[:, None]).byte().argmax(-1)
        max_score = scores.detach().amax(-1, keepdim=True)
        sums = torch.zeros_like(scores).scatter_add(
            -1, first_positions[:, None].expand_as(scores), (scores - max_score).exp()
        )
        indices = source_ids.clamp_min(0)[:, None].expand_as(scores)
        log_ratio = sums.clamp_min(1e-30).log() + max_score - logits.gather(-1, indices)
        return logits.scatter_add(-1, indices, nn.functional.softplus(log_ratio) * (sums > 0))


class XnlgForConditionalGeneration(BartPreTrainedModel, GenerationMixin):
    """Takes BART's inputs, and each row's `language_ids` and `decoder_language_ids`."""

    config: XnlgConfig
    base_model_prefix = ""
    attention_model_type = "bart"  # enables the shared tree cache

    def __init__(self, config: XnlgConfig) -> None:
        super().__init__(config)
        self.encoder = XnlgEncoder(config)
        self.decoder = XnlgDecoder(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        language_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_language_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: XnlgEncoderOutput | None = None,
        labels: Tensor | None = None,
        candidate_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Seq2SeqLMOutput:
        """`candidate_ids` restricts the logits to those tokens: sorted, including the source's."""
        encoded = encoder_outputs or self.encoder(input_ids, attention_mask, language_ids)
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("give decoder_input_ids or labels")
            decoder_input_ids = nn.functional.pad(
                labels[:, :-1].clamp_min(0), (1, 0), value=self.config.decoder_start_token_id
            )
        encoder_states = self.decoder.add_source_positions(encoded[0])
        output = self.decoder(
            decoder_input_ids,
            self.decoder.get_language_tags(language_ids, decoder_language_ids),
            attention_mask=decoder_attention_mask,
            encoder_hidden_states=encoder_states,
            encoder_attention_mask=attention_mask,
            cache=cache,
            use_cache=use_cache,
            **options,
        )
        logits = compute_vocabulary_logits(self.decoder, output[0], candidate_ids)
        if pointer := self.decoder.pointer:
            source_ids: Any = encoded.source_ids
            if candidate_ids is not None:
                decoder_input_ids = torch.searchsorted(candidate_ids, decoder_input_ids)
                source_ids = torch.searchsorted(candidate_ids, source_ids)
            if attention_mask is not None:
                source_ids = source_ids.masked_fill(attention_mask == 0, -1)
            keys = pointer.key(encoder_states)
            logits = pointer(logits, output[0], decoder_input_ids, keys, source_ids)
        loss = None if labels is None else nn.functional.cross_entropy(logits.mT, labels)
        return Seq2SeqLMOutput(loss=loss, logits=logits, cache=output.cache)


AutoConfig.register("xnlg", XnlgConfig, exist_ok=True)
AutoModelForSeq2SeqLM.register(XnlgConfig, XnlgForConditionalGeneration, exist_ok=True)
