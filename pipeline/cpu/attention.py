"""Attention over exact keys, a block at a time, without ever holding all the scores.

Everything is kept transposed, with a query in each vector lane. So keys and values are read where they lie,
at any head size, and the softmax needs no sums across lanes.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.cpu.kernel import Floats1, Floats4, Kernel
from pipeline.cpu.product import PANEL, multiply
from pipeline.cpu.simd import LANES, Pointer, at, exp, load, routine, scratch, store, zeros

HIDDEN = -1e30
"""The score of a key that may not be seen."""
_KEYS = 60
FOREVER = 1 << 30
"""More tokens than any sequence holds."""

Run = Sequence[np.ndarray]
"""Keys and values, each (B or 1, H, tokens, D)."""


def attend(
    queries: np.ndarray,
    context: Run | None,
    own: Run,
    scale: float,
    *,
    causal: bool,
    window: int | None = None,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """(B, query heads, L, D) attend to `context`, then `own`, whose last L tokens are the queries' if causal.

    Returns (B, L, query heads, D), the order in which models go on to use it.
    """
    batch, query_heads, length, _ = queries.shape
    heads = own[0].shape[1]
    context = context or (own[0][:, :, :0], own[1][:, :, :0])
    out = np.empty((batch, length, query_heads, own[1].shape[3]), np.float32)
    tasks = batch * heads * -(-length * (query_heads // heads) // PANEL)
    back, ahead = (window or FOREVER) - 1, 0 if causal else FOREVER
    _attend(tasks, queries, *context, *own, sink_scores(sinks, query_heads), scale, back, ahead, out)
    return out


def sink_scores(sinks: np.ndarray | None, query_heads: int) -> np.ndarray:
    """No sink is one so low that the first real score wipes it out, yet above a hidden key."""
    return np.full(query_heads, HIDDEN / 2, np.float32) if sinks is None else sinks


@routine
def _weigh(scores: Pointer, count: int, top: Pointer, mass: Pointer, sums: Pointer, dim: int) -> None:
    """Turn (count, PANEL) scores into weights, and rescale what was gathered before to their new maximum."""
    for lane in range(0, PANEL, LANES):
        highest = load(top + lane)
        for key in range(count):
            highest = max(highest, load(scores + (key * PANEL + lane)))
        fade = exp(load(top + lane) - highest)
        weights = load(mass + lane) * fade
        for key in range(count):
            weight = exp(load(scores + (key * PANEL + lane)) - highest)
            store(scores + (key * PANEL + lane), weight)
            weights += weight
        store(top + lane, highest)
        store(mass + lane, weights)
        for axis in range(dim):
            store(sums + (axis * PANEL + lane), load(sums + (axis * PANEL + lane)) * fade)


@Kernel
def _attend(
    task: int,
    queries: Floats4,
    context_keys: Floats4,
    context_values: Floats4,
    own_keys: Floats4,
    own_values: Floats4,
    sinks: Floats1,
    scale: float,
    back: int,
    ahead: int,
    out: Floats4,
) -> None:
    """A task is PANEL queries of one key head, by token and then by query head. A query at position p sees
    the keys from p - back to p + ahead."""
    _, query_heads, length, dim = queries.shape
    heads, value_dim, earlier = own_keys.shape[1], out.shape[3], context_keys.shape[2]
    group, tokens = query_heads // heads, earlier + own_keys.shape[2]
    blocks = (length * group + PANEL - 1) // PANEL
    row, head = task // blocks // heads, task // blocks % heads
    # The last queries see the most keys, so they go first.
    first = (blocks - 1 - task % blocks) * PANEL
    count = min(PANEL, length * group - first)

    columns, sums, scores = scratch(dim * PANEL), zeros(value_dim * PANEL), scratch(_KEYS * PANEL)
    top, mass = scratch(PANEL), scratch(PANEL)
    for column in range(PANEL):
        query = first + min(column, count - 1)
        source = at(queries, (row, head * group + query % group, query // group))
        for axis in range(dim):
            columns[axis * PANEL + column] = source[axis] * scale
        top[column], mass[column] = at(sinks, (head * group + query % group,))[0], 1

    offset = tokens - length
    start = max(0, offset + first // group - back)
    end = min(tokens, offset + (first + count - 1) // group + ahead + 1)
    while start < end:
        if start < earlier:
            keys, values, index, size = context_keys, context_values, start, min(earlier, end) - start
        else:
            keys, values, index, size = own_keys, own_values, start - earlier, end - start
        size, place = min(size, _KEYS), (row % keys.shape[0], head, index)
        multiply(scores, PANEL, at(keys, place), keys.strides[2] // 4, 1, columns, PANEL, size, dim, False)
        for key in range(size):
            token = start + key - offset
            for column in range(min(PANEL, (token - ahead) * group - first)):
                scores[key * PANEL + column] = HIDDEN
            for column in range(max(0, (token + back + 1) * group - first), PANEL):
                scores[key * PANEL + column] = HIDDEN
        _weigh(scores, size, top, mass, sums, value_dim)
        multiply(sums, PANEL, at(values, place), 1, values.strides[2] // 4, scores, PANEL, value_dim, size, True)
        start += size

    for column in range(count):
        target = at(out, (row, (first + column) // group, head * group + (first + column) % group))
        share = 1 / mass[column]
        for axis in range(value_dim):
            target[axis] = sums[axis * PANEL + column] * share
