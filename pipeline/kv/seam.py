"""How a model's attention reaches our cache.

Neither mlx-lm nor mlx-vlm has an attention hook, but their models all end in `mx.fast.scaled_dot_product_attention`,
which they look up at each call. So a cache's `update_and_fetch` returns a Handle in place of keys and values, and a
wrapper round that function hands it the queries. Every other call passes through.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import mlx.core as mx

from pipeline.kv.backends.contract import Scoring

FOREIGN_MASK = "This cache attends causally, and cannot apply a mask of the model's own."


class CausalMask(str):
    """What our caches give a model as its mask, since they do their own masking. It equals "causal"."""

    shape: tuple[int, int]
    window: int | None

    def __new__(cls, tokens: int, window: int | None) -> "CausalMask":
        mask = super().__new__(cls, "causal")
        mask.shape, mask.window = (tokens, tokens), window
        return mask

    def __or__(self, other: mx.array) -> mx.array:
        """Gemma 3 widens the mask in this way, so that the tokens of an image see each other."""
        return mx.tri(*self.shape, 0, mx.bool_) | other


@dataclass(frozen=True, slots=True)
class Handle:
    attend: Callable[..., mx.array]
    """Takes the queries and a Scoring and, if the Handle has a `shape`, maybe a mask of the chunk's own tokens."""
    window: int | None = None
    shape: tuple[int, ...] | None = None
    """That of the keys which it stands for, if they end in a chunk."""


@cache
def install() -> None:
    plain = mx.fast.scaled_dot_product_attention

    @wraps(plain)
    def attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
        if not isinstance(k, Handle):
            return plain(q, k, v, **options)
        mask, scoring, tokens = options.get("mask"), Scoring(options["scale"], options.get("sinks")), q.shape[2]
        if isinstance(mask, mx.array):
            if k.shape and mask.dtype == mx.bool_:
                return k.attend(q, scoring, mask)
        elif tokens == 1 or (mask is not None and getattr(mask, "window", None) == k.window):
            return k.attend(q, scoring)
        raise ValueError(FOREIGN_MASK)

    mx.fast.scaled_dot_product_attention = attention


class SeamCache:
    """The part of the libraries' cache protocol that is the same for all of our caches.

    None of them may have an attribute named `bits`, which both libraries take to mean MLX's affine format.
    """

    def __init__(self, window: int | None = None) -> None:
        install()
        self._window = window

    def make_mask(self, tokens: int, window_size: int | None = None, **_: Any) -> CausalMask:
        return CausalMask(tokens, window_size or self._window)
