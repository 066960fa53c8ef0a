"""The training loss of a plugin: negative log-likelihood, and the terms of `Objective`."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from promptgating.config import Objective
from promptgating.modeling.backbone import get_layers
from steertext_shared.models.features import compute_label_losses

# The contrast loss is near 0 once the negative markers' total probability is below e^-5.
_CONTRAST_MARGIN = 5.0


class PluginLoss:
    """A batch may have two masks from `FeatureBuilder`: `is_restrained` and `is_urgent`."""

    def __init__(self, model: PreTrainedModel, objective: Objective, marker_scores: Tensor) -> None:
        """`marker_scores` is `TokenStatistics.compute_marker_scores()`, [vocabulary]."""
        self.model = model
        self.objective = objective
        self.positive_scores = marker_scores.clamp_min(0).float()
        self.negative_ids = (marker_scores < 0).nonzero()[:, 0]
        self.negative_log_weights = (-marker_scores[self.negative_ids]).log().float()

    def __call__(self, wrapped_model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        """Return [rows, labels]. Without gradients, in validation, this is the plain likelihood."""
        head = self.model.get_output_embeddings()
        objective = self.objective
        if not torch.is_grad_enabled():
            return compute_label_losses(wrapped_model, head, batch)
        head_outputs: list[Tensor] = []  # [labels in the batch, vocabulary]
        attentions: list[Tensor] = []  # each is [rows, heads, labels, encoder positions]
        with ExitStack() as hooks:
            if "is_urgent" in batch:
                hooks.enter_context(
                    head.register_forward_hook(lambda *call: self._apply_urgency(call[2], batch))
                )
            hooks.enter_context(
                head.register_forward_hook(lambda *call: head_outputs.append(call[2][0]))
            )
            for layer in get_layers(self.model.get_decoder()) if "is_restrained" in batch else ():
                attention = getattr(layer, "encoder_attn", None) or layer.layer[1].EncDecAttention
                hooks.enter_context(
                    attention.register_forward_hook(lambda *call: attentions.append(call[2][-1]))
                )
            losses = compute_label_losses(wrapped_model, head, batch, objective.label_smoothing)
        has_label = batch["parts"] > 0
        positive_scores = self.positive_scores.to(losses.device)[batch["labels"]]
        losses = losses * (1 + objective.emphasis * positive_scores)
        if attentions:
            weights = torch.cat(attentions, 1).float() * batch["is_restrained"][:, None, None]
            losses = losses + objective.restraint * weights.sum(-1).square().mean(1) * has_label
        if objective.contrast and len(self.negative_ids):
            contrast = self._compute_contrast(head_outputs[0]) * objective.contrast
            losses = losses.index_put((has_label,), contrast, accumulate=True)
        return losses

    def _compute_contrast(self, logits: Tensor) -> Tensor:
        negative_logits = logits[:, self.negative_ids.to(logits.device)].float()
        negative_logits = negative_logits + self.negative_log_weights.to(logits.device)
        log_mass = negative_logits.logsumexp(-1) - logits.float().logsumexp(-1)
        return nn.functional.softplus(log_mass + _CONTRAST_MARGIN)

    def _apply_urgency(self, logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Subtract `urgency` from each marked label's logit, at all positions up to its own.

        The plugin learns to compensate, which raises these logits at inference.
        """
        has_label = batch["parts"] > 0
        is_pending = batch["is_urgent"][:, None].expand(-1, has_label.shape[1], -1).triu()
        positions, columns = is_pending[has_label].nonzero(as_tuple=True)
        token_ids = batch["labels"][has_label.nonzero()[positions, 0], columns]
        penalty = logits.new_tensor(-self.objective.urgency)
        return logits[0].index_put((positions, token_ids), penalty, accumulate=True)[None]
