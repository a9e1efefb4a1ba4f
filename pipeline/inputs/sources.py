"""The files that `input` names, and their rows."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import JobError, RowError
from pipeline.inputs.ids import Ids, digest
from pipeline.inputs.jsonl import parse_line, read_lines
from pipeline.inputs.openai_batch import is_batch_line
from pipeline.inputs.requests import parse_request
from pipeline.records import Row
from pipeline.stages.graph import opening

if TYPE_CHECKING:
    from pipeline.job import Job

EXAMPLE = Path(__file__).with_name("example.jsonl")
IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|hei[cf]|hif|avif|jp2|p[bgp]m|ico)\Z", re.IGNORECASE)
LINES_SURVEYED = 1000
"""A file with no usable row among this many is taken for another kind of file."""


class Input:
    """Building one finds the files and counts their rows. It raises JobError for a file of another kind."""

    def __init__(self, job: Job) -> None:
        given = os.path.expanduser(job.config.input or EXAMPLE)
        self.name = "the shipped example" if job.config.input is None else os.path.realpath(given)
        self._folder = Path(given if os.path.isdir(given) else ".")
        self._images: list[str] = []
        """Relative to `_folder`."""
        self._files: dict[Path, bool] = {}
        """Each JSONL file, and whether it is an OpenAI Batch file."""

        prompted = opening(job)
        if os.path.isdir(given):
            self._images = _images_in(given)
        else:
            paths = _files_at(given, job.config.output)
            self._images = [path for path in paths if _is_image(path)]
            self._files = {Path(path): _survey(Path(path), prompted) for path in paths if not _is_image(path)}
        if self._images and prompted is not None and prompted.template is None:
            raise JobError(f"input {given} holds images: say what to ask of each with prompt.template")
        self.count = len(self._images) + sum(1 for path in self._files for _ in read_lines(path))
        if not self.count:
            raise JobError(f"input {given} has no rows")

    def __iter__(self) -> Iterator[Row]:
        """Every row in order, with its id and digest. One that cannot be read has its `error` set."""
        ids = Ids()
        for row, text in self._read():
            if not row.id:
                ids.assign(row, text)
            row.digest = digest(row)
            yield row

    def _read(self) -> Iterator[tuple[Row, str]]:
        for number, image in enumerate(self._images, 1):
            yield Row(image, self._folder, number, {"image": image}), image
        for path, batch_file in self._files.items():
            for number, text in read_lines(path):
                yield _row(path, number, text, batch_file), text


def _row(path: Path, number: int, text: str, batch_file: bool) -> Row:
    try:
        fields = parse_line(text)
    except RowError as error:
        return Row("", path, number, {}, error=error.bare(), batch=batch_file)
    batch = is_batch_line(fields) or (batch_file and ("custom_id" in fields or "body" in fields))
    return Row("", path, number, fields, batch=batch)


def _is_image(name: str) -> bool:
    return IMAGE_NAME.search(name) is not None


def _images_in(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise JobError(f"cannot read {error.filename}: {error.strerror}")

    images: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        # Hidden entries are thumbnails and macOS's "._" files, which carry an image's suffix too.
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = Path(parent).relative_to(folder)
        images += [str(prefix / name) for name in names if _is_image(name) and not name.startswith(".")]
    if not images:
        pattern = os.path.join(folder, "*.jsonl")
        raise JobError(f"input {folder} is a folder with no images; for its JSONL files, give 'input={pattern}'")
    return sorted(images)


def _files_at(pattern: str, output: str | None) -> list[str]:
    if os.path.exists(pattern) and not os.path.isfile(pattern):
        raise JobError(f"input {pattern} is a pipe or a device; save it as a file, which a job can read again")
    found = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    paths = [path for path in found if os.path.isfile(path)]
    if not paths:
        raise JobError(f"input {pattern} matches no file")
    if output is not None:
        own = {Path(output, name).expanduser().resolve() for name in ("results.jsonl", "errors.jsonl", "dropped.jsonl")}
        paths = [path for path in paths if _is_image(path) or Path(path).resolve() not in own]
        if not paths:
            raise JobError(f"input {pattern} is a file that this run writes; choose another output")
    return paths


def _survey(path: Path, job: Job | None) -> bool:
    """Whether the file is an OpenAI Batch file. Raises JobError if it has lines but none that `job` can use."""
    first_text, first_error = "", None
    for number, text in islice(read_lines(path), LINES_SURVEYED):
        row = _row(path, number, text, batch_file=False)
        if not first_text:
            first_text = text[:1000]
            # The last item of an array has no comma after it, and would pass for a row.
            if re.fullmatch(r"\[\s*(\{.*,)?", text[:100_000]):
                break
        if row.error is None:
            if job is not None and job.template is not None:
                job.template.check_braces(row.input)
            try:
                if job is not None:
                    parse_request(row, job)
                return row.batch
            except RowError as error:
                if error.code not in ("no_prompt", "missing_field"):
                    return row.batch
                row.error = error
        first_error = first_error or f"line {number}: {row.error}"
    if first_text:
        raise JobError(f"{path} {_other_format(path, first_text) or f'has no usable row; {first_error}'}")
    return False


def _other_format(path: Path, start: str) -> str | None:
    """What a file that is not JSONL seems to be, going by its first line."""
    needed = "give one JSON object a line"
    if start.startswith("\udc8b\x08"):  # The first byte of gzip's mark was stripped as white space.
        return "is gzipped; end its name in .gz"
    if start.startswith(("PAR1", "PK\x03\x04")):
        return f"is a Parquet, Excel or zip file; {needed}"
    if "\0" in start:
        return "is not UTF-8 text (it may be UTF-16); save it as UTF-8"
    if start.startswith("["):
        return f"holds a JSON array; {needed}, as `jq -c '.[]'` writes them"
    if start == "{":
        return f"holds JSON spread over several lines; {needed}, as `jq -c .` writes them"
    if start.startswith(("{", "```", "//", "#")):
        return None
    if {".csv", ".tsv"} & set(path.suffixes) or re.search(r"\S[,;\t]\S", start):
        return f"looks like CSV; {needed}, as pandas' to_json(orient='records', lines=True) writes them"
    return None
