"""The command in a process of its own, with a stand-in for the engine, and what that process costs."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_rows(folder: Path, rows: Iterable[dict[str, Any]]) -> None:
    with open(folder / "in.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def stand_in_command(folder: Path, stand_in: str, *options: str) -> list[str]:
    """For the rows that were written to `folder`. The class named `stand_in` takes the place of prefill and decode."""
    job = [f"input={folder / 'in.jsonl'}", f"output={folder / 'out'}", "model=smollm2_135m", "~stages.prefill"]
    return [sys.executable, "-m", "pipeline", *job, f"stages.decode._target_={stand_in}", *options]


def cost_of(command: list[str]) -> Cost:
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"the job ended with code {os.waitstatus_to_exitcode(status)}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes(usage))


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
