"""`ilm infill` and `ilm score`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import batched
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from ilm.cli.formatting import highlight_spans
from ilm.cli.options import ModelName, load_infiller
from ilm.config import AUTO, STARTER, InfillConfig
from ilm.data.inputs import INFILL_SCHEMA, SCORE_SCHEMA, parse_infill_request, parse_score_request
from ilm.mask.template import Fills
from ilm.migrations import get_format_1_settings, resolve_resumed_model
from ilm.types import Request, Result
from steertext_shared.cli.generation import GeneratingCommand
from steertext_shared.cli.options import ComputeOptions, ConfigFile, InputOptions, Switch
from steertext_shared.cli.writer import WriterOptions
from steertext_shared.errors import InputError
from steertext_shared.io.files import with_line_context
from steertext_shared.io.fingerprints import get_model_fingerprint
from steertext_shared.io.formatting import escape_line_breaks, format_json_line
from steertext_shared.io.records import Record, Schema

if TYPE_CHECKING:
    from ilm.pipeline import Infiller

Json = Annotated[Switch, Parameter(help="Write one JSON object for each result, with its fills.")]


def infill(
    text: str | None = None,
    /,
    *,
    model: ModelName = AUTO,
    json: Json = False,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    search: Annotated[InfillConfig, Parameter(name="*", group="Search")] = InfillConfig(),
    compute: ComputeOptions = ComputeOptions(),
    out: WriterOptions = WriterOptions(),
) -> int:
    """Fill in the blanks of a text.

    Parameters
    ----------
    text
        Blanks are `___`, `[word]`, `[phrase]`, `[sentence]`, `[paragraph]` and `[document]`, with
        options as in `[sentence words=5-10 start="Then" ban=cat,dog require=March]`.
        A backslash escapes a blank.
    """
    command = _InfillCommand(
        resolve_resumed_model(model, out.output), json, inputs, compute, search
    )
    return command.run_on_input(text, INFILL_SCHEMA, out, asdict(search))


def score(
    text: str | None = None,
    /,
    *,
    fill: tuple[str, ...] = (),
    model: ModelName = STARTER,
    json: Json = False,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    compute: ComputeOptions = ComputeOptions(),
    out: WriterOptions = WriterOptions(),
) -> int:
    """Score given fills by the log-probability of the filled text. Higher is better.

    Parameters
    ----------
    text
        A text with blanks.
    fill
        One for each blank, in order. Repeat the sequence for each further proposal.
    """
    command = _ScoreCommand(model, json, inputs, compute, fill)
    return command.run_on_input(text, SCORE_SCHEMA, out, {"fill": fill})


@dataclass
class _BaseCommand[Output](GeneratingCommand[Request, Output]):
    model_name: str
    is_json: bool
    inputs: InputOptions
    compute: ComputeOptions

    @cached_property
    def infiller(self) -> Infiller:
        return load_infiller(self.model_name, self.compute)

    @property
    def is_whole_file(self) -> bool:
        return self.inputs.input_format == "whole"

    def run_on_input(
        self, text: str | None, schema: Schema, options: WriterOptions, settings: dict[str, Any]
    ) -> int:
        self.settings = {
            "model": get_model_fingerprint(self.model_name),
            "json": self.is_json,
            "precision": self.compute.precision,
            **settings,
        }
        records = self.inputs.read_records(text, schema)
        return self.run(
            "ilm", records, input_path=self.inputs.input, options=options, settings=self.settings
        )

    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> Iterable[object]:
        return get_format_1_settings(self.settings, records, is_whole_file=self.is_whole_file)

    def format_line(self, record: Record, result: Result, *, shows_score: bool) -> str:
        if self.is_json:
            return format_json_line({"index": record.index, **result.to_dict()})
        line = result.text
        if self.writer.is_terminal:
            spans = [(fill.start, fill.end, fill.type) for fill in result.fills]
            line = highlight_spans(line, spans if self.writer.uses_colour else [])
        if shows_score or (self.inputs.input and not self.is_whole_file):
            line = escape_line_breaks(line)
        if shows_score and result.score is not None:
            line = f"{result.score:.3f}\t{line}"
        return self.writer.prefix_index(record, line.removesuffix("\n"))


@dataclass
class _InfillCommand(_BaseCommand[Result]):
    defaults: InfillConfig
    shows_score: bool = False
    """True from the first group of rows in which any row has alternatives."""

    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        requests = [parse_infill_request(record, self.defaults) for record in records]
        self.shows_score |= any(map(self.has_alternatives, requests))
        return requests

    def has_alternatives(self, request: Request) -> bool:
        return request.config.num > 1

    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[Result]:
        for request in requests:  # an unsupported blank type fails before any output is written
            self.infiller.parse_request(request)
        return self.infiller.stream(requests[pending], batch_size=self.compute.batch_size)

    def format_result(self, record: Record, request: Request, result: Result) -> list[str]:
        results = (result, *result.alternatives)
        print_warning = partial(self.writer.report, record, failed=False)
        if result.error:
            self.writer.report(record, result.error)
        elif not result.fills:
            print_warning("the text has no blank, such as ___")
        elif len(results) < request.config.num:
            print_warning(
                f"found only {len(results)} distinct results for num={request.config.num}"
            )
        for fill in result.fills:
            if fill.forced:
                print_warning(f"the end of the fill {fill.text!r} was forced")
        return [self.format_line(record, item, shows_score=self.shows_score) for item in results]


@dataclass
class _ScoreCommand(_BaseCommand[list[Result]]):
    flag_fills: tuple[str, ...]

    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        return [parse_score_request(record) for record in records]

    def has_alternatives(self, request: Request) -> bool:
        return True

    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[list[Result]]:
        proposal_lists = [self._collect_proposals(request) for request in requests[pending]]
        score_text = partial(self.infiller.score, batch_size=self.compute.batch_size)
        sources = (request.source for request in requests[pending])
        return map(score_text, sources, proposal_lists, strict=True)

    def format_result(self, record: Record, request: Request, result: list[Result]) -> list[str]:
        return [self.format_line(record, item, shows_score=True) for item in result]

    def _collect_proposals(self, request: Request) -> list[Fills]:
        """Return the row's proposals, followed by those of the --fill flags."""
        template = self.infiller.parse_request(request)
        flag_proposals = batched(self.flag_fills, len(template.blanks) or 1, strict=False)
        with with_line_context(request.line):
            if not (proposals := [*request.proposals, *flag_proposals]):
                raise InputError('there is nothing to score; add --fill, or "fill" in JSON Lines')
            return template.validate_proposals(proposals)
