"""The commands that create and train models."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from steertext_shared.cli.console import print_note
from steertext_shared.cli.options import ConfigFile
from steertext_shared.errors import require_extra
from xnlg.config import FineTuning, ModelConfig, Pretraining, Reading, Schedule

ModelName = Annotated[str, Parameter(help="The model to start from.")]
DataPath = Annotated[Path, Parameter(help="A data directory written by xnlg prepare.")]
OutputPath = Annotated[Path, Parameter(help="The directory of the new model.")]
ScheduleOptions = Annotated[Schedule, Parameter(name="*", group="Training")]
PretrainingOptions = Annotated[Pretraining, Parameter(name="*", group="Corpora")]


def init(
    *,
    data: DataPath,
    output: OutputPath,
    model_config: Annotated[ModelConfig, Parameter(name="*", group="Model")] = ModelConfig(),
    config: ConfigFile = None,
) -> None:
    """Create a model and its decoding vocabularies, from a pretrained model or from scratch."""
    from xnlg.modeling.initialization import init

    bundle = init(data, output, model_config)
    sizes = ", ".join(f"{code} {len(counts)}" for code, counts in bundle.vocabularies.items())
    print_note(f"saved {output}: {bundle.codec.vocab_size} tokens; decoding vocabularies: {sizes}")


def pretrain_encoder(
    *,
    model: ModelName,
    data: DataPath,
    output: OutputPath,
    corpora: PretrainingOptions = Pretraining(),
    schedule: ScheduleOptions = Schedule(),
    config: ConfigFile = None,
) -> None:
    """Stage 1: monolingual and cross-lingual masked language modeling (MLM). Repeat to resume."""
    _run_stage("pretrain_encoder", model, data, output, config=corpora, schedule=schedule)


def pretrain_decoder(
    *,
    model: ModelName,
    data: DataPath,
    output: OutputPath,
    corpora: PretrainingOptions = Pretraining(),
    schedule: ScheduleOptions = Schedule(),
    config: ConfigFile = None,
) -> None:
    """Stage 2: denoising and translation, with the encoder frozen. Repeat to resume."""
    _run_stage("pretrain_decoder", model, data, output, config=corpora, schedule=schedule)


def finetune(
    *,
    model: ModelName,
    data: DataPath,
    output: OutputPath,
    task: Annotated[FineTuning, Parameter(name="*", group="Task")],
    reading: Annotated[Reading, Parameter(name="*", group="Source")] = Reading(),
    schedule: ScheduleOptions = Schedule(),
    config: ConfigFile = None,
) -> None:
    """Fine-tune a model to generate questions or headlines. Repeat to resume."""
    _run_stage("finetune", model, data, output, config=task, reading=reading, schedule=schedule)


def _run_stage(name: str, model: str, data: Path, output: Path, **options: object) -> None:
    require_extra("xnlg", "train", "accelerate", "sacrebleu", "rouge_score")
    from xnlg.training import stages

    result = getattr(stages, name)(model, data, output, **options)
    best_score = f"{result.criterion} {result.metrics[result.criterion]:.2f}"
    print_note(f"saved {output}: {best_score} at step {result.metrics['step']} of {result.steps}")
