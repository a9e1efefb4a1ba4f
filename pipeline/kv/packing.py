"""Codes to 32-bit words and back, with no padding.

A page's 32 x D codes are put in lane order, cut into D groups of 32, and each group is packed into `bits`
words. Word `plane` of group `group` is stored at `plane * D + group`, so that the 32 lanes of a warp read
neighbouring words.

A group is four "selectors" of eight 4-bit fields, code `8 * s + i` in field `i` of selector `s`: the form that a
GPU's byte permute looks up in one instruction. Narrower codes fold the selectors together:

    4 bits   the four selectors
    3 bits   selectors 0 to 2; the top bit of each field of word j is bit j of selector 3
    2 bits   word j = selector 2j | selector 2j+1 << 2
    1 bit    selector j << j, all in one word
    5 to 8   the low four bits as above, then the rest as above
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

import mlx.core as mx

from pipeline.kv.layout import PAGE

Side = Literal["keys", "values"]
_ONES = 0x11111111


def _steps(count: int, step: int = 1) -> mx.array:
    return mx.arange(0, count * step, step, dtype=mx.uint32)


def _fold(codes: mx.array, bits: int) -> mx.array:
    """(..., 32) codes -> (..., bits) words."""
    if bits > 4:
        return mx.concatenate([_fold(codes & 15, 4), _fold(codes >> 4, bits - 4)], axis=-1)
    selectors = (mx.unflatten(codes, -1, (4, 8)) << _steps(8, 4)).sum(axis=-1)
    if bits == 3:
        return selectors[..., :3] | (((selectors[..., 3:] >> _steps(3)) & _ONES) << 3)
    return (mx.unflatten(selectors, -1, (bits, 4 // bits)) << _steps(4 // bits, bits)).sum(axis=-1)


def _unfold(words: mx.array, bits: int) -> mx.array:
    """(..., bits) words -> (..., 32) codes."""
    if bits > 4:
        return _unfold(words[..., :4], 4) | (_unfold(words[..., 4:], bits - 4) << 4)
    if bits == 3:
        last = (((words >> 3) & _ONES) << _steps(3)).sum(axis=-1, keepdims=True)
        selectors = mx.concatenate([words, last], axis=-1)
    else:
        selectors = mx.flatten(words[..., None] >> _steps(4 // bits, bits), -2)
    return mx.flatten((selectors[..., None] >> _steps(8, 4)) & ((1 << bits) - 1), -2)


def _lane_order(side: Side | None, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How to split (token, coordinate) into four axes, and the order that puts a lane's codes together.

    Lane 4g + t holds quarter t of the keys 4g to 4g + 3, and eighth g of the values 8t to 8t + 7. These are the
    fragments that the tensor cores take. With no side, for codes that no kernel reads, a group is one coordinate
    of every token, and D may be any number.
    """
    if side is None:
        return (1, PAGE, 1, dim), (0, 2, 3, 1)
    if side == "keys":
        return (8, 4, 4, dim // 4), (0, 2, 1, 3)
    return (4, 8, 8, dim // 8), (2, 0, 3, 1)


def pack(codes: mx.array, bits: int, side: Side | None = None) -> mx.array:
    """(N, PAGE, D) codes -> (N, bits * D) uint32."""
    count, _, dim = codes.shape
    axes, order = _lane_order(side, dim)
    lanes = codes.astype(mx.uint32).reshape(count, *axes).transpose(0, *(axis + 1 for axis in order))
    return _fold(lanes.reshape(count, dim, 32), bits).swapaxes(1, 2).reshape(count, bits * dim)


def unpack(words: mx.array, bits: int, side: Side | None = None) -> mx.array:
    """(N, bits * D) uint32 -> (N, PAGE, D) codes."""
    count, dim = words.shape[0], words.shape[1] // bits
    axes, order = _lane_order(side, dim)
    lanes = _unfold(words.reshape(count, bits, dim).swapaxes(1, 2), bits)
    lanes = lanes.reshape(count, *(axes[axis] for axis in order))
    return lanes.transpose(0, *(order.index(axis) + 1 for axis in range(4))).reshape(count, PAGE, dim)


def sections(words: mx.array, sizes: Sequence[int]) -> list[mx.array]:
    """(..., sum of sizes) -> a (..., size) for each."""
    return [words[..., start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def as_words(numbers: mx.array, dtype: mx.Dtype) -> mx.array:
    """(N, ...) numbers, rounded to `dtype` -> (N, words) uint32."""
    return mx.flatten(numbers.astype(dtype), 1).view(mx.uint32)


def from_words(words: mx.array, dtype: mx.Dtype) -> mx.array:
    """(N, words) uint32 -> (N, numbers) float32."""
    return words.view(dtype).astype(mx.float32)
