"""The rows of ROCStories and Story Cloze tables."""

import re
from itertools import islice
from pathlib import Path

from steertext_shared.io.delimited import MAX_HEADER_LINES
from steertext_shared.io.files import read_lines
from steertext_shared.io.records import Record

UNKNOWN_TITLE = "Unknown Title"
STORY_KEYS = ("sentence1", "inputsentence1")
"""A row that has one of these keys is a story."""

_SENTENCE_KEYS = [f"sentence{number}" for number in range(1, 6)]
_HEADER = re.compile(r"(?i)sentence1\W+(input)?sentence2")


def has_story_header(path: Path, encoding: str) -> bool:
    """Only regular files are inspected, because a pipe cannot be read twice."""
    lines = read_lines(path, encoding=encoding) if path.is_file() else ()
    return any(
        _HEADER.search(line.text) and not line.text.lstrip().startswith(("{", "["))
        for line in islice(lines, MAX_HEADER_LINES)
    )


def parse_story(record: Record) -> str:
    """Return the title line and the five sentences. A Story Cloze row gets its correct ending."""
    keys = _SENTENCE_KEYS
    if "inputsentence1" in record.fields:
        ending_key = f"randomfifthsentencequiz{record.fields.get('answerrightending', '')}"
        keys = [*(f"input{key}" for key in keys[:4]), ending_key]
    if missing_keys := [key for key in keys if not record.get_string(key)]:
        raise record.build_error(
            f"this story has no {missing_keys[0]}; give it five sentences, "
            "or name one column of text with --column"
        )
    cells = (record.get_string(key) or "" for key in ("storytitle", *keys))
    title, *sentences = (" ".join(cell.split()) for cell in cells)
    return f"{title or UNKNOWN_TITLE}\n{' '.join(sentences)}"
