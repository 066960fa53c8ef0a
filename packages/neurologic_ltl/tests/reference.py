"""The semantics of formulas, evaluated directly on a string, without symbols or automata."""

import operator
import unicodedata
from functools import lru_cache
from itertools import pairwise

import regex

from neurologic_ltl.logic.formula import Comparison, Operation, Phrase
from steertext_shared.tokenization.words import UNSPACED

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
MARK = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]"
WORD = regex.compile(rf"{UNSPACED}{MARK}*|[[\p{{L}}\p{{N}}{MARK}]--{UNSPACED}]+", regex.V1)
STRAIGHT_QUOTES = str.maketrans("‘’“”\xa0", "''\"\" ")
ADDRESS = regex.compile(r"\S*\w(://|@\w|\.[a-z]{2})\S*")
ABBREVIATION = regex.compile(r"[a-zA-Z0-9]|(?i:mrs?|ms|dr|st|vs|prof|jr|sr)")


@lru_cache(1 << 16)
def normalize_text(text, case_sensitive, is_substring):
    text = unicodedata.normalize("NFD", text.translate(STRAIGHT_QUOTES))
    text = text if case_sensitive else text.casefold().replace("i\u0307", "i")
    return text if is_substring else regex.sub(r"\s+", " ", text)


@lru_cache(1 << 12)
def find_words(text):
    return [match.span() for match in WORD.finditer(text)]


def has_valid_neighbours(phrase, text, start, end):
    before = text[:start]
    after = text[end:]
    if phrase.kind != "substring":
        boundaries = [start] if phrase.kind == "prefix" else [start, end]
        if any(left < offset < right for left, right in find_words(text) for offset in boundaries):
            return False
    if phrase.kind in ("prefix", "substring"):
        return not regex.match(r"\p{M}", after)
    if ADDRESS.fullmatch(phrase.text):
        is_continued = regex.match(r"[-./_@:?#=&%+~]?[^\W_]|/[?#]", after)
        return not is_continued and not regex.search(r"[^\W_][-.@/_+]\Z", before)
    return not (
        (phrase.text[0].isdigit() and regex.search(r"\d[.,:]\Z", before))
        or (phrase.text[-1].isdigit() and regex.match(r"[.,:]\d", after))
    )


@lru_cache(1 << 16)
def find_spans(phrase, text, case_sensitive=False):
    """Compare `phrase` with every slice of `text`."""
    mode = case_sensitive or phrase.kind == "exact", phrase.kind == "substring"
    expected = normalize_text(phrase.text, *mode)
    spans = []
    for start in range(len(text)):
        for end in range(start + 1, len(text) + 1):
            actual = normalize_text(text[start:end], *mode)
            if not expected.startswith(actual):
                break
            if actual == expected and has_valid_neighbours(phrase, text, start, end):
                spans.append((start, end))
    return spans


def measure_lengths(text):
    words = find_words(text)
    sentence_count = paragraph_count = min(1, len(words))
    for (start, end), (next_start, _) in pairwise(words):
        gap = text[end:next_start]
        paragraph_count += bool(regex.search(r"\n\s*\n", gap))
        if ABBREVIATION.fullmatch(text[start:end]) and not text[:start].endswith(("'", "’")):
            gap = gap.removeprefix(".")
        sentence_count += bool(regex.search(r"[。！？]|[.!?][^\s,;:]*\s", gap))
    return {"words": len(words), "sentences": sentence_count, "paragraphs": paragraph_count}


def list_phrases(formula):
    if isinstance(formula, Phrase):
        return [formula]
    return [phrase for operand in formula.operands for phrase in list_phrases(operand)]


def expand_before(formula):
    first, second = formula.operands
    until = Operation("U", (Operation("!", (second,)), first))
    return Operation("&", (until, Operation("F", (second,))))


def list_required_phrases(formula, is_positive=True):
    """Return the phrases of which one more occurrence can make `formula` equal `is_positive`."""
    if isinstance(formula, Phrase):
        return [formula] if is_positive else []
    if isinstance(formula, Comparison):
        holds = RELATIONS[formula.relation]
        verdicts = [holds(n, formula.value) == is_positive for n in range(formula.value + 2)]
        return list_phrases(formula) if (False, True) in pairwise(verdicts) else []
    if formula.operator == "before":
        return list_required_phrases(expand_before(formula), is_positive)
    return [
        phrase
        for index, operand in enumerate(formula.operands)
        for phrase in list_required_phrases(
            operand, is_positive != (formula.operator in ("!", "->") and index == 0)
        )
    ]


def evaluate_formula(formula, text, *, case_sensitive=False, banned=(), allowed=None):
    word_starts = [start for start, _ in find_words(text)]
    word_count = len(word_starts)

    def list_spans(*phrases):
        return [span for phrase in phrases for span in find_spans(phrase, text, case_sensitive)]

    def count_words_before(offset):
        return sum(start < offset for start in word_starts)

    def evaluate_at(node, index):
        """`index` is that of a word, or `None` outside temporal operators."""
        if isinstance(node, Phrase):
            return any(index in (None, count_words_before(s)) for s, _ in list_spans(node))
        if isinstance(node, Comparison):
            count = len({end for _, end in list_spans(*list_phrases(node))})
            value = count if node.function == "count" else measure_lengths(text)[node.function]
            return RELATIONS[node.relation](value, node.value)
        if node.operator in ("&", "|"):
            combine = all if node.operator == "&" else any
            return combine(evaluate_at(operand, index) for operand in node.operands)
        left = node.operands[0]
        right = node.operands[-1]
        later = range(index or 0, word_count)
        match node.operator:
            case "starts":
                return any(count_words_before(s) == 0 for s, _ in list_spans(*list_phrases(node)))
            case "ends":
                spans = list_spans(*list_phrases(node))
                return any(count_words_before(end) == word_count for _, end in spans)
            case "!":
                return not evaluate_at(left, index)
            case "->":
                return not evaluate_at(left, index) or evaluate_at(right, index)
            case "X":
                return len(later) > 1 and evaluate_at(left, later[1])
            case "F":
                return any(evaluate_at(left, j) for j in later)
            case "G":
                return all(evaluate_at(left, j) for j in later)
            case "U" | "W":
                for j in later:
                    if evaluate_at(right, j):
                        return True
                    if not evaluate_at(left, j):
                        return False
                return node.operator == "W"
        return evaluate_at(expand_before(node), index)

    if allowed is not None:
        texts = [*allowed, *(phrase.text.strip() for phrase in list_required_phrases(formula))]
        spans = list_spans(*map(Phrase, filter(None, texts)))
        if not all(any(start <= offset < end for start, end in spans) for offset in word_starts):
            return False
    return not list_spans(*map(Phrase, banned)) and evaluate_at(formula, None)
