"""Formats a result with ANSI colours."""

from itertools import groupby

from neurologic_ltl.types import Result
from steertext_shared.io.formatting import escape_to_one_line

_STYLES = {"prompt": "\x1b[2m", "match": "\x1b[1;32m", "text": ""}
_RESET = "\x1b[0m"


def highlight_matches(prompt: str, result: Result) -> str:
    """Return one line with `prompt` dimmed and the matches and terms in green."""
    full_text = prompt + result.text
    styles = ["prompt"] * len(prompt) + ["text"] * len(result.text)
    spans = [(m.start, m.end) for m in result.matches] + [(t.start, t.end) for t in result.terms]
    for start, end in spans:
        styles[len(prompt) + start : len(prompt) + end] = ["match"] * (end - start)
    runs = groupby(zip(styles, full_text.rstrip(), strict=False), key=lambda pair: pair[0])
    return "".join(
        _STYLES[style] + escape_to_one_line("".join(character for _, character in run)) + _RESET
        for style, run in runs
    )
