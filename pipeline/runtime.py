"""What must be settled in the process before MLX is first imported."""

import os


def prepare() -> None:
    # MLX's CUDA build raises once it has planned more shapes than it keeps, which any long job does.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
