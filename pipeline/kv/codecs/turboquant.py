"""TurboQuant's MSE codec (arXiv 2504.19874): rotate a vector, and give each coordinate the nearest Lloyd-Max level.

A coded page is the packed codes, then a bfloat16 scale for each token. Two things go beyond the paper. The vector
is tried at several sizes against the table, and the codes that point most nearly its way are kept. And the scale
gives the decoded vector the length of the original, so that attention scores do not shrink.
"""

import mlx.core as mx

from pipeline.kv.layout import PAGE
from pipeline.kv.levels import STRETCHES, levels, nearest
from pipeline.kv.packing import Side, as_words, from_words, pack, unpack
from pipeline.kv.rotation import Rotation, rms

WIDTHS = (2, 3, 4, 5, 6, 7, 8)


class TurboQuant:
    def __init__(self, side: Side | None, dim: int, bits: int) -> None:
        self._side, self._bits = side, bits
        self._rotation = Rotation(dim)
        self._levels = mx.array(levels(bits))
        self.words = bits * dim + PAGE // 2

    def encode(self, pages: mx.array) -> mx.array:
        size = rms(pages)
        unit = self._rotation.apply(pages / mx.maximum(size, 1e-30))
        stretches = mx.array(STRETCHES)
        tried = self._levels[nearest(unit * stretches.reshape(-1, 1, 1, 1), self._bits)]
        cosines = (tried * unit).sum(axis=-1, keepdims=True) / rms(tried)
        codes = nearest(unit * stretches[cosines.argmax(axis=0)], self._bits)
        scales = size / rms(self._levels[codes])
        return mx.concatenate([pack(codes, self._bits, self._side), as_words(scales, mx.bfloat16)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        codes, scales = mx.split(words, [self.words - PAGE // 2], axis=1)
        rotated = self._levels[unpack(codes, self._bits, self._side)]
        return self._rotation.undo(rotated) * from_words(scales, mx.bfloat16)[..., None]


def make(side: Side, dim: int, bits: float) -> TurboQuant:
    return TurboQuant(side, dim, int(bits))
