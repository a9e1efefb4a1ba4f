"""The first stage: the rows of `input` that still need an answer."""

from collections.abc import Iterator

from pipeline.job import Job
from pipeline.records import Row


class Load:
    def __call__(self, rows: Iterator[Row], job: Job) -> Iterator[Row]:
        for row in job.input:
            if job.folder is None or job.folder.admit(row):
                yield row
