"""Style transfer: tag the edits, fill the resulting templates, and rank the rewrites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import overload

from lewis.config import CLASSIFIER, FLUENCY_MODEL, STARTER, TransferConfig
from lewis.decoding.candidates import CandidateSet
from lewis.decoding.generator import Seq2SeqGenerator
from lewis.edits.detokenization import EditDetokenizer, detokenize_words
from lewis.edits.operations import Edit, Tag, apply_edits, build_template, compute_word_edits
from lewis.edits.protection import (
    Protected,
    ProtectedSpans,
    check_matched,
    find_literal_spans,
    find_protected_spans,
)
from lewis.edits.words import Words
from lewis.modeling.classifier import Classifier
from lewis.modeling.serialization import Role, load_model, resolve_run_directory
from lewis.modeling.tagger import Tagger
from lewis.modeling.tokenization import Seq2SeqInput
from lewis.types import Request, Result, SentenceResult
from steertext_shared.decoding.processors import ProcessorArgument, Processors, TextConstraint
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.metrics.perplexity import PerplexityScorer

_REQUESTS_PER_CHUNK = {"cpu": 32, "mps": 64, "cuda": 1024}


class Editor:
    """Changes the style of texts. If `tagger` is `None`, `generator` is the baseline."""

    def __init__(
        self,
        classifier: Classifier,
        tagger: Tagger | None,
        generator: Seq2SeqGenerator,
        fluency_scorer: PerplexityScorer | None = None,
    ) -> None:
        self.classifier = classifier
        self.tagger = tagger
        self.generator = generator
        self.tokenizer = generator.tokenizer
        self.fluency_scorer = fluency_scorer
        self.styles = sorted(classifier.styles)

    @classmethod
    @preserve_random_state()  # a new head is initialized before its weights are loaded
    def from_pretrained(
        cls,
        name: str | Path = STARTER,
        *,
        baseline: bool = False,
        fluency_model: str = FLUENCY_MODEL,
        device: str = "auto",
        precision: str = "auto",
    ) -> Editor:
        """`name` is `starter`, or the output directory of `train`, locally or on the hub.

        `fluency_model` is the causal language model that ranks rewrites, or `none`.
        """
        device_config = resolve_device(device, precision)
        dtype = device_config.dtype
        directory = resolve_run_directory(name)
        role: Role = "baseline" if baseline else "generator"
        generator = Seq2SeqGenerator(load_model(directory / role, role, dtype), device_config)
        classifier = load_model(directory / CLASSIFIER, "classifier", dtype)
        tagger = None
        if not baseline:  # first, because `Classifier` modifies the encoder that a tagger copies
            loaded = load_model(directory / "tagger", "tagger", dtype, classifier=classifier)
            tagger = Tagger(loaded, device_config)
        scorer = None if fluency_model == "none" else PerplexityScorer(fluency_model, device_config)
        return cls(Classifier(classifier, device_config), tagger, generator, scorer)

    @overload
    def transfer(  # type: ignore[overload-overlap]
        self,
        texts: str,
        to: str,
        config: TransferConfig | None = None,
        *,
        protect: Sequence[Protected] = (),
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: float,
    ) -> Result: ...

    @overload
    def transfer(
        self,
        texts: Sequence[str],
        to: str,
        config: TransferConfig | None = None,
        *,
        protect: Sequence[Protected] = (),
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: float,
    ) -> list[Result]: ...

    def transfer(
        self,
        texts: str | Sequence[str],
        to: str,
        config: TransferConfig | None = None,
        *,
        protect: Sequence[Protected] = (),
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: float,
    ) -> Result | list[Result]:
        """Rewrite a text, or each of several texts, in the style `to`.

        `protect` has phrases, or (start, end) character offsets, that must not change.
        `settings` override fields of `config`. `logits_processor` applies to each sentence.
        """
        config = replace(config or TransferConfig(), **settings)  # type: ignore[arg-type]
        protect = [protect] if isinstance(protect, str) else protect
        sources = [texts] if isinstance(texts, str) else texts
        requests = [Request(text, to, protect, config) for text in sources]
        if requests:
            check_matched(protect, [request.text for request in requests])
        results = list(
            self.stream(requests, batch_size=batch_size, logits_processor=logits_processor)
        )
        return results[0] if isinstance(texts, str) else results

    def stream(
        self,
        requests: Sequence[Request],
        *,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
    ) -> Iterator[Result]:
        """Yield the results in order. Each request has its own style and settings."""
        check_range("batch_size", batch_size, 1)
        chunk_size = max(batch_size or 0, _REQUESTS_PER_CHUNK[self.classifier.encoder.device.type])
        processors = Processors(logits_processor, self.tokenizer, len(requests))
        for indices in batched(range(len(requests)), chunk_size, strict=False):
            chunk = [requests[index] for index in indices]
            groups = list(map(self._split_request, chunk))
            if processors.constraint:
                for index, request, group in zip(indices, chunk, groups, strict=True):
                    self._attach_constraint(processors.constraint, index, request, group)
            candidate_sets = self._select_sentences(groups)
            self._predict_tags(candidate_sets)
            self._search_rewrites(candidate_sets, batch_size, processors)
            self._score_fluency(candidate_sets)
            yield from map(self._build_results, chunk, groups, strict=True)

    def tag(self, requests: Sequence[Request]) -> list[list[tuple[Words, list[Tag]]]]:
        """Return the words and first template's tags of every sentence, whatever its style."""
        groups = list(map(self._split_request, requests))
        self._predict_tags(list(chain(*groups)))
        return [
            [
                (candidates.sentence.words, candidates.select_template_tags(0))
                for candidates in group
            ]
            for group in groups
        ]

    def resolve_style(self, request: Request) -> str:
        """Return the model's name for `request.to`, which is matched ignoring case."""
        for style in self.styles:
            if style.casefold() == request.to.strip().casefold():
                return style
        message = f"this model has no style {request.to!r}; use {', '.join(self.styles)}"
        raise request.line.build_error(message) if request.line else InputError(message)

    def _split_request(self, request: Request) -> list[CandidateSet]:
        """Return an empty candidate set for each sentence."""
        style = self.resolve_style(request)
        literal_spans = find_literal_spans(request.text)
        spans = [
            span
            for protected in request.protect
            for span in find_protected_spans(request.text, protected)
        ]
        group = []
        for sentence in self.classifier.split_sentences(request.text):
            literal_indices = ProtectedSpans(sentence, literal_spans).word_indices
            words = (word for i, word in enumerate(sentence.words) if i not in literal_indices)
            has_letters = any(map(str.isalpha, "".join(words)))
            protected = ProtectedSpans(sentence, spans + literal_spans)
            group.append(CandidateSet(sentence, style, request.config, protected, has_letters))
        return group

    def _attach_constraint(
        self, constraint: TextConstraint, index: int, request: Request, group: list[CandidateSet]
    ) -> None:
        """Make `group` check each candidate as it would be output, with its case and spacing."""

        def accepts_words(candidates: CandidateSet, words: Words) -> bool:
            spans = candidates.sentence.spans
            edits = self._build_edits(request, candidates, words)
            start = min([spans[0][0], *(edit.start for edit in edits)])
            end = max([spans[-1][1], *(edit.end for edit in edits)])
            text = apply_edits(request.text[:end], edits)[start:]
            return constraint.accepts_text(index, text.strip())

        for candidates in group:
            token_count = len(self.generator.encode(" ".join(candidates.sentence.words)))
            if token_count > constraint.max_new_tokens:
                raise InputError(
                    f"a sentence of text {index} has {token_count} tokens, and logits_processor "
                    f"has max_new_tokens={constraint.max_new_tokens}; raise it"
                )
            candidates.input_index = index
            candidates.accept_fn = partial(accepts_words, candidates)

    def _select_sentences(self, groups: list[list[CandidateSet]]) -> list[CandidateSet]:
        """Classify the source sentences of each text, and return those that need a rewrite."""
        self._add_candidates(
            [(candidates, candidates.sentence.words) for candidates in chain(*groups)]
        )
        for group in groups:
            any_clear_style = any(candidates.has_clear_style for candidates in group)
            any_letters = any(candidates.has_letters for candidates in group)
            for candidates in group:
                is_unclear = any_clear_style and not candidates.has_clear_style
                can_skip = is_unclear or (any_letters and not candidates.has_letters)
                candidates.is_skipped = can_skip and candidates.accept_fn(candidates.sentence.words)
        return [candidates for candidates in chain(*groups) if candidates.needs_attempt(0)]

    def _predict_tags(self, candidate_sets: list[CandidateSet]) -> None:
        if self.tagger:
            predictions = self.tagger.predict_tags(
                [candidates.sentence.words for candidates in candidate_sets],
                [candidates.target_style for candidates in candidate_sets],
            )
            for candidates, probabilities in zip(candidate_sets, predictions, strict=True):
                candidates.set_tag_probabilities(probabilities)

    def _search_rewrites(
        self, candidate_sets: list[CandidateSet], batch_size: int | None, processors: Processors
    ) -> None:
        """Generate rewrites, and retry each sentence until it reaches `confidence`."""
        get_beam_size = attrgetter("config.beam_size")
        pending = sorted(candidate_sets, key=get_beam_size)
        retry = 0
        while pending := [candidates for candidates in pending if candidates.needs_attempt(retry)]:
            for beam_size, group in groupby(pending, get_beam_size):
                self._fill_templates(list(group), retry, beam_size, batch_size, processors)
            retry += 1

    def _fill_templates(
        self,
        candidate_sets: list[CandidateSet],
        retry: int,
        beam_size: int,
        batch_size: int | None,
        processors: Processors,
    ) -> None:
        """Fill the first `config.templates` templates if `retry` is 0, or else one further one."""
        input_owners = []
        inputs = []
        for candidates in candidate_sets:
            source = candidates.sentence.words
            template_count = candidates.config.templates
            for index in [template_count + retry - 1] if retry else range(template_count):
                template = None
                if self.tagger:
                    template = build_template(source, candidates.select_template_tags(index))
                if template not in candidates.used_templates:
                    candidates.used_templates.add(template)
                    input_owners.append(candidates)
                    style = candidates.target_style
                    inputs.append(Seq2SeqInput(template, source, style, candidates.input_index))
        outputs = self.generator.generate(inputs, beam_size, batch_size, processors)
        unique_rewrites = {
            (id(candidates), words): (candidates, words)
            for candidates, rewrites in zip(input_owners, outputs, strict=True)
            for words in rewrites
            if words not in candidates.style_probabilities and candidates.is_valid_rewrite(words)
        }
        self._add_candidates(list(unique_rewrites.values()))

    def _add_candidates(self, entries: list[tuple[CandidateSet, Words]]) -> None:
        predictions = self.classifier.predict_styles([words for _, words in entries])
        for (candidates, words), probabilities in zip(entries, predictions, strict=True):
            candidates.style_probabilities[words] = probabilities

    def _score_fluency(self, candidate_sets: list[CandidateSet]) -> None:
        if self.fluency_scorer:
            entries = [
                (candidates, words)
                for candidates in candidate_sets
                for words in filter(candidates.has_target_style, candidates.style_probabilities)
            ]
            scores = self.fluency_scorer.compute_nll([detokenize_words(w) for _, w in entries])
            for (candidates, words), (nll, _) in zip(entries, scores, strict=True):
                candidates.nll[words] = nll

    def _build_results(self, request: Request, group: list[CandidateSet]) -> Result:
        """Result k has each sentence's candidate of rank k, or its last if it has fewer."""
        rankings = [candidates.rank_candidates() for candidates in group]
        result_count = min(request.config.num, max(map(len, rankings), default=1))
        best, *alternatives = (
            self._build_result(request, group, [r[min(k, len(r) - 1)] for r in rankings])
            for k in range(result_count)
        )
        return replace(best, alternatives=tuple(alternatives))

    def _build_edits(self, request: Request, candidates: CandidateSet, words: Words) -> list[Edit]:
        detokenizer = EditDetokenizer(
            request.text,
            candidates.sentence,
            lowercase=self.classifier.lowercase,
            protected_indices=candidates.protected.word_indices,
            is_common_word=lambda word: len(self.generator.encode(f" {word}")) == 1,
        )
        return list(detokenizer.convert_edits(compute_word_edits(candidates.sentence.words, words)))

    def _build_result(
        self, request: Request, group: list[CandidateSet], rewrites: list[Words]
    ) -> Result:
        edits: list[Edit] = []
        sentences = []
        for candidates, words in zip(group, rewrites, strict=True):
            spans = candidates.sentence.spans
            edits += self._build_edits(request, candidates, words)
            outcome = candidates.get_probability(words), candidates.get_status(words)
            sentences.append(SentenceResult(spans[0][0], spans[-1][1], *outcome))
        probabilities = [s.probability for s in sentences if s.status != "skipped"]
        return Result(
            text=apply_edits(request.text, edits),
            source=request.text,
            to=self.resolve_style(request),
            edits=tuple(edits),
            probability=sum(probabilities) / max(1, len(probabilities)),
            failed=any(sentence.status == "failed" for sentence in sentences),
            sentences=tuple(sentences),
        )
