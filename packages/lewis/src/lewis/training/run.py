"""A training run: its directory, corpus and recipe, and the procedure that trains each model."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from lewis.config import CLASSIFIER, Recipe, Stage
from lewis.data.corpus import Corpus, read_corpus
from lewis.migrations import match_stored_keys
from lewis.modeling.serialization import (
    ModelRecord,
    Role,
    get_head_names,
    load_base_model,
    read_model_record,
)
from lewis.modeling.tagger_adapter import concatenate_classifier_adapter
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import DeviceConfig, resolve_device
from steertext_shared.hardware.distributed import get_world_size, run_on_main_process
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.records import ReadOptions
from steertext_shared.models.adapters import add_adapter, save_adapter
from steertext_shared.models.features import Features
from steertext_shared.models.metadata import read_metadata, resolve_model_name, write_metadata
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.runs import RunFinishedError, init_run_directory, lock_directory
from steertext_shared.training.trainer import (
    FeatureDataset,
    LossFunction,
    TrainingResult,
    preserve_process_state,
    train_model,
)

Datasets = tuple[FeatureDataset, Sequence[Features]]
"""The training set and the validation set."""


@dataclass(frozen=True)
class Run:
    """Each stage has a subdirectory. A finished stage is skipped, and an unfinished one resumes."""

    data_directory: Path
    directory: Path
    recipe: Recipe
    log: Callable[[str], None] = lambda _: None
    read_options: ReadOptions | None = None

    def __post_init__(self) -> None:
        for name, stage in ((CLASSIFIER, self.recipe.classifier), ("tagger", self.recipe.tagger)):
            # An existing stage that stores the setting needs it again in order to resume.
            if stage.label_smoothing and read_metadata(self.directory / name) is None:
                raise InputError(
                    f"the {name} has no label smoothing; remove {name}.label_smoothing"
                )

    @cached_property
    def corpus(self) -> Corpus:
        """The first access also initializes `directory`, or checks its stored settings."""
        recipe = self.recipe
        counts: Counter[str] = Counter()
        corpus = read_corpus(
            self.data_directory, recipe.seed, counts, recipe.lang, self.read_options
        )
        resolve_device(recipe.device, recipe.precision, training=True)  # validates both
        settings = {
            "styles": corpus.styles,
            "seed": recipe.seed,
            "data": corpus.fingerprint,
            "lang": recipe.lang,
        }
        stored_metadata = read_metadata(self.directory)
        init_run_directory(self.directory, match_stored_keys(settings, stored_metadata))
        self.log(format_counts(counts))
        return corpus

    @property
    def device_config(self) -> DeviceConfig:
        return resolve_device(self.recipe.device, self.recipe.precision, training=True)

    def read_finished_metadata(self, name: str, command: str) -> dict[str, Any]:
        """Return the metadata of stage `name`, or raise an error that recommends `command`."""
        metadata = read_metadata(self.directory / name)
        if metadata is None or metadata["result"] is None:
            raise InputError(f"{self.directory / name} is not finished; run lewis {command} first")
        return metadata

    def start_stage(self, name: str, settings: dict[str, Any]) -> bool:
        """Store `settings`, or check them against the stored ones. Return `False` if finished."""
        try:
            init_run_directory(self.directory / name, settings)
        except RunFinishedError:
            self.log(f"{name}: already finished")
            return False
        return True

    def build_record(self, role: Role, stage: Stage, style: str = "") -> ModelRecord:
        base_model = stage.model.replace("{style}", style)
        if (role, base_model) != ("tagger", CLASSIFIER):
            base_model = resolve_model_name(base_model)
        return ModelRecord(
            role=role,
            base_model=base_model,
            adapter=bool(stage.lora and stage.steps),
            styles=self.corpus.styles,
            lowercase=self.corpus.lowercase,
            lang=self.recipe.lang,
        )

    def train_stage(
        self,
        name: str,
        record: ModelRecord,
        stage: Stage,
        build_datasets: Callable[[PreTrainedModel, PreTrainedTokenizerBase], Datasets],
        *,
        inputs: object,
        loss_fn: LossFunction | None = None,
    ) -> None:
        """Train a model into the subdirectory `name`.

        `inputs` is all that the datasets depend on besides `stage`; its fingerprint is stored.
        `loss_fn` is for an encoder, whose head is then trained along with any adapter.
        """
        directory = self.directory / name
        with lock_directory(directory), preserve_process_state():
            stored_metadata = read_metadata(directory)
            settings = match_stored_keys(
                self._build_settings(record, stage, inputs), stored_metadata
            )
            if stored_metadata and not self.start_stage(name, settings):
                return
            set_seed(self.recipe.seed)
            # Frozen weights need no fp32 copy, which saves a cast at each step.
            dtype = self.device_config.dtype if record.adapter else torch.float32
            model, tokenizer = load_base_model(record, directory, dtype, _get_dropouts(stage))
            if not stage.steps:
                init_run_directory(directory, settings)
                _save_untrained(model, tokenizer, directory, settings)
                return
            self.log(f"{name}: training")
            train_set, validation_set = build_datasets(model, tokenizer)
            init_run_directory(directory, settings)
            if record.adapter:
                model = add_adapter(model, stage.lora, get_head_names(model) if loss_fn else ())
            is_stacked = record.made_from and (
                read_model_record(self.directory / CLASSIFIER, "classifier").adapter
            )
            result = train_model(
                model,
                tokenizer,
                train_set,
                validation_set,
                output_directory=directory,
                config=self._build_training_config(stage, len(train_set)),
                settings=settings,
                loss_fn=loss_fn,
                extra_arguments=_get_optimizer_arguments(stage),
                save_fn=partial(_save_stacked_adapter, model, directory) if is_stacked else None,
            )
        self.log(f"{name}: validation loss {result.validation_loss:.3f}, {result.steps} steps")

    def _build_settings(self, record: ModelRecord, stage: Stage, inputs: object) -> dict[str, Any]:
        """The keys and their order are part of the `steertext.json` format."""
        settings = {
            **asdict(stage),
            "seed": self.recipe.seed,
            "inputs": compute_fingerprint(inputs),
            "package": f"lewis {version('steertext-lewis')}",
            **asdict(record),
        }
        del settings["model"]  # stored as `base_model`
        return settings

    def _build_training_config(self, stage: Stage, example_count: int) -> TrainingConfig:
        steps_per_epoch = math.ceil(example_count / (stage.batch_size * get_world_size()))
        return TrainingConfig(
            epochs=min(stage.epochs, stage.steps / steps_per_epoch),
            batch_size=stage.batch_size,
            learning_rate=stage.learning_rate,
            dropout=bool(stage.dropout or stage.attention_dropout),
            checkpoint_steps=self.recipe.checkpoint_steps,
            patience=self.recipe.patience,
            report_to=self.recipe.report_to,
            seed=self.recipe.seed,
            device=self.recipe.device,
            precision=self.recipe.precision,
        )


def get_max_examples(stage: Stage) -> int:
    """Return the number of examples that `stage.steps` steps consume, over all processes."""
    return stage.steps * stage.batch_size * get_world_size()


@run_on_main_process
def _save_untrained(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    directory: Path,
    settings: dict[str, Any],
) -> None:
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    write_metadata(directory, settings, {"steps": 0})


def _save_stacked_adapter(tagger: PreTrainedModel, directory: Path, _: TrainingResult) -> None:
    save_adapter(tagger, directory)
    concatenate_classifier_adapter(directory)


def _get_optimizer_arguments(stage: Stage) -> dict[str, object]:
    return {
        "warmup_steps": stage.warmup,
        "lr_scheduler_type": stage.decay,
        "weight_decay": stage.weight_decay,
        "max_grad_norm": stage.clip,
        "label_smoothing_factor": stage.label_smoothing,
        "adam_beta2": 0.98,
        "adam_epsilon": 1e-6,
    }


def _get_dropouts(stage: Stage) -> dict[str, float]:
    """Return config overrides under the names of both BART and BERT-style models."""
    return {
        "dropout": stage.dropout,
        "hidden_dropout_prob": stage.dropout,
        "activation_dropout": 0.0,
        "attention_dropout": stage.attention_dropout,
        "attention_probs_dropout_prob": stage.attention_dropout,
    }
