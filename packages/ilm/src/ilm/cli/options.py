"""Options that several commands share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ilm.config import MaskConfig
from ilm.data.corpora import CorpusFormat, Split, stream_corpus
from ilm.data.examples import Example
from steertext_shared.cli.options import ComputeOptions, File
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.disk_list import DiskBackedList

if TYPE_CHECKING:
    from ilm.pipeline import Infiller

ModelName = Annotated[
    str,
    Parameter(
        help="auto, which chooses a model for each blank type; starter; a model that ilm trained "
        "or imported; or a stock masked, BART, T5, fill-in-the-middle or instruction model."
    ),
]
TrainedModelName = Annotated[
    str, Parameter(help="starter, or a model that ilm trained or imported.")
]
MaskOptions = Annotated[MaskConfig, Parameter(name="*", group="Masking")]
Seed = Annotated[int, Parameter(help="Random seed for the masks and for --sample.")]


def load_infiller(model: str, compute: ComputeOptions) -> Infiller:
    from ilm.pipeline import Infiller

    return Infiller.from_pretrained(model, device=compute.device, precision=compute.precision)


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    input: File | None = None
    """Documents between pairs of blank lines, JSON, CSV, TSV, or a directory with train.txt."""
    dataset: str | None = None
    """A hub data set, instead of --input: its name, or name:subset."""
    input_format: CorpusFormat = "auto"
    """lines reads each line as a document. stories, abstracts and lyrics are the paper's."""
    split: Split | None = None
    """The split of a directory, a hub data set or the arXiv file. Defaults to test for evaluate,
    and to train otherwise."""
    column: str | None = None
    """The column or JSON key that contains the documents, if it is not text."""
    encoding: str = "utf-8"
    """The encoding of the input files, such as cp1252 or utf-16."""
    sample: int | None = None
    """Use a random sample of this many documents."""

    def read_documents(self, split: Split, seed: int) -> Sequence[Example]:
        check_range("sample", self.sample, 1)
        if (self.input is None) == (self.dataset is None):
            raise InputError("give either --input or --dataset")
        if self.dataset and self.input_format not in ("auto", "hub", "lyrics"):
            raise InputError(f"--input-format {self.input_format} needs --input, not --dataset")
        documents = stream_corpus(
            self.input or self.dataset or "",
            "hub" if self.dataset else self.input_format,
            split=self.split,
            default_split=split,
            column=self.column,
            encoding=self.encoding,
        )
        examples = DiskBackedList(documents, 1)
        if self.sample and self.sample < len(examples):
            return random.Random(seed).sample(examples, self.sample)
        return examples

    def read_validation(self, path: Path) -> list[Example]:
        """`column` applies unless `path` is plain text."""
        documents = stream_corpus(
            path,
            "auto" if self.input_format == "hub" else self.input_format,
            default_split="valid",
            default_column=self.column or "text",
            encoding=self.encoding,
        )
        return list(documents)

    def apply_verse(self, masking: MaskConfig) -> MaskConfig:
        return replace(masking, verse=masking.verse or self.input_format == "lyrics")
