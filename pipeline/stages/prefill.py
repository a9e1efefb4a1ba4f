"""The stage that hands rows to the engine, and prefills as many as the decode batch has room for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipeline.engine.sequence import Task
from pipeline.errors import JobError, RowError
from pipeline.prompts.builder import PromptBuilder
from pipeline.records import Row

if TYPE_CHECKING:
    from pipeline.job import Job

_WINDOW_TOKENS = 1 << 23


class Prefill:
    """Rows are grouped by prefix and length within a look-ahead window of `window` rows or `window_mb` of images.

    Yields each row that has already failed, and None whenever it is decode's turn to take a step.
    """

    def __init__(self, window: int = 4096, window_mb: int = 1024) -> None:
        for name, value in (("window", window), ("window_mb", window_mb)):
            if not isinstance(value, int) or value < 1:
                raise JobError(f"the prefill stage's {name} must be a whole number from 1, not {value!r}")
        self._rows, self._bytes = window, window_mb << 20

    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row | None]:
        started = False
        for tasks, failed in self._windows(rows):
            yield from failed
            if tasks:
                started = True
                job.engine.add(tasks)
                yield from _run(job, drain=False)
        if started:
            yield from _run(job, drain=True)

    def _windows(self, rows: Iterator[Row]) -> Iterator[tuple[list[Task], list[Row]]]:
        tasks: list[Task] = []
        media: dict[int, dict[str, Any]] = {}
        sequences = tokens = media_bytes = 0
        for row in rows:
            if row.error is not None:
                yield [], [row]
                continue
            if row.request is None or row.prompt is None:
                raise JobError("the prefill stage needs a preprocess stage before it")
            prompt = row.prompt
            if prompt.media:
                if prompt.media_digest not in media:
                    media_bytes += sum(getattr(value, "nbytes", 0) for value in prompt.media.values())
                pixels = media.setdefault(prompt.media_digest, prompt.media)
                if "pixel_values" in pixels:
                    prompt.media["pixel_values"] = pixels["pixel_values"]
            tasks.append(Task(row, row.request, prompt))
            sequences += row.request.sampling.n
            tokens += len(prompt.tokens)
            if sequences >= self._rows or tokens >= _WINDOW_TOKENS or media_bytes >= self._bytes:
                media, sequences, tokens, media_bytes = {}, 0, 0, 0
                yield tasks, []
                tasks = []
        yield tasks, []


def _run(job: Job, drain: bool) -> Iterator[None]:
    """Go on until the engine wants more rows or, to `drain` it, until it has finished all that it has."""
    engine = job.engine
    while engine.interrupted or (engine.busy if drain else not engine.wants_rows):
        if engine.interrupted and engine.wants_rows:
            engine.add(_reloaded(engine.interrupted, job))
        elif not engine.prefill():
            yield None


def _reloaded(interrupted: list[Task], job: Job) -> list[Task]:
    """Take tasks off the list with their images loaded again, a few such at a time."""
    builder = PromptBuilder(job.checkpoint, job.config.prompt, job.config.images)
    tasks, loaded = [], 0
    while interrupted and loaded < 16:
        tasks.append(task := interrupted.pop())
        if task.request.images and not task.prompt.media:
            (outcome,), loaded = builder.build([task.request]), loaded + 1
            if isinstance(outcome, RowError):
                task.row.error = outcome
            else:
                task.prompt = task.row.prompt = outcome
    return tasks
