"""`neurologic generate`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from neurologic_ltl.cli.highlighting import highlight_matches
from neurologic_ltl.cli.options import (
    PromptOptions,
    RequestOptions,
    SearchParameters,
    load_decoder,
    refuse_ignored_keys,
)
from neurologic_ltl.config import DEFAULT_MODEL, SearchConfig
from neurologic_ltl.data.glossary import Glossary
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.migrations import get_format_1_settings, get_stored_settings
from neurologic_ltl.types import Request, Result
from steertext_shared.cli.generation import GeneratingCommand
from steertext_shared.cli.options import ComputeOptions, ConfigFile, Switch
from steertext_shared.cli.writer import WriterOptions
from steertext_shared.io.fingerprints import compute_fingerprint, get_model_fingerprint
from steertext_shared.io.formatting import escape_control_characters, format_json_line
from steertext_shared.io.records import Record

if TYPE_CHECKING:
    from neurologic_ltl.pipeline import NeuroLogic


def generate(
    prompt: str | None = None,
    /,
    *,
    model: str = DEFAULT_MODEL,
    json: Switch = False,
    config: ConfigFile = None,
    inputs: PromptOptions = PromptOptions(),
    request_options: RequestOptions = RequestOptions(),
    search: SearchParameters = SearchConfig(),
    compute: ComputeOptions = ComputeOptions(),
    output_options: WriterOptions = WriterOptions(),
) -> int:
    """Generate a text that satisfies a constraint.

    Parameters
    ----------
    prompt
        The text to continue or to answer.
    model
        A causal or encoder-decoder model: a hub name or a directory.
    json
        Write one JSON object for each result, with its score and phrase matches.
    """
    search = inputs.add_phrase_lists(search)
    glossary = request_options.read_glossary()
    # Unset, these match a journal that lacks them.
    request_settings = {
        "system": request_options.system,
        "template": request_options.template,
        "glossary": glossary and compute_fingerprint(list(map(astuple, glossary.terms))),
    }
    settings = {
        "model": get_model_fingerprint(model),
        "json": json,
        "precision": compute.precision,
        "constraint": inputs.constraint,
        **get_stored_settings(search),
        **request_settings,
    }
    may_stream = not (json or inputs.input or output_options.output) and sys.stdout.isatty()
    return GenerateCommand(
        model, json, inputs, search, compute, request_options, glossary, may_stream
    ).run(
        "neurologic",
        inputs.read_prompt_records(prompt),
        # Alignment with --constraints is checked on the whole input, so a pipe is then one group.
        input_path=None if inputs.constraints else inputs.input,
        options=output_options,
        settings=settings,
    )


@dataclass
class GenerateCommand(GeneratingCommand[Request, Result]):
    model: str
    json: bool
    inputs: PromptOptions
    search: SearchConfig
    compute: ComputeOptions
    request_options: RequestOptions
    glossary: Glossary | None
    may_stream: bool
    """Whether the only result goes to a terminal, as plain text."""
    _examples: list[Example] = field(default_factory=list)
    """The current group. The format 1 digest includes its references and concepts."""
    _has_constraint: bool = False
    _unconstrained_records: list[Record] = field(default_factory=list)
    """The first record and the current group, while no row has had a constraint."""

    @cached_property
    def decoder(self) -> NeuroLogic:
        return load_decoder(self.model, self.compute)

    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        self._examples = self.inputs.build_examples(records)
        self._has_constraint |= bool(self.glossary) or self.inputs.has_constraint(self._examples)
        self._unconstrained_records = (
            [] if self._has_constraint else [*self._unconstrained_records[:1], *records]
        )
        if self.writer.is_input_complete:  # otherwise a later row may have a constraint
            self.check_complete_input()
        options = self.request_options
        return [
            example.to_request(
                self.search,
                system=options.system,
                template=options.template,
                glossary=self.glossary,
            )
            for example in self._examples
        ]

    def check_complete_input(self) -> None:
        refuse_ignored_keys(self._unconstrained_records)

    def has_alternatives(self, request: Request) -> bool:
        return request.config.num > 1

    def get_row_identity(self, request: Request) -> object:
        return request.text, str(request.constraint)

    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> list[object]:
        settings = get_format_1_settings(
            self.model, self.json, self.search, self.compute.precision, self._examples
        )
        # Format 1 has none of these options, so any of them must change the digest.
        options = self.request_options
        values = options.system, options.template, options.glossary
        return settings + [str(value) for value in values if value is not None]

    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[Result]:
        if self.may_stream and requests[0].is_streamable:
            return map(self._print_pieces, requests[pending])
        return self.decoder.stream(requests[pending], batch_size=self.compute.batch_size)

    def _print_pieces(self, request: Request) -> Result:
        """Print a sample as it is generated. The returned result has no text."""
        try:
            pieces = self.decoder.stream_pieces(request)
        except UnsatisfiableError as error:
            return Result("", satisfied=False, error=str(error))
        if self.decoder.continues_prompt(request.config):
            pieces = chain([request.text], pieces)
        for piece in pieces:
            print(escape_control_characters(piece), end="", flush=True)
        return Result("", satisfied=True)

    def format_result(self, record: Record, request: Request, best: Result) -> Iterator[str]:
        if best.error:
            self.writer.report(record, best.error)
        for result in (best, *best.alternatives):
            if self.json:
                yield format_json_line({"index": record.index, **result.to_row(request)})
            elif not result.satisfied or (self.may_stream and request.is_streamable):
                # An empty line keeps the output aligned with the input, or ends a streamed text.
                yield self.writer.format_plain(record, "")
            elif self.writer.uses_colour:
                prompt = request.text if self.decoder.continues_prompt(request.config) else ""
                yield self.writer.prefix_index(record, highlight_matches(prompt, result))
            else:
                prompt = request.text if request.config.include_prompt else ""
                yield self.writer.format_plain(record, (prompt + result.text).strip())
