"""PolarQuant (arXiv 2502.02617): rotate a vector, and code it as angles.

Each pair of coordinates becomes an angle and a radius, each pair of radii another, and so on for up to four
rounds. After the rotation every round's angles have a known density, so each round has its own Lloyd-Max table.
The paper keeps the last radii as 16-bit floats, which costs a whole bit a value. Here they have a table too.

A coded page is each round's packed angles, then the radii, then a bfloat16 scale for each token.
"""

import math

import mlx.core as mx
import numpy as np

from pipeline.kv.layout import PAGE
from pipeline.kv.levels import boundaries, levels_for
from pipeline.kv.packing import Side, as_words, from_words, pack, sections, unpack
from pipeline.kv.rotation import Rotation, rms

WIDTHS = tuple(halves / 2 for halves in range(4, 17))
_MOST_ROUNDS = 4
_GRID = 1 << 14


class _Table:
    """Codes `count` numbers of each token, which have this density over the evenly spaced `points`."""

    def __init__(self, count: int, bits: int, points: np.ndarray, density: np.ndarray) -> None:
        table = levels_for(points, density, bits)
        self.bits, self.words = bits, count * bits
        self.levels, self.boundaries = mx.array(table), mx.array(boundaries(table))


class Polar:
    def __init__(self, dim: int, bits: float) -> None:
        self._rotation = Rotation(dim)
        # The first angles go all the way round, and the others keep near 45 degrees. Each kind is half of all the
        # numbers. At 3 bits this is the paper's choice of 4 and 2.
        first, later = math.floor(bits) + 1, math.ceil(bits) - 1
        circle, quarter = np.linspace(-np.pi, np.pi, _GRID), np.linspace(0, np.pi / 2, _GRID)
        self._tables = [_Table(dim // 2, first, circle, np.ones(_GRID))]
        span = 2  # How many coordinates a radius stands for.
        while len(self._tables) < _MOST_ROUNDS and dim % (2 * span) == 0:
            self._tables.append(_Table(dim // (2 * span), later, quarter, np.sin(2 * quarter) ** (span - 1)))
            span *= 2
        radii = np.linspace(0, math.sqrt(span) + 5, _GRID)
        self._tables.append(_Table(dim // span, later, radii, radii ** (span - 1) * np.exp(-(radii**2) / 2)))
        self._sizes = [*(table.words for table in self._tables), PAGE // 2]
        self.words = sum(self._sizes)

    def encode(self, pages: mx.array) -> mx.array:
        size = rms(pages)
        radii, angles = self._rotation.apply(pages / mx.maximum(size, 1e-30)), []
        for _ in self._tables[:-1]:
            x, y = mx.split(radii, 2, axis=-1)
            angles.append(mx.arctan2(y, x))
            radii = mx.sqrt(x * x + y * y)
        parts = []
        for table, numbers in zip(self._tables, [*angles, radii], strict=True):
            codes = mx.searchsorted(table.boundaries, numbers)
            parts.append(pack(codes, table.bits))
        # Angles do not change a length, so the coded radii alone say what scale restores it.
        length = mx.linalg.norm(self._tables[-1].levels[codes], axis=-1, keepdims=True)
        return mx.concatenate([*parts, as_words(size * math.sqrt(pages.shape[-1]) / length, mx.bfloat16)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        *parts, scales = sections(words, self._sizes)
        *angles, radii = (unpack(part, table.bits) for table, part in zip(self._tables, parts, strict=True))
        x = self._tables[-1].levels[radii] * from_words(scales, mx.bfloat16)[..., None]
        for table, codes in reversed(list(zip(self._tables[:-1], angles, strict=True))):
            x = mx.concatenate([x * mx.cos(table.levels)[codes], x * mx.sin(table.levels)[codes]], axis=-1)
        return self._rotation.undo(x)


def make(side: Side, dim: int, bits: float) -> Polar:
    return Polar(dim, bits)
