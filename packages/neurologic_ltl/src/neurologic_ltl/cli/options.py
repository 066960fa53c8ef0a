"""The options that several commands share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.glossary import Glossary
from neurologic_ltl.data.inputs import (
    SCHEMA,
    Example,
    ExampleOptions,
    add_constraints,
    get_ignored_keys,
    parse_examples,
)
from neurologic_ltl.data.requests import split_template
from neurologic_ltl.logic.formula import UNCONSTRAINED, Phrase, join_formulas
from neurologic_ltl.logic.parser import parse
from steertext_shared.cli.options import ComputeOptions, File, InputOptions
from steertext_shared.errors import InputError
from steertext_shared.io.files import read_lines, with_line_context
from steertext_shared.io.records import Record

if TYPE_CHECKING:
    from neurologic_ltl.pipeline import NeuroLogic

SearchParameters = Annotated[SearchConfig, Parameter(name="*", group="Search")]
ExampleParameters = Annotated[ExampleOptions, Parameter(name="*", group="Input")]


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class PromptOptions(ExampleOptions):
    input: File | None = None
    """One prompt per line, or JSON, CSV or TSV with text and constraint. - is standard input."""
    constraint: tuple[str, ...] = ()
    """A formula for all prompts, such as 'a & (b | "c d") & !e & (f before g)'."""
    constraints: Path | None = None
    """A file with one JSON list of clauses for each prompt."""
    ban_file: Path | None = None
    """A file with one word or phrase a line, none of which the text may contain."""
    allow_file: Path | None = None
    """A file with one word or phrase a line. The text may contain only these, and required ones."""

    def add_phrase_lists(self, search: SearchConfig) -> SearchConfig:
        if self.ban_file:
            search = replace(search, banned=search.banned + self._read_phrases(self.ban_file))
        if self.allow_file:
            allowed = (search.allowed or ()) + self._read_phrases(self.allow_file)
            search = replace(search, allowed=allowed)
        return search

    def _read_phrases(self, path: Path) -> tuple[str, ...]:
        texts = []
        for line in read_lines(path, encoding=self.encoding):
            if text := line.text.strip():
                with with_line_context(line):
                    texts.append(Phrase(text).text)
        if not texts:
            raise InputError(f"{path} has no word; write one word or phrase a line")
        return tuple(texts)

    def read_prompt_records(self, prompt: str | None) -> Iterable[Record]:
        if self.constraints and self.input is None:
            raise InputError("--constraints needs --input; use --constraint for a single prompt")
        options = self.get_read_options()
        arguments = {field.name: getattr(options, field.name) for field in fields(InputOptions)}
        return InputOptions(**arguments).read_records(prompt, SCHEMA)

    def build_examples(self, records: Sequence[Record]) -> list[Example]:
        """If `constraints` is set, `records` must be the whole input."""
        common_formulas = [parse(source) for source in self.constraint]
        examples = parse_examples(records, self.input_format)
        if self.constraints:
            examples = add_constraints(examples, self.constraints, self.encoding)
        return [
            replace(example, constraint=join_formulas("&", [*common_formulas, example.constraint]))
            for example in examples
        ]

    def has_constraint(self, examples: Sequence[Example]) -> bool:
        """An empty --constraint counts: it requests unconstrained text explicitly."""
        has_flag = bool(self.constraint or self.ban_file or self.allow_file)
        return has_flag or any(e.constraint != UNCONSTRAINED for e in examples)


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    system: str | None = None
    """A system message for all prompts. The model needs a chat template."""
    template: str | None = None
    """The prompt, with {text} for each input text, such as "Summarize: {text}"."""
    glossary: Path | None = None
    """A table of terms: source, target, and optionally variants and forbidden renderings."""
    glossary_encoding: str = "utf-8"
    """The encoding of --glossary, such as cp1252."""

    def __post_init__(self) -> None:
        split_template(self.template)

    def read_glossary(self) -> Glossary | None:
        if self.glossary is None:
            return None
        return Glossary.from_file(self.glossary, encoding=self.glossary_encoding)


def refuse_ignored_keys(records: Sequence[Record]) -> None:
    """In an input without any constraint, an ignored key is probably the constraint column."""
    for record in records:
        if ignored_keys := get_ignored_keys(record):
            raise record.build_error(
                f'no row has a constraint, and "{ignored_keys[0]}" is ignored; name the column '
                "of formulas \"constraint\", or pass --constraint '' for unconstrained text"
            )


def load_decoder(model: str, compute: ComputeOptions) -> NeuroLogic:
    from neurologic_ltl.pipeline import NeuroLogic

    return NeuroLogic.from_pretrained(model, device=compute.device, precision=compute.precision)
