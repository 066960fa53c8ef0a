import io
import pickle
from fractions import Fraction

import pytest

from steertext_shared.io.pickles import ForbiddenGlobalError, RestrictedUnpickler


def test_a_global_is_replaced_by_its_substitute():
    file = io.BytesIO(pickle.dumps([{1}, "é"], protocol=2))  # names __builtin__.set
    assert RestrictedUnpickler(file, {"builtins.set": tuple}.get).load() == [(1,), "é"]


def test_a_global_without_a_substitute_is_refused():
    file = io.BytesIO(pickle.dumps(Fraction(1, 2)))
    with pytest.raises(ForbiddenGlobalError, match=r"names fractions\.Fraction"):
        RestrictedUnpickler(file, {}.get).load()
