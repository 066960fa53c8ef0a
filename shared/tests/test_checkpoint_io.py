import argparse
import os
import random

import pytest
import torch

from steertext_shared.errors import InputError
from steertext_shared.models.checkpoint_io import open_checkpoint


@pytest.fixture(params=["zip", "before 1.6"])
def save_checkpoint(request, tmp_path):
    def save(contents):
        path = tmp_path / "model.pt"
        torch.save(contents, path, _use_new_zipfile_serialization=request.param == "zip")
        return path

    return save


def load_checkpoint(path):
    with open_checkpoint(path, "checkpoint", {"argparse": "Namespace"}) as contents:
        return contents


def test_tensors_and_settings_round_trip(save_checkpoint):
    matrix = torch.arange(24.0).view(4, 6)
    tensors = {"matrix": matrix, "view": matrix[1:, ::2].T, "empty": torch.zeros(0)}
    tensors |= {str(dtype): matrix.to(dtype) for dtype in (torch.half, torch.long, torch.bool)}
    tensors |= torch.nn.Linear(2, 3).state_dict(keep_vars=True)
    contents = load_checkpoint(
        save_checkpoint({"model": tensors, "args": argparse.Namespace(name="é", data=b"\xff")})
    )
    torch.testing.assert_close(contents["model"], tensors, atol=0, rtol=0)
    assert contents["args"].state == {"name": "é", "data": b"\xff"}


def test_code_is_refused_without_being_run(save_checkpoint, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"names \w+\.mkdir"):
        load_checkpoint(save_checkpoint({"model": DirectoryCreator()}))
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_refused(save_checkpoint):
    data = (path := save_checkpoint({"a": torch.ones(99), "b": torch.ones(9)})).read_bytes()
    for size in [len(data) - 1, *random.Random(0).sample(range(len(data)), 30)]:
        path.write_bytes(data[:size])
        with pytest.raises(InputError):
            load_checkpoint(path)
