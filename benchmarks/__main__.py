"""Run us and the peers side by side on this device, and write the table and chart in docs/results/."""

import argparse
import pkgutil
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from benchmarks.publish import publish
from pipeline.engine.device import current_device


class Suite(NamedTuple):
    function: str
    on_gpu: bool
    memory_gb: float
    """What the larger of us and the peer needs."""


SUITES = {
    "attention": Suite("attention:run", True, 8),
    "steps": Suite("steps:small", True, 8),
    "jobs": Suite("jobs:main_jobs", True, 48),
    "other-jobs": Suite("jobs:other_jobs", True, 20),
    "sampling": Suite("jobs:sampling", True, 6),
    "large-step": Suite("steps:large", True, 60),
    "long-prompt": Suite("memory:long_prompt", True, 28),
    "ceiling": Suite("memory:ceiling", True, 28),
    "photos": Suite("photos:run", True, 20),
    "cpu": Suite("cpu:run", False, 6),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all that suit the device")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent.parent / "docs" / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    device, on_gpu = current_device(), mx.default_device() == mx.gpu
    for name in arguments.suites or [name for name, suite in SUITES.items() if suite.on_gpu == on_gpu]:
        suite = SUITES[name]
        if suite.memory_gb * 1e9 > device.memory_bytes:
            print(f"Skipping {name}, which needs {suite.memory_gb:g} GB.")
            continue
        results = []
        for result in pkgutil.resolve_name(f"benchmarks.{suite.function}")():
            print(result, flush=True)
            results.append(result)
        print("Wrote", publish(arguments.output, device.name, {name: results}))


if __name__ == "__main__":
    main()
