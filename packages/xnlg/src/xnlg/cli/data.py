"""The commands that create training data and decoding vocabularies."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from steertext_shared.cli.console import print_warning, track_progress
from steertext_shared.cli.options import ComputeOptions, ConfigFile, Switch
from steertext_shared.errors import InputError, check_range, require_extra
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.outputs import check_output_unused
from xnlg.config import Corpora, CorpusKind, GenerateConfig, Split, Task
from xnlg.data import preprocessing
from xnlg.data.directory import TEXT, DataDirectory
from xnlg.text.languages import parse_direction, parse_language
from xnlg.types import Request

if TYPE_CHECKING:
    from xnlg.pipeline.generator import Generator

_MAX_HEADLINE_TOKENS = 32


def prepare(
    kind: CorpusKind,
    /,
    *,
    lang: str,
    output: Path,
    corpora: Annotated[Corpora, Parameter(name="*", group="Corpus")] = Corpora(),
    split: Split = "train",
    overwrite: Switch = False,
    config: ConfigFile = None,
) -> None:
    """Add one corpus to a data directory.

    Parameters
    ----------
    kind
        The kind of corpus. Monolingual text is split into sentences.
    lang
        A language code such as fr, or for parallel text a pair such as en-fr.
    output
        The data directory.
    split
        Without a valid split, training holds out the last examples.
    """
    if corpora.dataset:
        require_extra("xnlg", "train", "datasets")
    counts = preprocessing.prepare(kind, lang, corpora, output, split=split, overwrite=overwrite)
    print_warning(format_counts(counts))


def translate_data(
    *,
    model: str,
    data: Path,
    task: Task,
    direction: str,
    split: Split = "train",
    output: Path | None = None,
    sample: int | None = None,
    beam_size: int = GenerateConfig.beam_size,
    compute: ComputeOptions = ComputeOptions(),
    overwrite: Switch = False,
) -> None:
    """Translate a task's examples into a corpus named like en2zh, for fine-tuning.

    As in training, --precision auto is bf16 if the hardware supports it.

    Parameters
    ----------
    model
        A stage 2 model, or a T5, mBART, M2M100, NLLB or Marian translation model.
    output
        The data directory to write to. By default, --data.
    sample
        Translate only this many examples, evenly spaced. --direction en-en copies the same ones.
    """
    check_range("sample", sample, 1)
    pair = parse_direction(direction)
    config = GenerateConfig(beam_size=beam_size)
    if pair.source == pair.target and not sample:
        raise InputError(f"--direction {pair} only copies a sample; add --sample")
    corpus = DataDirectory(data).open_corpus(task, pair.source, split)
    path = DataDirectory(output or data).get_path(task, f"{pair.source}2{pair.target}", split)
    check_output_unused(path, overwrite=overwrite)
    from xnlg.pipeline.translator import Translator

    translator = Translator(_load_generator(model, compute), compute.batch_size, config)
    example_count = min(sample or len(corpus), len(corpus))
    indices = (index * len(corpus) // example_count for index in range(example_count))
    examples = (corpus.read_examples([index])[0] for index in indices)
    translations = track_progress(
        translator.translate_examples(examples, task, pair), example_count
    )
    preprocessing.write_corpus(translations, path, translator.counts, overwrite=overwrite)
    print_warning(format_counts(translator.counts))


def label_data(
    *,
    model: str,
    data: Path,
    lang: str,
    sample: int = 1000,
    beam_size: int = GenerateConfig.beam_size,
    compute: ComputeOptions = ComputeOptions(),
    overwrite: Switch = False,
) -> None:
    """Create a corpus of model-labelled headlines for the sentences of a text corpus.

    Parameters
    ----------
    model
        A headline model, or an instruction-tuned T5 model, such as google/flan-t5-base.
    data
        The data directory that has the text, and gets the headlines.
    sample
        The maximum number of sentences. Those of 100 to 400 characters are used, evenly spaced.
    """
    check_range("sample", sample, 1)
    language = parse_language(lang)
    config = GenerateConfig(beam_size=beam_size, max_new_tokens=_MAX_HEADLINE_TOKENS)
    corpus = DataDirectory(data).open_corpus(TEXT, language, "train")
    path = DataDirectory(data).get_path("headlines", language, "train")
    check_output_unused(path, overwrite=overwrite)
    from xnlg.pipeline.labeler import label_headlines, select_sentences

    requests = [
        Request(text, direction=f"{language}-{language}", config=config)
        for text in select_sentences(corpus, sample)
    ]
    counts = Counter[str]()
    examples = label_headlines(
        _load_generator(model, compute), requests, compute.batch_size, counts
    )
    examples = track_progress(examples, len(requests))
    preprocessing.write_corpus(examples, path, counts, overwrite=overwrite)
    print_warning(format_counts(counts))


def _load_generator(model: str, compute: ComputeOptions) -> Generator:
    """As in training, the precision `auto` is bf16 if the hardware supports it."""
    from steertext_shared.hardware.devices import resolve_device
    from xnlg.pipeline.generator import Generator

    is_auto = compute.precision == "auto"
    precision = resolve_device(compute.device, compute.precision, training=is_auto).precision
    return Generator.from_pretrained(model, device=compute.device, precision=precision)


def build_vocabulary(
    *,
    model: Path,
    lang: str,
    data: Path | None = None,
    input: Path | None = None,
    size: int | None = None,
    without: str = "",
    overwrite: Switch = False,
) -> None:
    """Build a model's decoding vocabulary for one language.

    Parameters
    ----------
    model
        The model directory, to which LANG.vocab is written.
    data
        A data directory, whose tokens are counted.
    input
        The authors' LANG.vocab file, instead of --data.
    size
        Keep only this many of the most frequent tokens.
    without
        Exclude the tokens that contain one of these characters, such as Latin letters for Chinese.
    overwrite
        Replace an existing vocabulary.
    """
    if bool(data) == bool(input):
        raise InputError("give either --data or --input")
    check_range("size", size, 1)
    from xnlg.modeling.initialization import add_vocabulary

    source = DataDirectory(data) if data else input or Path()
    token_count = add_vocabulary(
        model,
        parse_language(lang),
        source,
        max_size=size,
        excluded_characters=without,
        overwrite=overwrite,
    )
    print_warning(f"the {lang} decoding vocabulary of {model} has {token_count} tokens")
