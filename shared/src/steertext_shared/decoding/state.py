"""Decoder state: from each row's parent and next token to its next log-probabilities."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from steertext_shared.hardware.numerics import create_overflow_error
from steertext_shared.hardware.process_state import trim_heap

Prompt = Sequence[int] | Tensor
"""Token ids, or an encoder's output: [tokens, hidden size]."""


class LogitNormalizer:
    """Converts logits to log-probabilities, and detects an overflow without waiting for a GPU."""

    def __init__(self, device: torch.device, suppressed_ids: Tensor | None = None) -> None:
        """`suppressed_ids` get probability 0."""
        self.suppressed_ids = suppressed_ids
        self.has_overflow = torch.zeros((), dtype=torch.bool, device=device)
        self.defers_check = device.type != "cpu"
        """If true, a NaN row becomes zeros, and only `check_overflow` raises."""

    def compute_log_probs(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        """Normalize the last position of `logits`, [rows, positions, vocabulary], in fp32."""
        scores = logits[:, -1].float().contiguous() if out is None else out.copy_(logits[:, -1])
        torch.log_softmax(scores, -1, out=scores)
        is_nan = scores[:, :1].isnan()  # one NaN or +inf logit makes its whole row NaN
        self.has_overflow |= is_nan.any()
        if self.defers_check:
            scores.masked_fill_(is_nan, 0)
        else:
            self.check_overflow()
        if self.suppressed_ids is not None:
            scores.index_fill_(1, self.suppressed_ids, -torch.inf)
        return scores

    def check_overflow(self) -> None:
        if self.has_overflow:
            raise create_overflow_error("the model's output")


class DecoderState(Protocol):
    """Starts with one row per input. An input's rows stay contiguous, and inputs stay in order."""

    log_probs: Tensor
    """[rows, vocabulary] in fp32. A selection rule may modify it in place."""
    normalizer: LogitNormalizer

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Make row i the previous row `parents[i]` followed by `tokens[i]`."""

    def fork(self) -> DecoderState:
        """A copy for lookahead. It is valid until this state advances."""

    def check_overflow(self) -> None:
        """Raise if a step of this state or of a fork gave NaN. Call it before using results."""
        self.normalizer.check_overflow()


def supports_padding(model: PreTrainedModel) -> bool:
    """A causal model without a `position_ids` parameter would count left padding as positions."""
    parameters = inspect.signature(model.forward).parameters
    return model.config.is_encoder_decoder or "position_ids" in parameters


class StandardState(DecoderState):
    """Decodes any architecture with transformers' cache, which is reordered at each step."""

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Prompt],
        prefix: list[int],
        normalizer: LogitNormalizer | None = None,
    ) -> None:
        """`prefix` starts an encoder-decoder's decoder."""
        if model.device.type == "cpu":
            trim_heap()
        self.model = model
        self.normalizer = normalizer or LogitNormalizer(model.device)
        self.input_names = inspect.signature(model.forward).parameters.keys()
        self.cache: Cache | None = None
        self.encoder_states: Tensor | None = None
        side = "right" if prefix else "left"
        rows = [torch.as_tensor(prompt) for prompt in prompts]
        self.tokens, self.mask = (
            pad_sequence(tensors, batch_first=True, padding_side=side).to(model.device)
            for tensors in (rows, [torch.ones(len(row), dtype=torch.long) for row in rows])
        )
        if prefix:
            self.encoder_states = self.tokens
            if not self.tokens.is_floating_point():
                self.encoder_states = model.get_encoder()(self.tokens, attention_mask=self.mask)[0]
            self.tokens = self.mask.new_tensor([prefix] * len(prompts))
        self._run_model()

    def _run_model(self) -> None:
        new_tokens = self.tokens if self.cache is None else self.tokens[:, -1:]
        inputs: dict[str, Any] = {"cache": self.cache, "use_cache": True}
        if self.encoder_states is not None:
            encoder_outputs = BaseModelOutput(self.encoder_states)
            inputs |= {"decoder_input_ids": new_tokens, "encoder_outputs": encoder_outputs}
        else:
            positions = (self.mask.cumsum(-1) - 1).clamp_min(0)[:, -new_tokens.shape[1] :]
            inputs |= {"input_ids": new_tokens, "position_ids": positions, "logits_to_keep": 1}
        if supports_padding(self.model):
            inputs["attention_mask"] = self.mask
        output = self.model(**{name: inputs[name] for name in inputs if name in self.input_names})
        # Without a standard `Cache`, the model processes the whole sequence at each step.
        cache = output.get("cache")
        self.cache = cache if isinstance(cache, Cache) and "cache" in self.input_names else None
        self.log_probs = self.normalizer.compute_log_probs(output.logits)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        parent_rows, new_tokens = self.tokens.new_tensor([parents, tokens])
        self.tokens = torch.cat([self.tokens[parent_rows], new_tokens[:, None]], 1)
        self.mask = self.mask[parent_rows]
        if self.encoder_states is None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        else:
            self.encoder_states = self.encoder_states[parent_rows]
        if self.cache is not None:
            self.cache.reorder_cache(parent_rows)
        self._run_model()

    def fork(self) -> StandardState:
        forked = copy.copy(self)
        forked.cache = copy.deepcopy(self.cache)
        return forked
