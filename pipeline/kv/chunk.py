"""One layer's work on a chunk of prompt: store it at once, and attend to it exactly."""

from dataclasses import dataclass

import mlx.core as mx

from pipeline.kv.backends.contract import KV, Backend, Scoring
from pipeline.kv.backends.reference import join
from pipeline.kv.layout import ANCHORS, coded_pages, page_start
from pipeline.kv.store import Store


@dataclass(frozen=True, slots=True)
class Past:
    """What comes before a chunk, as the chunk sees it: `pages` coded pages, and every other token exactly."""

    length: int = 0
    pages: int = 0
    exact: KV | None = None
    """The anchors, then the tokens after those pages. Its batch is the chunk's, or 1 if all rows share it."""

    def with_pages(self, pages: int) -> "Past":
        """The same past with more of it coded. The exact tokens are a copy, which keeps nothing else alive."""
        if self.exact is None:
            return self
        rest = page_start(pages - self.pages)
        kept = (mx.concatenate([x[:, :, :ANCHORS], x[:, :, rest:]], axis=2) for x in self.exact)
        return Past(self.length, pages, KV(*kept))

    def extended(self, own: KV) -> "Past":
        exact = own if self.exact is None else join(self.exact, own)
        return Past(self.length + own.keys.shape[2], self.pages, exact)


def store_chunk(
    backend: Backend, store: Store, past: Past, own: KV, lanes: mx.array, rows: mx.array | None = None
) -> list[mx.array]:
    """Returns the arrays to schedule. `rows` names each lane's row of `own`, where several lanes copy one row."""
    base = coded_pages(past.length)
    fresh = (past if base == past.pages else past.with_pages(base)).extended(own).exact
    assert fresh is not None
    if rows is not None:
        fresh = KV(*(x[rows] for x in fresh))
    return backend.write(store, fresh, lanes, base)


def attend_chunk(
    backend: Backend, store: Store, past: Past, own: KV, lanes: mx.array, queries: mx.array, scoring: Scoring
) -> mx.array:
    context = []
    if past.exact is not None:
        if past.pages:
            context.append(backend.expand(store, lanes[: len(past.exact.keys)], past.pages))
        context.append(past.exact)
    return backend.causal(queries, context, own, scoring, store.format.window)
