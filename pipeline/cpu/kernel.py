"""Turns an annotated function into a kernel: compiled on first use, cached on disk, run on every core."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numba
import numpy as np
from numba import types

from pipeline.cpu import threads
from pipeline.cpu.simd import FEATURES, jit

# What a kernel's parameters may be, beside int and float. Any strides are taken, but kernels read the last
# axis as vectors, so its elements must be adjacent: `arrays.view` sees to that.
Floats1 = Annotated[np.ndarray, types.float32[:]]
Floats2 = Annotated[np.ndarray, types.float32[:, :]]
Floats3 = Annotated[np.ndarray, types.float32[:, :, :]]
Floats4 = Annotated[np.ndarray, types.float32[:, :, :, :]]
Floats5 = Annotated[np.ndarray, types.float32[:, :, :, :, :]]
Ints2 = Annotated[np.ndarray, types.int32[:, :]]
Words3 = Annotated[np.ndarray, types.uint32[:, :, :]]

_SCALARS = {int: types.int64, float: types.float32}
_SOURCES = ("cpu/*.py", "kv/backends/numba*.py", "kv/layout.py")
_BOARD = types.int64[::1]


class Kernel:
    """Decorates `function(task, ...)`. `kernel(tasks, ...)` runs it for each task from 0, in parallel."""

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
        signature = types.void(types.int64, *parameters)
        task = numba.cfunc(signature, cache=True, error_model="numpy")(_stamped(self._function, signature))
        return _released(threads.launch, _BOARD, types.int64, types.int64, types.Tuple(parameters)), task


@functools.cache
def _pool() -> threads.Pool:
    return threads.Pool(_released(threads.watch, _BOARD))


def _released(function: Callable[..., None], *parameters: types.Type) -> Any:
    """Compiled to run without the GIL. The bare entry point converts its arguments and skips dispatch."""
    signature = types.void(*parameters)
    return jit(nogil=True, cache=True, no_cfunc_wrapper=True)(_stamped(function, signature)).compile(signature)


def _stamped(function: Callable[..., None], signature: Any) -> Callable[..., None]:
    """Name the function, and so its cache file, after all that its machine code follows from.

    Numba does not notice a change in a file that the function calls into, and two processes that add
    different versions to one file at once can leave its index pointing at the wrong one.
    """
    stamp = zlib.crc32(repr((signature, sorted(FEATURES))).encode(), _source_digest())
    function.__qualname__ = f"{function.__name__}_{stamp:08x}"
    return function


@functools.cache
def _source_digest() -> int:
    paths = (path for pattern in _SOURCES for path in sorted(Path(__file__).parents[1].glob(pattern)))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
