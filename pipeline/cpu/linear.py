"""Linear layers over weights that are laid out once, at load, for the product that reads them.

BLAS does that on every call, which is most of its time at decode's few rows, and it cannot read bfloat16.
"""

import math
from enum import IntEnum

import mlx.core as mx
import numpy as np

from pipeline.cpu.kernel import Floats1, Floats2, Kernel, Words3
from pipeline.cpu.product import PANEL, TILE_ROWS, multiply, multiply_bfloat16
from pipeline.cpu.simd import LANES, as_floats, at, exp, load, load_some, prefetch, scratch, store_some

# A task's rows of input and its panel of weights stay in a core's own cache.
_TASK_ROWS = 48
_TASK_DEPTH = 1024
_CACHE_LINE = 64
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class Finish(IntEnum):
    """What becomes of `y = x @ weight.T + bias`."""

    STORE = 0
    GELU = 1
    """The tanh form."""
    GATE = 2
    """`out = silu(out) * y`, where `out` holds the gate's projection."""


_GELU, _GATE = int(Finish.GELU), int(Finish.GATE)


class Weights:
    """An (outputs, inputs) matrix as (panels, inputs, PANEL). bfloat16 is widened only as it is read."""

    def __init__(self, weight: mx.array, bias: mx.array | None = None) -> None:
        self.outputs, self.inputs = weight.shape
        panels = -(-self.outputs // PANEL)
        if padding := panels * PANEL - self.outputs:
            weight = mx.pad(weight, [(0, padding), (0, 0)])
        self._dtype, parts = (mx.bfloat16, 2) if weight.dtype == mx.bfloat16 else (mx.float32, 1)
        source = np.asarray(weight.astype(self._dtype).view(mx.uint16 if parts == 2 else mx.uint32))

        # MLX owns the memory, so that it counts towards the job's, but does not align it.
        room = mx.empty((panels * self.inputs + _CACHE_LINE // 16, PANEL // parts), mx.uint32).reshape(-1)
        start = -np.asarray(room).ctypes.data % _CACHE_LINE // 4
        self._words = room[start : start + source.nbytes // 4].reshape(panels, self.inputs, PANEL // parts)
        self._panels = np.asarray(self._words)
        target = self._panels.view(source.dtype)
        for part, columns in enumerate(np.split(source.reshape(panels, PANEL, self.inputs), parts, axis=1)):
            target[..., part::parts] = columns.transpose(0, 2, 1)

        self._bias = np.zeros(panels * PANEL, np.float32)
        if bias is not None:
            self._bias[: self.outputs] = np.asarray(bias.astype(mx.float32))

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def matrix(self) -> mx.array:
        """The float32 weights, as a lazy array that takes no memory unless it is evaluated."""
        return self._columns().transpose(0, 3, 2, 1).reshape(-1, self.inputs)[: self.outputs].astype(mx.float32)

    def rows(self, indices: mx.array) -> mx.array:
        """`matrix()[indices]`, without making the matrix."""
        columns = self._columns()
        width = columns.shape[2]
        return columns[indices // PANEL, :, indices % width, indices % PANEL // width].astype(mx.float32)

    def apply(self, x: np.ndarray, finish: Finish = Finish.STORE, out: np.ndarray | None = None) -> np.ndarray:
        """(rows, inputs) to (rows, outputs), written to `out` if that is given."""
        if x.shape[1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[1]}")
        if out is None:
            out = np.empty((len(x), self.outputs), np.float32)
        _linear(-(-len(x) // _TASK_ROWS) * len(self._panels), x, self._panels, self._bias, int(finish), out)
        return out

    def _columns(self) -> mx.array:
        return self._words[..., None].view(self._dtype)


@Kernel
def _linear(task: int, x: Floats2, panels: Words3, bias: Floats1, finish: int, out: Floats2) -> None:
    first, panel = task // panels.shape[0] * _TASK_ROWS, task % panels.shape[0]
    rows, inputs, stride = min(_TASK_ROWS, x.shape[0] - first), x.shape[1], x.strides[0] // 4
    sums = scratch(_TASK_ROWS * PANEL)
    for start in range(0, inputs, _TASK_DEPTH):
        b, depth = at(panels, (panel, start)), min(_TASK_DEPTH, inputs - start)
        for tile in range(0, rows, TILE_ROWS):
            a, c, count = at(x, (first + tile, start)), sums + tile * PANEL, min(TILE_ROWS, rows - tile)
            # The output's lines are far apart, and can arrive while the product is being made.
            for row in range(first + tile, first + tile + count):
                for lane in range(0, PANEL + 1, _CACHE_LINE // 4):
                    prefetch(at(out, (row, panel * PANEL + lane)))
            if panels.shape[2] == PANEL:
                multiply(c, PANEL, a, stride, 1, as_floats(b), PANEL, count, depth, start > 0)
            else:
                multiply_bfloat16(c, PANEL, a, stride, 1, b, PANEL // 2, count, depth, start > 0)

    for row in range(rows):
        for lane in range(0, PANEL, LANES):
            column = panel * PANEL + lane
            target, left = at(out, (first + row, column)), out.shape[1] - column
            y = load(sums + (row * PANEL + lane)) + load(at(bias, (column,)))
            if finish == _GELU:
                y = y / (1 + exp(-_GELU_SLOPE * (y + 0.044715 * y * y * y)))
            elif finish == _GATE:
                gate = load_some(target, left)
                y = y * gate / (1 + exp(0 - gate))
            store_some(target, y, left)
