"""Reads a glossary, and finds its source terms in a text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from neurologic_ltl.logic.formula import Phrase
from neurologic_ltl.logic.matching import find_matches
from neurologic_ltl.logic.terms import Term, is_abbreviation, takes_particles
from neurologic_ltl.types import TermOccurrence
from steertext_shared.errors import InputError
from steertext_shared.io.files import get_suffix, with_line_context
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records
from steertext_shared.tokenization.words import WORD, split_normalized_words

type GlossarySource = Glossary | Mapping[str, str] | str | Path

_SCHEMA = Schema(
    ("source",),
    ("target", "variants", "forbidden", "inflect"),
    text_key_advice='start the glossary with the header "source,target"',
    encoding_flag="--glossary-encoding",
)
_LIST_SEPARATOR = re.compile(r"[|;\n]")
_MIN_PLURALIZED_LENGTH = 3


class Glossary:
    """Source terms and their renderings. A repeated source term adds variants to its first one."""

    def __init__(self, terms: Iterable[Term]) -> None:
        terms_by_source: dict[str, Term] = {}
        for term in terms:
            _add_term(terms_by_source, term)
        self.terms = tuple(terms_by_source.values())
        self._forms_by_word: dict[str, list[tuple[Phrase, Term]]] = defaultdict(list)
        # A listed source term precedes another term's plural, and wins if both match.
        forms = [(_build_source_phrase(term.source), term) for term in self.terms]
        forms.sort(key=lambda form: form[0].kind != "exact")
        forms += [
            (_build_source_phrase(p), t) for t in self.terms for p in _build_plurals(t.source)
        ]
        for phrase, term in forms:
            self._forms_by_word[_get_index_key(phrase.text)].append((phrase, term))

    @classmethod
    def from_file(cls, path: str | Path, *, encoding: str = "utf-8") -> Glossary:
        """Read CSV, TSV or JSON with source and target, and the other fields of `Term` if any."""
        path = Path(path)
        is_known_format = get_suffix(path) in (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
        options = ReadOptions(input_format="auto" if is_known_format else "csv", encoding=encoding)
        terms_by_source: dict[str, Term] = {}
        for record in read_records(path, _SCHEMA, options):
            term = _parse_term(record)
            with with_line_context(record.line):
                _add_term(terms_by_source, term)
        return cls(terms_by_source.values())

    def find_terms(self, text: str) -> tuple[TermOccurrence, ...]:
        """Return the occurrences of source terms in text order. Of two that overlap, the longer."""
        keys = dict.fromkeys(map(_get_index_key, WORD.findall(text)))
        occurrences = [
            TermOccurrence(term, match.start, match.end)
            for key in keys
            for phrase, term in self._forms_by_word.get(key, ())
            for match in find_matches([phrase], text)
        ]
        is_covered = bytearray(len(text))
        selected = []
        for occurrence in sorted(occurrences, key=lambda o: (o.start - o.end, o.start)):
            _, start, end = occurrence
            if not any(is_covered[start:end]):
                is_covered[start:end] = b"\1" * (end - start)
                selected.append(occurrence)
        return tuple(sorted(selected, key=lambda occurrence: occurrence.start))


def resolve_glossary(source: GlossarySource | None) -> Glossary | None:
    """Accept a `Glossary`, a file's path, or a mapping from source terms to targets."""
    if isinstance(source, str | Path):
        return Glossary.from_file(source)
    if isinstance(source, Mapping):
        return Glossary(Term(*pair) for pair in source.items())
    if not isinstance(source, Glossary | None):
        raise InputError("glossary must be a Glossary, a path, or a dict of sources and targets")
    return source


def _parse_term(record: Record) -> Term:
    for key in record.fields.keys() - {"source", *_SCHEMA.other_keys}:
        for similar_key in get_close_matches(key, _SCHEMA.other_keys, n=1, cutoff=0.65):
            if similar_key not in record.fields:
                raise record.build_error(f'unknown column "{key}"; did you mean "{similar_key}"?')
    if "target" not in record.fields:
        raise record.build_error(f'there is no "target"; {_SCHEMA.text_key_advice}')
    source = record.text.strip()
    target = (record.get_string("target") or "").strip()
    if not source or not target:
        raise record.build_error("a term needs a source and a target; add both, or remove the row")
    if _LIST_SEPARATOR.search(target) and not _LIST_SEPARATOR.search(source):
        raise record.build_error(
            f'"target" lists several renderings: {target!r:.60}; move all but one to "variants"'
        )
    variants = _parse_list(record, "variants")
    forbidden = _parse_list(record, "forbidden")
    inflect_fields = {"inflect": record.fields.get("inflect")}
    settings = replace(record, fields=inflect_fields).parse_settings(Term)
    with with_line_context(record.line):
        return Term(source, target, variants, forbidden, **settings)


def _parse_list(record: Record, key: str) -> tuple[str, ...]:
    texts = record.get_strings(key)
    if texts and not isinstance(record.fields.get(key), list):
        if ", " in texts[0] and not _LIST_SEPARATOR.search(texts[0]):
            raise record.build_error(
                f'"{key}" has a comma; separate renderings with |, or end a single one with |'
            )
        texts = [part for text in texts for part in _LIST_SEPARATOR.split(text)]
    return tuple(filter(None, map(str.strip, texts)))


def _add_term(terms_by_source: dict[str, Term], term: Term) -> None:
    key = " ".join((term.source if is_abbreviation(term.source) else term.source.lower()).split())
    if first := terms_by_source.get(key):
        renderings = tuple(dict.fromkeys(first.renderings + term.renderings))
        forbidden = tuple(dict.fromkeys(first.forbidden + term.forbidden))
        inflect = first.inflect and term.inflect
        term = replace(first, variants=renderings[1:], forbidden=forbidden, inflect=inflect)
    terms_by_source[key] = term


def _build_source_phrase(text: str) -> Phrase:
    if is_abbreviation(text.removesuffix("s")):
        return Phrase(text, "exact")
    return Phrase(text, "prefix" if takes_particles(text) else "phrase")


def _build_plurals(text: str) -> list[str]:
    """Return the regular English plural. French, Spanish and Portuguese share its -s."""
    if len(text) < _MIN_PLURALIZED_LENGTH or not (text[-1].isascii() and text[-1].isalpha()):
        return []
    if re.search("(s|x|z|ch|sh)$", text):
        return [text + "es"]
    return [text[:-1] + "ies" if re.search("[^aeiou]y$", text) else text + "s"]


def _get_index_key(text: str) -> str:
    """Return the first word. A Korean word has particles, so its key is its first two letters."""
    word = split_normalized_words(text.upper())[0].replace("i\u0307", "i")
    return word[:2] if takes_particles(word[0]) else word
