"""IFEval's instructions (Zhou et al. 2023): their strict checks, formulas and token budgets.

The checks follow IFEval's definitions and do not use NeuroLogic's matcher. Each formula is written
to imply its check. It cannot quite do so in these cases, which count as failures if they occur:

- Punkt has a learned list of abbreviations, so its sentence count can differ from `sentences()`.
- An ending is followed by a symbol outside `_TRAILING_CHARACTERS`, or has a line break inside.
- Two paragraph dividers have only whitespace between them, other than that in `_DIVIDER_GAPS`.
- A text with a word count has an unspaced script, in which `words()` counts characters.
"""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from nltk.tokenize import PunktTokenizer

Instruction = dict[str, Any]
"""IFEval's `kwargs` for one instruction, and its instruction id under the key "id"."""

KEYWORDS = "keywords:existence"
FORBIDDEN_WORDS = "keywords:forbidden_words"
FREQUENCY = "keywords:frequency"
NO_COMMA = "punctuation:no_comma"
ENDING = "startend:end_checker"
POSTSCRIPT = "detectable_content:postscript"
FIXED_ANSWER = "detectable_format:constrained_response"
WORD_COUNT = "length_constraints:number_words"
SENTENCE_COUNT = "length_constraints:number_sentences"
PARAGRAPH_COUNT = "length_constraints:number_paragraphs"

BASE_TOKEN_BUDGET = 320
_BUDGET_MULTIPLE = 640
_TOKENS_PER_UNIT = {"num_words": 1.5, "num_sentences": 24, "num_paragraphs": 80, "frequency": 32}

_COMPARISONS = {"at least": operator.ge, "less than": operator.lt}
_OPERATORS = {"at least": ">=", "less than": "<"}
_ANSWERS = tuple(f"My answer is {answer}." for answer in ("yes", "no", "maybe"))
_POSTSCRIPT_PATTERNS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
_DIVIDER = "***"
_DIVIDER_GAPS = (" ", "\n", "\n\n")
_TRAILING_CHARACTERS = " \n.,;:!?*_)]'\"`"


def check_instruction(instruction: Instruction, text: str) -> bool:
    """Whether `text` follows `instruction`. As in IFEval, a blank text follows none."""
    return bool(text.strip()) and _CHECKS[instruction["id"]](instruction, text)


def build_formula(instructions: Iterable[Instruction]) -> str:
    clauses = (clause for item in instructions for clause in _CLAUSE_BUILDERS[item["id"]](item))
    return " & ".join(dict.fromkeys(clauses))


def compute_token_budget(instructions: Iterable[Instruction]) -> int:
    """320 tokens, unless a count in `instructions` needs more at the rates in `_TOKENS_PER_UNIT`.

    A larger budget is rounded up to a multiple of 640.
    """
    token_count = max(
        rate * (item.get(key) or 0)
        for item in instructions
        for key, rate in _TOKENS_PER_UNIT.items()
    )
    if token_count <= BASE_TOKEN_BUDGET:
        return BASE_TOKEN_BUDGET
    return _BUDGET_MULTIPLE * math.ceil(token_count / _BUDGET_MULTIPLE)


def get_required_keywords(instructions: Sequence[Instruction]) -> list[str]:
    keywords = [word for item in instructions for word in item.get("keywords") or ()]
    return keywords + [
        item["keyword"]
        for item in instructions
        if item["id"] == FREQUENCY and item["relation"] == "at least"
    ]


def quote_phrase(phrase: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", phrase) + '"'


@cache
def _load_punkt() -> PunktTokenizer:
    return PunktTokenizer("english")


def _count_occurrences(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text, re.IGNORECASE))


def _compare_count(item: Instruction, key: str, count: int) -> bool:
    return _COMPARISONS[item["relation"]](count, item[key])


def _check_paragraph_count(item: Instruction, text: str) -> bool:
    """A blank first or last paragraph is not counted. Any other blank paragraph fails."""
    has_text = [bool(paragraph.strip()) for paragraph in text.split(_DIVIDER)]
    return all(has_text[1:-1]) and sum(has_text) == item["num_paragraphs"]


_CHECKS = {
    KEYWORDS: lambda item, text: all(_count_occurrences(word, text) for word in item["keywords"]),
    FORBIDDEN_WORDS: lambda item, text: (
        not any(_count_occurrences(rf"\b{word}\b", text) for word in item["forbidden_words"])
    ),
    FREQUENCY: lambda item, text: _compare_count(
        item, "frequency", _count_occurrences(item["keyword"].strip(), text)
    ),
    NO_COMMA: lambda _, text: "," not in text,
    ENDING: lambda item, text: (
        text.strip().strip('"').lower().endswith(item["end_phrase"].strip().lower())
    ),
    POSTSCRIPT: lambda item, text: (
        _count_occurrences(_POSTSCRIPT_PATTERNS[item["postscript_marker"]], text) > 0
    ),
    FIXED_ANSWER: lambda _, text: any(answer in text for answer in _ANSWERS),
    WORD_COUNT: lambda item, text: _compare_count(
        item, "num_words", _count_occurrences(r"\w+", text)
    ),
    SENTENCE_COUNT: lambda item, text: _compare_count(
        item, "num_sentences", len(_load_punkt().tokenize(text))
    ),
    PARAGRAPH_COUNT: _check_paragraph_count,
}
INSTRUCTION_IDS = frozenset(_CHECKS)


def _ban_substrings(*substrings: str) -> list[str]:
    return [f"!substring({quote_phrase(substring)})" for substring in substrings]


def _format_comparison(item: Instruction, key: str, counter: str) -> str:
    return f"{counter} {_OPERATORS[item['relation']]} {item[key]}"


def _build_frequency_clauses(item: Instruction) -> list[str]:
    """IFEval counts substrings. A minimum counts whole words here, so that "warm" is no "war"."""
    keyword = quote_phrase(item["keyword"].strip())
    operand = keyword if item["relation"] == "at least" else f"substring({keyword})"
    return [_format_comparison(item, "frequency", f"count({operand})")]


def _build_ending_clauses(item: Instruction) -> list[str]:
    """`ends` allows punctuation after the phrase, and IFEval does not."""
    phrase = item["end_phrase"].strip()
    extended_phrases = (phrase + character for character in _TRAILING_CHARACTERS)
    return [f"ends({quote_phrase(phrase)})", *_ban_substrings(*extended_phrases)]


def _build_postscript_clauses(item: Instruction) -> list[str]:
    """IFEval accepts a marker with no text after it. The formula does not."""
    marker = quote_phrase(item["postscript_marker"])
    return [f"exact({marker})", f"!ends({marker})"]


def _build_word_count_clauses(item: Instruction) -> list[str]:
    """An underscore is a word character in IFEval only."""
    return [_format_comparison(item, "num_words", "words()"), *_ban_substrings("_")]


def _build_sentence_count_clauses(item: Instruction) -> list[str]:
    """Punkt and `sentences()` disagree on ellipses and on numbered lists."""
    comparison = _format_comparison(item, "num_sentences", "sentences()")
    return [comparison, '!starts("1")', *_ban_substrings("..", "\n1.")]


def _build_paragraph_count_clauses(item: Instruction) -> list[str]:
    """`count` includes overlapping occurrences, and dividers beside a blank paragraph."""
    divider = quote_phrase(_DIVIDER)
    return [
        f"count(substring({divider})) == {item['num_paragraphs'] - 1}",
        f"!starts({divider})",
        f"!ends({divider})",
        *_ban_substrings(_DIVIDER + "*", *(_DIVIDER + gap + _DIVIDER for gap in _DIVIDER_GAPS)),
    ]


_CLAUSE_BUILDERS = {
    KEYWORDS: lambda item: [quote_phrase(word) for word in item["keywords"]],
    FORBIDDEN_WORDS: lambda item: ["!" + quote_phrase(word) for word in item["forbidden_words"]],
    FREQUENCY: _build_frequency_clauses,
    NO_COMMA: lambda _: _ban_substrings(","),
    ENDING: _build_ending_clauses,
    POSTSCRIPT: _build_postscript_clauses,
    FIXED_ANSWER: lambda _: [f"({' | '.join(f'exact({quote_phrase(a)})' for a in _ANSWERS)})"],
    WORD_COUNT: _build_word_count_clauses,
    SENTENCE_COUNT: _build_sentence_count_clauses,
    PARAGRAPH_COUNT: _build_paragraph_count_clauses,
}
