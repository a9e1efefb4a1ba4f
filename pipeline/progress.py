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

    def draw() -> None:
        while not stop.wait(TERMINAL_SECONDS if terminal else LOG_SECONDS):
            rows, elapsed = stats.rows, time.monotonic() - started
            notes = f"{stats.tokens.completion / max(elapsed - stats.seconds.load, 0.001):,.0f} tokens/s"
            notes += f", {rows.failed:,} failed" if rows.failed else ""
            notes += f", {rows.dropped:,} dropped" if rows.dropped else ""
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
