"""Speed on a CPU, with nothing but pip packages. Importing this loads neither MLX nor Numba."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx import nn


def tune(model: nn.Module) -> None:
    """Make a loaded mlx-lm or mlx-vlm model compute in float32, in place. Call it before first use."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model

    model.set_dtype(mx.float32)
    dequantize_model(model)
    mx.eval(model.parameters())
