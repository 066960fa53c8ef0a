"""The commands `generate` and `translate`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, override

from cyclopts import Parameter

from promptgating.cli.options import BackboneName, LibraryPaths, SamplingOptions, parse_assignments
from promptgating.config import GenerateConfig, TranslateConfig
from promptgating.data.examples import decode_subwords
from promptgating.data.inputs import build_schema, parse_request
from promptgating.migrations import get_format_1_settings
from promptgating.plugins.keywords import split_keywords
from promptgating.plugins.library import Library
from promptgating.types import Request, Result, merge_constraints
from steertext_shared.cli.generation import GeneratingCommand
from steertext_shared.cli.options import ComputeOptions, ConfigFile, InputOptions, Switch
from steertext_shared.cli.writer import WriterOptions
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import get_model_fingerprint
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.records import Record

if TYPE_CHECKING:
    from promptgating.pipeline import Generator


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    plugin: tuple[str, ...] = ()
    """A plugin's name or file; repeatable, or comma-separated. See promptgating list."""
    keywords: tuple[str, ...] = ()
    """Comma-separated words or phrases that the output should contain."""
    constraint: tuple[str, ...] = ()
    """ASPECT=TEXT, the text for a free-form plugin; repeatable."""
    library: LibraryPaths = ()
    model: BackboneName = None
    inputs: InputOptions = InputOptions()
    json: Switch = False
    """Write one JSON object for each result, with its score and missing keywords."""
    config: ConfigFile = None
    compute: ComputeOptions = ComputeOptions()
    out: WriterOptions = WriterOptions()


def generate(
    opening: str | None = None,
    /,
    *,
    options: GenerateOptions = GenerateOptions(),
    sampling: SamplingOptions = GenerateConfig(),
) -> int:
    """Generate a text with any plugins and keywords.

    Parameters
    ----------
    opening
        The text that the output starts with.
    """
    if options.inputs.input is None:
        opening = opening or ""
    return _GenerateCommand(options, sampling).decode_input(opening)


def translate(
    source: str | None = None,
    /,
    *,
    tense: str | None = None,
    via: str | None = None,
    options: GenerateOptions = GenerateOptions(),
    search: Annotated[TranslateConfig, Parameter(name="*", group="Search")] = TranslateConfig(),
) -> int:
    """Translate, optionally with keywords, a tense and a version in a third language.

    Parameters
    ----------
    source
        The sentence to translate.
    tense
        past, present or future.
    via
        The sentence in the third language.
    """
    if source is None and options.inputs.input is None:
        raise InputError("give a sentence, or --input")
    if via and options.inputs.input:
        raise InputError('--via is for one sentence; give each row its "via" in JSON Lines')
    return _GenerateCommand(options, search, tense=tense, via=via).decode_input(source)


class _GenerateCommand(GeneratingCommand[Request, Result]):
    """The type of `config` selects sampling or translation."""

    def __init__(
        self,
        options: GenerateOptions,
        config: GenerateConfig | TranslateConfig,
        *,
        tense: str | None = None,
        via: str | None = None,
    ) -> None:
        keywords = [keyword for text in options.keywords for keyword in split_keywords(text)]
        constraints = parse_assignments(options.constraint, "--constraint")
        constraints = merge_constraints(constraints, tense=tense, via=via)
        self.options = options
        self.schema = build_schema(config)
        self.defaults = Request("", options.plugin, keywords, constraints, config)
        self.library = Library(options.library)
        self.settings = {
            "model": get_model_fingerprint(options.model),
            "plugin": options.plugin,
            "keywords": keywords,
            "constraint": constraints,
            "json": options.json,
            "precision": options.compute.precision,
            **asdict(config),
        }
        self.sample_counts = Counter[str]()
        self.generator: Generator | None = None

    def decode_input(self, text: str | None) -> int:
        """Decode `text` or the rows of --input, and return the exit status."""
        inputs = self.options.inputs
        return self.run(
            "promptgating",
            decode_subwords(inputs.read_records(text, self.schema), inputs.input),
            input_path=inputs.input,
            options=self.options.out,
            settings=self.settings,
        )

    @override
    def parse_records(self, records: Sequence[Record]) -> list[Request]:
        return [parse_request(record, self.defaults) for record in records]

    @override
    def get_row_identity(self, request: Request) -> list[str]:
        """This also validates the request's plugins, before the model is loaded."""
        return sorted(plugin.identity for plugin in request.select_plugins(self.library))

    @override
    def has_alternatives(self, request: Request) -> bool:
        return request.config is not None and request.config.num > 1

    @override
    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> list[object]:
        plugin_texts = (request.select_plugins(self.library) for request in requests)
        return get_format_1_settings(self.settings, requests, plugin_texts)

    @override
    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterator[Result]:
        from promptgating.pipeline import Generator

        compute = self.options.compute
        if self.generator is None:
            first_plugin, *_ = requests[0].select_plugins(self.library)
            self.generator = Generator.from_pretrained(
                self.options.model or first_plugin.backbone,
                library=self.library,
                device=compute.device,
                precision=compute.precision,
            )
        return self.generator.stream(
            requests, batch_size=compute.batch_size, only=pending, sample_counts=self.sample_counts
        )

    @override
    def format_result(self, record: Record, request: Request, result: Result) -> Iterator[str]:
        for candidate in (result, *result.alternatives):
            if self.options.json:
                yield format_json_line({"index": record.index, **candidate.to_dict()})
            else:
                yield self.writer.format_plain(record, candidate.text)
            if missing := ", ".join(candidate.missing):
                self.writer.report(record, f"{candidate.text[:40]!r} lacks the keywords: {missing}")
            if candidate.stop_reason == "length" and isinstance(request.config, TranslateConfig):
                advice = "raise --max-new-tokens, or give a shorter source"
                self.writer.report(record, f"the translation did not end; {advice}")
