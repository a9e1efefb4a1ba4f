"""The progress bar."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from pipeline.stats import Stats

TERMINAL_SECONDS, LOG_SECONDS = 0.25, 30.0
FORMAT = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} rows [{elapsed}, {remaining} left{postfix}]"


@contextmanager
def show_progress(stats: Stats, total: int) -> Iterator[None]:
    """A thread draws `stats`, so the figures move while long rows run and the stages pay nothing for them."""
    terminal = sys.stderr.isatty()
    bar = tqdm(total=total, bar_format=FORMAT, smoothing=0, dynamic_ncols=True, leave=False, disable=not terminal)
    started, stop = time.monotonic(), threading.Event()
    loaded_before = stats.seconds.load

    def draw() -> None:
        while not stop.wait(TERMINAL_SECONDS if terminal else LOG_SECONDS):
            rows, elapsed = stats.rows, time.monotonic() - started
            notes = _notes(stats, elapsed - (stats.seconds.load - loaded_before))
            done = min(rows.ok + rows.failed + rows.dropped, total)
            # Resumed rows took no time, so they stay out of the rate that the time left follows from.
            if terminal:
                bar.n, bar.initial = done, rows.resumed
                bar.set_postfix_str(notes)
            else:
                line = tqdm.format_meter(done, total, elapsed, bar_format=FORMAT, postfix=notes, initial=rows.resumed)
                print(line, file=sys.stderr)

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        bar.close()


def _notes(stats: Stats, working_seconds: float) -> str:
    """What is not zero, so that no speed shows while the model loads or in a check."""
    speed = stats.tokens.completion / max(working_seconds, 0.001)
    figures = {"tokens/s": speed, "failed": stats.rows.failed, "dropped": stats.rows.dropped}
    return ", ".join(f"{figure:,.0f} {name}" for name, figure in figures.items() if figure)
