"""Whole jobs in the 1B shape, through the command, against mlx-lm's BatchGenerator."""

from collections.abc import Iterator

from benchmarks.result import Result
from benchmarks.shapes import random_model
from benchmarks.workloads import command_seconds, mlx_lm_cost, workload

THREE_BITS = ("cache=turboquant", "cache.bits=3")
SHORT = workload(512, (64, 512), (32, 256))
PREFIX = workload(256, (16, 128), (32, 128), prefixes=4, prefix=2048)


def run() -> Iterator[Result]:
    model = random_model("1B")
    mlx_lm_cost(workload(32, (64, 512), (8, 16)), model)
    # mlx-lm's settings are the best of those in docs/benchmarks.md.
    for name, work, batch, prefill in (("Short job", SHORT, 512, 64), ("Prefix job", PREFIX, 256, 16)):
        peer, _ = mlx_lm_cost(work, model, completion_batch_size=batch, prefill_batch_size=prefill)
        yield Result(name, "s", command_seconds(work, model, *THREE_BITS), peer, "mlx-lm")
