"""Runs the examples of the engines' page, which tests/test_docs.py lacks the libraries for."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[4] / "docs/neurologic/engines.md"
FORMULA = "pollen before honey & !flowers"


def run_example(module_name):
    blocks = re.findall(r"```py\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    (code,) = (block for block in blocks if block.startswith(f"from {module_name} "))
    exec(code, {})
