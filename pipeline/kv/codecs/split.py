"""Outlier channels get one more bit, as in arXiv 2504.19874. Each tier of channels has its own MSE codec.

At a half width, the louder half of the channels is rounded up and the rest down. At a whole width, the loudest
quarter takes a bit from the quietest. Each page ranks its own channels, so nothing is calibrated.

A coded page is each tier's page, quietest first, then two bits for each channel that name its tier.
"""

import math

import mlx.core as mx
import numpy as np

from pipeline.kv.codecs.turboquant import TurboQuant
from pipeline.kv.layout import PAGE
from pipeline.kv.packing import Side, pack, sections, unpack

WIDTHS = tuple(halves / 2 for halves in range(4, 17))
_TIER_BITS = 2


class Split:
    def __init__(self, dim: int, bits: float) -> None:
        whole = math.floor(bits)
        if bits == whole:
            tiers = {whole - 1: dim // 4, whole: dim // 2, whole + 1: dim // 4}
        else:
            tiers = {whole: dim // 2, whole + 1: dim // 2}
        self._dim, self._counts = dim, list(tiers.values())
        self._codecs = [TurboQuant(None, count, width) for width, count in tiers.items()]
        self._tier_of_rank = mx.array(np.repeat(np.arange(len(tiers)), self._counts), mx.uint32)
        self._sizes = [*(codec.words for codec in self._codecs), _TIER_BITS * -(-dim // PAGE)]
        self.words = sum(self._sizes)

    def encode(self, pages: mx.array) -> mx.array:
        tiers = self._tier_of_rank[_inverse(mx.argsort(mx.square(pages).sum(axis=1), axis=-1))]
        ordered = mx.take_along_axis(pages, self._order(tiers)[:, None], axis=-1)
        parts = [codec.encode(x) for codec, x in zip(self._codecs, sections(ordered, self._counts), strict=True)]
        names = mx.unflatten(mx.pad(tiers, [(0, 0), (0, -self._dim % PAGE)]), 1, (PAGE, -1))
        return mx.concatenate([*parts, pack(names, _TIER_BITS)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        *parts, names = sections(words, self._sizes)
        tiers = mx.flatten(unpack(names, _TIER_BITS), 1)[:, : self._dim]
        ordered = mx.concatenate([codec.decode(x) for codec, x in zip(self._codecs, parts, strict=True)], axis=-1)
        return mx.take_along_axis(ordered, _inverse(self._order(tiers))[:, None], axis=-1)

    def _order(self, tiers: mx.array) -> mx.array:
        """(N, D) -> the channels by tier, then by number. No two tie, so every device sorts them alike."""
        return mx.argsort(tiers * self._dim + mx.arange(self._dim, dtype=mx.uint32), axis=-1)


def _inverse(permutation: mx.array) -> mx.array:
    return mx.argsort(permutation, axis=-1)


def make(side: Side, dim: int, bits: float) -> Split:
    return Split(dim, bits)
