"""Stage 4: converts synthetic examples to the training files of the generator and the tagger."""

import math
import random
from collections import Counter
from typing import NamedTuple

from lewis.config import CLASSIFIER
from lewis.data.pairs import TEMPLATE_SEPARATOR, Pair, SyntheticExample, read_synthetic_examples
from lewis.edits.operations import Tag, build_template, compute_tags, compute_word_edits
from lewis.migrations import serialize_pair
from lewis.modeling.tokenization import EncodedSentence, encode_sentences
from lewis.training.run import Run
from lewis.training.synthesis import SYNTHESIS_DIRECTORY, build_synthesis_settings, list_parts
from steertext_shared.errors import InputError
from steertext_shared.hardware.distributed import run_on_main_process
from steertext_shared.io.files import Line, read_lines
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_counts, format_json_line
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.models.loading import load_tokenizer
from steertext_shared.models.metadata import write_metadata
from steertext_shared.training.runs import lock_directory
from steertext_shared.training.splits import select_validation_keys

PAIRS_DIRECTORY = "pairs"
_MAX_VALIDATION_LINES = 1000

StyledLines = list[tuple[int, Line]]
"""Lines, each with the index of its target style."""


class PairSplits(NamedTuple):
    train: StyledLines
    validation: StyledLines

    @property
    def texts(self) -> list[tuple[int, str]]:
        """The value of which a stage stores the fingerprint."""
        return [(style_index, line.text) for style_index, line in self.train + self.validation]


def read_pair_files(run: Run, kind: str) -> PairSplits:
    """Read `{kind}.dK` for every style K. `kind` is `para`, `mask` or `tags`."""
    style_count = len(run.corpus.styles)
    directory = run.directory / PAIRS_DIRECTORY
    result = run.read_finished_metadata(PAIRS_DIRECTORY, "extract")["result"]
    train: StyledLines = []
    validation: StyledLines = []
    for style_index in range(style_count):
        name = f"{kind}.d{style_index}"
        lines = [(style_index, line) for line in read_lines(directory / name)]
        validation_count = result["validation_lines"][name]
        validation += lines[: min(validation_count, _MAX_VALIDATION_LINES // style_count)]
        train += lines[validation_count:]
    if not (train and validation):
        raise InputError(
            f"the {kind} files in {directory} have too few pairs; "
            "train on more text, or raise --synthesis.max-edits, with a new --output"
        )
    return PairSplits(train, validation)


def extract_pairs(run: Run) -> None:
    """Write `para.dK`, `mask.dK` and `tags.dK` for each target style K, validation lines first."""
    styles = run.corpus.styles  # initializes the run's directory, before the lock creates a file
    with lock_directory(run.directory / PAIRS_DIRECTORY):
        _extract_pairs(run, styles)


@run_on_main_process
def _extract_pairs(run: Run, styles: list[str]) -> None:
    config = run.recipe.synthesis
    directory = run.directory / PAIRS_DIRECTORY
    examples = _read_examples(run)
    groups = [(" ".join(e.original), pairs) for e in examples if (pairs := list(e.build_pairs()))]
    for style_index, style in enumerate(styles):
        originals = {text for text, pairs in groups for p in pairs if p.style_index == style_index}
        if len(originals) < 2:
            raise InputError(
                f"synthesis found too few pairs for {style}; train on more text, "
                "or lower --synthesis.confidence, with a new --output"
            )
    serialized_groups = [(text, list(map(serialize_pair, pairs))) for text, pairs in groups]
    settings = {
        "max_edits": config.max_edits,
        "real_targets": config.real_targets,
        "inputs": compute_fingerprint(serialized_groups),
    }
    if not run.start_stage(PAIRS_DIRECTORY, settings):
        return
    held_out = select_validation_keys((text for text, _ in groups), run.recipe.seed, "pairs")
    validation_pairs = dict.fromkeys(p for text, pairs in groups if text in held_out for p in pairs)
    all_pairs = validation_pairs | dict.fromkeys(pair for _, pairs in groups for pair in pairs)
    real_sentences = {example.original for example in examples}
    tokenizer = load_tokenizer(str(run.directory / CLASSIFIER))
    counts = Counter({"pairs": len(all_pairs)})
    validation_counts = {}
    for style_index in range(len(styles)):
        pairs = [pair for pair in all_pairs if pair.style_index == style_index]
        tagger_pairs = [pair for pair in pairs if _has_few_edits(pair, config.max_edits)]
        counts["with too many edits for the tagger"] += len(pairs) - len(tagger_pairs)
        if config.real_targets:
            pairs = [pair for pair in pairs if pair.target in real_sentences]
        encoded = encode_sentences(tokenizer, [pair.source for pair in tagger_pairs])
        for kind, file_pairs, lines in (
            ("para", pairs, map(_format_para_line, pairs)),
            ("mask", pairs, map(_format_mask_line, pairs)),
            ("tags", tagger_pairs, map(_format_tags_line, tagger_pairs, encoded, strict=True)),
        ):
            name = f"{kind}.d{style_index}"
            write_text_atomically(directory / name, "".join(f"{line}\n" for line in lines))
            validation_counts[name] = sum(pair in validation_pairs for pair in file_pairs)
    write_metadata(directory, settings, {"validation_lines": validation_counts})
    run.log(f"{PAIRS_DIRECTORY}: {format_counts(counts)}")


def _read_examples(run: Run) -> list[SyntheticExample]:
    """Return the examples of all synthesis parts, shuffled."""
    paths = list(list_parts(run))
    settings = build_synthesis_settings(run)
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"{len(missing)} of {len(paths)} parts are missing, such as {missing[0]}; "
            "run lewis synthesize for every shard first"
        )
    run.start_stage(SYNTHESIS_DIRECTORY, settings)  # refuses parts from other settings
    style_count = len(run.corpus.styles)
    examples = [example for path in paths for example in read_synthetic_examples(path, style_count)]
    random.Random(run.recipe.seed).shuffle(examples)
    return examples


def _has_few_edits(pair: Pair, max_fraction: float) -> bool:
    """As in the paper, the sentence length includes the start and end tokens."""
    edit_count = sum(tag != Tag.KEEP for tag in compute_tags(pair.source, pair.target))
    return edit_count <= math.floor(max_fraction * (len(pair.source) + 2) + 1e-9)


def _format_para_line(pair: Pair) -> str:
    return f"{' '.join(pair.source)}\t{' '.join(pair.target)}"


def _format_mask_line(pair: Pair) -> str:
    template = build_template(pair.source, compute_tags(pair.source, pair.target))
    return " ".join(template) + TEMPLATE_SEPARATOR + _format_para_line(pair)


def _format_tags_line(pair: Pair, encoded: EncodedSentence) -> str:
    """Each token has its word's tag, but only a word's last token can have INSERT."""
    source, target, _ = pair
    tags = compute_tags(source, target)
    token_tags = [Tag.KEEP if tags[n] == Tag.INSERT else tags[n] for n in encoded.word_numbers]
    for position, tag in zip(encoded.get_tag_positions(len(source)), tags, strict=True):
        token_tags[position] = tag
    fills = [" ".join(words) for _, _, words in compute_word_edits(source, target) if words]
    return format_json_line(
        {
            "source": " ".join(source),
            "true_target": " ".join(target),
            "label": " ".join(str(tag.value) for tag in token_tags),
            "target": " </s> ".join(fills),
        }
    )
