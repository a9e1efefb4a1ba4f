"""What a row costs the driver of a Ray job, which reads and writes every row and so bounds the number of workers.

    python -m benchmarks.ray_overhead

Two workers tokenize rows and give each a stand-in answer. The figure is the CPU time of the driver's process, all
threads, between two job sizes, so start-up drops out. The peer is the same stand-in job with `executor=local`.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.result import Result
from pipeline.records import Answer, Row

FEW, MANY = 2_000, 42_000
WORDS_IN, TOKENS_OUT = 200, 150
_DRIVER = "import pipeline, sys, time; pipeline.run(sys.argv[1:]); print(time.process_time())"


class StandIn:
    def each_row(self, row: Row) -> None:
        row.answers = [Answer(f"{row.id}:" + " the" * TOKENS_OUT, "stop", list(range(1000, 1000 + TOKENS_OUT)))]


def cpu_seconds(count: int, *options: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = ({"id": number, "prompt": f"{number}:" + " river" * WORDS_IN} for number in range(count))
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = [f"input={folder / 'in.jsonl'}", f"output={folder / 'out'}", "model=smollm2_135m", *options]
        job += ["~stages.prefill", "stages.decode._target_=benchmarks.ray_overhead.StandIn"]
        done = subprocess.run([sys.executable, "-c", _DRIVER, *job], check=True, stdout=subprocess.PIPE, text=True)
        if json.loads((folder / "out/summary.json").read_text())["rows"]["ok"] != count:
            raise RuntimeError("the job did not answer every row")
        return float(done.stdout.split()[-1])


def microseconds_a_row(*options: str) -> float:
    return (cpu_seconds(MANY, *options) - cpu_seconds(FEW, *options)) / (MANY - FEW) * 1e6


def run() -> Iterator[Result]:
    driver, local = microseconds_a_row("executor=ray", "executor.workers=2"), microseconds_a_row()
    yield Result("Ray driver, CPU time for a row", "µs", driver, local, "executor=local, tokenizer included")


if __name__ == "__main__":
    for result in run():
        print(result, f"One driver passes {1e6 / result.ours:,.0f} rows a second.", sep="\n")
