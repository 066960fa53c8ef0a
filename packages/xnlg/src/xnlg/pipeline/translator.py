"""Translates whole examples with a translation model, for pivoting or to create training data."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import NamedTuple

from steertext_shared.errors import InputError
from steertext_shared.io.files import with_line_context
from steertext_shared.tokenization.sentences import find_sentence_spans
from xnlg.config import TARGET_FIELDS, GenerateConfig
from xnlg.data.directory import Example
from xnlg.data.sources import check_answer
from xnlg.pipeline.generator import Generator
from xnlg.text.answers import find_answer_offsets
from xnlg.text.languages import Direction, parse_direction
from xnlg.text.respelling import RESPELLED_DESCRIPTION
from xnlg.types import Request, Result

_MAX_SENTENCE_CHARACTERS = 400  # a longer sentence is split at spaces
_CHUNK_SIZE = 512  # examples whose sentences are deduplicated and batched together


class Translation(NamedTuple):
    text: str
    is_truncated: bool
    """Whether the translation of some sentence reached its token limit."""


class Translator:
    def __init__(
        self,
        generator: Generator,
        batch_size: int | None = None,
        config: GenerateConfig | None = None,
    ) -> None:
        if (task := generator.config.task) != "translation":
            raise InputError(f"the translator is for {task}; give a translation model")
        self.generator = generator
        self.batch_size = batch_size
        self.config = config
        self.counts = Counter[str]()  # of incomplete translations, by description

    def translate_texts(
        self, texts: Sequence[str], directions: Sequence[Direction]
    ) -> list[Translation]:
        """Translate sentence by sentence, and each distinct sentence once."""
        request_groups = [
            [
                Request(piece, direction=str(pair), config=self.config)
                for start, end in find_sentence_spans(text, (0, len(text)), pair.source)
                for piece in textwrap.wrap(text[start:end], _MAX_SENTENCE_CHARACTERS)
                if pair.source != pair.target
            ]
            for text, pair in zip(texts, directions, strict=True)
        ]
        requests = list(dict.fromkeys(request for group in request_groups for request in group))
        stream = self.generator.stream(requests, batch_size=self.batch_size)
        results = dict(zip(requests, stream, strict=True))
        for result in results.values():
            self.counts["translations of a sentence did not end"] += result.stop_reason == "length"
            self.counts[
                "sentences left untranslated because the output was empty"
            ] += not result.text
            self.counts[f"translated {RESPELLED_DESCRIPTION}"] += bool(result.respelled)
        return [
            Translation(
                " ".join(results[request].text or request.text for request in group) or text,
                any(results[request].stop_reason == "length" for request in group),
            )
            for text, group in zip(texts, request_groups, strict=True)
        ]

    def translate_sources(
        self, requests: Sequence[Request], directions: Sequence[Direction]
    ) -> list[tuple[Request, bool]]:
        """Return each translated request, and whether part of its text was omitted.

        Of a passage, only the sentences that contain the answer are translated.
        """
        segment_groups = [
            _split_at_answer(request, pair.source)
            for request, pair in zip(requests, directions, strict=True)
        ]
        translations = self._translate_groups([group[:2] for group in segment_groups], directions)
        # The parts around the answer are needed only if the translation lacks the answer's.
        context_groups = [
            [] if group[2:] and find_answer_offsets(parts[0].text, parts[1].text) else group[2:]
            for group, parts in zip(segment_groups, translations, strict=True)
        ]
        for parts, context in zip(
            translations, self._translate_groups(context_groups, directions), strict=True
        ):
            parts.extend(context)
        sources = []
        for request, pair, segments, parts in zip(
            requests, directions, segment_groups, translations, strict=True
        ):
            if pair.source == pair.target:
                sources.append((request, False))
                continue
            is_excerpt = segments[0].strip() != request.text.strip()
            self.counts["passages reduced to the sentences with the answer"] += is_excerpt
            source = _build_request(request, *(part.text for part in parts))
            sources.append((source, is_excerpt or any(part.is_truncated for part in parts)))
        return sources

    def _translate_groups(
        self, groups: Sequence[list[str]], directions: Sequence[Direction]
    ) -> list[list[Translation]]:
        texts = [text for group in groups for text in group]
        pairs = [pair for pair, group in zip(directions, groups, strict=True) for _ in group]
        translations = iter(self.translate_texts(texts, pairs))
        return [list(islice(translations, len(group))) for group in groups]

    def stream_through_pivot(
        self, task_generator: Generator, requests: Sequence[Request], pivot: str
    ) -> Iterator[Result]:
        """Translate into `pivot`, generate with `task_generator`, and translate the result back.

        All `requests` are validated before this returns. `task_generator` needs only `pivot`.
        """
        for request in requests:
            with with_line_context(request.line):
                self._check_request(task_generator, request, pivot)
        return (
            result
            for chunk in batched(requests, _CHUNK_SIZE, strict=False)
            for result in self._generate_chunk(task_generator, chunk, pivot)
        )

    def _check_request(self, task_generator: Generator, request: Request, pivot: str) -> None:
        if request.config and request.config.num > 1:
            raise InputError(f"--translator gives one result, but num is {request.config.num}")
        task_generator.check_direction(f"{pivot}-{pivot}", request.config)
        if task_generator.config.task == "questions" and not request.has_answer:
            raise InputError("with --translator, each passage needs its answer")
        check_answer(request, task_generator.config.task)
        source, target = parse_direction(request.direction)
        for pair in (Direction(source, pivot), Direction(pivot, target)):
            if pair.source != pair.target:
                try:
                    self.generator.check_direction(str(pair), self.config)
                except InputError as error:
                    raise InputError(f"--translator: {error}") from None

    def _generate_chunk(
        self, task_generator: Generator, requests: Sequence[Request], pivot: str
    ) -> Iterator[Result]:
        directions = [parse_direction(request.direction) for request in requests]
        sources = self.translate_sources(
            requests, [Direction(pair.source, pivot) for pair in directions]
        )
        pivot_requests = [replace(source, direction=f"{pivot}-{pivot}") for source, _ in sources]
        results = list(task_generator.stream(pivot_requests, batch_size=self.batch_size))
        translations = self.translate_texts(
            [result.text for result in results],
            [Direction(pivot, pair.target) for pair in directions],
        )
        for request, result, translation, pair, (_, is_partial) in zip(
            requests, results, translations, directions, sources, strict=True
        ):
            words = self.generator.codec.find_respellings(request.text).words
            yield replace(
                result,
                text=translation.text,
                direction=str(pair),
                stop_reason="length" if translation.is_truncated else result.stop_reason,
                cut=result.cut or is_partial,
                respelled=tuple(dict.fromkeys((*words, *result.respelled))),
            )

    def translate_examples(
        self, corpus: Iterable[Example], task: str, direction: Direction
    ) -> Iterator[Example]:
        target_field = TARGET_FIELDS[task]
        for examples in batched(corpus, _CHUNK_SIZE, strict=False):
            directions = [direction] * len(examples)
            sources = self.translate_sources(list(map(Request.from_example, examples)), directions)
            target_texts = [example[target_field] for example in examples]
            targets = self.translate_texts(target_texts, directions)
            for example, (source, _), target in zip(examples, sources, targets, strict=True):
                answer = {"answer": source.answer, "answer_start": source.answer_start}
                texts = {"text": source.text, target_field: target.text}
                yield example | texts | (answer if source.answer else {})


def _split_at_answer(request: Request, language: str) -> list[str]:
    """Return the sentences with the answer, the answer, and their parts before and after it.

    If the text does not contain an answer, return the whole text, and the answer if there is one.
    """
    text = request.text
    if not request.answer or not (context := request.get_answer_context()):
        return [text, *filter(None, [request.answer])]
    answer_start = len(context[0])
    answer_end = len(text) - len(context[1])
    spans = find_sentence_spans(text, (0, len(text)), language)
    start = max((offset for offset, _ in spans if offset <= answer_start), default=0)
    end = min((offset for _, offset in spans if offset >= answer_end), default=len(text))
    return [text[start:end], request.answer, text[start:answer_start], text[answer_end:end]]


def _build_request(
    request: Request, text: str, answer: str | None = None, *context: str
) -> Request:
    """Rebuild `request` from the translations of the segments of `_split_at_answer`."""
    if context:
        before, after = context
        text = f"{before} {answer} {after}"
        return replace(request, text=text, answer=answer, answer_start=len(before) + 1)
    return replace(request, text=text, answer=answer, answer_start=None)
