"""What a row costs outside the engine: load, preprocess and write, with a trivial stand-in between them.

    python -m benchmarks.rows [--rows 100000 1000000]

Each size runs through the command twice: afresh, and resumed with the last tenth of its results cut off.
Rows leave the stand-in out of order, so both runs end by rewriting the file. Start-up is included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pipeline.job import Job
from pipeline.records import Answer, Row


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


class StandIn:
    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        while batch := list(islice(rows, 64)):
            for row in reversed(batch):
                row.answers = [Answer("The Nile, the Amazon and the Danube.", "stop", [1] * 12)]
                yield row


def write_input(path: Path, count: int) -> None:
    with open(path, "w") as file:
        for i in range(count):
            row = {"id": f"question-{i}", "prompt": f"Name {i} rivers, longest first.", "topic": "rivers"}
            print(json.dumps(row), file=file)


def run_command(folder: Path, count: int) -> Cost:
    options = [f"input={folder / 'in.jsonl'}", f"output={folder / 'out'}", "model=smollm2_135m"]
    options += ["~stages.prefill", "stages.decode._target_=benchmarks.rows.StandIn"]
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "pipeline", *options])
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status or json.loads((folder / "out/summary.json").read_text())["rows"]["ok"] != count:
        sys.exit("the job did not answer every row")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def measure(count: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_input(folder / "in.jsonl", count)
        fresh = run_command(folder, count)
        results = folder / "out/results.jsonl"
        os.truncate(results, results.stat().st_size * 9 // 10)
        return {"fresh": fresh, "resumed": run_command(folder, count)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000], metavar=("FEW", "MANY"))
    few, many = parser.parse_args().rows
    costs = {count: measure(count) for count in (few, many)}

    print("| run | rows | seconds | CPU seconds | rows/s | peak MB |\n|---|---|---|---|---|---|")
    for run in ("fresh", "resumed"):
        for count in (few, many):
            seconds, cpu, peak = costs[count][run]
            cells = [f"{figure:,.0f}" for figure in (count, seconds, cpu, count / seconds, peak / 1e6)]
            print("|", " | ".join([run, *cells]), "|")
    for run in ("fresh", "resumed"):
        small, large = costs[few][run], costs[many][run]
        print(
            f"{run}: {many / few:g}x the rows, {large.cpu_seconds / small.cpu_seconds:.1f}x the CPU time, "
            f"and {(large.peak_bytes - small.peak_bytes) / (many - few):.0f} bytes more for each added row"
        )


if __name__ == "__main__":
    main()
