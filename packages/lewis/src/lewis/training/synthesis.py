"""Stage 3: rewrites corpus sentences in the other styles, in independent parts."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched, chain
from pathlib import Path
from typing import Any

from lewis.config import CLASSIFIER
from lewis.data.pairs import SyntheticExample
from lewis.decoding.generator import Seq2SeqGenerator
from lewis.edits.words import Words
from lewis.modeling.serialization import load_model
from lewis.modeling.tokenization import Seq2SeqInput
from lewis.training.run import Run
from lewis.training.style_words import StyleWordDetector
from steertext_shared.errors import check_range
from steertext_shared.hardware.distributed import get_rank, get_world_size
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.outputs import lock_file, write_text_atomically

SYNTHESIS_DIRECTORY = "synthetic"
_SENTENCES_PER_PART = 500


def list_parts(run: Run) -> dict[Path, tuple[str, Sequence[Words]]]:
    """Return each part's style and sentences by output path, for any number of shards."""
    parts: dict[Path, tuple[str, Sequence[Words]]] = {}
    for style_index, (style, sentences) in enumerate(run.corpus.train.items()):
        # The denoisers train on the first sentences, so synthesis starts from the last.
        sentences = sentences[::-1][: run.recipe.synthesis.sentences or None]
        for index, part in enumerate(batched(sentences, _SENTENCES_PER_PART, strict=False)):
            path = run.directory / SYNTHESIS_DIRECTORY / f"d{style_index}-{index:05}.jsonl"
            parts[path] = style, part
    return parts


def build_synthesis_settings(run: Run) -> dict[str, Any]:
    metadata = [run.read_finished_metadata(CLASSIFIER, "train-classifier")]
    for style in run.corpus.styles:
        metadata.append(run.read_finished_metadata(f"denoisers/{style}", "train-denoiser"))
    settings = asdict(run.recipe.synthesis)
    del settings["max_edits"], settings["real_targets"]  # these only affect extraction
    return settings | {"inputs": compute_fingerprint(metadata)}


def synthesize_pairs(run: Run, shard: int = 0, shards: int = 1) -> None:
    """Write the missing parts among `parts[shard::shards]`, divided among the processes."""
    check_range("shards", shards, 1)
    check_range("shard", shard, 0, shards - 1)
    parts = list(list_parts(run).items())[shard::shards][get_rank() :: get_world_size()]
    settings = build_synthesis_settings(run)
    if not (pending := [(path, part) for path, part in parts if not path.exists()]):
        run.start_stage(SYNTHESIS_DIRECTORY, settings)
        run.log(f"{SYNTHESIS_DIRECTORY}: already finished")
        return
    synthesizer = Synthesizer(run)
    run.start_stage(SYNTHESIS_DIRECTORY, settings)
    for number, (path, (style, sentences)) in enumerate(pending, len(parts) - len(pending) + 1):
        with lock_file(path):
            if path.exists():  # another process has written it since `pending` was computed
                continue
            examples = synthesizer.synthesize_examples(sentences, style)
            write_text_atomically(
                path.with_name(f"{path.name}.intermediate_sentences.txt"),
                "".join(" ".join(example.template) + "\n" for example in examples),
            )
            write_text_atomically(
                path, "".join(format_json_line(example.to_dict()) + "\n" for example in examples)
            )
        paired_count = sum(any(example.build_pairs()) for example in examples)
        run.log(
            f"{SYNTHESIS_DIRECTORY}: part {number} of {len(parts)}, "
            f"{paired_count} of {len(sentences)} were paired"
        )


class Synthesizer:
    def __init__(self, run: Run) -> None:
        self.detector = StyleWordDetector(run)
        self.config = run.recipe.synthesis
        self.denoisers = {}
        for style in run.corpus.styles:
            directory = run.directory / "denoisers" / style
            loaded = load_model(directory, "denoiser", run.device_config.dtype)
            self.denoisers[style] = Seq2SeqGenerator(loaded, run.device_config)

    def synthesize_examples(self, sentences: Sequence[Words], style: str) -> list[SyntheticExample]:
        """For each sentence that matches `style`, try its templates until one yields a pair."""
        sentences = self.detector.filter_sentences(sentences, style)
        queues = self.detector.build_templates(sentences, style)
        style_index = list(self.denoisers).index(style)
        examples: dict[int, SyntheticExample] = {}
        pending = list(range(len(sentences)))
        while pending:
            templates = [queues[index].pop(0) for index in pending]
            fills_by_style: list[list[list[Words]]] = [
                self._fill_templates(templates, fill_style)
                if fill_style != style or self.config.own_style
                else [[] for _ in templates]
                for fill_style in self.denoisers
            ]
            for index, template, *fills in zip(pending, templates, *fills_by_style, strict=True):
                examples[index] = SyntheticExample(template, sentences[index], style_index, fills)
            pending = [i for i in pending if queues[i] and not any(examples[i].build_pairs())]
        return list(examples.values())

    def _fill_templates(self, templates: list[Words], style: str) -> list[list[Words]]:
        """Return each template's fills by the denoiser of `style` that the classifier accepts."""
        inputs = list(map(Seq2SeqInput, templates))
        beams = self.denoisers[style].generate(inputs, self.config.beam_size)
        matches = iter(self.detector.match_style(list(chain(*beams)), style))
        return [[words for words in beam if next(matches)] for beam in beams]
