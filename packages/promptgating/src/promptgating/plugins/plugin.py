"""The metadata and weights of one plugin."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from steertext_shared.errors import InputError

PLACEHOLDER = "{}"
PRE_ENCODER_PREFIX = "pre_encoder."


@dataclass(frozen=True, kw_only=True, eq=False)
class Plugin:
    """The field names are stored in the safetensors header."""

    name: str
    aspect: str
    value: str | None
    """`None` for a free-form plugin, which takes a text at each call."""
    text: str
    """The constraint text. For a free-form plugin, {} is replaced by the caller's text."""
    backbone: str
    fingerprint: Sequence[float]
    """A sample of the backbone's weights, which identifies it under any name."""
    start: Sequence[str]
    """The decoder's start tokens."""
    separator: str = " "
    """Inserted between keywords."""
    choices: Sequence[str] = ()
    """If not empty, the only texts that a free-form plugin accepts."""
    language: str | None = None
    """The language token of the constraint text, such as mBART's de_DE."""
    base: Sequence[str] = ()
    """The name and `identity` of the plugin that this one was trained on, and requires."""
    slot: int | None = None
    """If all plugins of a row have a slot, all texts get the lowest slot's segment vector."""
    training: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    """prompt [p, d] and segment [d]; optionally gates, offsets [p, layers, d] and pre_encoder.*."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(
                f"{self.name!r} cannot name a plugin; use letters, digits, '.', '_' and '-'"
            )
        if self.value is None and self.text.count(PLACEHOLDER) != 1:
            raise InputError(
                f"a free-form plugin's text needs one {PLACEHOLDER}, not {self.text!r}"
            )

    @cached_property
    def identity(self) -> str:
        """A content hash, equal for all copies of a plugin."""
        digest = hashlib.sha256()
        for key in sorted(self.weights):
            digest.update(self.weights[key].tobytes())
        digest.update(repr((self.aspect, self.value, self.text, self.slot)).encode())
        return digest.hexdigest()[:16]

    def takes_text(self, aspect: str) -> bool:
        """Whether this is a free-form plugin for `aspect`."""
        return self.value is None and self.aspect == aspect

    def matches_backbone(self, fingerprint: Sequence[float]) -> bool:
        """The tolerance allows for rounding the backbone to 16 bits."""
        has_equal_length = len(fingerprint) == len(self.fingerprint)
        return has_equal_length and np.allclose(fingerprint, self.fingerprint, rtol=0.01, atol=1e-6)

    def check_backbone(self, fingerprint: Sequence[float], model_name: str) -> None:
        if not self.matches_backbone(fingerprint):
            raise InputError(
                f"the plugin {self.name} was trained on {self.backbone}, and "
                f"{model_name or 'this model'} has other weights; use that model, or retrain it"
            )

    def get_metadata(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "weights"}

    def get_sizes(self) -> dict[str, int]:
        layers = {key.split(".")[1] for key in self.weights if key.startswith(PRE_ENCODER_PREFIX)}
        return {
            "prompt_length": len(self.weights["prompt"]),
            "gates": "gates" in self.weights,
            "pre_encoder_layers": len(layers),
            "parameters": sum(weight.size for weight in self.weights.values()),
        }


def get_base_identities(plugins: Sequence[Plugin]) -> set[str]:
    return {plugin.base[1] for plugin in plugins if plugin.base}
