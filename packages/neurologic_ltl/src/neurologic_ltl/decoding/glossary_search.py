"""Decoding with a glossary: keep the model's own translation, or else choose among its repairs.

1. Write the missing targets into the prompt, from which the model copies them, and force the terms.
2. Force them on the original prompt. This has the right agreement, but if the model finds a term
   unlikely, it appends text to hold it.
3. If both append text, insert the targets into the model's own translation.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.reasoning import search_with_reasoning
from neurologic_ltl.decoding.rescoring import insert_phrase, rescore_results
from neurologic_ltl.decoding.results import find_formula_matches, merge_results, split_result
from neurologic_ltl.logic.clauses import satisfies
from neurologic_ltl.logic.formula import Formula, join_formulas
from neurologic_ltl.logic.terms import Term, build_bans, build_requirement, find_renderings
from neurologic_ltl.types import AppliedTerm, Request, Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError

_REPAIR_LENGTH_RATIO = 1.25
_MATCHING_SETTINGS = ("case_sensitive", "inflect", "banned", "allowed")


def search_with_glossary(
    language_model: LanguageModel,
    encode_fn: Callable[[Request], EncodedRequest],
    batch: Sequence[EncodedRequest],
) -> list[Result]:
    """`search_with_reasoning`, with a rendering of each request's `source_terms` in its results."""
    banning_batch = [_add_formula(e, build_bans(e.request.terms)) for e in batch]
    drafts = search_with_reasoning(language_model, banning_batch)
    missing_terms = [_find_missing_terms(e.request, d) for e, d in zip(batch, drafts, strict=True)]
    forcing_batch = {}
    substituted_batch = {}
    for index, encoded in enumerate(banning_batch):
        if missing_terms[index]:
            request = encoded.request
            requirement = build_requirement(request.terms, drafts[index].text, request.config)
            forcing_batch[index] = _add_formula(encoded, requirement)
            substituted = _substitute_terms(forcing_batch[index].request, missing_terms[index])
            if substituted.text != request.text:
                with suppress(InputError):  # the targets may not fit the context window
                    substituted_batch[index] = encode_fn(substituted)

    def search_repairs(rows: dict[int, EncodedRequest]) -> dict[int, Result]:
        limited = {i: _limit_budget(e, drafts[i], missing_terms[i]) for i, e in rows.items()}
        results = _search_rows(language_model, limited)
        return results | _search_rows(
            language_model, {i: rows[i] for i in rows if results[i].error}
        )

    repairs = {
        i: result for i, result in search_repairs(substituted_batch).items() if not result.error
    }
    repairs = _rescore_repairs(language_model, batch, repairs)
    results = list(drafts)
    for index, forced in search_repairs(forcing_batch).items():
        encoded = forcing_batch[index]
        draft = drafts[index]
        candidates = [r for r in (repairs.get(index), forced) if r and r.satisfied]
        if all(map(_is_suspect, candidates)) and not _has_reasoning(draft):
            candidates += filter(None, [_insert_terms(language_model, encoded, draft)])
        rank_fn = partial(_rank_results, language_model, substituted_batch.get(index))
        results[index] = (
            _select_results(encoded.request, draft, candidates, rank_fn) if candidates else forced
        )
    return list(map(_add_evidence, batch, results, missing_terms, strict=True))


def _add_formula(encoded: EncodedRequest, formula: Formula) -> EncodedRequest:
    if not encoded.request.terms:
        return encoded
    constraint = join_formulas("&", [encoded.request.constraint, formula])
    return replace(encoded, request=replace(encoded.request, constraint=constraint))


def _find_missing_terms(request: Request, result: Result) -> list[Term]:
    """Return the terms that `result` or one of its alternatives lacks."""
    texts = [candidate.text for candidate in split_result(result) if candidate.satisfied]
    return [
        term
        for term in request.terms
        if not all(find_renderings(term, text, request.config) for text in texts)
    ]


def _substitute_terms(request: Request, terms: Sequence[Term]) -> Request:
    text = request.text
    for term, start, end in reversed(request.source_terms or ()):
        if term in terms:
            text = text[:start] + term.target + text[end:]
    return replace(request.replace_text(text), source_terms=())


def _search_rows(
    language_model: LanguageModel, rows: dict[int, EncodedRequest]
) -> dict[int, Result]:
    batch = list(rows.values())
    lengths = [len(encoded.prompt) for encoded in batch]
    results = language_model.map_batches(
        lambda part: search_with_reasoning(language_model, part), batch, lengths, len(batch)
    )
    return dict(zip(rows, results, strict=True))


def _limit_budget(encoded: EncodedRequest, draft: Result, terms: Sequence[Term]) -> EncodedRequest:
    """A repair that is much longer than `draft` has invented text, so its search ends early."""
    if _has_reasoning(draft):
        return encoded
    length = max(len(candidate.tokens) for candidate in split_result(draft))
    # A term has at most one token for each of its bytes, and usually far fewer.
    budget = int(_REPAIR_LENGTH_RATIO * length) + sum(len(t.target.encode()) + 1 for t in terms)
    budget = min(budget, encoded.max_token_budget)
    return replace(encoded, token_budget=budget, max_token_budget=budget)


def _has_reasoning(result: Result) -> bool:
    return any(candidate.reasoning is not None for candidate in split_result(result))


def _rescore_repairs(
    language_model: LanguageModel, batch: Sequence[EncodedRequest], repairs: dict[int, Result]
) -> dict[int, Result]:
    """Score each repair under its prompt in `batch`, unless reasoning precedes its text."""
    groups = {
        i: split_result(repair) for i, repair in repairs.items() if not _has_reasoning(repair)
    }
    rows = [(batch[index], result) for index, group in groups.items() for result in group]
    results = iter(rescore_results(language_model, rows))
    return repairs | {i: merge_results([next(results) for _ in g]) for i, g in groups.items()}


def _insert_terms(
    language_model: LanguageModel, encoded: EncodedRequest, draft: Result
) -> Result | None:
    """Insert the missing targets into each text of `draft`, unless that violates the formula."""
    request = encoded.request
    config = request.config
    matching = {name: getattr(config, name) for name in _MATCHING_SETTINGS}
    results = []
    for result in split_result(draft):
        for term in _find_missing_terms(request, result):
            if not (inserted := insert_phrase(language_model, encoded, result, term.target)):
                return None
            result = inserted
        if not satisfies(result.text, request.constraint, **matching):
            return None
        results.append(result)
    return merge_results(results)


def _select_results(
    request: Request,
    draft: Result,
    repairs: Sequence[Result],
    rank_fn: Callable[[Sequence[Result]], list[Result]],
) -> Result:
    """A sample is replaced only by its own repair. A beam search's results are pooled."""
    drafts = split_result(draft)
    is_valid = [not _find_missing_terms(request, candidate) for candidate in drafts]
    if request.config.temperature is not None:
        samples = zip(drafts, is_valid, *map(split_result, repairs), strict=True)
        return merge_results(
            [sample if valid else rank_fn(rest)[0] for sample, valid, *rest in samples]
        )
    candidates = [candidate for candidate, valid in zip(drafts, is_valid, strict=True) if valid]
    candidates += [candidate for repair in repairs for candidate in split_result(repair)]
    candidates_by_text: dict[str, Result] = {}
    for candidate in rank_fn(candidates):
        candidates_by_text.setdefault(" ".join(candidate.text.split()), candidate)
    return merge_results(list(candidates_by_text.values())[: request.config.num])


def _is_suspect(result: Result) -> bool:
    """Whether the text was cut, or went on after the model would have ended it."""
    return result.stop_reason not in ("end", "stop") or result.extended or result.forced


def _rank_results(
    language_model: LanguageModel, substituted: EncodedRequest | None, results: Sequence[Result]
) -> list[Result]:
    """Sort by `_is_suspect`, then by the sum of `score` and the score under `substituted`.

    `score` alone rewards invented text, which lowers an unlikely term's share of the mean.
    """
    scores = [result.score or 0.0 for result in results]
    if (
        substituted
        and len({result.tokens for result in results}) > 1
        and not any(map(_has_reasoning, results))
        and all(len(result.tokens) <= substituted.max_token_budget for result in results)
    ):
        rescored = rescore_results(language_model, [(substituted, result) for result in results])
        scores = [score + (r.score or 0.0) for score, r in zip(scores, rescored, strict=True)]
    pairs = sorted(zip(results, scores, strict=True), key=lambda p: (_is_suspect(p[0]), -p[1]))
    return [result for result, _ in pairs]


def _add_evidence(encoded: EncodedRequest, best: Result, missing_terms: Sequence[Term]) -> Result:
    """Set `terms`, and leave only the phrases of the request's own formula in `matches`."""
    request = encoded.request
    if not request.terms or not best.satisfied:
        return best
    results = []
    for result in split_result(best):
        terms = []
        for term in request.terms:
            match = find_renderings(term, result.text, request.config)[0]
            is_enforced = term in missing_terms
            terms.append(
                AppliedTerm(term.source, match.phrase, match.start, match.end, is_enforced)
            )
        matches = find_formula_matches(encoded, result.text)
        results.append(replace(result, terms=tuple(terms), matches=matches))
    return merge_results(results)
