"""Our side of each comparison, through the packages' public Python names."""

from importlib import import_module
from tempfile import TemporaryDirectory

import ilm
import lewis
import neurologic_ltl
import promptgating
import xnlg
from harness.constants import (
    BATCH_SHAPE,
    DEFAULT_SHAPE,
    LORA_RANK,
    TRAINING_BATCH_SIZE,
    TRANSLATION_LENGTHS,
    VALIDATION_COUNT,
    BeamShape,
)
from harness.timing import Row, RunConfig, Workload, get_texts


def load_neurologic(config: RunConfig, shape: BeamShape = DEFAULT_SHAPE) -> Workload:
    decoder = neurologic_ltl.NeuroLogic.from_pretrained(config.neurologic_model, **config.hardware)
    return lambda rows: decoder.generate(
        get_texts(rows),
        constraints=[row["constraint"] for row in rows],
        beam_size=shape.beam_size,
        min_new_tokens=shape.token_count,
        max_new_tokens=shape.token_count,
    )


def load_neurologic_batch(config: RunConfig) -> Workload:
    return load_neurologic(config, BATCH_SHAPE)


def load_ilm_infill(config: RunConfig) -> Workload:
    infiller = ilm.Infiller.from_pretrained("starter", **config.hardware)
    return lambda rows: infiller.infill(get_texts(rows))


def load_lewis_transfer(config: RunConfig) -> Workload:
    editor = lewis.Editor.from_pretrained(**config.hardware)
    return lambda rows: list(editor.stream([lewis.Request(**row) for row in rows]))


def load_promptgating_generate(config: RunConfig) -> Workload:
    generator = promptgating.Generator.from_pretrained(**config.hardware)
    return lambda rows: generator.generate(
        [promptgating.Request(row["text"], row["plugin"], row["keywords"]) for row in rows]
    )


def load_promptgating_translate(config: RunConfig) -> Workload:
    generator = promptgating.Generator.from_pretrained(
        library=config.source_plugin_path, **config.hardware
    )
    return lambda rows: generator.translate(get_texts(rows), **TRANSLATION_LENGTHS)


def load_xnlg_generate(config: RunConfig) -> Workload:
    generator = xnlg.Generator.from_pretrained(config.xnlg_directory, **config.hardware)
    return lambda rows: generator.generate(
        get_texts(rows), direction="en-fr", **TRANSLATION_LENGTHS
    )


def parse_masked_examples(rows: list[Row]) -> list[ilm.Example]:
    return [
        ilm.Example(
            row["text"],
            tuple(
                ilm.Span(offset, length, span_type) for span_type, offset, length in row["spans"]
            ),
        )
        for row in rows
    ]


def load_ilm_evaluate(config: RunConfig) -> Workload:
    infiller = ilm.Infiller.from_pretrained("starter", **config.hardware)
    evaluate = ilm.evaluate  # the package imports it lazily, which should not be timed
    return lambda rows: evaluate(infiller, parse_masked_examples(rows))


def load_lewis_classify(config: RunConfig) -> Workload:
    classifier = lewis.Classifier.from_pretrained(**config.hardware)
    return lambda rows: classifier.classify(get_texts(rows))


def load_lewis_evaluate(config: RunConfig) -> Workload:
    evaluate = lewis.evaluate
    return lambda rows: evaluate(
        get_texts(rows), get_texts(rows, "reference"), "positive", device=config.device
    )


def load_xnlg_evaluate(_config: RunConfig) -> Workload:
    evaluate = xnlg.evaluate
    return lambda rows: evaluate(get_texts(rows), get_texts(rows, "reference"), "en")


def load_ilm_train(config: RunConfig) -> Workload:
    import_module("peft")  # `ilm.train` imports it lazily, which the peer's time also excludes
    train = ilm.train
    training_config = ilm.TrainingConfig(batch_size=TRAINING_BATCH_SIZE, **config.hardware)

    def train_model(rows: list[Row]) -> object:
        examples = parse_masked_examples(rows)
        with TemporaryDirectory(dir=config.temporary_directory) as output_directory:
            return train(
                examples,
                output_directory,
                validation=examples[:VALIDATION_COUNT],
                model=ilm.ModelConfig(lora=LORA_RANK),
                config=training_config,
            )

    return train_model
