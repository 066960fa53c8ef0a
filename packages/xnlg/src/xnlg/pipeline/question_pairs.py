"""Question and answer pairs for a passage that has no given answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from steertext_shared.errors import InputError
from steertext_shared.tokenization.words import split_normalized_words
from xnlg.config import GenerateConfig
from xnlg.text.answer_candidates import find_answer_candidates
from xnlg.text.answers import find_answer_offsets
from xnlg.text.languages import parse_direction
from xnlg.types import Request, Result

_ENTITIES_PER_PAIR = 3
_MIN_CANDIDATES_PER_PAIR = 2


class PairSelector:
    """`requests` has one request for each candidate answer. `select_pairs` takes their results."""

    def __init__(self, request: Request, is_frequent: Callable[[str], bool]) -> None:
        config = request.config or GenerateConfig()
        language = parse_direction(request.direction).source
        entities, words = find_answer_candidates(request.text, language, is_frequent)
        self.pair_count = config.num
        self.entity_count = min(len(entities), _ENTITIES_PER_PAIR * config.num)
        spans = [entities[i * len(entities) // self.entity_count] for i in range(self.entity_count)]
        spans += words[: max(0, _MIN_CANDIDATES_PER_PAIR * config.num - len(spans))]
        if not spans:
            raise InputError("the passage has no name, number or long word; give it an answer")
        config = replace(config, num=1)
        self.requests = [
            replace(request, answer=request.text[start:end], answer_start=start, config=config)
            for start, end in spans
        ]

    def select_pairs(self, results: Sequence[Result]) -> Result:
        """Return the best pair, with up to `num` - 1 others as its alternatives."""
        pairs = [
            replace(result, answer=request.answer, answer_start=request.answer_start)
            for request, result in zip(self.requests, results, strict=True)
        ]

        def get_sort_key(index: int) -> tuple[bool, bool, bool, float]:
            pair = pairs[index]
            is_incomplete = not pair.text or pair.stop_reason == "length"
            contains_answer = bool(find_answer_offsets(pair.text, pair.answer or ""))
            return is_incomplete, contains_answer, index >= self.entity_count, -pair.score

        pairs_by_question: dict[tuple[str, ...], Result] = {}
        for index in sorted(range(len(pairs)), key=get_sort_key):
            question = tuple(split_normalized_words(pairs[index].text))
            pairs_by_question.setdefault(question, pairs[index])
        best, *alternatives = list(pairs_by_question.values())[: self.pair_count]
        return replace(best, alternatives=tuple(pair for pair in alternatives if pair.text))
