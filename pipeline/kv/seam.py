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

OWN_MASK = "causal"
"""What our caches give a model as its mask. They do their own masking, and refuse any other."""


@dataclass(frozen=True, slots=True)
class Handle:
    attend: Callable[[mx.array, Scoring], mx.array]


@cache
def install() -> None:
    plain = mx.fast.scaled_dot_product_attention

    @wraps(plain)
    def attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
        if not isinstance(k, Handle):
            return plain(q, k, v, **options)
        if isinstance(options.get("mask"), mx.array):
            raise ValueError("This cache attends causally, and cannot apply a mask of the model's own.")
        return k.attend(q, Scoring(options["scale"], options.get("sinks")))

    mx.fast.scaled_dot_product_attention = attention


class SeamCache:
    """The part of the libraries' cache protocol that is the same for all of our caches.

    None of them may have an attribute named `bits`, which both libraries take to mean MLX's affine format.
    """

    def __init__(self) -> None:
        install()

    def make_mask(self, *_: Any, **__: Any) -> str:
        return OWN_MASK
