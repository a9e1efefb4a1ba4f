"""Whole jobs in the 1B shape, through the command, against mlx-lm's BatchGenerator."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.result import Result
from benchmarks.sampling import SCHEMA
from benchmarks.shapes import THREE_BITS, random_model
from benchmarks.workloads import Workload, command_seconds, engine_cost, mlx_lm_cost, workload

SHORT = workload(512, (64, 512), (32, 256))
PREFIX = workload(256, (16, 128), (32, 128), prefixes=4, prefix=2048)
_OPTIONS = ("cache=turboquant", "cache.bits=3")
_WARM_UP = workload(8, (64, 128), (4, 8))


def against_mlx_lm(name: str, work: Workload, batch: int, prefill_batch: int) -> Result:
    """The two settings are mlx-lm's, the best of those that docs/benchmarks.md lists."""
    model = random_model("1B")
    peer, _ = mlx_lm_cost(work, model, completion_batch_size=batch, prefill_batch_size=prefill_batch)
    return Result(name, "s", command_seconds(work, model, *_OPTIONS), peer, "mlx-lm")


def warm_up() -> None:
    """Both sides compile kernels once on a new machine, and keep them on disk."""
    against_mlx_lm("", _WARM_UP, 32, 8)


def main_jobs() -> Iterator[Result]:
    warm_up()
    yield against_mlx_lm("Short job", SHORT, 512, 512)
    yield against_mlx_lm("Prefix job", PREFIX, 256, 128)


def other_jobs() -> Iterator[Result]:
    yield against_mlx_lm("One row, 200 in and 500 out", workload(1, (200, 200), (500, 500)), 1, 1)
    yield against_mlx_lm("10,000 tiny rows", workload(10_000, (8, 24), (4, 12)), 1024, 512)


def sampling() -> Iterator[Result]:
    engine, work = random_model("1B").engine(THREE_BITS), workload(64, (64, 64), (256, 256))
    # Random weights seldom close a string. With maxLength every row keeps moving through the grammar.
    text = {"type": "string", "maxLength": 60}
    item = SCHEMA | {"properties": SCHEMA["properties"] | {"name": text, "text": text}}
    kinds = {
        "A schema with maxLength": {"schema": {"type": "array", "items": item, "minItems": 100}},
        "A schema of free strings": {"schema": {"type": "array", "items": SCHEMA, "minItems": 100}},
        "Top-p with logprobs": {"temperature": 0.8, "top_p": 0.9, "logprobs": 5},
    }

    def seconds(options: dict[str, object]) -> float:
        """The first run also pays for what a job sets up once."""
        return min(engine_cost(replace(work, sampling=options), engine)[0] for _ in range(3))

    greedy = seconds({})
    for name, options in kinds.items():
        yield Result(f"{name}, 64 rows of 256 out", "s", seconds(options), greedy, "our greedy")
