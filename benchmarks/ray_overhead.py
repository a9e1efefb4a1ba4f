"""What a Ray job costs its driver, which reads and writes every row and so bounds the number of workers.

    python -m benchmarks.ray_overhead

A worker tokenizes rows and gives each a stand-in answer. The figures are the CPU time of the driver's process, all
threads, from its first written row to its last. A quick job gives the cost of a row, and a slow one the cost of
keeping in touch with a worker. The peer is the quick job with `executor=local`.
"""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import stand_in_command, write_rows
from benchmarks.result import Result
from pipeline.job import Job
from pipeline.records import Answer, Row
from pipeline.stages.write import Write

ROWS, SLOW_ROWS, SLOW_SECONDS = 30_000, 20, 1.0
WORDS_IN, TOKENS_OUT = 200, 150


class StandIn:
    def __init__(self, pause: float = 0.0) -> None:
        self._pause = pause

    def each_row(self, row: Row) -> None:
        if self._pause:
            time.sleep(self._pause)
        row.answers = [Answer(f"{row.id}:" + " the" * TOKENS_OUT, "stop", list(range(1000, 1000 + TOKENS_OUT)))]


class MeteredWrite(Write):
    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        started = last = time.process_time()
        for row in super().__call__(rows, job):
            last = time.process_time()
            yield row
        print("CPU seconds:", last - started)


def cpu_seconds(count: int, *options: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder, ({"id": number, "prompt": f"{number}:" + " river" * WORDS_IN} for number in range(count)))
        metered = "stages.write._target_=benchmarks.ray_overhead.MeteredWrite"
        command = stand_in_command(folder, "benchmarks.ray_overhead.StandIn", metered, *options)
        printed = subprocess.check_output(command, text=True)
        return float(printed.partition("CPU seconds:")[2].split()[0])


def run() -> Iterator[Result]:
    driver, local = (cpu_seconds(ROWS, f"executor={name}") / ROWS * 1e6 for name in ("ray", "local"))
    yield Result("Ray driver, CPU time for a row", "µs", driver, local, "executor=local, tokenizer included")


def main() -> None:
    (result,) = run()
    slow = cpu_seconds(SLOW_ROWS, "executor=ray", f"+stages.decode.pause={SLOW_SECONDS}")
    contact = slow / ((SLOW_ROWS - 1) * SLOW_SECONDS)
    print(result, f"Keeping in touch with a worker: {contact * 1e3:.1f} ms a second", sep="\n")
    for speed in (1, 10, 100, 1000):
        print(f"{speed} rows/s a worker: {1 / (contact + speed * result.ours / 1e6):.0f} workers fill a core")


if __name__ == "__main__":
    main()
