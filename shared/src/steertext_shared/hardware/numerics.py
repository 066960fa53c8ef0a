"""Checks that turn a floating-point overflow into an error."""

import math
import sys

from torch import Tensor

from steertext_shared.errors import InputError

_ADVICE = (
    "use --precision fp32 or bf16; if it persists, the weights have diverged: "
    "train with a lower --learning-rate"
)


def check_finite(values: Tensor, description: str) -> Tensor:
    """Return `values`, or raise if any is NaN or infinite."""
    if not values.isfinite().all():
        raise create_overflow_error(description)
    return values


def compute_perplexity(total_nll: float, token_count: float) -> float:
    """`total_nll` is the negative log-likelihood in nats, summed over `token_count` tokens."""
    mean_nll = total_nll / token_count
    if not mean_nll < math.log(sys.float_info.max):
        raise create_overflow_error("the perplexity")
    return math.exp(mean_nll)


def create_overflow_error(description: str) -> InputError:
    return InputError(f"{description} is NaN or infinite; {_ADVICE}")
