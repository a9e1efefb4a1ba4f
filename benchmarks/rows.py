"""What a row costs outside the engine: load, preprocess and write, with a trivial stand-in between them.

    python -m benchmarks.rows [--rows 100000 1000000]

Each size runs through the command twice: afresh, and resumed with the last tenth of its results cut off.
Rows leave the stand-in out of order, so both runs end by rewriting the file. Start-up is included.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.command import Cost, cost_of, stand_in_command, write_rows
from benchmarks.result import Result
from pipeline.job import Job
from pipeline.records import Answer, Row

FEW, MANY = 100_000, 1_000_000


class StandIn:
    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        while batch := list(islice(rows, 64)):
            for row in reversed(batch):
                row.answers = [Answer("The Nile, the Amazon and the Danube.", "stop", [1] * 12)]
                yield row


def answer_all(folder: Path, count: int) -> Cost:
    cost = cost_of(stand_in_command(folder, "benchmarks.rows.StandIn"))
    if json.loads((folder / "out/summary.json").read_text())["rows"]["ok"] != count:
        sys.exit("the job did not answer every row")
    return cost


def measure(count: int) -> dict[str, Cost]:
    rows = (
        {"id": f"question-{i}", "prompt": f"Name {i} rivers, longest first.", "topic": "rivers"} for i in range(count)
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder, rows)
        fresh = answer_all(folder, count)
        results = folder / "out/results.jsonl"
        os.truncate(results, results.stat().st_size * 9 // 10)
        return {"fresh": fresh, "resumed": answer_all(folder, count)}


def run(few: int = FEW, many: int = MANY) -> Iterator[Result]:
    small, large = measure(few), measure(many)
    for kind in small:
        what, peer = f"{many:,} rows with no engine, {kind}", f"our {few:,} rows"
        each = (large[kind].cpu_seconds / many * 1e6, small[kind].cpu_seconds / few * 1e6)
        yield Result(f"{what}, CPU time for a row", "µs", *each, peer)
        yield Result(f"{what}, peak memory", "MB", large[kind].peak_bytes / 1e6, small[kind].peak_bytes / 1e6, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[FEW, MANY], metavar=("FEW", "MANY"))
    few, many = parser.parse_args().rows
    costs = {count: measure(count) for count in (few, many)}

    print("| run | rows | seconds | CPU seconds | rows/s | peak MB |\n|---|---|---|---|---|---|")
    for kind in ("fresh", "resumed"):
        for count in (few, many):
            seconds, cpu, peak = costs[count][kind]
            cells = [f"{figure:,.0f}" for figure in (count, seconds, cpu, count / seconds, peak / 1e6)]
            print("|", " | ".join([kind, *cells]), "|")
    for kind in ("fresh", "resumed"):
        small, large = costs[few][kind], costs[many][kind]
        print(
            f"{kind}: {many / few:g}x the rows, {large.cpu_seconds / small.cpu_seconds:.1f}x the CPU time, "
            f"and {(large.peak_bytes - small.peak_bytes) / (many - few):.0f} bytes more for each added row"
        )


if __name__ == "__main__":
    main()
