"""The fixed random rotation that makes any vector's coordinates look Gaussian."""

from functools import cache

import mlx.core as mx
import numpy as np


def is_hadamard(dim: int) -> bool:
    return dim & (dim - 1) == 0


@cache
def signs(dim: int) -> np.ndarray:
    """(D,) of 1 and -1. RandomState is the NumPy generator whose stream never changes."""
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), dim)


@cache
def matrix(dim: int) -> np.ndarray:
    """(D, D) orthogonal; `x @ matrix` rotates. Random signs then Hadamard where D is a power of two."""
    if is_hadamard(dim):
        index = np.arange(dim)
        hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index)
        return (signs(dim)[:, None] * hadamard / np.sqrt(dim)).astype(np.float32)
    basis, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((dim, dim)))
    return (basis * np.sign(np.diag(triangle))).astype(np.float32)


def rms(x: mx.array) -> mx.array:
    """(..., D) -> (..., 1). A vector of size 1 by this measure rotates to standard Gaussian coordinates."""
    return mx.sqrt(mx.square(x).mean(axis=-1, keepdims=True))


class Rotation:
    def __init__(self, dim: int) -> None:
        self._matrix = mx.array(matrix(dim))

    def apply(self, x: mx.array) -> mx.array:
        return x @ self._matrix

    def undo(self, x: mx.array) -> mx.array:
        return x @ self._matrix.T
