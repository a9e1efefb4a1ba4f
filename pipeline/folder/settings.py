"""The settings that decide a job's answers. One folder holds answers made under one set of them."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import JobError
from pipeline.folder.files import replace_file
from pipeline.folder.saved import SavedRows

if TYPE_CHECKING:
    from pipeline.job import Job

FORMAT_VERSION = 1


def settings(job: Job) -> dict[str, Any]:
    """By value, not by spelling: a template counts the same inline or in a file."""
    config = job.config
    path = os.path.expanduser(config.model.path)
    flat = {
        "format_version": FORMAT_VERSION,
        "model.path": os.path.realpath(path) if os.path.isdir(path) else path,
        "model.revision": job.checkpoint.revision,
        "cache": job.widths.codec,
        "cache.bits": {"keys": job.widths.keys, "values": job.widths.values},
        **{f"prompt.{name}": value for name, value in asdict(config.prompt).items() if name != "file"},
        "prompt.template": job.template and job.template.text,
        "images.max_side": config.images.max_side,
        **{f"sampling.{name}": value for name, value in asdict(job.sampling).items()},
        "stages": list(config.stages),
        **{f"stages.{name}": stage for name, stage in config.stages.items()},
    }
    return json.loads(json.dumps(flat))


def pin_settings(folder: Path, job: Job, saved: SavedRows) -> None:
    """Record the job's settings in the folder, or raise JobError if its answers belong to another job."""
    path, now = folder / "settings.json", settings(job)
    if saved:
        before = read_settings(path)
        earlier_input = before.pop("input", None)
        changes = [
            f"{name} was {_brief(before.get(name))} and is now {_brief(now.get(name))}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
        # A moved or mended copy of the input is welcome. Another input would push the answers out.
        if not changes and earlier_input != job.input.name:
            kept = sum(row.error is None and row.digest in saved for row in job.input)
            if 2 * kept < len(saved):
                changes = [f"input was {earlier_input}, and the new one has {kept} of the {len(saved)} answered rows"]
        if changes:
            raise JobError(f"{folder} holds another job's answers: {'; '.join(changes)}. Choose another output")
    replace_file(path, [json.dumps({"input": job.input.name} | now, indent=2).encode(), b"\n"])


def read_settings(path: Path) -> dict[str, Any]:
    try:
        before = json.loads(path.read_bytes())
    except (OSError, ValueError):
        before = None
    if not isinstance(before, dict) or "format_version" not in before:
        raise JobError(
            f"{path.parent} holds files that a run would replace, and no run's settings.json. Choose another output"
        )
    return before


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
