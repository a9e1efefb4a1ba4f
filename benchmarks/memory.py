"""What the small cache buys in the 8B shape: a long prompt's peak, and rows at once under a ceiling."""

from collections.abc import Iterator

import mlx.core as mx

from benchmarks.result import Result
from benchmarks.shapes import FULL, THREE_BITS, random_model, release
from benchmarks.workloads import engine_cost, mlx_lm_cost, workload

CEILING_GB = 24


def long_prompt() -> Iterator[Result]:
    model, work = random_model("8B"), workload(1, (32768, 32768), (1, 1))
    release()
    weights = mx.get_active_memory()
    # Whoever went first would pay for planning cuDNN's shapes.
    engine_cost(work, model.engine(FULL))
    (ours, ours_peak), (full, _) = (engine_cost(work, model.engine(cache)) for cache in (THREE_BITS, FULL))
    peak = mlx_lm_cost(work, model)[1]
    yield Result(
        "Peak above the weights, 8B, a 32,768-token prompt",
        "GB",
        (ours_peak - weights) / 1e9,
        (peak - weights) / 1e9,
        "mlx-lm",
    )
    yield Result("Time to first token, 8B, a 32,768-token prompt", "s", ours, full, "our cache=full")


def ceiling() -> Iterator[Result]:
    model, work = random_model("8B"), workload(128, (2048, 2048), (1024, 1024))
    (ours, ours_peak), (full, full_peak) = (
        engine_cost(work, model.engine(cache, memory_gb=CEILING_GB)) for cache in (THREE_BITS, FULL)
    )
    what = f"8B, 128 rows of 2,048 in and 1,024 out, memory_gb={CEILING_GB}"
    yield Result(what, "s", ours, full, "our cache=full")
    yield Result(f"{what}, peak", "GB", ours_peak / 1e9, full_peak / 1e9, "our cache=full")
