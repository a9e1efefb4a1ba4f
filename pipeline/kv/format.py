"""The form in which one attention layer's keys and values are stored."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from pipeline.kv.codecs import Codec
from pipeline.kv.codecs.full import Full
from pipeline.kv.layout import EXACT
from pipeline.kv.packing import Side, as_words, from_words
from pipeline.kv.widths import Widths, codec_module


def saturate(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Cast, giving the largest float16 in place of an infinity."""
    if dtype == mx.float16 and x.dtype != dtype:
        x = mx.clip(x, mx.finfo(dtype).min, mx.finfo(dtype).max)
    return x.astype(dtype)


class Centred:
    """Codes the keys of a page around their mean, which follows the codes as float16.

    Keys share a large common part, in some models hundreds of times their spread, that would take all the bits.
    """

    def __init__(self, inner: Codec, dim: int) -> None:
        self._inner = inner
        self.words = inner.words + dim // 2

    def encode(self, pages: mx.array) -> mx.array:
        mean = saturate(pages.mean(axis=1, keepdims=True), mx.float16)
        return mx.concatenate([self._inner.encode(pages - mean), as_words(mean, mx.float16)], axis=1)

    def decode(self, words: mx.array) -> mx.array:
        codes, mean = mx.split(words, [self._inner.words], axis=1)
        return self._inner.decode(codes) + from_words(mean, mx.float16)[:, None]


@dataclass(frozen=True)
class Format:
    """A page of one head is its keys' words, then its values'."""

    widths: Widths
    heads: int
    dim: int
    dtype: mx.Dtype
    """What the model computes in."""
    window: int | None = None

    @property
    def compressed(self) -> bool:
        return self.widths.codec != "full"

    @property
    def exact_dtype(self) -> mx.Dtype:
        return mx.float16 if self.compressed and self.dtype == mx.float32 else self.dtype

    def _codec(self, side: Side, bits: float) -> Codec:
        if not self.compressed:
            return Full(self.dim, self.dtype)
        codec: Codec = codec_module(self.widths.codec).make(side, self.dim, bits)
        return Centred(codec, self.dim) if side == "keys" else codec

    @cached_property
    def keys(self) -> Codec:
        return self._codec("keys", self.widths.keys)

    @cached_property
    def values(self) -> Codec:
        return self._codec("values", self.widths.values)

    @property
    def words(self) -> int:
        return self.keys.words + self.values.words

    @property
    def page_bytes(self) -> int:
        return self.heads * self.words * 4

    @property
    def slot_bytes(self) -> int:
        return EXACT * 2 * self.heads * self.dim * self.exact_dtype.size

    def encode(self, keys: mx.array, values: mx.array) -> mx.array:
        """(..., PAGE, D) twice -> (..., words)."""
        sides = ((self.keys, keys), (self.values, values))
        words = [codec.encode(x.reshape(-1, *x.shape[-2:]).astype(mx.float32)) for codec, x in sides]
        return mx.concatenate(words, axis=1).reshape(*keys.shape[:-2], self.words)

    def decode(self, words: mx.array) -> tuple[mx.array, mx.array]:
        """(..., words) -> (..., PAGE, D) twice."""
        key_words, value_words = mx.split(words.reshape(-1, self.words), [self.keys.words], axis=1)
        shape = (*words.shape[:-1], -1, self.dim)
        return self.keys.decode(key_words).reshape(shape), self.values.decode(value_words).reshape(shape)
