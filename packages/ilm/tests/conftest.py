import pytest

from ilm import Infiller
from ilm.decoding.proposers.trained import TrainedProposer
from ilm.mask.hierarchical import GRANULARITIES
from ilm.modeling.layout import Markers
from ilm.modeling.serialization import ModelRecord
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.hardware.devices import resolve_device
from tiny_models import build_tiny_model, build_tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return build_tiny_tokenizer()


@pytest.fixture(scope="session")
def build_infiller(tokenizer):
    """The weights are random, so only the search can make a fill satisfy its blank."""

    def build_tiny_infiller(model_type="gpt2", task="ilm", device="cpu", verse=False, **changes):
        model = build_tiny_model(model_type, len(tokenizer), **changes)
        record = ModelRecord(
            base_model="tiny",
            adapter=False,
            task=task,
            markers=Markers.for_cued_layout(tokenizer, GRANULARITIES),
            verse=verse,
            max_length=128,
        )
        device_config = resolve_device(device, "fp32")
        language_model = LanguageModel.from_owned_model(model, tokenizer, device_config)
        return Infiller(TrainedProposer(language_model, record))

    return build_tiny_infiller


@pytest.fixture(scope="session")
def infiller(build_infiller):
    return build_infiller()
