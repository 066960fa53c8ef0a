"""Stage 1, stage 2 and fine-tuning: the objectives and the trainable weights of each."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from steertext_shared.errors import InputError, require_extra
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.fingerprints import compute_files_fingerprint
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.records import logger
from steertext_shared.models.adapters import add_adapter
from steertext_shared.models.metadata import read_metadata
from xnlg.config import UNTRAINED, FineTuning, Pretraining, Reading, Schedule, check_defaults
from xnlg.data.directory import PARALLEL, TEXT, DataDirectory
from xnlg.migrations import omit_added_defaults
from xnlg.modeling.serialization import ModelBundle
from xnlg.modeling.stock import STOCK_CONFIG_FILE
from xnlg.modeling.weights import initialize_decoder
from xnlg.text.languages import (
    Direction,
    get_language_id,
    parse_direction,
    parse_language,
    split_comma_lists,
)
from xnlg.training import objectives
from xnlg.training.batches import Stream, StreamGroup
from xnlg.training.loop import TrainingResult, run_training
from xnlg.training.objectives import Objective
from xnlg.training.optimizers import parse_loss_weight
from xnlg.training.validation import Validator

_DEFAULT_RATE = 2e-4
_NEW_DECODER_RATE = 7e-4
_LORA_RATE = 2e-3
_REPLAY_CONFIG = Pretraining(max_length=40)
_TRAINABLE_PATTERNS = {
    "all": r"(?!encoder\.output_bias)",
    "layers": r"\w+\.(layers|pointer)\.",
    "encoder": r"encoder\.(?!output_bias)",
    "decoder": r"decoder\.",
}


def pretrain_encoder(
    model: Path | str,
    data: Path | str,
    output: Path | str,
    config: Pretraining | None = None,
    *,
    schedule: Schedule | None = None,
) -> TrainingResult:
    """Stage 1: MLM and cross-lingual MLM. An interrupted run in `output` resumes."""
    stage = _Stage(model, data, schedule)
    config = config or Pretraining()
    if stage.bundle.stock_config:
        raise InputError(f"{model} is pretrained; continue with pretrain-decoder or finetune")
    if stage.config.task != UNTRAINED:
        raise InputError(f"{model} has a trained decoder; extract its encoder with xnlg init")
    monolingual, parallel = stage.open_pretraining_streams(config, for_decoder=False)
    text_weight = parse_loss_weight(config.text_weight or "1")
    parallel_weight = parse_loss_weight(config.parallel_weight)
    groups = [
        StreamGroup(monolingual, "sampled", text_weight, config.sampling_power),
        StreamGroup(parallel, "sampled", parallel_weight, config.sampling_power),
    ]
    return stage.train(groups, r"encoder\.", output, [config])


def pretrain_decoder(
    model: Path | str,
    data: Path | str,
    output: Path | str,
    config: Pretraining | None = None,
    *,
    schedule: Schedule | None = None,
) -> TrainingResult:
    """Stage 2: denoising and translation, with the encoder frozen."""
    stage = _Stage(model, data, schedule)
    config = config or Pretraining()
    if read_metadata(Path(output)) is None:  # an existing run resumes with its stored settings
        check_defaults(config, ["window"], "pretrain-encoder")
    if stage.config.task == UNTRAINED:  # stage 1 may have changed the encoder since `init`
        initialize_decoder(stage.bundle.model, stage.bundle.model.encoder.state_dict())
    stage.config.task = "translation"
    stage.config.reading = {}
    monolingual, parallel = stage.open_pretraining_streams(config, for_decoder=True)
    text_weight = parse_loss_weight(config.text_weight or "0.5")
    parallel_weight = parse_loss_weight(config.parallel_weight)
    groups = [
        StreamGroup(monolingual, "shuffled", text_weight),
        StreamGroup(parallel, "sampled", parallel_weight, config.sampling_power),
    ]
    rate = _DEFAULT_RATE if stage.bundle.stock_config else _NEW_DECODER_RATE
    return stage.train(groups, r"decoder\.", output, [config], default_learning_rate=rate)


def finetune(
    model: Path | str,
    data: Path | str,
    output: Path | str,
    config: FineTuning,
    *,
    reading: Reading | None = None,
    schedule: Schedule | None = None,
) -> TrainingResult:
    """Fine-tune on `config.task`. Only `config.directions` can select the best checkpoint."""
    stage = _Stage(model, data, schedule)
    reading = reading or Reading()
    if stage.config.task == UNTRAINED:
        raise InputError(f"the decoder of {model} is untrained; run xnlg pretrain-decoder first")
    if config.task != "questions" and read_metadata(Path(output)) is None:
        check_defaults(reading, ["max_answer", "highlight"], "--task questions")
    stage.config.task = config.task
    stage.config.reading = asdict(reading)
    pattern = _build_trainable_pattern(config.train_layers, stage.bundle)
    if not (directions := list(map(parse_direction, split_comma_lists(config.directions)))):
        raise InputError("give a direction to train on, such as en-en")
    streams = [
        stage.open_stream(partial(stage.build_task_objective, config, direction))
        for direction in directions
    ]
    groups = [StreamGroup(streams, "sequential")]
    for direction in map(parse_direction, split_comma_lists(config.evaluate)):
        stage.logged_streams.append(stage.open_whole_task_stream(config, direction, "valid"))
    for direction in map(parse_direction, split_comma_lists(config.few_shot)):
        if direction in directions:
            raise InputError(f"{direction} is in both --directions and --few-shot; remove one")
        stream = stage.open_whole_task_stream(config, direction, "train")
        stream.indices = stream.select_indices(config.shots or len(stream))
        stage.counts[f"{direction} few-shot examples used"] = len(stream)
        stage.data_paths += stream.objective.paths
        stage.few_shot_streams.append(stream)
        rate = config.few_shot_rate * len(streams)
        groups.append(StreamGroup([stream], "sampled", samples_per_round=rate))
    if config.replay:
        monolingual, parallel = stage.open_pretraining_streams(
            _REPLAY_CONFIG, for_decoder=True, is_replay=True
        )
        rate = config.replay * len(streams)
        groups.append(StreamGroup([*monolingual, *parallel], "sampled", samples_per_round=rate))
    return stage.train(groups, pattern, output, [config, reading])


class _Stage:
    """Opens the training and validation streams of one stage, and then trains on them."""

    def __init__(self, model: Path | str, data: Path | str, schedule: Schedule | None) -> None:
        self.data = DataDirectory(Path(data))
        self.schedule = schedule or Schedule()
        self.model_path = Path(model)
        self.bundle = ModelBundle.load(model)
        self.config = self.bundle.config
        if not self.config.languages:
            raise InputError(f"{model} is not an XNLG model; create one from it with xnlg init")
        if not self.bundle.stock_config:
            check_defaults(self.schedule, ["lora"], "a T5, mT5, mBART, M2M100 or NLLB model")
        self.counts = Counter[str]()  # of skipped and truncated examples
        self.validation_streams: list[Stream] = []
        self.logged_streams: list[Stream] = []
        self.few_shot_streams: list[Stream] = []
        self.data_paths: list[Path] = []

    def check_languages(self, direction: Direction) -> None:
        for language in direction.languages:
            get_language_id(self.config.languages, language)

    def open_stream(
        self, build_objective: Callable[[str], Objective], *, is_replay: bool = False
    ) -> Stream:
        """Return the training stream, and add its validation stream unless `is_replay`.

        `build_objective` takes a split. Without a valid split, the last rows are held out.
        """
        objective = build_objective("train")
        self.check_languages(objective.direction)
        row_count = len(objective.corpus)
        valid_paths = (p.with_name(p.name.replace(".train.", ".valid.")) for p in objective.paths)
        if all(map(Path.is_file, valid_paths)):
            validation_objective = build_objective("valid")
            validation_rows = range(len(validation_objective.corpus))
        elif row_count < 2:
            raise InputError(
                f"{objective.corpus.path} needs at least two examples, or a valid split"
            )
        else:
            validation_objective = objective
            validation_count = min(self.schedule.validation_size, max(1, row_count // 20))
            validation_rows = range(row_count - validation_count, row_count)
            row_count -= validation_count
        if not is_replay:
            stream = Stream(validation_objective, validation_rows, self.counts)
            self.validation_streams.append(stream)
        self.data_paths += [*objective.paths, *validation_objective.paths]
        return Stream(objective, range(row_count), self.counts)

    def open_pretraining_streams(
        self, config: Pretraining, *, for_decoder: bool, is_replay: bool = False
    ) -> tuple[list[Stream], list[Stream]]:
        """Return the monolingual streams and the parallel streams."""
        model_languages = self.config.languages
        pairs = map(parse_direction, self.data.list_names(PARALLEL))
        directions = [pair for pair in pairs if set(pair) <= set(model_languages)]
        if for_decoder:
            directions += [Direction(target, source) for source, target in directions]
        languages = [code for code in self.data.list_names(TEXT) if code in model_languages]
        languages = _parse_selection(config.languages, parse_language, languages)
        directions = _parse_selection(config.directions, parse_direction, directions)
        if not languages and not directions:
            raise InputError(
                f"{self.data.path} has no text or parallel text in {', '.join(model_languages)}; "
                "add some with xnlg prepare" + ", or set --replay 0" * is_replay
            )
        if invalid := [pair for pair in directions if pair.source == pair.target]:
            raise InputError(f"parallel text has two languages, not {invalid[0]}")

        def build_objective(direction: Direction, split: str) -> Objective:
            codec = self.bundle.codec
            if direction.source == direction.target:
                corpus = self.data.open_corpus(TEXT, direction.source, split)
                if for_decoder:
                    return objectives.DenoisingObjective(
                        codec, direction, corpus, config.max_length
                    )
                return objectives.MlmObjective(codec, direction, corpus, config.window)
            corpus = self.data.open_corpus(PARALLEL, direction, split)
            if for_decoder:
                return objectives.TranslationObjective(codec, direction, corpus, config.max_length)
            return objectives.CrossLingualMlmObjective(codec, direction, corpus, config.max_length)

        streams = [
            self.open_stream(partial(build_objective, direction), is_replay=is_replay)
            for direction in [*(Direction(code, code) for code in languages), *directions]
        ]
        return streams[: len(languages)], streams[len(languages) :]

    def open_whole_task_stream(
        self, config: FineTuning, direction: Direction, split: str
    ) -> Stream:
        """Return a stream from which no example is held out."""
        self.check_languages(direction)
        objective = self.build_task_objective(config, direction, split)
        return Stream(objective, range(len(objective.corpus)), self.counts)

    def build_task_objective(
        self, config: FineTuning, direction: Direction, split: str
    ) -> Objective:
        sources = self.data.open_corpus(config.task, direction.source, split)
        targets = self.data.open_corpus(config.task, direction.target, split, targets_only=True)
        if direction.source != direction.target and (
            len(sources) != len(targets)
            or any(a.get("id") != b.get("id") for a, b in zip(sources, targets, strict=True))
        ):
            raise InputError(
                f"{sources.path} and {targets.path} must have the same examples, in the same order"
            )
        codec = self.bundle.codec
        return objectives.TaskObjective(codec, direction, sources, config.max_target, targets)

    def train(
        self,
        groups: Sequence[StreamGroup],
        trainable_pattern: str,
        output: Path | str,
        configs: Sequence[Pretraining | FineTuning | Reading],
        *,
        default_learning_rate: float = _DEFAULT_RATE,
    ) -> TrainingResult:
        """Train the weights whose names match `trainable_pattern`. `configs` are stored."""
        if rank := self.schedule.lora:
            require_extra("xnlg", "train", "peft")
            default_learning_rate = _LORA_RATE
            with preserve_random_state():
                torch.manual_seed(self.schedule.seed)
                self.bundle.adapter = add_adapter(self.bundle.model, rank)
        for name, weight in self.bundle.model.named_parameters():
            name = name.removeprefix("model.").replace(".block.", ".layers.")  # as in XNLG's model
            is_selected = bool(re.match(trainable_pattern, name))
            weight.requires_grad_(is_selected and (not rank or ".lora_" in name))
        settings = asdict(self.schedule)
        for config in configs:
            settings |= asdict(config)
        paths = [*self.model_path.glob("*.safetensors"), *self.model_path.glob(STOCK_CONFIG_FILE)]
        settings["model"] = compute_files_fingerprint(paths) if paths else str(self.model_path)
        settings["data"] = compute_files_fingerprint(self.data_paths)
        if self.counts.total():
            logger.warning(format_counts(self.counts))
        return run_training(
            self.bundle,
            groups,
            Validator(self.bundle, self.validation_streams, self.logged_streams, self.schedule),
            self.schedule,
            output_directory=Path(output),
            settings=omit_added_defaults(settings),
            default_learning_rate=default_learning_rate,
            required_streams=self.few_shot_streams,
        )


def _parse_selection[Item](
    values: Sequence[str], parse_fn: Callable[[str], Item], defaults: list[Item]
) -> list[Item]:
    """Empty `values` select `defaults`, and the value "none" selects nothing."""
    names = split_comma_lists(values)
    return [] if names == ["none"] else list(map(parse_fn, names)) or defaults


def _build_trainable_pattern(train_layers: str, bundle: ModelBundle) -> str:
    """Return a regular expression for the names of the weights that `train_layers` selects."""
    if (train_layers := train_layers.strip().lower()) in _TRAINABLE_PATTERNS:
        return _TRAINABLE_PATTERNS[train_layers]
    layer_count = bundle.model.config.num_hidden_layers  # of the encoder
    # 0 selects the encoder's embeddings, which a stock model shares with its decoder.
    first_layer = 1 if bundle.stock_config else 0
    match = re.fullmatch(r"(\d+) *, *(\d+)", train_layers)
    if not match or not first_layer <= int(match[1]) <= int(match[2]) <= layer_count:
        raise InputError(
            f"train_layers must be {', '.join(_TRAINABLE_PATTERNS)}, "
            f"or A,B with {first_layer} <= A <= B <= {layer_count}; not {train_layers!r}"
        )
    numbers = range(int(match[1]), int(match[2]) + 1)
    prefixes = [rf"layers\.{number - 1}\." if number else "embed_" for number in numbers]
    return rf"encoder\.({'|'.join(prefixes)})"
