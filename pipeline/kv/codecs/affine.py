"""MLX's own format (`mx.quantize`): even steps between the least and the greatest of each 64 numbers.

A page's numbers are taken token after token, so a group spans two tokens where 64 does not divide the head size.
A coded page is the packed codes, then a bfloat16 step for each group, then a bfloat16 offset for each.
"""

import mlx.core as mx

from pipeline.kv.layout import PAGE
from pipeline.kv.packing import Side, as_words, from_words, sections

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP = 64


class Affine:
    def __init__(self, dim: int, bits: int) -> None:
        self._bits = bits
        groups = PAGE * dim // GROUP
        self._sizes = (bits * dim, groups // 2, groups // 2)
        self.words = sum(self._sizes)

    def encode(self, pages: mx.array) -> mx.array:
        codes, steps, offsets = mx.quantize(mx.flatten(pages, 1), GROUP, self._bits)
        return mx.concatenate([codes, as_words(steps, mx.bfloat16), as_words(offsets, mx.bfloat16)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        codes, steps, offsets = sections(words, self._sizes)
        steps, offsets = from_words(steps, mx.bfloat16), from_words(offsets, mx.bfloat16)
        return mx.unflatten(mx.dequantize(codes, steps, offsets, GROUP, self._bits), 1, (PAGE, -1))


def make(side: Side, dim: int, bits: float) -> Affine:
    return Affine(dim, int(bits))
