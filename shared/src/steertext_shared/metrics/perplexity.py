"""Perplexity under a causal language model."""

from collections.abc import Sequence

from steertext_shared.decoding.scoring import compute_log_probs
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.hardware.numerics import compute_perplexity
from steertext_shared.models.encoder import tokenize_within_limit
from steertext_shared.models.inference import optimize_for_inference
from steertext_shared.models.loading import load_pretrained


class PerplexityScorer:
    """Scores each text after the model's BOS token, or its EOS token if it has none."""

    def __init__(self, name: str, device_config: DeviceConfig) -> None:
        model, tokenizer = load_pretrained(name, device_config.dtype)
        has_bos = tokenizer.bos_token_id is not None
        self.start_token = tokenizer.bos_token_id if has_bos else tokenizer.eos_token_id
        if model.config.is_encoder_decoder or self.start_token is None:
            raise InputError(f"{name!r} cannot score texts; give a causal model such as GPT-2")
        self.module = model.to(device_config.device)
        self.tokenizer = tokenizer
        optimize_for_inference(model, tokenizer, device_config)

    def compute_nll(self, texts: Sequence[str]) -> list[tuple[float, int]]:
        """Each text's negative log-likelihood in nats, and its token count."""
        if not texts:
            return []
        rows = tokenize_within_limit(self.module, self.tokenizer, texts, add_special_tokens=False)
        log_probs = compute_log_probs(self.module, [[self.start_token, *row] for row in rows])
        return [(0.0 - row.sum().item(), len(row)) for row in log_probs]

    def compute_perplexity(self, texts: Sequence[str]) -> float | None:
        """The perplexity over all tokens of `texts`, or `None` if there are none."""
        total_nll, token_count = map(sum, zip(*self.compute_nll(texts), strict=True))
        return compute_perplexity(total_nll, token_count) if token_count else None
