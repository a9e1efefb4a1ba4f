"""A run's folder while a job holds it: which rows are done, and where each one's lines are."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import Dropped, JobError, RowError, one_line
from pipeline.folder.columns import HEAD_BYTES, late_columns, marked
from pipeline.folder.figures import Figures
from pipeline.folder.files import Log, disk_errors, locked, replace_file
from pipeline.folder.flaws import count_ok, flaws
from pipeline.folder.lines import dropped_line, error_line, result_lines
from pipeline.folder.saved import SavedRows
from pipeline.folder.settings import pin_settings, read_settings
from pipeline.records import Row

if TYPE_CHECKING:
    from pipeline.job import Job

RESULTS, ERRORS, DROPPED = "results.jsonl", "errors.jsonl", "dropped.jsonl"
SUMMARY, SUPERSEDED = "summary.json", "superseded.bak"
_PENDING, _OK, _FAILED, _DROPPED = range(4)


class RunFolder:
    """results.jsonl and dropped.jsonl are the only record of what is done, so nothing can disagree after a crash."""

    def __init__(
        self, path: Path, job: Job, saved: dict[int, SavedRows], logs: dict[int, Log], figures: Figures
    ) -> None:
        """`saved` and `logs` are by state."""
        self.path, self.figures = path, figures
        self.first_failed: Row | None = None
        self.superseded = 0
        self._job, self._logs = job, logs
        self._saved = {state: rows for state, rows in saved.items() if rows}
        # By position in the input: what became of the row, and where its lines are.
        self._states, self._offsets, self._lengths = bytearray(), array("q"), array("q")

    def admit(self, row: Row) -> bool:
        """Enter the input's next row. False if an earlier run answered or dropped it."""
        rows = self._job.stats.rows
        row.position = len(self._states)
        rows.total += 1
        state, offset, length = _PENDING, 0, 0
        for its_state, saved in self._saved.items():
            if row.error is None and (found := saved.take(row.digest)):
                state, (offset, length, its_flaws) = its_state, found
                if state == _OK:
                    count_ok(rows, its_flaws)
                    rows.resumed += 1
                else:
                    rows.dropped += 1
                break
        self._states.append(state)
        self._offsets.append(offset)
        self._lengths.append(length)
        return state == _PENDING

    def write(self, row: Row) -> None:
        """Append all of a row's lines, or none, and then count it."""
        if self._states[row.position] != _PENDING:
            raise JobError(f"a stage passed on the row of {row.source} line {row.line} twice")
        self.figures.keep_up()
        rows = self._job.stats.rows
        if row.error is None and not row.answers:
            row.error = RowError("no_answer", "no stage answered the row")
        try:
            if row.error is None:
                found = 0
                for answer in row.answers:
                    found |= flaws(answer.text, answer.finish_reason, row.fields | answer.fields)
                self._append(row, _OK, result_lines(row, self._job.config.model.path))
                count_ok(rows, found)
            elif isinstance(row.error, Dropped):
                self._append(row, _DROPPED, dropped_line(row, row.error))
                rows.dropped += 1
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            row.error = RowError("stage_error", f"a stage left a text or field that cannot be saved: {one_line(error)}")
        if row.error is not None and not isinstance(row.error, Dropped):
            self._append(row, _FAILED, error_line(row, row.error))
            rows.failed += 1
            if self.first_failed is None or row.position < self.first_failed.position:
                self.first_failed = row

    def put_in_order(self) -> None:
        """Rewrite the files in input order, without the answers to rows that changed or left the input."""
        if missing := self._states.count(_PENDING):
            raise JobError(
                f"{missing} rows never reached the write stage; "
                "a stage must pass on every row, and filters by calling row.drop(reason) first"
            )
        self._set_aside_stale()
        results = self._logs[_OK]
        columns = late_columns(self._lines(_OK)) if results.size > HEAD_BYTES else set()
        rows = self._lines(_OK)
        first = next(rows, b"")
        if marked(first, columns) != first or not self._in_order(_OK):
            rest = (marked(row, set()) for row in rows)
            replace_file(results.path, chain([marked(first, columns)], rest))
        for state in (_FAILED, _DROPPED):
            if not self._in_order(state):
                replace_file(self._logs[state].path, self._lines(state))
        for log in self._logs.values():
            log.sync()
        if not self._job.stats.rows.dropped:
            self._logs[_DROPPED].path.unlink()

    def write_summary(self, summary: dict[str, Any]) -> None:
        replace_file(self.path / SUMMARY, [json.dumps(summary, indent=2).encode(), b"\n"])

    def _append(self, row: Row, state: int, lines: bytes) -> None:
        self._offsets[row.position] = self._logs[state].append(lines)
        self._lengths[row.position] = len(lines)
        self._states[row.position] = state

    def _spans(self, state: int) -> Iterator[tuple[int, int]]:
        for its_state, offset, length in zip(self._states, self._offsets, self._lengths, strict=True):
            if its_state == state:
                yield offset, length

    def _lines(self, state: int) -> Iterator[bytes]:
        return (self._logs[state].read(offset, length) for offset, length in self._spans(state))

    def _in_order(self, state: int) -> bool:
        end = 0
        for offset, length in self._spans(state):
            if offset != end:
                return False
            end += length
        return end == self._logs[state].size

    def _set_aside_stale(self) -> None:
        """An unmounted disk of images makes every row look changed, and must not cost a night's work."""
        stale = (self._logs[state].read(*span) for state, saved in self._saved.items() for span in saved.untaken())
        if (first := next(stale, None)) is None:
            return
        path = self.path / SUPERSEDED
        with closing(Log(path, keep=path.stat().st_size if path.exists() else 0)) as log:
            for lines in chain([first], stale):
                log.append(lines)
                self.superseded += 1
            log.sync()


@contextmanager
def open_folder(path: Path, job: Job, started: float) -> Iterator[RunFolder]:
    """Lock the folder and resume from what it holds. Raises JobError if it is in use or is another job's."""
    with locked(path), ExitStack() as stack:
        with disk_errors(path):
            if any((path / name).exists() for name in (RESULTS, ERRORS, DROPPED, SUMMARY, "settings.json")):
                read_settings(path / "settings.json")
            saved = {_OK: SavedRows(path / RESULTS), _DROPPED: SavedRows(path / DROPPED)}
            pin_settings(path, job, list(saved.values()))
            (path / SUMMARY).unlink(missing_ok=True)
        logs = {  # Failed rows run again, so none of their file is kept.
            state: stack.enter_context(closing(Log(path / name, keep=saved[state].end if state in saved else 0)))
            for state, name in ((_OK, RESULTS), (_FAILED, ERRORS), (_DROPPED, DROPPED))
        }
        job.resuming = any(saved.values())
        figures = stack.enter_context(closing(Figures(path / ".figures.json", job.stats, started, job.resuming)))
        yield RunFolder(path, job, saved, logs, figures)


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
