"""The result of every package's `evaluate`."""

from typing import Any


class Scores(dict[str, Any]):
    """Metrics by name, as `evaluate --json` writes them. Keys can also be read as attributes.

    `count` is the number of examples, and `signatures` has each metric's settings. Any other
    value that is not a number is a breakdown, which plain output omits.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count=count, signatures={})

    def add_metric(self, name: str, value: float | None, signature: str = "") -> None:
        """`value` is `None` if no example has what the metric needs."""
        self[name] = value
        if signature:
            self["signatures"][name] = signature

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None
