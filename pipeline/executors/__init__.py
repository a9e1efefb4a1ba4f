"""Where a job's stages run: in this process, or on Ray workers."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pipeline.errors import JobError

if TYPE_CHECKING:
    from pipeline.job import Job
    from pipeline.records import Row
    from pipeline.stages.graph import Graph


def local_stages(job: Job) -> Graph:
    """What this process runs. With Ray, one stage stands for all of those between load and write."""
    if job.config.executor.name == "local":
        return job.stages
    if find_spec("ray") is None:
        raise JobError("executor=ray needs Ray; run pip install 'mlx-batch-pipeline[ray]'")
    return {"load": job.stages["load"], "ray": _OnRay(), "write": job.stages["write"]}


class _OnRay:
    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        from pipeline.executors.driver import spread

        return spread(rows, job)
