"""What must be settled in the process before MLX does any work."""

import os
import sys


def prepare() -> None:
    # MLX's CUDA build raises once it has planned more shapes than it keeps, which any long job does.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    if sys.platform == "linux":
        from pipeline.cpu.blas import use_openblas

        use_openblas()
