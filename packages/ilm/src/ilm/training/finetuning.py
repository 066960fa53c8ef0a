"""`train`: the stages of a training run, from documents or from masked examples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from transformers import set_seed

from ilm.config import DEFAULT_LANGUAGE, STARTER, MaskConfig, ModelConfig
from ilm.data.corpora import remove_unknown_titles
from ilm.data.examples import Example, has_unmasked_documents, validate_examples
from ilm.data.masking import MaskSampler
from ilm.data.splitting import split_into_short_pieces
from ilm.migrations import compute_data_fingerprint
from ilm.modeling.serialization import ModelRecord, find_record
from ilm.training.features import FeatureBuilder
from ilm.training.initialization import initialize_model, resolve_cue_and_hint
from steertext_shared.models.metadata import read_metadata, resolve_model_name
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.runs import open_run
from steertext_shared.training.splits import split_validation
from steertext_shared.training.trainer import TrainingResult, preserve_process_state, train_model


@preserve_process_state()
def train(
    examples: Sequence[Example | str],
    output: Path | str,
    *,
    validation: Sequence[Example | str] | None = None,
    model: ModelConfig | None = None,
    masking: MaskConfig | None = None,
    config: TrainingConfig | None = None,
    notes: Counter[str] | None = None,
) -> TrainingResult:
    """Train into the directory `output`, or resume the run in it.

    A document without spans gets a new mask in each epoch. `notes` receives the number of split
    documents and of dropped examples, by reason.
    """
    model_config = model or ModelConfig()
    masking = masking or MaskConfig()
    config = config or TrainingConfig()
    skip_counts = Counter[str]() if notes is None else notes
    directory = Path(output)
    training_examples = remove_unknown_titles(validate_examples(examples), skip_counts)
    validation_examples = remove_unknown_titles(validate_examples(validation or ()), skip_counts)
    all_examples = training_examples + validation_examples
    if read_metadata(directory) is None:  # an existing run can only resume with its stored settings
        model_config.check_used()
        masking.check_used(has_documents=has_unmasked_documents(all_examples))

    initial_record = find_record(model_config.model)
    language = masking.lang or (initial_record.lang if initial_record else DEFAULT_LANGUAGE)
    sampler = MaskSampler(replace(masking, lang=language))
    blank_types = _collect_blank_types(all_examples, sampler)
    model_config = resolve_cue_and_hint(model_config, initial_record)
    set_seed(config.seed)
    module, layout, base_name = initialize_model(model_config, config, blank_types, directory)
    layout = replace(layout, language=language)

    documents = training_examples
    if model_config.short_pieces:
        documents = list(_split_every_third(training_examples, language))
    sized_pieces = list(zip(*layout.split_documents(documents, skip_counts), strict=True))
    validation_pieces, _ = layout.split_documents(validation_examples, skip_counts)
    if validation is None:  # pieces are held out, because the input may be a single long document
        sized_pieces, held_out = split_validation(
            sized_pieces, lambda pair: pair[0].text, config.seed, "documents"
        )
        validation_pieces = [piece for piece, _ in held_out]
    train_context = model_config.train_context
    if train_context is None:
        train_context = model_config.scratch
    builder = FeatureBuilder(layout, sampler, config.seed, skip_counts)
    dataset = builder.build_dataset(sized_pieces, train_context=train_context)
    validation_features = builder.build_validation_features(validation_pieces)

    record = ModelRecord(
        base_model=_resolve_name(base_name),
        adapter=bool(model_config.lora),
        task=model_config.task,
        markers=layout.markers,
        verse=masking.verse,
        max_length=layout.max_length,
        lang=language,
    )
    settings = asdict(model_config) | asdict(masking) | asdict(config)
    del settings["lang"]  # `record` has the resolved value
    settings |= record.to_settings()
    settings["model"] = _resolve_name(model_config.model)
    settings["data"] = compute_data_fingerprint(training_examples, validation_examples)
    with open_run(directory, settings):
        return train_model(
            module,
            layout.tokenizer,
            dataset,
            validation_features,
            output_directory=directory,
            config=config,
            settings=settings,
        )


def _collect_blank_types(examples: list[Example], sampler: MaskSampler) -> list[str]:
    """Return the mask's types if any document needs a mask, then those of the given spans."""
    mask_types = sampler.blank_types if has_unmasked_documents(examples) else []
    span_types = {span.type for example in examples for span in example.spans or ()}
    return list(dict.fromkeys(mask_types + sorted(span_types)))


def _split_every_third(examples: list[Example], language: str) -> Iterator[Example]:
    for index, example in enumerate(examples):
        yield from [example] if index % 3 else split_into_short_pieces(example, language)


def _resolve_name(name: str) -> str:
    return name if name == STARTER else resolve_model_name(name)
