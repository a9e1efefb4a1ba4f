"""TurboQuant's inner-product codec (arXiv 2504.19874): one bit less for the MSE codec, and a sketch of what it missed.

The sketch is the sign of the residual's product with each of D Gaussian vectors, and it makes a decoded key's
inner products unbiased. Values enter no inner product, so they take the MSE codec at the whole width.

A coded page of keys is the MSE codec's page, then the signs, then a bfloat16 size for each residual.
"""

import math

import mlx.core as mx
import numpy as np

from pipeline.kv.codecs import Codec
from pipeline.kv.codecs.turboquant import TurboQuant
from pipeline.kv.layout import PAGE
from pipeline.kv.levels import kept_energy
from pipeline.kv.packing import Side, as_words, from_words, pack, sections, unpack
from pipeline.kv.rotation import rms

WIDTHS = (2, 3, 4, 5, 6, 7, 8)


class Prod:
    def __init__(self, dim: int, bits: int) -> None:
        self._coarse = TurboQuant(None, dim, bits - 1)
        # The MSE codec keeps a vector's length. Shortened by this, it leaves the least residual.
        self._shrink = math.sqrt(kept_energy(bits - 1))
        self._sketch = mx.array(np.random.RandomState(1).standard_normal((dim, dim)).astype(np.float32))
        self._gain = math.sqrt(math.pi / 2 / dim)
        self._sizes = (self._coarse.words, dim, PAGE // 2)
        self.words = sum(self._sizes)

    def encode(self, pages: mx.array) -> mx.array:
        coarse = self._coarse.encode(pages * self._shrink)
        residual = pages - self._coarse.decode(coarse)
        signs = pack(residual @ self._sketch.T > 0, 1)
        return mx.concatenate([coarse, signs, as_words(rms(residual), mx.bfloat16)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        coarse, signs, sizes = sections(words, self._sizes)
        direction = (2 * unpack(signs, 1).astype(mx.float32) - 1) @ self._sketch
        return self._coarse.decode(coarse) + direction * (self._gain * from_words(sizes, mx.bfloat16)[..., None])


def make(side: Side, dim: int, bits: float) -> Codec:
    return Prod(dim, int(bits)) if side == "keys" else TurboQuant(side, dim, int(bits))
