import os

import pytest
from shell_support import Bench

# The reference path is the kernels' yardstick, so on an NVIDIA GPU its float32 products must be whole float32.
os.environ["MLX_ENABLE_TF32"] = "0"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Two rows, in a folder that is also the working one. A module that needs others has a `bench` of its own."""
    monkeypatch.chdir(tmp_path)
    bench = Bench(tmp_path)
    bench.write({"prompt": "one"}, {"prompt": "two"})
    return bench
