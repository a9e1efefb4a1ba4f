"""A run's folder while a job holds it: which rows are done, and where each one's lines are."""

from __future__ import annotations

import fcntl
import json
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import JobError, RowError
from pipeline.folder.columns import HEAD_BYTES, late_columns, marked
from pipeline.folder.figures import Figures
from pipeline.folder.files import Log, disk_errors, replace_file
from pipeline.folder.flaws import count_ok, flaws
from pipeline.folder.lines import error_line, result_lines
from pipeline.folder.saved import SavedRows
from pipeline.folder.settings import pin_settings, read_settings
from pipeline.records import Row

if TYPE_CHECKING:
    from pipeline.job import Job

RESULTS, ERRORS, SUMMARY, SUPERSEDED = "results.jsonl", "errors.jsonl", "summary.json", "superseded.bak"
_PENDING, _OK, _FAILED = range(3)


class RunFolder:
    """results.jsonl is the only record of what is done, so nothing can disagree with it after a crash."""

    def __init__(self, path: Path, job: Job, saved: SavedRows, results: Log, errors: Log, figures: Figures) -> None:
        self.path, self.figures = path, figures
        self.first_failed: Row | None = None
        self.superseded = 0
        self._job, self._saved, self._results, self._errors = job, saved, results, errors
        # By position in the input: what became of the row, and where its lines are.
        self._states, self._offsets, self._lengths = bytearray(), array("q"), array("q")

    def admit(self, row: Row) -> bool:
        """Enter the input's next row. False if its answer is saved already."""
        rows = self._job.stats.rows
        row.position = len(self._states)
        rows.total += 1
        found = self._saved.take(row.digest) if self._saved and row.error is None else None
        offset, length, its_flaws = found or (0, 0, 0)
        self._states.append(_OK if found else _PENDING)
        self._offsets.append(offset)
        self._lengths.append(length)
        if found:
            count_ok(rows, its_flaws)
            rows.resumed += 1
        return not found

    def write(self, row: Row) -> None:
        """Append all of a row's lines, or none, and then count it."""
        if self._states[row.position] != _PENDING:
            raise JobError(f"a stage passed on the row of {row.source} line {row.line} twice")
        self.figures.keep_up()
        if row.error is None and not row.answers:
            row.error = RowError("no_answer", "no stage answered the row")
        if row.error is None:
            self._append(row, _OK, self._results, result_lines(row, self._job.config.model.path))
            found = 0
            for answer in row.answers:
                found |= flaws(answer.text, answer.finish_reason)
            count_ok(self._job.stats.rows, found)
        else:
            self._append(row, _FAILED, self._errors, error_line(row, row.error))
            self._job.stats.rows.failed += 1
            if self.first_failed is None or row.position < self.first_failed.position:
                self.first_failed = row

    def put_in_order(self) -> None:
        """Rewrite both files in input order, without the answers to rows that changed or left the input."""
        if missing := self._states.count(_PENDING):
            raise JobError(f"{missing} rows never reached the write stage; a stage must pass on every row")
        self._set_aside_stale()
        columns = late_columns(self._lines(_OK, self._results)) if self._results.size > HEAD_BYTES else set()
        rows = self._lines(_OK, self._results)
        first = next(rows, b"")
        if marked(first, columns) != first or not self._in_order(_OK, self._results):
            rest = (marked(row, set()) for row in rows)
            replace_file(self._results.path, chain([marked(first, columns)], rest))
        if not self._in_order(_FAILED, self._errors):
            replace_file(self._errors.path, self._lines(_FAILED, self._errors))
        self._results.sync()
        self._errors.sync()

    def write_summary(self, summary: dict[str, Any]) -> None:
        replace_file(self.path / SUMMARY, [json.dumps(summary, indent=2).encode(), b"\n"])

    def _append(self, row: Row, state: int, log: Log, lines: bytes) -> None:
        self._offsets[row.position] = log.append(lines)
        self._lengths[row.position] = len(lines)
        self._states[row.position] = state

    def _spans(self, state: int) -> Iterator[tuple[int, int]]:
        for its_state, offset, length in zip(self._states, self._offsets, self._lengths, strict=True):
            if its_state == state:
                yield offset, length

    def _lines(self, state: int, log: Log) -> Iterator[bytes]:
        return (log.read(offset, length) for offset, length in self._spans(state))

    def _in_order(self, state: int, log: Log) -> bool:
        end = 0
        for offset, length in self._spans(state):
            if offset != end:
                return False
            end += length
        return end == log.size

    def _set_aside_stale(self) -> None:
        """An unmounted disk of images makes every row look changed, and must not cost a night's work."""
        if next(self._saved.untaken(), None) is None:
            return
        path = self.path / SUPERSEDED
        with closing(Log(path, keep=path.stat().st_size if path.exists() else 0)) as log:
            for offset, length in self._saved.untaken():
                log.append(self._results.read(offset, length))
                self.superseded += 1
            log.sync()


@contextmanager
def open_folder(path: Path, job: Job, started: float) -> Iterator[RunFolder]:
    """Lock the folder and resume from what it holds. Raises JobError if it is in use or is another job's."""
    with ExitStack() as stack:
        with disk_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            # The system drops the lock however its process ends, so it is never stale.
            lock = stack.enter_context(open(path / ".lock", "wb"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(f"another run is using {path}") from None
            if any((path / name).exists() for name in (RESULTS, ERRORS, SUMMARY, "settings.json")):
                read_settings(path / "settings.json")
            saved = SavedRows(path / RESULTS)
            pin_settings(path, job, saved)
            (path / SUMMARY).unlink(missing_ok=True)
        results = stack.enter_context(closing(Log(path / RESULTS, keep=saved.end)))
        errors = stack.enter_context(closing(Log(path / ERRORS, keep=0)))  # Failed rows run again.
        figures = stack.enter_context(closing(Figures(path / ".figures.json", job.stats, started, bool(saved))))
        yield RunFolder(path, job, saved, results, errors, figures)


def output_path(output: str | None) -> Path:
    """The folder that `output` names, or else a dated one that this call creates."""
    if output is not None:
        return Path(output).expanduser()
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for attempt in count(1):
        path = Path("outputs", stamp if attempt == 1 else f"{stamp}_{attempt}")
        with disk_errors(path):
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
    return path
