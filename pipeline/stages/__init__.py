"""The stages that rows flow through: load, preprocess, prefill, decode, write."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pipeline.job import Job
    from pipeline.records import Row


class Stage(Protocol):
    """Hydra builds a stage from its `_target_` and the options beside it."""

    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        """Yield each row once, in any order. Pull `rows` on this thread: MLX streams are per thread."""
