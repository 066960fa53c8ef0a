import pytest

from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device


@pytest.mark.parametrize(
    ("device", "precision"), [("tpu", "auto"), ("cuda:99", "auto"), ("cpu", "int4")]
)
def test_an_unavailable_device_or_precision_is_refused(device, precision):
    with pytest.raises(InputError):
        resolve_device(device, precision)
