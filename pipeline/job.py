"""What the stages of one job share."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config import Config
from pipeline.errors import JobError
from pipeline.inputs.template import Template
from pipeline.kv.widths import widths
from pipeline.sampling.options import Sampling
from pipeline.stats import Stats

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine
    from pipeline.folder.run_folder import RunFolder
    from pipeline.inputs.sources import Input
    from pipeline.models.checkpoint import Checkpoint


class Job:
    """Building one checks the options and reads the files they name. The costly parts load on first use."""

    def __init__(self, config: Config) -> None:
        config.validate()
        self.config = config
        _require_mlx()  # A codec's module, which knows its widths, imports MLX.
        try:
            self.widths = widths(**asdict(config.cache))
        except ValueError as error:
            raise JobError(str(error)) from error
        self.stats = Stats()
        self.sampling = _sampling(config.sampling)
        self.template = _template(config)
        self.folder: RunFolder | None = None
        """Set by the runner while it holds the folder's lock. A check has none."""

    @cached_property
    def input(self) -> Input:
        from pipeline.inputs.sources import Input

        return Input(self)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        from pipeline.models.checkpoint import Checkpoint

        with self.stats.seconds.adding_to("load"):
            return Checkpoint.open(self.config.model.path)

    @cached_property
    def engine(self) -> Engine:
        """Loads the weights, so a stage asks for it only once it holds a row to answer."""
        from pipeline.engine.start import start_engine

        return start_engine(self.checkpoint, self.config, self.stats)


def _require_mlx() -> None:
    try:
        import mlx.core  # noqa: F401
    except ImportError as error:
        if sys.platform != "linux":
            raise JobError(f"MLX does not load: {error}") from error
        raise JobError(
            f"MLX has no back end that loads ({error}); run pip install 'mlx-batch-pipeline[cpu]', "
            "or [cuda12] or [cuda13] for an NVIDIA GPU"
        ) from error


def _sampling(options: dict[str, Any]) -> Sampling:
    if options.get("schema") is not None:
        path = str(options["schema"])
        try:
            options = options | {"schema": json.loads(_read("sampling.schema", path))}
        except (ValueError, RecursionError) as error:
            raise JobError(f"sampling.schema: {path} is not JSON: {error}") from error
    try:
        return Sampling().updated(options)
    except ValueError as error:
        raise JobError(str(error)) from error


def _template(config: Config) -> Template | None:
    if config.prompt.file is not None:
        # Editors end a file with a newline that its author does not mean as part of the prompt.
        return Template(_read("prompt.file", config.prompt.file).removesuffix("\n"))
    return None if config.prompt.template is None else Template(config.prompt.template)


def _read(option: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise JobError(f"{option}: cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise JobError(f"{option}: {path} is not UTF-8 text") from error
