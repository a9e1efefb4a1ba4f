"""One job from start to end: build its stages, pull every row through them, and finish its folder."""

import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import chain
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from pipeline.check import check_rows
from pipeline.errors import JobError
from pipeline.folder.run_folder import open_folder, output_path
from pipeline.folder.settings import FORMAT_VERSION
from pipeline.job import Job
from pipeline.progress import show_progress
from pipeline.records import Row
from pipeline.report import closing_summary, resume_hint
from pipeline.stages import Stage


def run_job(job: Job) -> dict[str, Any]:
    """Returns what summary.json holds. Raises JobError. What is quickest to find wrong is tried first."""
    started = time.perf_counter()
    total = job.input.count
    stages = _build_stages(job)
    model = {"path": job.config.model.path, "revision": job.checkpoint.revision}
    header = {"format_version": FORMAT_VERSION, "model": model, "cache": job.widths._asdict()}
    if job.config.check:
        with show_progress(job.stats, total), _flow(stages, job) as rows:
            return header | check_rows(rows, job)

    with open_folder(output_path(job.config.output), job, started) as folder:
        job.folder = folder
        try:
            with show_progress(job.stats, total), _flow(stages, job) as rows:
                deque(rows, maxlen=0)
            folder.put_in_order()
        except BaseException:
            if job.stats.rows.ok:
                print(resume_hint(job, folder), file=sys.stderr)
            raise
        finally:
            job.folder = None
        summary = header | {"output": str(folder.path)} | asdict(job.stats) | folder.figures.save()
        folder.write_summary(summary)
    print(closing_summary(job.stats, folder), file=sys.stderr)
    return summary


def _build_stages(job: Job) -> list[Stage]:
    graph = job.config.stages
    for name in ("load", "write", *["preprocess"] * job.config.check):
        if name not in graph:
            raise JobError(f"stages needs a stage named {name}")
    # Hydra appends a stage that the command line adds, and after write it could change nothing.
    names = sorted(graph, key=lambda name: name == "write")
    if job.config.check:
        names = names[: names.index("preprocess") + 1]
    return [_build_stage(name, graph[name]) for name in names]


def _build_stage(name: str, options: Any) -> Stage:
    if not isinstance(options, dict) or "_target_" not in options:
        raise JobError(f"stages.{name} needs a _target_ that names its class")
    try:
        # The options are resolved already, and would be interpolated again if Hydra were handed them.
        build = instantiate({"_target_": options["_target_"], "_partial_": True})
        return build(**{key: value for key, value in options.items() if key != "_target_"})
    except (InstantiationException, TypeError, ValueError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise JobError(f"stages.{name}: {reason}") from error


@contextmanager
def _flow(stages: list[Stage], job: Job) -> Iterator[Iterator[Row]]:
    """The last stage's rows. On leaving, every stage is closed, so its threads end with the job."""
    with ExitStack() as stack:
        rows: Iterator[Row] = iter(())
        for index, stage in enumerate(stages):
            rows = _once_needed(stage, rows, job) if index else stage(rows, job)
            if isinstance(rows, Generator):
                stack.callback(rows.close)
        yield rows


def _once_needed(stage: Stage, rows: Iterator[Row], job: Job) -> Iterator[Row]:
    """A stage that no row reaches never starts, so a finished job loads no tokenizer and no weights."""
    for first in rows:
        yield from stage(chain([first], rows), job)
        return
