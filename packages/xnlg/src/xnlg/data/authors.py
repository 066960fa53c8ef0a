"""Converts corpora in the XNLG authors' file layout."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from steertext_shared.errors import InputError
from steertext_shared.io.records import ReadOptions, Record
from xnlg.config import TARGET_FIELDS
from xnlg.data.directory import PARALLEL, TEXT, DataDirectory
from xnlg.data.preprocessing import build_examples, write_corpus
from xnlg.data.readers import list_files, read_aligned

# The letter that names each field's file, as in train.q.en.
_FIELD_LETTERS = {
    "questions": {"text": "e", "question": "q", "answer": "a"},
    "headlines": {"text": "x", "headline": "y"},
}


def prepare_authors(
    directory: Path, output: Path, *, encoding: str = "utf-8", overwrite: bool = False
) -> Counter[str]:
    """Convert every corpus under `directory`. Return the counts of written and skipped rows."""
    counts = Counter[str]()
    options = ReadOptions(input_format="lines", encoding=encoding)
    for kind, name, split, paths in filter(None, map(_identify_corpus, list_files(directory))):
        files = {field: (path, options) for field, path in paths.items()}
        rows = map(_remove_bpe_marks, read_aligned(files, by_line=True))
        field_keys = {field: [field] for field in list(paths)[:2]}
        examples = build_examples(kind, name, field_keys, rows, counts)
        if kind in TARGET_FIELDS and "text" not in paths:  # only the targets were translated
            examples = (row.fields for row in rows)
        output_path = DataDirectory(output).get_path(kind, name, split)
        write_corpus(examples, output_path, counts, overwrite=overwrite)
    if not counts:
        raise InputError(
            f"{directory} has no files such as en.train, train.en-zh.en or train.q.en; "
            "give the text files that the .pth files were made from"
        )
    return counts


def _remove_bpe_marks(row: Record) -> Record:
    fields = {field: re.sub("@@( |$)", "", text) for field, text in row.fields.items()}
    return replace(row, fields=fields)


def _identify_corpus(path: Path) -> tuple[str, str, str, dict[str, Path]] | None:
    """Return a corpus's kind, name, split and paths by field. One file of each corpus matches."""
    if match := re.fullmatch(r"([a-z]{2,3})\.(train|valid|test)", path.name):
        return TEXT, match[1], match[2], {"text": path}
    if match := re.fullmatch(r"(train|valid|test)\.(([a-z]{2,3})-([a-z]{2,3}))\.\3", path.name):
        paths = {code: path.with_suffix(f".{code}") for code in match.group(3, 4)}
        return PARALLEL, "-".join(sorted(paths)), match[1], paths
    if match := re.fullmatch(r"(train|dev|test)\.([qy])\.([a-z]{2,3}(?:-[a-z]{2,3})?)", path.name):
        split, target_letter, name = match.groups()
        kind = "questions" if target_letter == "q" else "headlines"
        paths = {
            field: path.with_name(f"{split}.{letter}.{name}")
            for field, letter in _FIELD_LETTERS[kind].items()
        }
        if "-" in name and not paths["text"].exists():
            paths = {TARGET_FIELDS[kind]: path}
        return kind, name.replace("-", "2"), split.replace("dev", "valid"), paths
    return None
