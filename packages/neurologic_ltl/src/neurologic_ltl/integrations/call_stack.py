"""Reads the arguments that an inference engine does not pass to a logits processor."""

import inspect
from typing import Any


def find_caller_locals(qualified_name: str) -> dict[str, Any] | None:
    """Return the local variables of the innermost running call of `qualified_name`, if any."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == qualified_name:
            return frame.f_locals
    return None
