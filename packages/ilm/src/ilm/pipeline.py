"""`Infiller`: fills the blanks of a text from left to right, and reranks after each blank."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import batched, groupby, starmap
from pathlib import Path
from typing import Any, overload

from transformers import PreTrainedTokenizerBase

from ilm.config import AUTO, AUTO_MODELS, STARTER, InfillConfig
from ilm.decoding.context import BlankQuery, BlankSearch
from ilm.decoding.proposers.base import Proposer
from ilm.decoding.proposers.loading import load_proposer
from ilm.decoding.proposers.trained import TrainedProposer
from ilm.decoding.reranking import TextBeam, score_texts
from ilm.mask.hierarchical import GRANULARITIES
from ilm.mask.template import Blank, Fills, Source, Template, parse_template
from ilm.modeling.layout import Layout
from ilm.modeling.serialization import ModelRecord
from ilm.types import Request, Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import ProcessorArgument, Processors
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.io.files import with_line_context


class Infiller:
    """A model that fills blanks. Construct it with `from_pretrained`."""

    def __init__(self, proposer: Proposer | Callable[[str], Proposer]) -> None:
        """A function loads a model by name. It makes each blank use its model in `AUTO_MODELS`."""
        self._is_auto = not isinstance(proposer, Proposer)
        self._load_proposer: Callable[[str], Proposer] = (
            (lambda _: proposer) if isinstance(proposer, Proposer) else cache(proposer)
        )

    @classmethod
    def from_pretrained(
        cls, name: str | Path = AUTO, *, device: str = "auto", precision: str = "auto"
    ) -> Infiller:
        """`name` is auto, starter, or the directory or hub name of a trained or a stock model.

        auto loads a model when a blank first needs it.
        """
        load_by_name = partial(load_proposer, device_config=resolve_device(device, precision))
        return cls(load_by_name if name == AUTO else load_by_name(str(name)))

    @property
    def proposer(self) -> Proposer:
        """For auto, the starter. It serves `score`, `evaluate` and `logits_processor`."""
        return self._load_proposer(STARTER)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.proposer.tokenizer

    @property
    def blank_types(self) -> tuple[str, ...]:
        return GRANULARITIES if self._is_auto else self.proposer.blank_types

    @property
    def model(self) -> LanguageModel:
        return self._get_trained_proposer().model

    @property
    def record(self) -> ModelRecord:
        return self._get_trained_proposer().record

    @property
    def layout(self) -> Layout:
        return self._get_trained_proposer().layout

    def _get_trained_proposer(self) -> TrainedProposer:
        if not isinstance(self.proposer, TrainedProposer):
            raise InputError(
                f"{self.proposer.description} cannot be evaluated; give {STARTER}, "
                "or a directory that ilm train or ilm import-checkpoint wrote"
            )
        return self.proposer

    @overload
    def infill(self, text: str, **settings: Any) -> Result: ...
    @overload
    def infill(self, text: Sequence[Source | Blank], **settings: Any) -> Any: ...  # noqa: ANN401
    def infill(self, text: Any, **settings: Any) -> Result | list[Result]:
        """Fill one text, or a list of texts. A list that contains a `Blank` is a single text.

        `settings` are `batch_size`, `logits_processor` and the fields of `InfillConfig`.
        """
        text = text if isinstance(text, str) else list(text)
        is_single = isinstance(text, str) or any(isinstance(part, Blank) for part in text)
        options = {name: settings.pop(name, None) for name in ("batch_size", "logits_processor")}
        sources = [text] if is_single else text
        results = list(self.stream(sources, InfillConfig(**settings), **options))
        for index, result in enumerate(results):
            if result.error:
                raise InputError(result.error if is_single else f"text {index}: {result.error}")
        return results[0] if is_single else results

    def stream(
        self,
        sources: Iterable[Request | Source],
        config: InfillConfig | None = None,
        *,
        batch_size: int | None = None,
        logits_processor: ProcessorArgument = None,
    ) -> Iterator[Result]:
        """Yield results in input order. A text that cannot be filled yields one with an `error`.

        `config` applies to the `sources` that are not a `Request`. Consecutive requests with equal
        settings are batched together. `logits_processor` applies to each fill separately.
        """
        check_range("batch_size", batch_size, 1)
        if isinstance(sources, str):
            raise InputError("sources must be a list of texts, not a string; use infill for one")
        config = config or InfillConfig()
        requests = [
            item if isinstance(item, Request) else Request(item, config) for item in sources
        ]
        processors = None
        if logits_processor:
            processors = Processors(logits_processor, self.tokenizer, len(requests))
        for group_config, group in groupby(enumerate(requests), key=lambda pair: pair[1].config):
            templates = {index: self.parse_request(request) for index, request in group}
            yield from self._fill_templates(templates, group_config, batch_size, processors)

    def score(
        self,
        text: Source,
        proposals: Sequence[str | Sequence[str]],
        *,
        batch_size: int | None = None,
    ) -> list[Result]:
        """Return a result for each of `proposals`, in order. Each has one fill for each blank."""
        check_range("batch_size", batch_size, 1)
        template = parse_template(text, self.blank_types)
        hypotheses = template.validate_proposals(proposals)
        if model := self.proposer.ranking_model:
            texts = map(template.insert_fills, hypotheses)
            batches = batched(texts, batch_size or len(hypotheses), strict=False)
            scores = [score for batch in batches for score in score_texts(model, batch)]
        else:
            scores = self._sum_blank_scores(template, hypotheses)
        return list(map(partial(Result.from_fills, template), hypotheses, scores, strict=True))

    def parse_request(self, request: Request) -> Template:
        """Raise for invalid syntax, and for a blank type that the model cannot fill."""
        with with_line_context(request.line):
            template = parse_template(request.source, self.blank_types)
            for blank in template.blanks:
                if not self._is_auto or blank.type not in GRANULARITIES:
                    self.proposer.check_blank(blank)
        return template

    def _sum_blank_scores(self, template: Template, hypotheses: list[Fills]) -> list[float]:
        """Each fill is scored after the fills before it, without its blank's options."""
        template = template._replace(blanks=[Blank(blank.type) for blank in template.blanks])
        scores: dict[Fills, float] = {(): 0.0}
        for index in range(len(template.blanks)):
            extensions = sorted({fills[: index + 1] for fills in hypotheses})
            for earlier_fills, group in groupby(extensions, key=lambda fills: fills[:-1]):
                search = self.proposer.build_search(BlankQuery(template, earlier_fills))
                texts = [fills[-1] for fills in group]
                for text, score in zip(
                    texts, self.proposer.score_fills(search, texts), strict=True
                ):
                    scores[*earlier_fills, text] = scores[earlier_fills] + score
        return [scores[fills] for fills in hypotheses]

    def _fill_templates(
        self,
        templates: dict[int, Template],
        config: InfillConfig,
        batch_size: int | None,
        processors: Processors | None,
    ) -> Iterator[Result]:
        models = {} if processors else AUTO_MODELS  # a processor needs one tokenizer
        blank_types = {blank.type for template in templates.values() for blank in template.blanks}
        proposers = {name: self._load_proposer(models.get(name, STARTER)) for name in blank_types}
        batch_sizes = {}
        for proposer in proposers.values():
            proposer.check_infilling(has_processors=bool(processors))
            default_size = proposer.get_default_batch_size(max(config.num, config.samples))
            batch_sizes[proposer] = batch_size or default_size

        def create_beam(index: int, template: Template) -> TextBeam:
            rankers = {proposers[blank.type].ranking_model for blank in template.blanks}
            if not rankers and not self._is_auto:
                rankers = {self.proposer.ranking_model}
            return TextBeam(index, template, rankers.pop() if len(rankers) == 1 else None)

        all_beams = starmap(create_beam, templates.items())
        for beams in batched(all_beams, max(batch_sizes.values(), default=1), strict=False):
            while active_beams := [beam for beam in beams if beam.is_active]:
                proposer = proposers[active_beams[0].next_blank.type]
                group = [b for b in active_beams if proposers[b.next_blank.type] is proposer]
                _fill_next_blank(proposer, group, config, batch_sizes[proposer], processors)
            yield from (beam.build_result() for beam in beams)


def _fill_next_blank(
    proposer: Proposer,
    beams: list[TextBeam],
    config: InfillConfig,
    batch_size: int,
    processors: Processors | None,
) -> None:
    """The hypotheses of each beam share `config.samples` equally."""
    processors = processors or Processors(None, proposer.tokenizer, len(beams))
    searches: list[BlankSearch] = []
    for beam in beams:
        sample_count = math.ceil(max(config.num, config.samples) / len(beam.scores))
        queries = (
            BlankQuery(beam.template, fills, config, sample_count, beam.input_index)
            for fills in beam.scores
        )
        try:
            searches += list(map(proposer.build_search, queries))
        except InputError as error:
            beam.error = str(error)
    samples = iter(proposer.propose_fills(searches, batch_size, processors))
    for beam in beams:
        if not beam.error:
            extensions = {
                (*fills, fill): candidate
                for fills in beam.scores
                for fill, candidate in next(samples).items()
            }
            beam.select_hypotheses(proposer.ranking_model, extensions, config.num)
            if beam.error and processors:
                beam.error += ", or logits_processor"
