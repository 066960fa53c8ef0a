"""The `generate` command."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated

from cyclopts import Parameter

from steertext_shared.cli.console import print_warning
from steertext_shared.cli.generation import GeneratingCommand
from steertext_shared.cli.options import (
    ComputeOptions,
    ConfigFile,
    InputOptions,
    Switch,
    UnusedSeed,
)
from steertext_shared.cli.writer import WriterOptions
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import get_model_fingerprint
from steertext_shared.io.formatting import format_counts, format_json_line
from steertext_shared.io.records import Record
from xnlg import migrations
from xnlg.config import GenerateConfig
from xnlg.data.inputs import REQUEST_SCHEMA, parse_request
from xnlg.data.readers import read_corpus
from xnlg.text.languages import parse_direction, parse_language
from xnlg.text.respelling import RESPELLED_DESCRIPTION
from xnlg.types import Request, Result

_DEFAULT_PIVOT = "en"


def generate(
    text: str | None = None,
    /,
    *,
    model: str,
    direction: str | None = None,
    answer: str | None = None,
    translator: str | None = None,
    pivot: str = _DEFAULT_PIVOT,
    json: Switch = False,
    seed: UnusedSeed = 0,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    search: Annotated[GenerateConfig, Parameter(name="*", group="Search")] = GenerateConfig(),
    compute: ComputeOptions = ComputeOptions(),
    outputs: WriterOptions = WriterOptions(),
) -> int:
    """Generate a question, a headline or a translation, depending on the model's task.

    --input may also be SQuAD's JSON. Rows have text, answer, answer_start and direction.

    Parameters
    ----------
    text
        A passage, an article or a text to translate.
    model
        A fine-tuned model, or a stage 2 model or stock translation model to translate with.
    direction
        The source language and the output language, such as fr-fr or en-zh.
    answer
        The answer that the question should have. By default, --num answers are selected.
    translator
        A translation model that translates the input into --pivot, and the output back.
    pivot
        With --translator, the language that --model generates in.
    json
        Write one JSON object per result, with its score and stop reason.
    """
    if inputs.input and answer is not None:
        raise InputError('--answer is for a single text; give the rows of --input an "answer"')
    if parse_language(pivot) != _DEFAULT_PIVOT and not translator:
        raise InputError(f"--pivot {pivot} needs --translator")
    direction = direction and str(parse_direction(direction))
    if inputs.input and text is None:
        records: Iterable[Record] = read_corpus(inputs.input, REQUEST_SCHEMA, inputs)
    else:
        records = inputs.read_records(text, REQUEST_SCHEMA)
    settings = {
        "model": get_model_fingerprint(model),
        "translator": get_model_fingerprint(translator),
        "pivot": pivot,
        "direction": direction,
        "answer": answer,
        "column": inputs.column,
        "json": json,
        "precision": compute.precision,
        **asdict(search),
    }
    command = _GenerateCommand(model, translator, pivot, direction, answer, json, search, compute)
    status = command.run(
        "xnlg", records, input_path=inputs.input, options=outputs, settings=settings
    )
    if command.counts.total():
        print_warning(f"xnlg: {format_counts(command.counts)}")
    return status


@dataclass
class _GenerateCommand(GeneratingCommand[Request, Result]):
    model: str
    translator: str | None
    pivot: str
    direction: str | None
    answer: str | None
    json: bool
    config: GenerateConfig
    compute: ComputeOptions
    counts: Counter[str] = field(default_factory=Counter)
    """Of truncated sources and incomplete translations, by description."""

    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        requests = [parse_request(record, self.direction, self.config) for record in records]
        if self.answer is None:
            return requests
        return [replace(request, answer=self.answer) for request in requests]

    def has_alternatives(self, request: Request) -> bool:
        return (request.config or self.config).num > 1

    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[Result]:
        return self._stream_fn(requests[pending])

    def format_result(self, record: Record, request: Request, result: Result) -> Iterator[str]:
        self.counts["long text(s) truncated (cut in --json)"] += result.cut
        self.counts[f"{RESPELLED_DESCRIPTION} (respelled in --json)"] += bool(result.respelled)
        for rank, item in enumerate((result, *result.alternatives)):
            fields = {key: value for key, value in vars(item).items() if value not in (None, ())}
            row = {"index": record.index, "rank": rank, **fields}
            row.pop("alternatives", None)
            text = f"{item.text}\t{item.answer}" if item.answer else item.text
            yield format_json_line(row) if self.json else self.writer.format_plain(record, text)
        pair_count = 1 + len(result.alternatives)
        if result.answer and pair_count < (num := (request.config or self.config).num):
            self.writer.report(record, f"found {pair_count} distinct question(s), not {num}")
        if result.stop_reason == "length":
            problem = "the text did not end; raise --max-new-tokens"
            if self.translator:
                problem = "the text reached --max-new-tokens, or its translation did not end"
            self.writer.report(record, problem)

    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> list[object]:
        return migrations.get_format_1_settings(
            self.model, self.translator, self.pivot, self.json, self.compute.precision, requests
        )

    @cached_property
    def _stream_fn(self) -> Callable[[Sequence[Request]], Iterator[Result]]:
        from xnlg.pipeline.generator import Generator
        from xnlg.pipeline.translator import Translator

        options = {"device": self.compute.device, "precision": self.compute.precision}
        generator = Generator.from_pretrained(self.model, **options)
        if not self.translator:
            return partial(generator.stream, batch_size=self.compute.batch_size)
        translator = Translator(
            Generator.from_pretrained(self.translator, **options),
            self.compute.batch_size,
            GenerateConfig(vocabulary=self.config.vocabulary),
        )
        translator.counts = self.counts
        return partial(translator.stream_through_pivot, generator, pivot=parse_language(self.pivot))
