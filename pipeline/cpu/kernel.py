"""Turns an annotated function into a kernel: compiled on first use, cached on disk, run on every core."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import mlx.core as mx
import numba
import numpy as np
from numba import types

from pipeline.cpu import threads

# What a kernel's parameters may be, beside int and float. Any strides are taken, but kernels read the last
# axis as vectors, so its elements must be adjacent: `view` sees to that.
Floats1 = Annotated[np.ndarray, types.float32[:]]
Floats2 = Annotated[np.ndarray, types.float32[:, :]]
Floats3 = Annotated[np.ndarray, types.float32[:, :, :]]
Floats4 = Annotated[np.ndarray, types.float32[:, :, :, :]]
Floats5 = Annotated[np.ndarray, types.float32[:, :, :, :, :]]
Ints2 = Annotated[np.ndarray, types.int32[:, :]]
Words3 = Annotated[np.ndarray, types.uint32[:, :, :]]

_SCALARS = {int: types.int64, float: types.float32}
_OTHER_FLOATS = (mx.float16, mx.bfloat16, mx.float64)
_SOURCES = ("cpu/*.py", "kv/backends/numba*.py", "kv/layout.py")
_BOARD = types.int64[::1]

routine: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
"""Decorates a function that only kernels call."""


class Kernel:
    """Decorates `function(task, ...)`. `kernel(tasks, ...)` then runs it for each task from 0, in parallel."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, tasks: int, *arguments: Any) -> None:
        launch, compiled = self._compiled
        _pool().run(launch, compiled.address, tasks, arguments)

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Any]:
        hints = get_type_hints(self._function, include_extras=True)
        _, *parameters = (
            _SCALARS.get(hint) or hint.__metadata__[0] for name, hint in hints.items() if name != "return"
        )
        task = numba.cfunc(types.void(types.int64, *parameters), cache=True, error_model="numpy")
        launch = _released(threads.launch, _BOARD, types.int64, types.int64, types.Tuple(parameters))
        return launch, task(_stamped(self._function))


def concrete(x: mx.array, *others: Any) -> bool:
    """Evaluate the arrays, and say whether a kernel can take them: they are float32 or integers, and real.

    Under `mx.compile` or `mx.vmap` they only stand for values, and MLX's own operations must be used.
    """
    arrays = [x, *(other for other in others if isinstance(other, mx.array))]
    if x.dtype != mx.float32 or any(array.dtype in _OTHER_FLOATS for array in arrays):
        return False
    try:
        mx.eval(arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def view(array: mx.array) -> np.ndarray:
    """An array's values for a kernel to read: its own memory, unless the last axis is strided."""
    mx.eval(array)
    values = np.asarray(array)
    return values if values.strides[-1] == values.itemsize else np.ascontiguousarray(values)


@functools.cache
def _pool() -> threads.Pool:
    return threads.Pool(_released(threads.watch, _BOARD))


def _released(function: Callable[..., None], *parameters: types.Type) -> Any:
    """Compiled to run without the GIL. The bare entry point converts its arguments and skips dispatch."""
    compiled = numba.njit(nogil=True, cache=True, no_cfunc_wrapper=True)(_stamped(function))
    return compiled.compile(types.void(*parameters))


def _stamped(function: Callable[..., None]) -> Callable[..., None]:
    # Numba drops a cached function when its own file changes, but not when a file that it calls into does.
    function.__qualname__ = f"{function.__name__}_{_source_digest():08x}"
    return function


@functools.cache
def _source_digest() -> int:
    paths = (path for pattern in _SOURCES for path in sorted(Path(__file__).parents[1].glob(pattern)))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
