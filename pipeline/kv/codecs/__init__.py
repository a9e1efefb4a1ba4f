"""A codec turns one head's page of keys or values into words and back. Each module here is one codec.

A module offers `WIDTHS`, the bits per value that it can do, and `make(side, dim, bits) -> Codec`.
"""

from typing import Protocol

import mlx.core as mx


class Codec(Protocol):
    words: int
    """The size of a coded page."""

    def encode(self, pages: mx.array) -> mx.array:
        """(N, PAGE, D) float32 -> (N, words) uint32."""

    def decode(self, words: mx.array) -> mx.array:
        """(N, words) uint32 -> (N, PAGE, D) floats."""
