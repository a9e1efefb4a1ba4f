"""Offline batch inference on MLX."""

import gc
from collections.abc import Sequence
from typing import Any

from pipeline import runtime
from pipeline.errors import JobError

__all__ = ["JobError", "run"]

runtime.prepare()


def run(overrides: Sequence[str] = (), *, config_dir: str | None = None) -> dict[str, Any]:
    """Run one job, with options as on the command line, and return what its summary.json holds.

    Raises JobError if the job cannot start or go on. Rows that fail are counted in `["rows"]["failed"]`.
    """
    from pipeline.compose import compose_config
    from pipeline.job import Job
    from pipeline.runner import run_job

    if isinstance(overrides, str):
        raise TypeError('overrides must be a list, such as ["input=prompts.jsonl", "cache=turboquant"]')
    summary = run_job(Job(compose_config(overrides, config_dir)))
    gc.collect()  # The weights and the pool lie in reference cycles, and the caller's next job needs their memory.
    return summary
