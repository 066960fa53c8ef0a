"""Turns generated tokens into results, and verifies them against their formulas."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from neurologic_ltl.decoding.beam_results import Generation
from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.loops import SampledToken
from neurologic_ltl.decoding.stop_conditions import StopConditions
from neurologic_ltl.logic.clauses import Junction, accepts_text
from neurologic_ltl.logic.formula import iterate_phrases
from neurologic_ltl.logic.inflection import inflect_formula
from neurologic_ltl.logic.matching import Match, find_matches
from neurologic_ltl.types import Result


def collect_samples(
    steps: Iterator[list[SampledToken]], conditions: StopConditions
) -> list[Generation]:
    rows: dict[int, list[SampledToken]] = defaultdict(list)
    for step in steps:
        for sampled in step:
            rows[sampled.row].append(sampled)
    generations = []
    for row in rows.values():
        last = row[-1]
        stop_reason = (
            "end"
            if last.token in conditions.end_tokens
            else "stop"
            if last.is_finished
            else "length"
        )
        tokens = tuple(sampled.token for sampled in row)
        generations.append(
            Generation(tokens, last.log_prob, stop_reason, last.is_forced, last.is_extended)
        )
    return generations


def merge_results(results: Sequence[Result]) -> Result:
    return replace(results[0], alternatives=tuple(results[1:]))


def split_result(best: Result) -> list[Result]:
    """The inverse of `merge_results`."""
    return [replace(best, alternatives=()), *best.alternatives]


def iterate_pieces(encoded: EncodedRequest, tokens: Iterable[int]) -> Iterator[str]:
    """Decode incrementally. The pieces join to the `text` of `build_result`."""
    conditions = encoded.stop_conditions
    pieces = (
        conditions.vocabulary.decode_bytes([token])
        for token in tokens
        if token not in conditions.end_tokens
    )
    texts = filter(None, map(codecs.getincrementaldecoder("utf-8")("replace").decode, pieces))
    opening = ""
    for text in texts:
        opening += text
        if not opening.isspace():
            break
    if opening := strip_answer(encoded, opening):
        yield opening
    yield from texts


def strip_answer(encoded: EncodedRequest, text: str) -> str:
    """Strip an answer's leading whitespace, unless a `substring()` could match in it.

    The decision does not depend on the rest of `text`, so a stream can make it too.
    """
    whitespace = _get_leading_whitespace(text)
    phrases = iterate_phrases(encoded.request.constraint)
    prefixes = (_get_leading_whitespace(p.text) for p in phrases if p.kind == "substring")
    if encoded.context or any(prefix and prefix in whitespace for prefix in prefixes):
        return text
    return text.lstrip()


def _get_leading_whitespace(text: str) -> str:
    return text.removesuffix(text.lstrip())


def find_formula_matches(encoded: EncodedRequest, text: str) -> tuple[Match, ...]:
    formula = encoded.request.constraint
    config = encoded.request.config
    context = encoded.context if config.include_prompt else ""
    phrases = iterate_phrases(inflect_formula(formula) if config.inflect else formula)
    return tuple(
        Match(match.phrase, match.start - len(context), match.end - len(context))
        for match in find_matches(phrases, context + text, case_sensitive=config.case_sensitive)
    )


def build_result(
    encoded: EncodedRequest, clause: Junction, prefix: tuple[int, ...], generation: Generation
) -> Result:
    request = encoded.request
    config = request.config
    tokens = prefix + generation.tokens
    # The engine has truncated the last token at a stop string, unless the formula needs all of it.
    text_tokens = tokens[:-1] if generation.stop_reason == "end" else tokens
    text = encoded.stop_conditions.vocabulary.decode(text_tokens)
    context = encoded.context if config.include_prompt else ""
    text = strip_answer(encoded, text)
    if not accepts_text(clause, context + text):
        raise RuntimeError(f"{text!r} violates {request.constraint}; please report this as a bug")
    return Result(
        text,
        satisfied=True,
        score=generation.log_prob / max(1, len(tokens)) ** config.length_penalty,
        stop_reason=generation.stop_reason,
        matches=find_formula_matches(encoded, text),
        forced=generation.is_forced,
        extended=generation.is_extended,
        tokens=tokens,
    )
