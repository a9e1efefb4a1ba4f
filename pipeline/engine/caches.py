"""The caches that a model's attention layers are given for one pass over a ragged batch."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from pipeline.engine.prefixes import Segment
from pipeline.engine.recurrent import State, state_of
from pipeline.kv.backends.contract import KV, Backend, Scoring
from pipeline.kv.chunk import Past, chunk_handle, store_chunk
from pipeline.kv.layout import window_pages
from pipeline.kv.seam import Handle, SeamCache
from pipeline.kv.store import SLOT, TABLE, Store


def lanes_under(window: int | None, lanes: mx.array) -> mx.array:
    """The lanes as a layer with this window takes them. A window's few pages belong to the slot."""
    if window is None:
        return lanes
    count = window_pages(window)
    return mx.concatenate([lanes[:, :TABLE], lanes[:, SLOT, None] * count + mx.arange(count)], axis=1)


class AllStored(Exception):
    """Ends a prefill pass. All that follows the last keys and values leads only to logits, which nobody reads."""


@dataclass
class Start:
    """What a stem keeps for its children."""

    pasts: list[Past]
    """One for each attention layer."""
    state: State


@dataclass
class Pass:
    """What the layers of one prefill pass share."""

    stems: list[Segment]
    lanes: dict[int | None, mx.array]
    """By window."""
    rows: mx.array | None
    recurrent: list[Any]
    last: Store
    in_flight: list[mx.array] = field(default_factory=list)

    def schedule(self, arrays: list[mx.array]) -> None:
        """Start a layer, and wait for the one before. Work that is queued holds its memory, so two is the most.

        So does a recurrent layer's state until it is evaluated.
        """
        arrays = [*arrays, *state_of(self.recurrent)]
        mx.async_eval(arrays)
        mx.eval(self.in_flight)
        self.in_flight = arrays


class PrefillCache(SeamCache):
    def __init__(self, backend: Backend, store: Store, past: Past, run: Pass) -> None:
        super().__init__(store.format.window)
        self.offset = past.length
        self._backend, self._store, self._past, self._run = backend, store, past, run

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        own, run, lanes = KV(keys, values), self._run, self._run.lanes[self._window]
        # Under a window a stem has no pages to write to.
        writes = not (self._window and run.stems)
        arrays = store_chunk(self._backend, self._store, self._past, own, lanes, run.rows) if writes else []
        for row, stem in enumerate(run.stems):
            past = self._past.extended(KV(*(x[row : row + 1, :, : stem.tokens] for x in own)))
            stem.past.pasts.append(past.for_children(self._window, stem.next_chunk))
            arrays = [*arrays, *stem.past.pasts[-1].exact]
        run.schedule(arrays)
        if self._store is run.last and not run.recurrent:
            raise AllStored
        handle = chunk_handle(self._backend, self._store, self._past, own, lanes)
        return handle, handle


class DecodeCache(SeamCache):
    _offset = 0
    """mlx-vlm asks a batch for this, or else waits for the device to learn the largest offset."""

    def __init__(self, backend: Backend, store: Store, lanes: mx.array, positions: mx.array) -> None:
        super().__init__(store.format.window)
        self.offset = positions
        self._backend, self._store, self._lanes = backend, store, lanes

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        handle = Handle(partial(self._attend, KV(keys, values)))
        return handle, handle

    def _attend(self, own: KV, queries: mx.array, scoring: Scoring) -> mx.array:
        return self._backend.decode(self._store, queries, own, self._lanes, scoring)
