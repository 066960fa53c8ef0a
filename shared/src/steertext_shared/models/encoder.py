"""Batched inference with a model that needs one forward pass per text, such as a classifier."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from steertext_shared.errors import InputError
from steertext_shared.hardware.batching import map_batches
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.hardware.numerics import check_finite
from steertext_shared.models.features import collate_features
from steertext_shared.models.inference import optimize_for_inference
from steertext_shared.models.loading import get_context_window

_BATCH_SIZES = {"cpu": 48, "mps": 128, "cuda": 1024}


class Encoder:
    """Optimizes `model` in place. It can then no longer be trained or saved."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device_config: DeviceConfig,
    ) -> None:
        self.module: PreTrainedModel = model.eval().to(device_config.device)
        self.tokenizer = tokenizer
        self.device = device_config.device
        self.batch_size = _BATCH_SIZES[self.device.type]
        optimize_for_inference(model, tokenizer, device_config)

    def map_outputs[Result](
        self,
        rows: Sequence[list[int]],
        output_fn: Callable[[ModelOutput], Iterable[Result]],
        **options: object,
    ) -> Iterator[Result]:
        """`output_fn` maps a batch's output to one result per row. `options` go to the model."""

        def run_batch(batch: Sequence[list[int]]) -> list[Result]:
            inputs = collate_features(
                [{"input_ids": row, "attention_mask": [1] * len(row)} for row in batch]
            )
            pad_token_id = self.tokenizer.pad_token_id or 0
            inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, pad_token_id)
            inputs = {key: value.to(self.device) for key, value in inputs.items()}
            output = self.module(**inputs, **options)
            check_finite(output[0], "the model's output")
            return list(output_fn(output))

        return map_batches(run_batch, rows, [len(row) for row in rows], self.batch_size)

    def predict_probabilities(self, rows: Sequence[list[int]]) -> Iterator[Tensor]:
        """Yield a sequence classifier's probabilities for each row: [labels]."""
        return self.map_outputs(rows, lambda output: output.logits.float().softmax(-1).cpu())


def tokenize_within_limit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    **options: object,
) -> list[list[int]]:
    """Return token ids, or raise if a text exceeds the context window of `model`."""
    rows = tokenizer(list(texts), split_special_tokens=True, verbose=False, **options).input_ids
    limit = min(tokenizer.model_max_length, (get_context_window(model) or 1 << 20) - 2)
    for number, row in enumerate(rows, start=1):
        if len(row) > limit:
            raise InputError(
                f"text {number} has {len(row)} tokens, and {model.name_or_path} reads {limit}; "
                "score shorter texts"
            )
    return rows
