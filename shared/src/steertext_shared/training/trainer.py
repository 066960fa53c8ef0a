"""Resumable training of a model, or of its LoRA adapter, with transformers' `Trainer`."""

import math
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import batched, chain, cycle, islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import reduce, send_to_device  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import (
    EarlyStoppingCallback,
    EvalPrediction,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.integrations import TensorBoardCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.hardware.distributed import get_world_size, run_on_main_process
from steertext_shared.hardware.kernels import fuse_activations
from steertext_shared.hardware.numerics import check_finite, compute_perplexity
from steertext_shared.hardware.process_state import preserve_random_state, retain_freed_memory
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.models.adapters import is_adapted, save_adapter
from steertext_shared.models.features import (
    TARGET,
    Batch,
    Features,
    collate_features,
    compute_label_losses,
    split_batch,
)
from steertext_shared.models.metadata import CHECKPOINTS_DIRECTORY, COMPLETE_MARKER, write_metadata
from steertext_shared.models.transformers_internals import (
    disable_data_parallel,
    preserve_accelerate_state,
)
from steertext_shared.training.config import TrainingConfig

LossFunction = Callable[[Any, Batch], Tensor]
"""Maps a model, possibly in a distributed wrapper, and a batch to a loss tensor."""

_MAX_PARTS = 8


@dataclass(frozen=True)
class TrainingResult:
    validation_loss: float
    """Mean negative log-likelihood of a target token, at the best checkpoint."""
    steps: int


@dataclass
class FeatureDataset:
    """Training examples that are built on demand, and may differ in each epoch."""

    build_features: Callable[[int, int], Features]
    """Takes an index and an epoch. It must be deterministic, for a run to resume exactly."""
    lengths: list[int]
    """The approximate length of each example."""
    epoch: int = 0

    @classmethod
    def from_features(cls, rows: Sequence[Features]) -> FeatureDataset:
        lengths = [len(row["input_ids"]) + len(row["labels"]) for row in rows]
        return cls(lambda index, _: rows[index], lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Features:
        return self.build_features(index, self.epoch)


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """On exit, restore what `Trainer` changes: the random generators and accelerate's state."""
    with preserve_random_state(), preserve_accelerate_state():
        yield


@preserve_process_state()
def train_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    dataset: FeatureDataset,
    validation_features: Sequence[Features],
    *,
    output_directory: Path,
    config: TrainingConfig,
    settings: dict[str, Any],
    loss_fn: LossFunction | None = None,
    extra_arguments: Mapping[str, Any] | None = None,
    save_fn: Callable[[TrainingResult], None] | None = None,
) -> TrainingResult:
    """Train or resume in `output_directory`, opened with `open_run`, and save the best weights.

    `loss_fn` returns each label's loss, [rows, positions], and defaults to `compute_label_losses`.
    The objective is the sum of each part's mean loss. `extra_arguments` are `TrainingArguments`.
    `save_fn` replaces the standard way to save the model.
    """
    arguments = build_training_arguments(
        model,
        config,
        output_directory,
        load_best_model_at_end=True,
        metric_for_best_model="perplexity",
        greater_is_better=False,
        **(extra_arguments or {}),
    )

    def compute_losses(wrapped_model: nn.Module, batch: Batch) -> Tensor:
        if not config.dropout:
            wrapped_model.eval()
        if loss_fn:
            return loss_fn(wrapped_model, batch)
        # Validation, which has no gradient, reports the unsmoothed negative log-likelihood.
        smoothing = arguments.label_smoothing_factor if torch.is_grad_enabled() else 0.0
        return compute_label_losses(wrapped_model, model.get_output_embeddings(), batch, smoothing)

    def sum_target_losses(wrapped_model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        is_target = batch["parts"] == TARGET
        return (compute_losses(wrapped_model, batch) * is_target).sum(1), is_target.sum(1)

    def build_micro_batches(batch: Batch) -> list[Batch]:
        part_sizes = batch["parts"].flatten().bincount(minlength=_MAX_PARTS).float()
        batch["counts"] = reduce(part_sizes, "mean")[batch["parts"]]  # over all processes
        if arguments.device.type != "cpu":
            return [batch]
        # Micro-batches give the same gradient in far less memory. Autocast converts the trainable
        # weights again for each one, so full fine-tuning needs larger ones.
        return list(split_batch(batch, 768 if is_adapted(model) else 2048))

    trainer = ConfigurableTrainer(
        model=model,
        args=arguments,
        train_dataset=dataset,
        eval_dataset=sorted(validation_features, key=lambda row: len(row["input_ids"])),
        data_collator=collate_features,
        compute_metrics=_compute_perplexity_metric,
        callbacks=[EarlyStoppingCallback(config.patience)],
        sampler=EpochSampler(
            arguments.train_batch_size * arguments.world_size, dataset, config.seed
        ),
        loss_fn=lambda module, batch: (compute_losses(module, batch) / batch["counts"]).sum(),
        micro_batch_fn=build_micro_batches,
        prediction_fn=sum_target_losses,
    )
    resume_training(trainer, output_directory)
    assert trainer.state.best_metric is not None  # the last step is always validated
    result = TrainingResult(math.log(trainer.state.best_metric), trainer.state.global_step)

    @run_on_main_process
    def save_run() -> None:
        if save_fn:
            save_fn(result)
        elif is_adapted(model):
            save_adapter(model, output_directory)
        else:
            model.config.use_cache = True  # `Trainer` disables it
            model.save_pretrained(output_directory)
            tokenizer.save_pretrained(output_directory)
        write_metadata(output_directory, settings, vars(result))
        shutil.rmtree(output_directory / CHECKPOINTS_DIRECTORY)

    save_run()
    return result


def _compute_perplexity_metric(prediction: EvalPrediction) -> dict[str, float]:
    row_losses, token_counts = prediction
    return {"perplexity": compute_perplexity(float(row_losses.sum()), int(token_counts.sum()))}


def build_training_arguments(
    model: PreTrainedModel, config: TrainingConfig, output_directory: Path, **overrides: object
) -> TrainingArguments:
    """Select the kernels of `model` for its device, and return the arguments of a run."""
    device_config = resolve_device(config.device, config.precision, training=True)
    if device_config.device.index:  # `Trainer` ignores a device index
        raise InputError(f"to train on {config.device}, use CUDA_VISIBLE_DEVICES and --device cuda")
    fuse_activations(model)
    if device_config.device.type == "cpu":
        model.set_attn_implementation("eager")  # the fused kernel's backward pass is slower here
        retain_freed_memory()
    defaults = {
        "output_dir": str(output_directory / CHECKPOINTS_DIRECTORY),
        "run_name": output_directory.name,
        "num_train_epochs": config.epochs,
        "per_device_train_batch_size": config.batch_size,
        "per_device_eval_batch_size": config.batch_size,
        "gradient_accumulation_steps": config.accumulation,
        "learning_rate": config.learning_rate or (2e-3 if is_adapted(model) else 2e-4),
        "warmup_steps": 0.05,
        "optim": "adamw_torch_fused",
        "use_cpu": device_config.device.type == "cpu",
        "bf16": device_config.precision == "bf16",
        "fp16": device_config.precision == "fp16",
        "eval_strategy": "steps",
        **dict.fromkeys(("eval_steps", "save_steps", "logging_steps"), config.checkpoint_steps),
        "restore_callback_states_from_checkpoint": True,
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": not sys.stderr.isatty(),
        "report_to": config.report_to,
        "seed": config.seed,
    }
    arguments = TrainingArguments(**(defaults | overrides))
    disable_data_parallel(arguments)
    return arguments


class ConfigurableTrainer(Trainer):
    """A `Trainer` that takes its sampler, loss and validation as arguments.

    `loss_fn` returns the scalar loss of a micro-batch, and `micro_batch_fn` splits a batch into
    micro-batches whose losses are summed. For validation, give one of two functions.
    `prediction_fn` returns the two per-row tensors that `compute_metrics` receives. `evaluate_fn`
    takes the model's forward function and returns all metrics; it runs on every process.
    """

    def __init__(
        self,
        *,
        sampler: Sampler[int],
        loss_fn: LossFunction,
        micro_batch_fn: Callable[[Batch], list[Batch]] = lambda batch: [batch],
        prediction_fn: Callable[[nn.Module, Batch], tuple[Tensor, Tensor]] | None = None,
        evaluate_fn: Callable[[Callable[[Batch], Any]], dict[str, float]] | None = None,
        **trainer_options: object,
    ) -> None:
        super().__init__(**trainer_options)
        self.sampler = sampler
        self.loss_fn = loss_fn
        self.micro_batch_fn = micro_batch_fn
        self.prediction_fn = prediction_fn
        self.evaluate_fn = evaluate_fn

    def get_train_dataloader(self) -> DataLoader[Batch]:
        loader: DataLoader[Batch] = DataLoader(
            self.train_dataset,
            self.args.train_batch_size,
            sampler=self.sampler,
            collate_fn=self.data_collator,
        )
        return self.accelerator.prepare(loader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], None]:
        """The loss is already a mean, so this does not count the labels."""
        return list(islice(epoch_iterator, num_batches)), None

    def training_step(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> Tensor:
        step = super().training_step
        *micro_batches, last_micro_batch = self.micro_batch_fn(inputs)
        with self.accelerator.no_sync(model):
            losses = [step(model, micro_batch) for micro_batch in micro_batches]
        total_loss = torch.stack([*losses, step(model, last_micro_batch)]).sum()
        return check_finite(total_loss, "the training loss")

    def compute_loss(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> Tensor:
        return self.loss_fn(model, inputs)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Batch, *_: object, **__: object
    ) -> tuple[None, Tensor, Tensor]:
        assert self.prediction_fn is not None
        return None, *self.prediction_fn(model, send_to_device(inputs, self.args.device))

    def evaluate(self, *arguments: object, **options: object) -> dict[str, float]:
        if self.evaluate_fn is None:
            return super().evaluate(*arguments, **options)
        model = self.model.eval()
        with torch.no_grad():
            metrics = self.evaluate_fn(lambda batch: model(send_to_device(batch, self.args.device)))
        self.log(dict(metrics))
        self.control: TrainerControl = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


def resume_training(trainer: ConfigurableTrainer, output_directory: Path) -> None:
    """Train from the last complete checkpoint in `output_directory`, or from the start."""
    trainer.add_callback(_CheckpointCallback())
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback):  # its default is deleted with the checkpoints
            callback.logging_dir = callback.logging_dir or str(output_directory / "tensorboard")
    markers = output_directory.glob(f"{CHECKPOINTS_DIRECTORY}/checkpoint-*/{COMPLETE_MARKER}")
    marker = max(markers, key=lambda path: int(path.parent.name.rpartition("-")[2]), default=None)
    if marker and (world_size := marker.read_text()) != str(get_world_size()):
        raise InputError(
            f"the run in {output_directory} began on {world_size} process(es); "
            "launch as many to resume it, or choose another --output"
        )
    with redirect_stdout(sys.stderr):
        trainer.train(resume_from_checkpoint=str(marker.parent) if marker else None)


class EpochSampler(LengthGroupedSampler):
    """Batches of similar length, in an order that depends only on `seed` and the epoch."""

    def __init__(self, batch_size: int, dataset: FeatureDataset, seed: int) -> None:
        super().__init__(batch_size, lengths=dataset.lengths, generator=torch.Generator())
        self.dataset = dataset
        self.seed = seed

    def set_epoch(self, epoch: int) -> None:
        self.generator.manual_seed(hash((self.seed, epoch)))
        self.dataset.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        """The longest batch is first, so that an out-of-memory error occurs immediately.

        The others are shuffled, or a partial epoch would see only long examples. An incomplete
        batch is filled with repeats, so that it does not depend on the number of processes.
        """
        longest_batch, *other_batches = (
            list(islice(cycle(batch), self.batch_size))
            for batch in batched(super().__iter__(), self.batch_size, strict=False)
        )
        order = torch.randperm(len(other_batches), generator=self.generator).tolist()
        return chain(longest_batch, *(other_batches[index] for index in order))


class _CheckpointCallback(TrainerCallback):
    """Validates and saves the last step too, and marks each checkpoint once it is complete."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.global_step >= state.max_steps:
            control.should_evaluate = control.should_save = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        # A run that resumed from its early-stopping step would continue to train.
        if not control.should_training_stop:
            latest = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
            _rotate_checkpoints(
                latest, Path(state.best_model_checkpoint or latest), args.world_size
            )


@run_on_main_process
def _rotate_checkpoints(latest: Path, best: Path, world_size: int) -> None:
    """`save_total_limit` would delete the last complete checkpoint before `latest` is marked."""
    write_text_atomically(latest / COMPLETE_MARKER, str(world_size))
    for checkpoint in list(latest.parent.glob("checkpoint-*")):
        if checkpoint.name not in (latest.name, best.name):
            (checkpoint / COMPLETE_MARKER).unlink(missing_ok=True)
            shutil.rmtree(checkpoint)
