"""Whole jobs in the 1B shape, through the command, against mlx-lm's BatchGenerator."""

from collections.abc import Iterator
from functools import cache

import mlx.core as mx

from benchmarks.result import Result
from benchmarks.shapes import random_model
from benchmarks.workloads import Workload, command_seconds, mlx_lm_cost, workload
from pipeline.engine.device import current_device

SHORT = workload(512, (64, 512), (32, 256))
PREFIX = workload(256, (16, 128), (32, 128), prefixes=4, prefix=2048)
_OPTIONS = ("cache=turboquant", "cache.bits=3")
_WARM_UP = workload(8, (64, 128), (4, 8))
_MLX_LM_DEFAULTS = (32, 8)
_TOKEN_BYTES = 16 * 2 * 8 * 64 * 2
"""Of mlx-lm's cache in the 1B shape: layers, keys and values, heads, head size, bf16."""
_RESERVED_BYTES = 5e9
"""The weights, and the work space of a prefill of `_PREFILL_TOKENS`."""
_PREFILL_TOKENS = 8 * 2048


def mac_batches(work: Workload, memory_bytes: int) -> list[tuple[int, int]]:
    """mlx-lm's completion and prefill batches to try on a Mac: its defaults, and the largest that fit."""
    longest = max(len(prompt) + limit for prompt, limit in zip(work.prompts, work.max_tokens, strict=True))
    # Its cache grows 256 tokens at a time, and is copied whenever rows join or leave.
    row_bytes = 2 * -(-longest // 256) * 256 * _TOKEN_BYTES
    most = min(len(work.prompts), int((memory_bytes - _RESERVED_BYTES) // row_bytes))
    largest = (most, max(1, _PREFILL_TOKENS // max(map(len, work.prompts))))
    return sorted({(min(batch, most), min(prefill, most)) for batch, prefill in (_MLX_LM_DEFAULTS, largest)})


def against_mlx_lm(name: str, work: Workload, *cuda_batches: int) -> Result:
    """`cuda_batches` are mlx-lm's completion and prefill batches there, the best that docs/benchmarks.md lists."""
    model = random_model("1B")
    tried = mac_batches(work, current_device().memory_bytes) if mx.metal.is_available() else [cuda_batches]
    peer = min(
        mlx_lm_cost(work, model, completion_batch_size=batch, prefill_batch_size=prefill)[0] for batch, prefill in tried
    )
    return Result(name, "s", command_seconds(work, model, *_OPTIONS), peer, "mlx-lm")


@cache
def warm_up() -> None:
    """Both sides compile kernels once on a new machine, and keep them on disk."""
    against_mlx_lm("", _WARM_UP, 32, 8)


def main_jobs() -> Iterator[Result]:
    warm_up()
    yield against_mlx_lm("Short job", SHORT, 512, 512)
    yield against_mlx_lm("Prefix job", PREFIX, 256, 128)


def other_jobs() -> Iterator[Result]:
    warm_up()
    yield against_mlx_lm("One row, 200 in and 500 out", workload(1, (200, 200), (500, 500)), 1, 1)
    yield against_mlx_lm("10,000 tiny rows", workload(10_000, (8, 24), (4, 12)), 1024, 512)
