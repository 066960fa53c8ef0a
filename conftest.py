import atexit
import gc
import os

import pytest

# The same settings as in the commands. They must precede the import of torch and transformers.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
gc.set_threshold(200_000)


def pytest_collection_finish():
    """`Trainer` calls `gc.collect` in each run, which would scan all the imported modules."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
