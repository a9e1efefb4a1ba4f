"""Finding out, by a trial call, which of a model's layers can take our cache and in what shape."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from pipeline.kv.backends.contract import KV, Scoring
from pipeline.kv.format import Format
from pipeline.kv.seam import OWN_MASK, Handle, SeamCache
from pipeline.kv.widths import Widths

_KINDS = {"RotatingKVCache": "sliding-window", "ArraysCache": "recurrent"}


def language_model(model: Any) -> Any:
    return getattr(model, "language_model", model) if _is_vision(model) else model


def own_cache(model: Any) -> list[Any]:
    """The cache that the model's library would give it."""
    if _is_vision(model):
        from mlx_vlm.models.cache import make_prompt_cache as make_vision_cache

        return make_vision_cache(language_model(model))
    from mlx_lm.models.cache import make_prompt_cache

    return make_prompt_cache(model)


def _is_vision(model: Any) -> bool:
    return type(model).__module__.startswith("mlx_vlm.")


@dataclass(frozen=True)
class Survey:
    layers: list[Format | str]
    """For each cache of the model, its format, or the kind of layer that keeps the library's own."""

    @property
    def formats(self) -> list[Format]:
        return [layer for layer in self.layers if isinstance(layer, Format)]

    @property
    def left_alone(self) -> str | None:
        """Such as "18 of 24 layers (recurrent)"."""
        kinds = [layer for layer in self.layers if isinstance(layer, str)]
        return f"{len(kinds)} of {len(self.layers)} layers ({', '.join(sorted(set(kinds)))})" if kinds else None


def survey(model: Any, widths: Widths) -> Survey:
    caches = own_cache(model)
    kinds = [type(cache).__name__ for cache in caches]
    trials = [_Trial(widths) if kind == "KVCache" else cache for kind, cache in zip(kinds, caches, strict=True)]
    # Some models keep positions on themselves between calls, so the trial runs on a shallow copy.
    passed = succeeds(lambda: copy.copy(language_model(model))(mx.zeros((1, 2), mx.int32), cache=trials))
    layers: list[Format | str] = []
    for kind, trial in zip(kinds, trials, strict=True):
        if not isinstance(trial, _Trial):
            layers.append(_KINDS.get(kind, kind))
        else:
            layers.append(trial.format if passed and trial.format else "attention of the model's own")
    return Survey(layers)


def succeeds(call: Callable[[], object]) -> bool:
    """A model that treats a Handle as an array, or a batch's offsets as a number, fails in one of these ways."""
    try:
        call()
    except (TypeError, AttributeError, ValueError, IndexError):
        return False
    return True


class _Trial(SeamCache):
    """Notes what a layer stores, if it then attends through the seam."""

    offset = 0

    def __init__(self, widths: Widths) -> None:
        super().__init__()
        self._widths = widths
        self.format: Format | None = None

    def make_mask(self, *_: Any, window_size: int | None = None, **__: Any) -> str:
        if window_size is not None:
            raise ValueError("the layer masks a window out of a whole cache")
        return OWN_MASK

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        if keys.ndim != 4 or keys.shape != values.shape or keys.shape[3] % 8:
            raise ValueError("keys and values are not heads of one size")
        handle = Handle(partial(self._attend, KV(keys, values)))
        return handle, handle

    def _attend(self, own: KV, queries: mx.array, _: Scoring) -> mx.array:
        self.format = Format(self._widths, own.keys.shape[1], own.keys.shape[3], own.keys.dtype)
        return queries
