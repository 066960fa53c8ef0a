"""Runs one stage on the shared `Trainer`: the loss, the best checkpoints and early stopping."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import SequentialSampler
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from steertext_shared.errors import InputError
from steertext_shared.hardware.distributed import get_world_size, run_on_main_process
from steertext_shared.models.features import Batch
from steertext_shared.models.metadata import CHECKPOINTS_DIRECTORY, write_metadata
from steertext_shared.training.runs import open_run
from steertext_shared.training.trainer import (
    ConfigurableTrainer,
    build_training_arguments,
    preserve_process_state,
    resume_training,
)
from xnlg.config import Schedule
from xnlg.data.noise import IGNORE_INDEX
from xnlg.modeling.seq2seq import XnlgForConditionalGeneration, compute_vocabulary_logits
from xnlg.modeling.serialization import ModelBundle, copy_model
from xnlg.modeling.stock import compute_stock_logits
from xnlg.text.languages import split_comma_lists
from xnlg.training.batches import BatchDataset, Stream, StreamGroup
from xnlg.training.optimizers import OptimizerConfig
from xnlg.training.validation import Criterion, Validator

_BEST_DIRECTORY = "best"


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    criterion: str
    metrics: dict[str, float]
    """The validation metrics of the best checkpoint."""


@preserve_process_state()
def run_training(
    bundle: ModelBundle,
    groups: Sequence[StreamGroup],
    validator: Validator,
    schedule: Schedule,
    *,
    output_directory: Path,
    settings: dict[str, Any],
    default_learning_rate: float,
    required_streams: Sequence[Stream],
) -> TrainingResult:
    """Train the weights that require a gradient, and save the best model in `output_directory`."""
    batches_per_step = schedule.accumulation * get_world_size()
    step_count = _count_steps(groups, schedule, batches_per_step)
    optimizer_config = OptimizerConfig.parse(
        schedule.optimizer, schedule.learning_rate, default_learning_rate, step_count
    )
    metric, _, patience = (schedule.stopping_criterion or "").partition(",")
    if patience and not patience.strip().isdecimal():
        raise InputError(f"the patience of stopping_criterion must be an integer, not {patience!r}")
    names = split_comma_lists([metric or "_valid_ppl", *schedule.validation_metrics])
    criteria = [Criterion.parse(name, validator.list_metric_names()) for name in names]
    arguments = build_training_arguments(
        bundle.model,
        schedule,
        output_directory,
        max_grad_norm=schedule.clip,
        num_train_epochs=1,
        max_steps=step_count,
        per_device_train_batch_size=1,  # an item of `dataset` is a batch
    )
    dataset = BatchDataset(
        bundle, groups, schedule, step_count=step_count, batches_per_step=batches_per_step
    )
    planned_streams = {batch.stream for batch in dataset.plan}
    for stream in required_streams:
        if stream not in planned_streams:
            raise InputError(
                f"{step_count} steps have no batch of {stream.objective.direction}; "
                "raise --steps or --few-shot-rate"
            )
    # Some optimizers allocate their state at construction, on the device of the parameters.
    module = _LossModule(bundle.model, has_dropout=schedule.dropout).to(arguments.device)
    optimizer = optimizer_config.build_optimizer(p for p in module.parameters() if p.requires_grad)
    callback = _BestModelCallback(
        bundle, output_directory, criteria, int(patience or schedule.patience)
    )
    with open_run(output_directory, settings):
        trainer = ConfigurableTrainer(
            model=module,
            args=arguments,
            train_dataset=dataset,
            eval_dataset=validator.streams,
            data_collator=itemgetter(0),
            optimizers=(optimizer, optimizer_config.build_scheduler(optimizer)),
            sampler=SequentialSampler(dataset),
            loss_fn=lambda model, batch: model(batch)[0],
            evaluate_fn=lambda forward: validator.compute_metrics(forward, criteria),
        )
        trainer.add_callback(callback)
        resume_training(trainer, output_directory)
        history = _get_validation_history(trainer.state)
        best_metrics = history[-1 - criteria[0].count_since_best(history)]
        result = TrainingResult(trainer.state.global_step, criteria[0].metric, best_metrics)
        _save_best_model(output_directory, settings, result)
    return result


@run_on_main_process
def _save_best_model(directory: Path, settings: dict[str, Any], result: TrainingResult) -> None:
    checkpoints_directory = directory / CHECKPOINTS_DIRECTORY
    copy_model(checkpoints_directory / _BEST_DIRECTORY, directory)
    write_metadata(directory, settings, vars(result))
    shutil.rmtree(checkpoints_directory)


def _count_steps(groups: Sequence[StreamGroup], schedule: Schedule, batches_per_step: int) -> int:
    """Replay and few-shot groups, which have `samples_per_round`, do not define an epoch."""
    if not schedule.epochs:
        return schedule.steps
    streams = [s for group in groups if group.samples_per_round is None for s in group.streams]
    replay_ratio = sum(group.samples_per_round or 0 for group in groups) / len(streams)
    batches_per_epoch = sum(map(len, streams)) / schedule.batch_size * (1 + replay_ratio)
    return max(1, round(schedule.epochs * batches_per_epoch / batches_per_step))


def _get_validation_history(state: TrainerState) -> list[dict[str, float]]:
    logs = (log for log in state.log_history if "valid_ppl" in log)
    return [{name: value for name, value in log.items() if name != "epoch"} for log in logs]


class _LossModule(nn.Module):
    """Returns a batch's mean loss and, in evaluation mode, its token accuracy."""

    def __init__(self, model: PreTrainedModel, *, has_dropout: bool) -> None:
        super().__init__()
        self.network = model  # the name prefixes the state-dict keys of stored checkpoints
        self.has_dropout = has_dropout

    def state_dict(self, *_: object, **__: object) -> dict[str, Any]:  # type: ignore[override]
        """A checkpoint has only the trained weights, and each tied weight once."""
        return {name: w.detach() for name, w in self.named_parameters() if w.requires_grad}

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: object, **__: object) -> Any:  # noqa: ANN401
        result = super().load_state_dict(state_dict, strict=False)
        missing_keys = [key for key in self.state_dict() if key not in state_dict]
        return result._replace(missing_keys=missing_keys)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        model = self.network.train(self.training and self.has_dropout)
        inputs = {key: value for key, value in batch.items() if key.endswith(("_ids", "_mask"))}
        candidate_ids = inputs.pop("candidate_ids", None)
        labels = batch["labels"]
        has_label = labels != IGNORE_INDEX
        if not isinstance(model, XnlgForConditionalGeneration):
            logits = compute_stock_logits(model, inputs, candidate_ids).flatten(0, 1)
            labels = labels.flatten()
        elif "decoder_input_ids" in batch:
            output = model(**inputs, candidate_ids=candidate_ids, use_cache=False)
            logits = output.logits.flatten(0, 1)
            labels = labels.flatten()
        else:
            hidden_states = model.encoder(**inputs)[0][has_label]
            logits = compute_vocabulary_logits(model.encoder, hidden_states, candidate_ids)
            labels = labels[has_label]
        if candidate_ids is not None:
            logits = logits + batch["logit_corrections"]
            indices = torch.searchsorted(candidate_ids, labels)
            labels = indices.where(labels != IGNORE_INDEX, IGNORE_INDEX)
        loss = nn.functional.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX)
        if self.training:
            return loss * batch["weight"], loss.new_zeros(())
        return loss, (logits.argmax(-1) == labels).sum() / has_label.sum()


@dataclass
class _BestModelCallback(TrainerCallback):
    """Saves each criterion's best model, and stops early on the first criterion.

    It reads its state from `TrainerState.log_history`, which a resumed run restores.
    """

    bundle: ModelBundle
    output_directory: Path
    criteria: Sequence[Criterion]
    patience: int

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        history = _get_validation_history(state)
        for index, criterion in enumerate(self.criteria):
            if state.is_world_process_zero and not criterion.count_since_best(history):
                directory = self.output_directory / _BEST_DIRECTORY / criterion.metric
                self.bundle.save(directory if index else Path(args.output_dir, _BEST_DIRECTORY))
        control.should_training_stop |= self.criteria[0].count_since_best(history) > self.patience
