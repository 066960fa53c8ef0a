"""Paragraphs, sentences and words, as (start, end) offsets that exclude outer whitespace."""

import re
from functools import lru_cache

import regex

from ilm.config import DEFAULT_LANGUAGE
from steertext_shared.tokenization.sentences import Span, find_sentence_spans, trim_spans
from steertext_shared.tokenization.words import WORD

COMPOUND_WORD = regex.compile(rf"(?:{WORD.pattern})(?:['’-](?:{WORD.pattern}))*", regex.V1)

_LINE = re.compile(r".+")
_STANZA = re.compile(r".*\S.*(?:\n.*\S.*)*")


def count_words(text: str) -> int:
    """Hyphens and apostrophes join words, so "well-known" and "don't" count as one each."""
    return len(COMPOUND_WORD.findall(text))


def find_paragraphs(text: str, *, verse: bool = False) -> list[Span]:
    """A paragraph is a line or, if `verse`, a stanza between blank lines."""
    pattern = _STANZA if verse else _LINE
    return trim_spans(text, (match.span() for match in pattern.finditer(text)))


def find_sentences(
    text: str, paragraph: Span, *, verse: bool = False, language: str = DEFAULT_LANGUAGE
) -> list[Span]:
    """If `verse`, each line of `paragraph` is a sentence."""
    if verse:
        return trim_spans(text, (match.span() for match in _LINE.finditer(text, *paragraph)))
    return find_sentence_spans(text, paragraph, language)


def find_words(text: str, sentence: Span) -> list[Span]:
    """Return the Treebank tokens of `sentence`, which include punctuation marks and clitics."""
    start, end = sentence
    return [(start + left, start + right) for left, right in _find_treebank_spans(text[start:end])]


@lru_cache(1024)
def _find_treebank_spans(sentence: str) -> list[Span]:
    from nltk.tokenize import NLTKWordTokenizer

    spans = []
    offset = 0
    for token in NLTKWordTokenizer().tokenize(sentence):
        while sentence[offset].isspace():
            offset += 1
        # The tokenizer replaces a double quote by two characters.
        length = 1 if sentence[offset] == '"' else len(token)
        spans.append((offset, offset + length))
        offset += length
    return spans
