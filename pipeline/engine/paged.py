"""Runs a model on a ragged batch, over one pool of pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx
import numpy as np

from pipeline.engine.ledger import SCRATCH_SLOT, Size
from pipeline.engine.prefixes import Segment
from pipeline.engine.scheduler import PrefillBatch
from pipeline.kv.backends.contract import KV, Backend, Scoring
from pipeline.kv.chunk import Past, attend_chunk, store_chunk
from pipeline.kv.format import Format
from pipeline.kv.layout import CHUNK, coded_pages
from pipeline.kv.seam import Handle, SeamCache
from pipeline.kv.store import LENGTH, TABLE, Store, make_lanes
from pipeline.models.model import Model


class PagedRunner:
    def __init__(self, model: Model, formats: list[Format], backends: dict[Format, Backend]) -> None:
        self.attention = "+".join(sorted({backend.name for backend in backends.values()}))
        self._model, self._formats, self.backends = model, formats, backends
        self._compiles = all(backend.traceable for backend in backends.values())
        self.stores: list[Store] = []
        self._size = Size(-1, -1)
        self._step: Callable[[mx.array, mx.array], mx.array] = self._forward
        self.resize(Size())

    def warm_up(self) -> None:
        """Prefill and decode a few tokens in the scratch slot. This compiles the kernels, and tries a batch's offsets."""
        run = _Pass([], mx.array(make_lanes([SCRATCH_SLOT], [2], [[]])), None)
        self._model.prefill(np.zeros((1, 2), np.int32), self._prefill_caches(None, run), [])
        mx.eval(self.step(mx.zeros(2, mx.int32), make_lanes([SCRATCH_SLOT] * 2, [2, 2], [[], []])))

    def resize(self, size: Size) -> None:
        if size == self._size:
            return
        # A compiled step holds the stores' arrays, and would keep the old ones alive.
        self._step = self._forward
        if size.slots < self._size.slots or size.pages < self._size.pages or not self.stores:
            self.stores = [Store(form) for form in self._formats]
        for store in self.stores:
            store.grow(size.pages, size.slots + 1)
            mx.clear_cache()
        if self._compiles:
            self._step = mx.compile(partial(self._forward))
        self._size = size

    def prefill(self, batch: PrefillBatch) -> None:
        parent, segments = batch.parent, batch.segments
        if not any(segment.tokens for segment in segments):
            return
        tokens = np.zeros((len(segments), max(segment.tokens for segment in segments)), np.int32)
        for row, segment in zip(tokens, segments, strict=True):
            row[: segment.tokens] = segment.task.prompt.tokens[segment.start : segment.end]
        # The logits are never evaluated, so MLX skips all that follows the last layer's keys and values.
        self._model.prefill(tokens, self._prefill_caches(parent.past, _Pass.of(segments)), segments)

    def lanes_for(self, count: int) -> int:
        """A compiled step is traced for each width, so widths are few: at most an eighth is padding past 256."""
        if not self._compiles:
            return count
        whole = _power_of_two(count)
        unit = max(min(whole, 32), whole // 8)
        return -(-count // unit) * unit

    def step(self, tokens: mx.array, lanes: np.ndarray) -> mx.array:
        columns = TABLE + max(_power_of_two(lanes.shape[1] - TABLE), 16) if self._compiles else lanes.shape[1]
        padded = np.zeros((len(tokens), columns), np.int32)
        padded[: len(lanes), : lanes.shape[1]] = lanes
        logits = self._step(tokens, mx.array(padded))
        mx.async_eval(logits)
        return logits

    def _prefill_caches(self, pasts: list[Past] | None, run: "_Pass") -> list["_PrefillCache"]:
        layers = zip(self.stores, pasts or [Past()] * len(self.stores), strict=True)
        return [_PrefillCache(self.backends[store.format], store, past, run) for store, past in layers]

    def _forward(self, tokens: mx.array, lanes: mx.array) -> mx.array:
        offsets = mx.contiguous(lanes[:, LENGTH])
        caches = [_DecodeCache(self.backends[store.format], store, lanes, offsets) for store in self.stores]
        return self._model.step(tokens, caches)


def _power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


@dataclass
class _Pass:
    """What the layers of one prefill pass share."""

    stems: list[Segment]
    lanes: mx.array
    rows: mx.array | None
    in_flight: list[mx.array] = field(default_factory=list)

    @classmethod
    def of(cls, segments: list[Segment]) -> "_Pass":
        writers = [
            (row, slot, segment.end, segment.pages)
            for row, segment in enumerate(segments)
            for slot in [sequence.slot for sequence in segment.sequences] or [SCRATCH_SLOT]
        ]
        rows, slots, lengths, tables = zip(*writers, strict=True)
        stems = [segment for segment in segments if segment.children]
        for stem in stems:
            stem.past = []
        lanes = mx.array(make_lanes(slots, lengths, tables))
        return cls(stems, lanes, mx.array(rows) if len(rows) > len(segments) else None)

    def schedule(self, arrays: list[mx.array]) -> None:
        """Start a layer, and wait for the one before. Work that is queued holds its memory, so two is the most."""
        mx.async_eval(arrays)
        mx.eval(self.in_flight)
        self.in_flight = arrays


class _PrefillCache(SeamCache):
    def __init__(self, backend: Backend, store: Store, past: Past, run: _Pass) -> None:
        super().__init__()
        self.offset = past.length
        self._backend, self._store, self._past, self._run = backend, store, past, run

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        own, run = KV(keys, values), self._run
        arrays = store_chunk(self._backend, self._store, self._past, own, run.lanes, run.rows)
        for row, stem in enumerate(run.stems):
            past = self._past.extended(KV(*(x[row : row + 1, :, : stem.tokens] for x in own)))
            # A child sees the tokens of its own chunk exactly, just as it would with no prefix shared.
            stem.past.append(past.with_pages(coded_pages(stem.end // CHUNK * CHUNK)))
            arrays = [*arrays, *stem.past[-1].exact]
        run.schedule(arrays)
        handle = Handle(partial(attend_chunk, self._backend, self._store, self._past, own, run.lanes))
        return handle, handle


class _DecodeCache(SeamCache):
    def __init__(self, backend: Backend, store: Store, lanes: mx.array, offsets: mx.array) -> None:
        super().__init__()
        self.offset = offsets
        self._backend, self._store, self._lanes = backend, store, lanes

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        handle = Handle(partial(self._attend, KV(keys, values)))
        return handle, handle

    def _attend(self, own: KV, queries: mx.array, scoring: Scoring) -> mx.array:
        return self._backend.decode(self._store, queries, own, self._lanes, scoring)
