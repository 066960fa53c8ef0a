"""Prepares a loaded model for inference."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.hardware.kernels import (
    capture_linear_inputs,
    fuse_activations,
    optimize_linear_layers,
)
from steertext_shared.hardware.process_state import limit_kernel_caches
from steertext_shared.models.loading import get_context_window

_CALIBRATION = """A woman walks her dog along the river, and two boys throw stones into the water.
"Have you eaten yet?" she asked. I told her that we would cook at home: heat the oil, add 3 onions,
and stir for 10 minutes. In 1998 the city council voted to rebuild the old bridge, although
engineers had warned that it might cost far more than anyone expected. Le train part à midi."""


def optimize_for_inference(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device_config: DeviceConfig,
    *,
    for_decoding: bool = False,
) -> None:
    """Replace the kernels of `model` in place. It can then no longer be trained or saved.

    Weights are repacked only where that is faster: `for_decoding`, which multiplies few rows at a
    time, or if they are stored transposed, as in GPT-2.
    """
    limit_kernel_caches()
    fuse_activations(model)
    calibration_inputs = None
    if device_config.precision == "int8":
        input_ids = torch.tensor([tokenizer.encode(_CALIBRATION)[: get_context_window(model)]])
        inputs = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
        calibration_inputs = capture_linear_inputs(model, lambda: model(input_ids, **inputs))
    pack = for_decoding or any(type(layer) is Conv1D for layer in model.modules())
    optimize_linear_layers(model, pack=pack, calibration_inputs=calibration_inputs)
