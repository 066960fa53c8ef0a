"""The commands that run a trained model: `transfer`, `classify` and `tag`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from lewis.cli.formatting import format_diff, format_status
from lewis.config import FLUENCY_MODEL, STARTER, TransferConfig
from lewis.data.inputs import TAG_SCHEMA, TRANSFER_SCHEMA, parse_request, parse_text
from lewis.edits.operations import build_template, format_operations
from lewis.edits.protection import Protected, check_matched, find_protected_spans
from lewis.migrations import get_format_1_settings
from lewis.types import Request, Result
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
from steertext_shared.io.formatting import (
    escape_control_characters,
    escape_line_breaks,
    escape_to_one_line,
    format_json_line,
)
from steertext_shared.io.outputs import check_output_unused, is_regular_file, open_output
from steertext_shared.io.records import Record, Schema

if TYPE_CHECKING:
    from lewis.modeling.classifier import Classifier
    from lewis.pipeline import Editor

ModelName = Annotated[str, Parameter(help="starter, or the --output directory of lewis train.")]
Style = Annotated[str, Parameter(help="The target style. The starter has positive and negative.")]
Phrases = Annotated[tuple[str, ...], Parameter(help="A phrase that must not change; repeatable.")]
JsonSwitch = Annotated[Switch, Parameter(help="Write each result as a JSON object.")]

_TEXTS_PER_CHUNK = 512


def _load_editor(
    model: str, compute: ComputeOptions, *, baseline: bool = False, fluency_model: str = "none"
) -> Editor:
    from lewis.pipeline import Editor

    return Editor.from_pretrained(
        model,
        baseline=baseline,
        fluency_model=fluency_model,
        device=compute.device,
        precision=compute.precision,
    )


def _load_classifier(model: str, compute: ComputeOptions) -> Classifier:
    from lewis.modeling.classifier import Classifier

    classifier = Classifier.from_pretrained(
        model, device=compute.device, precision=compute.precision
    )
    classifier.encoder.batch_size = compute.batch_size or classifier.encoder.batch_size
    return classifier


@dataclass(kw_only=True)
class _TransferCommand(GeneratingCommand[Request, Result]):
    defaults: Request
    load_editor: Callable[[], Editor]
    inputs: InputOptions
    batch_size: int | None
    json: bool
    format_1_flags: list[object]
    unmatched_phrases: Sequence[Protected]
    """The values of `--protect` that no row has contained so far."""

    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        requests = [parse_request(record, self.defaults) for record in records]
        self.unmatched_phrases = [
            phrase
            for phrase in self.unmatched_phrases
            if not any(find_protected_spans(request.text, phrase) for request in requests)
        ]
        if self.inputs.input is None or is_regular_file(self.inputs.input):
            self.check_complete_input()
        return requests

    def check_complete_input(self) -> None:
        check_matched(self.unmatched_phrases, texts=())

    def has_alternatives(self, request: Request) -> bool:
        return request.config.num > 1

    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> Iterable[object]:
        return get_format_1_settings(self.format_1_flags, requests)

    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[Result]:
        editor = self.load_editor()
        for request in requests:
            editor.resolve_style(request)  # refuses an unknown style before any row is written
        return editor.stream(requests[pending], batch_size=self.batch_size)

    def format_result(self, record: Record, request: Request, result: Result) -> Iterator[str]:
        for alternative in (result, *result.alternatives):
            if self.json:
                yield format_json_line({"index": record.index, **alternative.to_dict()})
            else:
                yield self.writer.prefix_index(record, self._format_plain(request, alternative))
        for sentence in result.sentences:
            if sentence.status == "failed":
                source = result.source[sentence.start : sentence.end]
                self.writer.report(record, f"failed to make {source!r} {result.to}")

    def _format_plain(self, request: Request, result: Result) -> str:
        is_document = self.inputs.input is None or self.inputs.input_format == "whole"
        if is_document and request.config.num == 1:
            text = result.text.removesuffix("\n")
        else:
            text = escape_line_breaks(result.text)
        if not self.writer.is_terminal:
            return text
        shows_diff = self.writer.uses_colour and result.edits
        diff = format_diff(result).rstrip() + "  " if shows_diff else ""
        return f"{escape_control_characters(text)}\n  {diff}{format_status(result)}"


def transfer(
    text: str | None = None,
    /,
    *,
    to: Style = "",
    protect: Phrases = (),
    model: ModelName = STARTER,
    baseline: Switch = False,
    seed: UnusedSeed = 0,
    fluency_model: str = FLUENCY_MODEL,
    json: JsonSwitch = False,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    search: Annotated[TransferConfig, Parameter(name="*", group="Search")] = TransferConfig(),
    compute: ComputeOptions = ComputeOptions(),
    writer_options: WriterOptions = WriterOptions(),
) -> int:
    """Change the style of a text.

    Parameters
    ----------
    text
        One or more sentences.
    baseline
        Use the run's sequence-to-sequence baseline instead of its tagger and generator.
    fluency_model
        The causal language model that ranks rewrites. none is faster, and matches the paper.
    """
    # The values, in this order, are also part of a format 1 journal's header.
    flags = {
        "model": get_model_fingerprint(model),
        "baseline": baseline,
        "fluency_model": get_model_fingerprint(fluency_model),
        "json": json,
        "precision": compute.precision,
    }
    command = _TransferCommand(
        defaults=Request("", to, protect, search),
        load_editor=cache(
            partial(_load_editor, model, compute, baseline=baseline, fluency_model=fluency_model)
        ),
        inputs=inputs,
        batch_size=compute.batch_size,
        json=json,
        format_1_flags=list(flags.values()),
        unmatched_phrases=protect,
    )
    return command.run(
        "lewis",
        inputs.read_records(text, TRANSFER_SCHEMA),
        input_path=inputs.input,
        options=writer_options,
        settings={**flags, "column": inputs.column, "to": to, "protect": protect, **asdict(search)},
    )


@dataclass(kw_only=True)
class _ClassifyCommand(GeneratingCommand[str, dict[str, float]]):
    load_classifier: Callable[[], Classifier]
    json: bool
    format_1_flags: list[object]

    def parse_records(self, records: Sequence[Record]) -> list[str]:
        return list(map(parse_text, records))

    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[str]
    ) -> Iterable[object]:
        return chain(self.format_1_flags, requests)

    def stream_results(self, requests: Sequence[str], pending: slice) -> Iterator[dict[str, float]]:
        classifier = self.load_classifier()
        chunks = batched(requests[pending], _TEXTS_PER_CHUNK, strict=False)
        return (result for chunk in chunks for result in classifier.classify(chunk))

    def format_result(self, record: Record, request: str, result: dict[str, float]) -> list[str]:
        style = max(result, key=result.__getitem__)
        if self.json:
            row = {"index": record.index, "text": request, "style": style, "probabilities": result}
            return [format_json_line(row)]
        return ["\t".join(map(escape_to_one_line, (style, f"{result[style]:.3f}", request)))]


def classify(
    text: str | None = None,
    /,
    *,
    model: ModelName = STARTER,
    json: JsonSwitch = False,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    compute: ComputeOptions = ComputeOptions(),
    writer_options: WriterOptions = WriterOptions(),
) -> int:
    """Print the most probable style of a text, and its probability.

    Parameters
    ----------
    text
        One or more sentences, whose probabilities are averaged.
    """
    # The values, in this order, are also part of a format 1 journal's header.
    flags = {"model": get_model_fingerprint(model), "json": json, "precision": compute.precision}
    command = _ClassifyCommand(
        load_classifier=cache(partial(_load_classifier, model, compute)),
        json=json,
        format_1_flags=list(flags.values()),
    )
    return command.run(
        "lewis",
        inputs.read_records(text, Schema()),
        input_path=inputs.input,
        options=writer_options,
        settings={**flags, "column": inputs.column},
    )


def tag(
    text: str | None = None,
    /,
    *,
    output: Path,
    to: Style = "",
    protect: Phrases = (),
    strength: float = TransferConfig.strength,
    model: ModelName = STARTER,
    overwrite: Switch = False,
    config: ConfigFile = None,
    inputs: InputOptions = InputOptions(),
    compute: ComputeOptions = ComputeOptions(),
) -> None:
    """Write the tagger's edit operations and templates, one line per sentence.

    Parameters
    ----------
    text
        One or more sentences.
    output
        The directory for edits.json and masks.txt.
    strength
        From 0, which tags nothing, to 1.
    overwrite
        Replace those files if they exist.
    """
    defaults = Request("", to, protect, TransferConfig(strength=strength))
    requests = [parse_request(record, defaults) for record in inputs.read_records(text, TAG_SCHEMA)]
    check_matched(protect, [request.text for request in requests])
    edits_path = output / "edits.json"
    masks_path = output / "masks.txt"
    for path in (edits_path, masks_path):
        if inputs.input and inputs.input.resolve() == path.resolve():
            raise InputError(f"{path} is also the --input; choose another --output")
        check_output_unused(path, overwrite=overwrite)
    editor = _load_editor(model, compute)
    if editor.tagger and compute.batch_size:
        editor.tagger.encoder.batch_size = compute.batch_size
    for request in requests:
        editor.resolve_style(request)  # refuses an unknown style before `output` is created
    with (
        open_output(edits_path, overwrite=overwrite) as edits_file,
        open_output(masks_path, overwrite=overwrite) as masks_file,
    ):
        for index, sentences in enumerate(editor.tag(requests)):
            for words, tags in sentences:
                template = " ".join(build_template(words, tags))
                row = {"source": " ".join(words), "edit_ops": format_operations(tags)}
                print(format_json_line(row | {"output": template, "index": index}), file=edits_file)
                print(template, file=masks_file)
