"""Trains one plugin on a frozen backbone."""

import random
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import set_seed

from promptgating.config import BART, Objective, PluginConfig, Schedule
from promptgating.data.example_selection import get_constraint_sentence
from promptgating.data.examples import Example, compute_examples_fingerprint, convert_to_examples
from promptgating.migrations import read_start_tokens
from promptgating.modeling.backbone import EncoderStack, load_backbone
from promptgating.modeling.gates import Gating
from promptgating.modeling.hooks import GATING_ATTRIBUTE, GatingHooks
from promptgating.modeling.metadata import create_plugin, load_default_bases, load_explicit_bases
from promptgating.modeling.parameters import ReparameterizedWeights, init_direct_weights
from promptgating.plugins.serialization import check_output_path, save_plugins
from promptgating.training.features import FeatureBuilder
from promptgating.training.losses import PluginLoss
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.hardware.distributed import run_on_main_process
from steertext_shared.models.metadata import (
    CHECKPOINTS_DIRECTORY,
    METADATA_FILE,
    read_metadata,
    write_metadata,
)
from steertext_shared.training.runs import init_run_directory, lock_directory
from steertext_shared.training.splits import split_validation
from steertext_shared.training.trainer import (
    FeatureDataset,
    TrainingResult,
    preserve_process_state,
    train_model,
)

_MAX_VALIDATION_SIZE = 200
_PREVIOUS_LOGS = "tensorboard.previous"


@preserve_process_state()
def train(
    examples: Sequence[Example | str],
    output: Path | str,
    plugin: PluginConfig,
    *,
    validation: Sequence[Example | str] | None = None,
    schedule: Schedule | None = None,
    objective: Objective | None = None,
    example_counts: Counter[str] | None = None,
    overwrite: bool = False,
) -> TrainingResult:
    """Write the plugin, with its bases, to the file `output`. An interrupted run resumes.

    `example_counts` receives the number of examples used, and of those skipped for each reason.
    """
    output = Path(output)
    counts = Counter[str]() if example_counts is None else example_counts
    schedule = schedule or Schedule()
    objective = objective or Objective()
    check_output_path(output, overwrite=overwrite)
    device_config = resolve_device(schedule.device, schedule.precision, training=True)
    bases = load_explicit_bases(plugin)
    # Only bf16 can be frozen at 16 bits: T5 overflows in fp16.
    dtype = torch.bfloat16 if device_config.precision == "bf16" else torch.float32
    model, tokenizer = load_backbone(plugin.model or (bases[0].backbone if bases else BART), dtype)
    all_examples = convert_to_examples(examples)
    bases = bases or load_default_bases(plugin, model)
    run_directory = output.with_suffix(".run")
    overrides: dict[str, Any] = {"name": plugin.name or output.stem}
    if plugin.value and (text := get_constraint_sentence(all_examples)):
        overrides["text"] = text
    if resumed_start_tokens := read_start_tokens(run_directory, asdict(plugin)):
        overrides["start"] = resumed_start_tokens
    new_plugin = create_plugin(plugin, model, tokenizer, bases, **overrides)

    set_seed(schedule.seed)
    stack = EncoderStack(model.get_encoder())
    weight_module = (
        ReparameterizedWeights(stack, plugin)
        if plugin.reparameterise
        else init_direct_weights(stack, tokenizer, plugin)
    )
    gating = Gating(model, tokenizer, bases, (new_plugin, weight_module))
    builder = FeatureBuilder(gating, objective, schedule)
    selected, marker_scores = builder.select_examples(all_examples, counts)
    if objective.emphasis and not (marker_scores > 0).any() and not resumed_start_tokens:
        raise InputError(
            f"emphasis needs tokens that distinguish the value from another {plugin.aspect}, and "
            "the examples have none; add examples of other values, or remove --emphasis"
        )
    builder = builder.with_markers(marker_scores)
    training_examples, validation_examples = _split_examples(builder, selected, validation)
    counts["examples to train on"] = len(training_examples)

    hyperparameters = asdict(plugin) | asdict(schedule) | asdict(objective)
    fingerprint = compute_examples_fingerprint(all_examples, validation_examples)
    settings = hyperparameters | {"plugin": new_plugin.get_metadata(), "data": fingerprint}
    GatingHooks(model, gating)
    gating.forms[: len(bases)].requires_grad_(False)
    model.register_state_dict_post_hook(_drop_backbone_weights)
    if builder.uses_restraint:
        model.set_attn_implementation("eager")  # the others do not return attention weights

    def save_result(result: TrainingResult) -> None:
        keys = sorted(hyperparameters.keys() - {"model", "base", "name", "text"})
        record = {key: hyperparameters[key] for key in keys}
        record |= {**vars(result), "examples": len(training_examples)}
        trained_plugin = replace(gating.export_plugins()[-1], training=record)
        save_plugins([*bases, trained_plugin], output, overwrite=overwrite)

    dataset = FeatureDataset(
        lambda index, epoch: builder.build_features(training_examples[index], epoch),
        [len(example.text) for example in training_examples],
    )
    with lock_directory(run_directory):
        if overwrite:
            _restart_finished_run(run_directory, settings)
        init_run_directory(run_directory, settings)
        result = train_model(
            model,
            tokenizer,
            dataset,
            [builder.build_features(example, None) for example in validation_examples],
            output_directory=run_directory,
            settings=settings,
            loss_fn=PluginLoss(model, objective, marker_scores),
            save_fn=save_result,
            **schedule.get_trainer_settings(1e-4 if plugin.reparameterise else 0.015),
        )
        _clean_run_directory(run_directory)
    with suppress(OSError):  # it is not empty if it has TensorBoard logs
        run_directory.rmdir()
    return result


def _split_examples(
    builder: FeatureBuilder, examples: list[Example], validation: Sequence[Example | str] | None
) -> tuple[list[Example], list[Example]]:
    """Return the training and validation sets. Without `validation`, hold out some `examples`."""
    seed = builder.schedule.seed
    if validation is None:
        examples, candidates = split_validation(examples, lambda e: e.text, seed, "examples")
    else:
        builder = replace(builder, objective=replace(builder.objective, keep=1))
        candidates, _ = builder.select_examples(convert_to_examples(validation), Counter())
    size = min(len(candidates), _MAX_VALIDATION_SIZE)
    return examples, random.Random(seed).sample(candidates, size)


@run_on_main_process
def _restart_finished_run(run_directory: Path, settings: dict[str, Any]) -> None:
    """Replace a finished run's record. Its logs are kept until the new plugin is saved."""
    record = read_metadata(run_directory)
    if record is None or record["result"] is None:
        return
    if (log_directory := run_directory / "tensorboard").is_dir():
        shutil.rmtree(run_directory / _PREVIOUS_LOGS, ignore_errors=True)
        log_directory.rename(run_directory / _PREVIOUS_LOGS)
    shutil.rmtree(run_directory / CHECKPOINTS_DIRECTORY, ignore_errors=True)
    write_metadata(run_directory, settings)


@run_on_main_process
def _clean_run_directory(run_directory: Path) -> None:
    """Keep the run's record only if the directory has TensorBoard logs or other files."""
    shutil.rmtree(run_directory / _PREVIOUS_LOGS, ignore_errors=True)
    if {path.name for path in run_directory.iterdir()} <= {METADATA_FILE, ".lock"}:
        (run_directory / METADATA_FILE).unlink()


def _drop_backbone_weights(_: nn.Module, state: dict[str, Tensor], *__: object) -> None:
    """A state-dict hook, so that checkpoints contain only the plugins."""
    for key in [key for key in state if not key.startswith(GATING_ATTRIBUTE)]:
        del state[key]
