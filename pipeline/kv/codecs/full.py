"""No compression: a page holds the numbers as the model made them."""

import mlx.core as mx

from pipeline.kv.layout import PAGE
from pipeline.kv.packing import as_words


class Full:
    def __init__(self, dim: int, dtype: mx.Dtype) -> None:
        self.dtype = dtype
        self.words = PAGE * dim * dtype.size // 4

    def encode(self, pages: mx.array) -> mx.array:
        return as_words(pages, self.dtype)

    def decode(self, words: mx.array) -> mx.array:
        return mx.unflatten(words.view(self.dtype), 1, (PAGE, -1))
