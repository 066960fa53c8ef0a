"""Fine-tunes a language model to generate each reference from its prompt."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from neurologic_ltl.config import FINETUNE_MODEL
from neurologic_ltl.data import recipes
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.modeling import encode_prompt
from steertext_shared.hardware.distributed import run_on_main_process
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.models.features import Features, build_pair_features
from steertext_shared.models.loading import get_context_window, load_pretrained
from steertext_shared.models.metadata import METADATA_FILE, read_metadata
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.runs import open_run
from steertext_shared.training.splits import split_validation
from steertext_shared.training.trainer import (
    FeatureDataset,
    TrainingResult,
    preserve_process_state,
    train_model,
)

# No run began before this date, in any time zone.
_FIRST_RELEASE = datetime(2027, 1, 8)


@preserve_process_state()
def finetune(
    examples: Sequence[Example],
    output: Path,
    *,
    model: str = FINETUNE_MODEL,
    validation: Sequence[Example] | None = None,
    config: TrainingConfig | None = None,
) -> TrainingResult:
    """Train or resume in the directory `output`. By default, split `validation` off `examples`."""
    config = config or TrainingConfig()
    for example in (*examples, *(validation or ())):
        if not example.references:
            raise example.build_error('training needs "references" for each prompt')
    if validation is None:
        examples, validation = split_validation(
            examples, lambda example: example.text, config.seed, "prompts"
        )
    set_seed(config.seed)
    base_model, tokenizer = load_pretrained(model)
    if any(recipes.is_recipe_prompt(example.text) for example in examples):
        _add_recipe_markers(base_model, tokenizer)

    def encode_splits(template_time: datetime | None) -> tuple[list[Features], list[Features]]:
        return (
            _encode_examples(examples, base_model, tokenizer, template_time),
            _encode_examples(validation, base_model, tokenizer, template_time),
        )

    template_time = None
    time_settings: dict[str, str] = {}
    if "strftime_now" in str(tokenizer.chat_template):
        template_time, time_settings = _resolve_template_time(output, encode_splits)
    train_features, validation_features = encode_splits(template_time)
    settings = {
        "package": f"neurologic_ltl {version('steertext-neurologic-ltl')}",
        "base_model": model,
        "data": compute_fingerprint((train_features, validation_features)),
        **time_settings,
        **asdict(config),
    }
    dataset = FeatureDataset.from_features(train_features)
    with open_run(output, settings):
        return train_model(
            base_model,
            tokenizer,
            dataset,
            validation_features,
            output_directory=output,
            config=config,
            settings=settings,
        )


@run_on_main_process
def _resolve_template_time(
    run_directory: Path, encode_splits: Callable[[datetime], object]
) -> tuple[datetime, dict[str, str]]:
    """Return the time that the chat template prints throughout a run, and its stored setting.

    Runs of version 0.1.0 have no such setting. Their start date is the one that reproduces the
    stored data fingerprint: the run file's modification date, unless the directory was copied.
    """
    now = datetime.now()
    metadata = read_metadata(run_directory)
    stored_settings = metadata["settings"] if metadata else {"chat_template_time": now.isoformat()}
    if timestamp := stored_settings.get("chat_template_time"):
        return datetime.fromisoformat(timestamp), {"chat_template_time": timestamp}
    modified = datetime.fromtimestamp((run_directory / METADATA_FILE).stat().st_mtime)
    dates = (now - timedelta(days) for days in range((now - _FIRST_RELEASE).days + 1))
    for candidate in (modified, *dates):
        if compute_fingerprint(encode_splits(candidate)) == stored_settings.get("data"):
            return candidate, {}
    return now, {}


def _add_recipe_markers(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add each marker as a special token, initialized to the mean embedding of its subwords."""
    markers = [marker for marker in recipes.MARKERS if marker not in tokenizer.get_vocab()]
    subword_ids = [tokenizer.encode(marker, add_special_tokens=False) for marker in markers]
    tokenizer.add_tokens(
        [AddedToken(marker, lstrip=True, special=True) for marker in markers], True
    )
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in {model.get_input_embeddings(), model.get_output_embeddings()}:
        for marker, token_ids in zip(markers, subword_ids, strict=True):
            weight = layer.weight.data
            weight[tokenizer.convert_tokens_to_ids(marker)] = weight[token_ids].mean(0)


def _encode_examples(
    examples: Sequence[Example],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    template_time: datetime | None,
) -> list[Features]:
    window = get_context_window(model)
    is_encoder_decoder = model.config.is_encoder_decoder
    chat = bool(tokenizer.chat_template)
    features = []
    for example in examples:
        prompt = encode_prompt(tokenizer, example.text, chat=chat, template_time=template_time)
        for reference in example.references:
            if is_encoder_decoder:
                target = tokenizer(text_target=reference, verbose=False).input_ids
            else:
                space = "" if chat or example.text[-1:].isspace() else " "
                target = tokenizer(space + reference, add_special_tokens=False, verbose=False)
                target = [*target.input_ids, tokenizer.eos_token_id]
            length = (
                max(len(prompt), len(target)) if is_encoder_decoder else len(prompt) + len(target)
            )
            if window is not None and length > window:
                raise example.build_error(
                    f"this example has {length} tokens and the context window is {window}; "
                    "shorten or remove it"
                )
            features.append(build_pair_features(model, prompt, target))
    return features
