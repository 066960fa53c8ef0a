"""Label probabilities from a sequence classifier."""

from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification

from steertext_shared.hardware.devices import DeviceConfig
from steertext_shared.models.encoder import Encoder, tokenize_within_limit
from steertext_shared.models.loading import load_config, load_with_auto_class


def predict_labels(
    name: str, texts: Sequence[str], device_config: DeviceConfig
) -> list[dict[str, float]]:
    """Each text's probability for each label of the classifier `name`."""
    auto_class = AutoModelForSequenceClassification
    model, tokenizer = load_with_auto_class(
        auto_class, "classifier", name, device_config.dtype, load_config(name)
    )
    labels = [label for _, label in sorted(model.config.id2label.items())]
    rows = tokenize_within_limit(model, tokenizer, texts)
    probabilities = Encoder(model, tokenizer, device_config).predict_probabilities(rows)
    return [dict(zip(labels, row.tolist(), strict=True)) for row in probabilities]
