"""Generates questions, headlines or translations, in any direction."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Self, overload

import torch
from torch import Tensor, nn

from steertext_shared.decoding.beam_search import BeamSettings, FinishedHypothesis
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import ProcessorArgument, Processors, SearchInput
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.io.files import with_line_context
from steertext_shared.io.records import logger
from steertext_shared.tokenization.sentences import find_sentence_spans
from xnlg.config import MAX_TOKENS, UNTRAINED, GenerateConfig
from xnlg.data.sources import encode_source
from xnlg.decoding import EncodedRequest, run_beam_search
from xnlg.modeling.serialization import ModelBundle
from xnlg.pipeline.question_pairs import PairSelector
from xnlg.text.languages import Direction, parse_direction
from xnlg.text.respelling import RESPELLED_DESCRIPTION
from xnlg.text.typesetting import typeset_text
from xnlg.types import Request, Result

_DEFAULT_TASK_LENGTH = 79
_FREQUENT_TOKEN_COUNT = 500


class Generator:
    def __init__(self, bundle: ModelBundle, language_model: LanguageModel) -> None:
        self.codec = bundle.codec
        self.tokenizer = language_model.tokenizer
        self.vocabularies = bundle.vocabularies
        self.language_model = language_model
        self.config = bundle.config
        self._frequent_ids = {
            language: set(islice(counts, _FREQUENT_TOKEN_COUNT))
            for language, counts in self.vocabularies.items()
        }
        self._allowed_ids: dict[str | None, Tensor] = {}

    @classmethod
    def from_pretrained(
        cls, name: Path | str, *, device: str = "auto", precision: str = "auto"
    ) -> Self:
        device_config = resolve_device(device, precision)
        bundle = ModelBundle.load(name, device_config.dtype)
        model = bundle.model
        if bundle.config.task == UNTRAINED:
            raise InputError(f"the decoder of {name} is untrained; run xnlg pretrain-decoder")
        if bundle.stock_config:
            # A layer with a hook is not repacked, so the search can select rows of its weight.
            hook = model.lm_head.register_forward_hook(lambda *_: None)
        else:  # int8 calibration calls the model without language ids
            hook = model.register_forward_pre_hook(_add_default_languages, with_kwargs=True)
        with hook:
            language_model = LanguageModel.from_owned_model(model, bundle.tokenizer, device_config)
        return cls(bundle, language_model)

    @classmethod
    def from_shared_model(cls, bundle: ModelBundle) -> Self:
        """Generate without modifying `bundle.model`, so that its training can continue."""
        return cls(bundle, LanguageModel.from_shared_model(bundle.model, bundle.tokenizer))

    @overload
    def generate(self, texts: str | Request, /, **options: Any) -> Result: ...
    @overload
    def generate(self, texts: list[Any], /, **options: Any) -> list[Result]: ...
    def generate(
        self,
        texts: str | Request | list[Any],
        /,
        *,
        direction: str | None = None,
        answer: str | None = None,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
        **settings: Any,
    ) -> Result | list[Result]:
        """`settings` are fields of `GenerateConfig`. A `Request`'s fields override the keywords."""
        is_single = isinstance(texts, str | Request)
        config = GenerateConfig(**settings)
        items: Any = [texts] if is_single else texts
        requests = [
            replace(
                request,
                direction=request.direction or direction,
                answer=request.answer or answer,
                config=request.config or config,
            )
            for request in (item if isinstance(item, Request) else Request(item) for item in items)
        ]
        results = list(
            self.stream(requests, batch_size=batch_size, logits_processor=logits_processor)
        )
        if truncated_count := sum(result.cut for result in results):
            logger.warning(f"{truncated_count} long text(s) truncated; see Result.cut")
        if respelled_count := sum(bool(result.respelled) for result in results):
            logger.warning(f"{respelled_count} {RESPELLED_DESCRIPTION}; see Result.respelled")
        return results[0] if is_single else results

    def stream(
        self,
        requests: Sequence[Request],
        *,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
    ) -> Iterator[Result]:
        """Validate all `requests`, and then return an iterator over their results, in order."""
        check_range("batch_size", batch_size, 1)
        processors = Processors(logits_processor, self.tokenizer, len(requests))
        groups = []
        merge_fns = []
        for index, request in enumerate(requests):
            with with_line_context(request.line):
                parts, merge_fn = self._split_request(request, index, processors)
                merge_fns.append(merge_fn)
                groups.append([self._encode_request(part, index, processors) for part in parts])
        rows = list(chain.from_iterable(groups))
        max_beam_size = max((row.settings.beam_size for row in rows), default=1)
        lengths = [len(row.source_ids) for row in rows]
        batch_fn = partial(self._generate_batch, processors)
        results = processors.map_batches(
            self.language_model, batch_fn, rows, lengths, batch_size, max_beam_size
        )
        return (
            merge_fn(list(islice(results, len(group))))
            for group, merge_fn in zip(groups, merge_fns, strict=True)
        )

    def check_direction(self, name: str | None, config: GenerateConfig | None) -> Direction:
        """Parse the direction `name`. Refuse it if the model cannot generate it with `config`."""
        direction = parse_direction(name)
        self.codec.check_direction(direction)
        if self._uses_vocabulary(config) and direction.target not in self.vocabularies:
            raise InputError(
                f"the model has no decoding vocabulary for {direction.target}; "
                "run xnlg vocabulary, or add --no-vocabulary"
            )
        return direction

    def _uses_vocabulary(self, config: GenerateConfig | None) -> bool:
        """A stock model that `init` has not seen has no `languages`, and no vocabularies."""
        return (config or GenerateConfig()).vocabulary and bool(self.config.languages)

    def _split_request(
        self, request: Request, index: int, processors: Processors
    ) -> tuple[list[Request], Callable[[Sequence[Result]], Result]]:
        """Return a request for each search, and the function that merges their results.

        A text to translate is split into sentences, the unit that stage 2 is trained on.
        """
        language = self.check_direction(request.direction, request.config).source
        if self.config.task == "questions" and not request.has_answer:
            frequent_ids = self._frequent_ids.get(language, ())
            selector = PairSelector(
                request, lambda word: self.codec.is_frequent(word, language, frequent_ids)
            )
            return selector.requests, selector.select_pairs
        if self.config.task != "translation" or request.answer:
            return [request], itemgetter(0)
        text = request.text
        spans = find_sentence_spans(text, (0, len(text)), language)
        if processors.constraint and len(spans) > 1:
            raise InputError(
                f"text {index} has {len(spans)} sentences, each translated separately, "
                "and logits_processor constrains a whole text; pass one sentence per input"
            )
        return [replace(request, text=text[start:end]) for start, end in spans], _join_sentences

    def _encode_request(
        self, request: Request, index: int, processors: Processors
    ) -> EncodedRequest:
        config = request.config or GenerateConfig()
        config = replace(
            config, max_new_tokens=processors.resolve_token_limit(config.max_new_tokens)
        )
        check_range("num", config.num, 1, config.beam_size)
        direction = parse_direction(request.direction)
        source_ids, is_truncated, text_ids = encode_source(self.codec, request, direction)
        copyable_ids = text_ids
        # Across languages, copying frequent words would switch the output to the source language.
        if direction.source != direction.target:
            is_xlm = getattr(self.config, "spelling", None) == "xlm"
            text = request.text if is_xlm else self.codec.join_tokens(text_ids)
            frequent_ids = self._frequent_ids.get(direction.source, ())
            copyable_ids = self.codec.encode_names(text, direction.source, frequent_ids)
        copyable_ids = list(set(copyable_ids).difference(self.codec.suppressed_ids))
        length = _DEFAULT_TASK_LENGTH if self.config.reading else 2 * len(text_ids) + 10
        settings = BeamSettings(
            beam_size=config.beam_size,
            num=config.num,
            length_penalty=config.length_penalty,
            min_new_tokens=config.min_new_tokens,
            max_new_tokens=config.max_new_tokens or min(MAX_TOKENS, length + config.min_new_tokens),
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            scores_can_increase=bool(processors),
        )
        search_input = SearchInput(index, self.codec.get_decoder_prefix(direction.target))
        return EncodedRequest(
            source_ids,
            is_truncated,
            direction,
            self._uses_vocabulary(config),
            copyable_ids,
            settings,
            search_input,
            self.codec.find_respellings(f"{request.text} {request.answer or ''}"),
        )

    def _generate_batch(
        self, processors: Processors, rows: Sequence[EncodedRequest]
    ) -> list[Result]:
        """Run one beam search for each decoding vocabulary, or a single one with `processors`."""
        languages = [row.direction.target if row.uses_vocabulary else None for row in rows]
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            groups[None if processors else (row.direction.target, row.uses_vocabulary)].append(
                index
            )
        results = {}
        for indices in groups.values():
            group = [rows[index] for index in indices]
            allowed_ids = [self._get_allowed_ids(languages[index]) for index in indices]
            rankings = run_beam_search(self.language_model, group, allowed_ids, processors)
            for index, row, hypotheses in zip(indices, group, rankings, strict=True):
                best, *alternatives = (self._build_result(row, h, processors) for h in hypotheses)
                results[index] = replace(best, alternatives=tuple(alternatives))
        return [results[index] for index in range(len(rows))]

    def _build_result(
        self, row: EncodedRequest, hypothesis: FinishedHypothesis, processors: Processors
    ) -> Result:
        """Restoring words and typesetting are omitted if they violate a processor's constraint."""
        token_ids, score, stop_reason = hypothesis
        typeset_output = self.codec.decode(token_ids, row.direction.target)
        text = processors.select_text(
            row.search_input.input_index,
            token_ids,
            row.respellings.restore_words(typeset_output),
            typeset_output,
            self.codec.join_tokens(token_ids).strip(),
        )
        result = Result(text, str(row.direction), score, stop_reason, row.is_truncated)
        return replace(result, respelled=row.respellings.words)

    def _get_allowed_ids(self, language: str | None) -> Tensor:
        """Return the sorted ids of the decoding vocabulary of `language`, or of all tokens."""
        if language not in self._allowed_ids:
            token_ids = self.vocabularies[language] if language else range(self.codec.vocab_size)
            allowed_ids = {*token_ids, self.codec.eos_id}.difference(self.codec.suppressed_ids)
            device = self.language_model.module.device
            self._allowed_ids[language] = torch.tensor(sorted(allowed_ids), device=device)
        return self._allowed_ids[language]


def _add_default_languages(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    language_ids = torch.zeros(1, dtype=torch.long)
    return args, kwargs | {"language_ids": language_ids, "decoder_language_ids": language_ids}


def _join_sentences(results: Sequence[Result]) -> Result:
    """Join the translations of one text's sentences, rank by rank, with their mean score."""
    if len(results) == 1:
        return results[0]
    rankings = [(result, *result.alternatives) for result in results]
    joined_results = []
    for rank in range(max(map(len, rankings))):
        parts = [ranking[min(rank, len(ranking) - 1)] for ranking in rankings]
        text = " ".join(part.text for part in parts)
        is_truncated = any(part.stop_reason == "length" for part in parts)
        joined_results.append(
            replace(
                parts[0],
                text=typeset_text(text, parse_direction(parts[0].direction).target),
                score=fmean(part.score for part in parts),
                stop_reason="length" if is_truncated else "end",
                respelled=tuple(dict.fromkeys(word for part in parts for word in part.respelled)),
            )
        )
    return replace(joined_results[0], alternatives=tuple(joined_results[1:]))
