"""The tagger, which predicts each word's edit operation for a target style."""

from collections.abc import Sequence

from torch import Tensor

from lewis.edits.operations import Tag
from lewis.edits.words import Words
from lewis.modeling.serialization import LoadedModel
from lewis.modeling.tokenization import encode_sentences
from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.models.encoder import Encoder


def compute_tag_log_probs(logits: Tensor) -> Tensor:
    """Convert [batch, tokens, styles * tags] logits to [batch, tokens, styles, tags]."""
    return logits.float().unflatten(-1, (-1, len(Tag))).log_softmax(-1)


class Tagger:
    def __init__(self, loaded: LoadedModel, device_config: DeviceConfig) -> None:
        self.encoder = Encoder(loaded.model, loaded.tokenizer, device_config)
        self.styles = loaded.record.styles

    def predict_tags(
        self, sentences: Sequence[Words], target_styles: Sequence[str]
    ) -> list[list[list[float]]]:
        """Return probabilities, [sentences, 1 + words, tags]. Row 0 is the sentence's start."""
        encoded = encode_sentences(self.encoder.tokenizer, sentences)
        outputs = self.encoder.map_outputs(
            [token_ids for token_ids, _ in encoded],
            lambda output: compute_tag_log_probs(output.logits).exp().cpu(),
        )
        predictions = []
        for words, style, tokens, probabilities in zip(
            sentences, target_styles, encoded, outputs, strict=True
        ):
            positions = tokens.get_tag_positions(len(words))
            rows = probabilities[positions, self.styles.index(style)].tolist()
            rows[0][Tag.REPLACE] = rows[0][Tag.DELETE] = 0.0
            predictions.append(rows)
        return predictions
