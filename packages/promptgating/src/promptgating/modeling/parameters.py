"""Two parameterizations of a plugin's weights. Calling either module returns the weights.

The attributes `values`, `branches` and `rest` are state-dict keys in stored checkpoints.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from promptgating.config import PluginConfig
from promptgating.modeling.backbone import EncoderStack
from promptgating.plugins.plugin import PRE_ENCODER_PREFIX, Plugin

Weights = dict[str, Tensor]

_MLP_WIDTH = 512
_INITIAL_GATE_LOGIT = 2.0
_CALIBRATION_TEXT = "The food was good, and we will be back next week with all of our friends."
# With one learning rate, a pre-encoder's matrices need much smaller updates than a prompt.
_PRE_ENCODER_SCALE = 0.02


class DirectWeights(nn.Module):
    """Each weight is a parameter times a constant scale."""

    def __init__(
        self,
        weights: Weights,
        scales: Mapping[str, Tensor | float] | None = None,
        *,
        has_gate_logits: bool = False,
    ) -> None:
        """If `has_gate_logits`, `weights["gates"]` has the values before the sigmoid."""
        super().__init__()
        self.names = list(weights)
        self.has_gate_logits = has_gate_logits
        self.values = nn.ParameterList()
        for index, (name, weight) in enumerate(weights.items()):
            scale = torch.as_tensor((scales or {}).get(name, 1.0))
            self.values.append(weight / scale)
            self.register_buffer(f"scale{index}", scale, persistent=False)

    @classmethod
    def from_plugin(cls, plugin: Plugin) -> DirectWeights:
        return cls({key: torch.tensor(value).float() for key, value in plugin.weights.items()})

    def forward(self) -> Weights:
        entries = zip(self.names, self.values, self.buffers(), strict=True)
        weights = {name: value * scale for name, value, scale in entries}
        return weights | {"gates": weights["gates"].sigmoid()} if self.has_gate_logits else weights


@torch.no_grad()
def init_direct_weights(
    stack: EncoderStack, tokenizer: PreTrainedTokenizerBase, config: PluginConfig
) -> DirectWeights:
    """Initialize the prompt from the embeddings of frequent tokens.

    The scales follow the backbone's activations, so that one learning rate suits all backbones.
    """
    token_ids = torch.tensor([tokenizer.encode(_CALIBRATION_TEXT)])
    layer_magnitudes: list[Tensor] = []
    stack.run_layers(
        stack.embed_tokens(token_ids, torch.arange(token_ids.shape[1])[None]),
        torch.ones_like(token_ids),
        torch.zeros_like(token_ids),
        lambda _, hidden: layer_magnitudes.append(hidden.float().abs().median()),
    )
    embedding = stack.encoder.embed_tokens
    id_limit = min(5000, len(embedding.weight))
    prompt = embedding(torch.randint(id_limit // 20, id_limit, (config.prompt_length,))).float()
    magnitude = prompt.abs().median()
    weights = {"prompt": prompt, "segment": torch.zeros_like(prompt[0])}
    scales: dict[str, Tensor | float] = {"prompt": magnitude * 2, "segment": magnitude / 2}
    if config.gates:
        shape = config.prompt_length, len(stack.layers), prompt.shape[1]
        weights |= {"gates": torch.full(shape, _INITIAL_GATE_LOGIT), "offsets": torch.zeros(shape)}
        scales["offsets"] = torch.stack(layer_magnitudes)[:, None] * 2
    pre_encoder = _init_pre_encoder(stack, config.pre_encoder)
    scales |= dict.fromkeys(pre_encoder, _PRE_ENCODER_SCALE)
    return DirectWeights(weights | pre_encoder, scales, has_gate_logits=config.gates)


def _init_pre_encoder(stack: EncoderStack, layer_count: int) -> Weights:
    weights: Weights = {}
    for index in range(layer_count):
        layer = stack.create_layer()
        for linear in (module for module in layer.modules() if isinstance(module, nn.Linear)):
            nn.init.normal_(linear.weight, std=0.02)
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)
        weights |= layer.state_dict(prefix=f"{PRE_ENCODER_PREFIX}{index}.")
    return weights


class ReparameterizedWeights(nn.Module):
    """As in the paper, the prompt, gates and offsets each come from an embedding and an MLP."""

    def __init__(self, stack: EncoderStack, config: PluginConfig) -> None:
        super().__init__()
        width = stack.encoder.config.d_model
        self.branches = nn.ModuleDict()
        for name in ("prompt", "gates", "offsets") if config.gates else ("prompt",):
            self.branches[name] = nn.Sequential(
                nn.Embedding(config.prompt_length, _MLP_WIDTH),
                nn.Linear(_MLP_WIDTH, _MLP_WIDTH),
                nn.ReLU() if name == "prompt" else nn.Tanh(),
                nn.Linear(_MLP_WIDTH, width if name == "prompt" else width * len(stack.layers)),
            )
        self.register_buffer("positions", torch.arange(config.prompt_length), persistent=False)
        self.rest = DirectWeights(
            {"segment": torch.randn(width) * 0.02} | _init_pre_encoder(stack, config.pre_encoder)
        )

    def forward(self) -> Weights:
        outputs = {name: branch(self.positions) for name, branch in self.branches.items()}
        weights = convert_branch_outputs(outputs)
        for name in sorted(weights.keys() - {"prompt"}):
            weights[name] = nn.functional.dropout(weights[name], 0.1, self.training)
        return weights | self.rest()


def convert_branch_outputs(outputs: Weights) -> Weights:
    """Reshape gates and offsets from [p, layers * d] to [p, layers, d], and apply the sigmoid."""
    weights = dict(outputs)
    if "gates" in weights:
        shape = len(weights["prompt"]), -1, weights["prompt"].shape[1]
        weights["gates"] = weights["gates"].sigmoid().view(shape)
        weights["offsets"] = weights["offsets"].view(shape)
    return weights
