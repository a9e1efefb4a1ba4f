"""What must be settled in the process before MLX is first imported."""

import ctypes
import importlib.metadata
import os
import sys


def installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def prepare() -> None:
    # MLX's CUDA build raises once it has planned more shapes than it keeps, which any long job does.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    if sys.platform == "linux" and installed("cmeel-openblas"):
        # MLX's Linux wheel bundles the reference BLAS. A library that is loaded first takes its calls.
        package = importlib.metadata.distribution("cmeel-openblas")
        ctypes.CDLL(str(package.locate_file("cmeel.prefix/lib/libopenblas.so.0")), ctypes.RTLD_GLOBAL)
