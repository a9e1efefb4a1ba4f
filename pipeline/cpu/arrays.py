"""Passing arrays between MLX and the kernels.

MLX evaluates even a reshape on a thread of its own, and the wait for that thread is as long as a small kernel.
Between two kernels, most models only reshape, transpose and add. So a kernel's result keeps its values at
hand through those three, and the next kernel takes them without waiting.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

_OTHER_FLOATS = (mx.float16, mx.bfloat16, mx.float64)


class Computed(mx.array):
    """An ordinary array in every other way."""

    known: np.ndarray | None = None
    """The same values, until the array is changed in place."""

    def __add__(self, other: Any) -> mx.array:
        alike = isinstance(other, mx.array) and other.shape == self.shape
        if alike and self.known is not None and concrete(other):
            return computed(self.known + view(other))
        return super().__add__(other)

    def __radd__(self, other: Any) -> mx.array:
        return self + other


def computed(values: np.ndarray) -> mx.array:
    array = mx.array(values)
    return _knowing(array, np.asarray(array))


def concrete(x: mx.array, *others: Any) -> bool:
    """Evaluate the arrays, and say whether a kernel can take them: `x` is float32, and so is any other float.

    Under `mx.compile` or `mx.vmap` they only stand for values, and MLX's own operations must be used.
    """
    arrays = [array for array in (x, *others) if isinstance(array, mx.array) and _known(array) is None]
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
    values = _known(array)
    if values is None:
        # An error inside the buffer protocol, such as running out of memory, would end the process.
        mx.eval(array)
        values = np.asarray(array)
    return values if values.strides[-1] == values.itemsize else np.ascontiguousarray(values)


def _known(array: mx.array) -> np.ndarray | None:
    return array.known if isinstance(array, Computed) else None


def _knowing(array: mx.array, values: np.ndarray) -> Computed:
    result = Computed(array)
    result.known = values
    return result


def _rearranging(name: str) -> Callable[..., mx.array]:
    def method(self: Computed, *arguments: Any, **options: Any) -> mx.array:
        array = getattr(mx.array, name)(self, *arguments, **options)
        if self.known is None or options:
            return array
        return _knowing(array, getattr(self.known, name)(*arguments))

    return method


def _changing(name: str) -> Callable[..., Any]:
    def method(self: Computed, *arguments: Any) -> Any:
        self.known = None
        return getattr(mx.array, name)(self, *arguments)

    return method


for _name in ("reshape", "transpose", "swapaxes"):
    setattr(Computed, _name, _rearranging(_name))
for _name in vars(mx.array):
    # An operator's in-place form is its name with an "i" in front.
    if _name == "__setitem__" or (_name.startswith("__i") and hasattr(mx.array, f"__{_name[3:]}")):
        setattr(Computed, _name, _changing(_name))
