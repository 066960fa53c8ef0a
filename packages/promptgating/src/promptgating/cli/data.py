"""The commands `prepare` and `prepare-yelp`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from promptgating.cli.options import DataOptions, parse_assignments, require_tagger
from promptgating.config import VIA
from promptgating.data.examples import Example
from promptgating.data.preprocessing import PreprocessingConfig, preprocess_examples
from promptgating.data.yelp import sample_reviews
from steertext_shared.cli.console import print_warning, track_progress
from steertext_shared.cli.options import ComputeOptions, ConfigFile, OutputOptions
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.outputs import write_records
from steertext_shared.training.runs import check_directory_unused, lock_directory


def prepare(
    *,
    all_are: tuple[str, ...] = (),
    via_model: str | None = None,
    via_prefix: str = "",
    via_language: str | None = None,
    via_source_language: str | None = None,
    config: ConfigFile = None,
    data: DataOptions = DataOptions(),
    steps: Annotated[
        PreprocessingConfig, Parameter(name="*", group="Steps")
    ] = PreprocessingConfig(),
    compute: ComputeOptions = ComputeOptions(),
    out: OutputOptions = OutputOptions(),
) -> None:
    """Clean, balance and label examples, and write them as JSON Lines.

    Parameters
    ----------
    all_are
        ASPECT=VALUE, a label for all examples; repeatable.
    via_model
        A model that translates each text into the third language.
    via_prefix
        That model's task prefix, such as "translate English to French: ".
    via_language
        That model's token for the target language, such as fr_XX.
    via_source_language
        That model's code for the language of the texts, such as en_XX. mBART, M2M100 and NLLB
        require it.
    """
    if steps.tense or steps.detokenise:
        require_tagger("train")
    if (via_prefix or via_language or via_source_language) and not via_model:
        raise InputError(
            "--via-prefix, --via-language and --via-source-language require --via-model"
        )
    if via_model and data.via:
        raise InputError("--via and --via-model both set the via column; remove one")
    labels = parse_assignments(all_are, "--all-are")
    counts = Counter({"read": 0})

    def add_labels(example: Example) -> Example:
        counts["read"] += 1
        counts['with a "text" that --column replaces'] += "text" in example.columns
        return replace(example, columns={**example.columns, **labels}) if labels else example

    def add_translations(examples: Iterable[Example], model_name: str) -> Iterator[Example]:
        model = None
        for batch in batched(examples, 512, strict=False):
            # Only after the first batch is read, so that invalid input fails without torch.
            from promptgating.decoding.pivot_translation import translate_texts
            from steertext_shared.decoding.language_model import LanguageModel

            model = model or LanguageModel.from_pretrained(
                model_name, device=compute.device, precision=compute.precision
            )
            translations = translate_texts(
                model,
                [example.text for example in batch],
                prefix=via_prefix,
                language=via_language,
                source_language=via_source_language,
                batch_size=compute.batch_size,
            )
            for example, translation in zip(batch, translations, strict=True):
                counts["without a translation that ended"] += not translation
                yield example.with_column(VIA, translation)

    examples = preprocess_examples(map(add_labels, data.stream_examples()), steps, counts)
    if via_model:
        examples = add_translations(examples, via_model)
    examples = track_progress(examples, None, show=out.shows_progress())
    written_count = _write_examples(examples, out, counts)
    print_warning(format_counts({**counts, "written": written_count}))


def _write_examples(examples: Iterable[Example], out: OutputOptions, counts: Counter[str]) -> int:
    return write_records(
        ({"text": e.text} | {**e.columns, "text": e.text} for e in examples),
        out.output,
        overwrite=out.overwrite,
        empty=lambda: f"no example is left ({format_counts(counts)})",
    )


def prepare_yelp(
    directory: Path,
    /,
    *,
    output: Path,
    size: int = 15_000,
    held_out: int = 1000,
    max_words: int = 200,
    seed: int = 0,
    encoding: str = "utf-8",
) -> None:
    """Sample restaurant reviews from the Yelp Open Dataset, balanced in sentiment and cuisine.

    Parameters
    ----------
    directory
        The directory of the business and review files.
    output
        The directory for train.jsonl, valid.jsonl, test.jsonl and classifier.jsonl.
    size
        Maximum number of training reviews for each pair of sentiment and cuisine.
    held_out
        The same for each other file, which also gets at most a tenth of the reviews.
    max_words
        Longer reviews are dropped.
    encoding
        The encoding of the business and review files.
    """
    check_range("size", size, 1)
    check_range("held_out", held_out, 1)
    with lock_directory(output):
        check_directory_unused(output)
        counts = Counter[str]()
        groups = sample_reviews(
            directory,
            size=size + 3 * held_out,
            max_words=max_words,
            seed=seed,
            skip_counts=counts,
            encoding=encoding,
        )
        if not (held_out_size := min(held_out, len(groups[0]) // 10)):
            raise InputError(
                f"some sentiment and cuisine has only {len(groups[0])} reviews, and 10 are needed"
            )
        for index, name in enumerate(("valid", "test", "classifier", "train")):
            start = index * held_out_size
            stop = start + (size if name == "train" else held_out_size)
            examples = chain(*zip(*(group[start:stop] for group in groups), strict=True))
            path = output / f"{name}.jsonl"
            counts[f"in {path.name}"] = _write_examples(
                examples, OutputOptions(output=path), counts
            )
    print_warning(format_counts(counts))
