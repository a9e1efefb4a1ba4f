"""`-m`: a job for each combination of the listed values, each in its own folder under `output`."""

import gc
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from pipeline.compose import compose_config, expand_sweep
from pipeline.errors import JobError
from pipeline.folder.run_folder import output_path
from pipeline.job import Job
from pipeline.report import printable
from pipeline.runner import run_job


def run_sweep(overrides: Sequence[str], config_dir: str | None = None) -> dict[str, dict[str, Any] | None]:
    """Each job's summary by the name of its folder, or None for a job that could not finish."""
    configs = {_name(varying): compose_config(job, config_dir) for job, varying in expand_sweep(overrides)}
    for config in configs.values():
        Job(config)  # A wrong value in the last job should not wait for the morning.
    if not configs:
        raise JobError("the sweep lists no values")
    if len({config.output for config in configs.values()}) != 1:
        raise JobError("a sweep takes one output, the parent of its jobs' folders")
    first = next(iter(configs.values()))
    parent = None if first.check else output_path(first.output)

    summaries: dict[str, dict[str, Any] | None] = {}
    for number, (name, config) in enumerate(configs.items(), 1):
        print(f"Job {number} of {len(configs)}: {name}", file=sys.stderr)
        output = None if parent is None else str(parent / name)
        try:
            summaries[name] = run_job(Job(replace(config, output=output)))
        except JobError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
            summaries[name] = None
        gc.collect()  # The next job needs the memory that this one's weights hold.
    return summaries


def _name(varying: list[str]) -> str:
    """From the values alone, so that a sweep resumes when more of them are listed."""
    name = ",".join(varying) or "job"
    safe = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", name)[:120]
    return name if safe == name else f"{safe}-{xxh3_64_hexdigest(name.encode(errors='replace'))[:8]}"
