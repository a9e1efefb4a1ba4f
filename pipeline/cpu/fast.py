"""Kernels for the `mx.fast` functions, which MLX builds from many scalar passes on a CPU.

Models look these up on `mx.fast` at each call, so that is where they are replaced. A replacement acts only
while a tuned module runs, and hands any case that it does not cover to MLX.
"""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.cpu.arrays import computed, concrete, view
from pipeline.cpu.attention import attend
from pipeline.cpu.kernel import Floats1, Floats2, Floats3, Floats4, Kernel
from pipeline.cpu.simd import LANES, at, keep, load_some, splat, store_some, total

inside_tuned_module = ContextVar("inside_tuned_module", default=False)
_TASK_ROWS = 32


def rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array | None:
    return _norm(x, weight, None, eps, centre=False)


def layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array | None:
    return _norm(x, weight, bias, eps, centre=True)


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array | None:
    if a.ndim != 4 or dims % 2 or dims > a.shape[3] or not concrete(a, offset, freqs):
        return None
    offsets = np.asarray(offset, np.float32)
    if offsets.size not in (1, len(a)) or (freqs is not None and freqs.shape != (dims // 2,)):
        return None
    given = None if freqs is None else np.asarray(freqs.astype(mx.float32)).tobytes()
    batch, _, length, _ = a.shape
    turns = _turns(offsets.tobytes(), length, dims, base, scale, given)
    out = np.empty(a.shape, np.float32)
    _rotate(-(-batch * length // _TASK_ROWS), view(a), *turns, int(traditional), out)
    return computed(out)


def scaled_dot_product_attention(
    q: mx.array, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: mx.array | None = None
) -> mx.array | None:
    # A few queries would leave most vector lanes empty. `k` may be a cache's handle.
    if isinstance(mask, mx.array) or not isinstance(k, mx.array) or q.ndim != 4 or q.shape[2] < LANES:
        return None
    fits = k.shape[:3] == v.shape[:3] and k.shape[::3] == q.shape[::3] and q.shape[1] % k.shape[1] == 0
    if not fits or (mask and q.shape[2] > k.shape[2]) or not concrete(q, k, v, sinks):
        return None
    scores = None if sinks is None else view(sinks)
    out = attend(view(q), None, (view(k), view(v)), scale, causal=mask == "causal", sinks=scores)
    return computed(out).transpose(0, 2, 1, 3)


REPLACEMENTS: tuple[Callable[..., mx.array | None], ...] = (
    rms_norm,
    layer_norm,
    rope,
    scaled_dot_product_attention,
)


@functools.cache
def install() -> None:
    for replacement in REPLACEMENTS:
        setattr(mx.fast, replacement.__name__, _scoped(replacement, getattr(mx.fast, replacement.__name__)))


def _scoped(replacement: Callable[..., mx.array | None], original: Callable[..., mx.array]) -> Any:
    known = set(replacement.__annotations__)

    @functools.wraps(original)
    def dispatch(*arguments: Any, **options: Any) -> mx.array:
        covered = inside_tuned_module.get() and options.keys() <= known
        out = replacement(*arguments, **options) if covered else None
        return original(*arguments, **options) if out is None else out

    return dispatch


def _norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, centre: bool) -> mx.array | None:
    dim = x.shape[-1]
    if any(p is not None and p.shape != (dim,) for p in (weight, bias)) or not concrete(x, weight, bias):
        return None
    rows = view(x).reshape(-1, dim)
    out = np.empty(rows.shape, np.float32)
    gain = _filled(dim, 1) if weight is None else view(weight)
    shift = _filled(dim, 0) if bias is None else view(bias)
    _normalise(-(-len(rows) // _TASK_ROWS), rows, gain, shift, eps, int(centre), out)
    return computed(out.reshape(x.shape))


@functools.cache
def _filled(size: int, value: float) -> np.ndarray:
    return np.full(size, value, np.float32)


@functools.lru_cache(maxsize=2)
def _turns(
    offsets: bytes, length: int, dims: int, base: float | None, scale: float, freqs: bytes | None
) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines, each (B or 1, length, dims / 2). Every layer of a step asks for the same ones."""
    if base is not None:
        # Far positions magnify the last bit of a rate, so it is rounded as MLX rounds it.
        step = np.float32(math.log(base)) / np.float32(dims // 2)
        rates = np.array(mx.exp(mx.arange(0, -dims // 2, -1, dtype=mx.float32) * float(step)))
    else:
        rates = 1 / np.frombuffer(freqs or b"", np.float32)
    positions = np.frombuffer(offsets, np.float32)[:, None] + np.arange(length, dtype=np.float32)
    angles = (positions * np.float32(scale))[..., None] * rates
    return np.cos(angles), np.sin(angles)


@Kernel
def _normalise(task: int, x: Floats2, gain: Floats1, shift: Floats1, eps: float, centre: int, out: Floats2) -> None:
    dim = x.shape[1]
    for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, x.shape[0])):
        source, sums, squares = at(x, (row,)), splat(0), splat(0)
        for axis in range(0, dim * centre, LANES):
            sums += load_some(source + axis, dim - axis)
        mean = total(sums) / dim
        for axis in range(0, dim, LANES):
            spread = keep(load_some(source + axis, dim - axis) - mean, dim - axis, 0)
            squares += spread * spread
        factor = 1 / math.sqrt(total(squares) / dim + eps)
        for axis in range(0, dim, LANES):
            left = dim - axis
            y = (load_some(source + axis, left) - mean) * factor * load_some(at(gain, (axis,)), left)
            store_some(at(out, (row, axis)), y + load_some(at(shift, (axis,)), left), left)


@Kernel
def _rotate(task: int, x: Floats4, cosines: Floats3, sines: Floats3, adjacent: int, out: Floats4) -> None:
    batch, heads, length, dim = x.shape
    half = cosines.shape[2]
    for index in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, batch * length)):
        row, token = index // length, index % length
        cos, sin = at(cosines, (row % cosines.shape[0], token)), at(sines, (row % sines.shape[0], token))
        for head in range(heads):
            source, target = at(x, (row, head, token)), at(out, (row, head, token))
            if adjacent:
                for pair in range(half):
                    a, b = source[2 * pair], source[2 * pair + 1]
                    target[2 * pair] = a * cos[pair] - b * sin[pair]
                    target[2 * pair + 1] = a * sin[pair] + b * cos[pair]
            else:
                for pair in range(0, half, LANES):
                    left = half - pair
                    low, high = load_some(source + pair, left), load_some(source + (half + pair), left)
                    c, s = load_some(cos + pair, left), load_some(sin + pair, left)
                    store_some(target + pair, low * c - high * s, left)
                    store_some(target + (half + pair), low * s + high * c, left)
            for axis in range(2 * half, dim):
                target[axis] = source[axis]
