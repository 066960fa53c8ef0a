"""`ilm train` and `ilm reproduce`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, get_args

from cyclopts import Parameter

from ilm.cli.evaluate import evaluate_granularities
from ilm.cli.formatting import format_score_table
from ilm.cli.options import CorpusOptions, MaskOptions, load_infiller
from ilm.config import GPT2, Granularity, MaskConfig, ModelConfig
from ilm.evaluation.paper_results import (
    Dataset,
    ModelType,
    PaperTrainingConfig,
    build_paper_model_config,
    get_paper_perplexities,
)
from steertext_shared.cli.console import print_note
from steertext_shared.cli.options import ComputeOptions, ConfigFile, Switch
from steertext_shared.errors import InputError, require_extra
from steertext_shared.hardware.distributed import get_rank
from steertext_shared.io.formatting import format_counts, format_json_line
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.runs import RunFinishedError

_TRAINING_GROUP = Parameter(name="*", group="Training")


def train(
    *,
    output: Path,
    validation: Path | None = None,
    config: ConfigFile = None,
    corpus: CorpusOptions = CorpusOptions(),
    model_config: Annotated[ModelConfig, Parameter(name="*", group="Model")] = ModelConfig(),
    masking: MaskOptions = MaskConfig(),
    training: Annotated[TrainingConfig, _TRAINING_GROUP] = TrainingConfig(),
) -> None:
    """Train on documents, which are masked in each epoch, or on examples. Run it again to resume.

    Parameters
    ----------
    output
        A new directory for the model.
    validation
        Documents or examples for early stopping. By default some are held out of the input.
        It is read with the same --input-format, --column and --encoding.
    """
    require_extra("ilm", "train", "accelerate", "peft")
    documents = corpus.read_documents("train", training.seed)
    validation_documents = corpus.read_validation(validation) if validation else None
    from ilm.training import finetuning
    from steertext_shared.hardware.numerics import compute_perplexity

    skip_counts: Counter[str] = Counter()
    result = finetuning.train(
        documents,
        output,
        validation=validation_documents,
        model=model_config,
        masking=corpus.apply_verse(masking),
        config=training,
        notes=skip_counts,
    )
    print_note(format_counts({"documents or examples read": len(documents), **skip_counts}))
    perplexity = compute_perplexity(result.validation_loss, 1)
    print_note(f"saved {output}: validation perplexity {perplexity:.2f}, {result.steps} steps")


def reproduce(
    dataset: Dataset,
    model_type: ModelType,
    /,
    *,
    input: Path,
    encoding: str = "utf-8",
    output: Path | None = None,
    sample: int = 24000,
    model: str = GPT2,
    json: Switch = False,
    config: ConfigFile = None,
    training: Annotated[PaperTrainingConfig, _TRAINING_GROUP] = PaperTrainingConfig(),
) -> None:
    """Train and evaluate as the paper does, and print the results with the published ones.

    Parameters
    ----------
    dataset
        One of the paper's data sets.
    model_type
        The task. The suffix scratch selects random initial weights.
    input
        The data set's directory, with its train and test files.
    encoding
        The encoding of those files, such as cp1252 or utf-16.
    output
        A directory for the model, by default runs/DATASET-MODEL_TYPE. A finished run in it is
        evaluated without training.
    sample
        Train on at most this many documents.
    model
        The initial model.
    json
        Write one JSON object.
    """
    if not input.is_dir():
        raise InputError(f"--input must be the directory of the {dataset} data set, not {input}")
    output = output or Path("runs", f"{dataset}-{model_type}")
    corpus = CorpusOptions(input=input, input_format=dataset, encoding=encoding)
    test_documents = corpus.read_documents("test", 0)
    try:
        train(
            output=output,
            corpus=replace(corpus, sample=sample),
            model_config=build_paper_model_config(model_type, model),
            training=training,
        )
    except RunFinishedError:
        print_note(f"the run in {output} is finished; evaluating it")
    if get_rank():
        return
    compute = ComputeOptions(device=training.device, precision=training.precision)
    infiller = load_infiller(str(output), compute)
    rows = evaluate_granularities(infiller, test_documents, get_args(Granularity))
    for name, perplexity in get_paper_perplexities(dataset, model_type).items():
        rows[name] = {"published": perplexity, **rows[name]}
    print(format_json_line(rows) if json else format_score_table(rows))
