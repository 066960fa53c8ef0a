"""`ilm examples` and `ilm preview`."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ilm.cli.formatting import format_preview
from ilm.cli.options import CorpusOptions, MaskOptions, Seed
from ilm.config import MaskConfig
from ilm.data.examples import Example, has_unmasked_documents
from ilm.data.masking import create_examples
from steertext_shared.cli.console import print_warning, supports_colour, track_progress
from steertext_shared.cli.options import ConfigFile, OutputOptions, Switch
from steertext_shared.errors import check_range
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.outputs import write_records


def write_examples(examples: Iterable[Example], out: OutputOptions, counts: Counter[str]) -> None:
    """Write JSON Lines, and print `counts`, which `examples` updates while it is consumed."""
    counts["examples written"] = write_records(
        map(Example.to_dict, track_progress(examples, None, show=out.shows_progress())),
        out.output,
        overwrite=out.overwrite,
        empty=lambda: f"there are no examples to write ({format_counts(counts)})",
    )
    print_warning(format_counts(counts))


def export_examples(
    *,
    masks: int = 16,
    duplicates: Switch = False,
    seed: Seed = 0,
    config: ConfigFile = None,
    corpus: CorpusOptions = CorpusOptions(),
    masking: MaskOptions = MaskConfig(),
    out: OutputOptions = OutputOptions(),
) -> None:
    """Mask documents, and write the examples as JSON Lines.

    Parameters
    ----------
    masks
        Number of examples for each document.
    duplicates
        Allow the same mask more than once for a document.
    """
    counts: Counter[str] = Counter()
    documents = corpus.read_documents("train", seed)
    masking = corpus.apply_verse(masking)
    examples = create_examples(
        documents, masking, masks=masks, duplicates=duplicates, seed=seed, notes=counts
    )
    write_examples(examples, out, counts)


def preview(
    *,
    num: int = 5,
    seed: Seed = 0,
    config: ConfigFile = None,
    corpus: CorpusOptions = CorpusOptions(),
    masking: MaskOptions = MaskConfig(),
) -> None:
    """Print a random sample of examples in colour. Documents without spans are masked first.

    Parameters
    ----------
    num
        Number of examples.
    """
    check_range("num", num, 1)
    corpus = replace(corpus, sample=min(corpus.sample or num, num))
    documents = corpus.read_documents("train", seed)
    masking = corpus.apply_verse(masking)
    masking.check_used(has_documents=has_unmasked_documents(documents))
    skip_counts: Counter[str] = Counter()
    for document in documents:
        examples: Iterable[Example] = [document]
        if document.spans is None:
            examples = create_examples([document], masking, masks=1, seed=seed, notes=skip_counts)
        for example in examples:
            print(format_preview(example, colour=supports_colour(sys.stdout)))
    if skip_counts:
        print_warning(format_counts(skip_counts))
