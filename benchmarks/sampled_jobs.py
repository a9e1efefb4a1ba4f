"""What schemas and sampling options cost a job in the 1B shape, against our own greedy decoding."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any

from benchmarks.result import Result
from benchmarks.sampling import SCHEMA
from benchmarks.shapes import THREE_BITS, RandomModel, random_model, scratch
from benchmarks.workloads import command_seconds, engine_cost, workload
from pipeline.models import hub

_REAL_VOCABULARY = "HuggingFaceTB/SmolLM3-3B"
"""Its tokenizer has Llama 3's 128,256 tokens. A mask costs several times more on real words than on made-up ones."""


def _endless(**properties: object) -> dict[str, object]:
    """Options with a schema for more records than an answer has room for."""
    record = SCHEMA | {"properties": properties, "required": list(properties)}
    return {"schema": {"type": "array", "items": record, "minItems": 100}}


# Random weights seldom close a string, so every one with a maxLength runs up to it, where masks cost the most.
_FIELDS: Any = SCHEMA["properties"]
_BOUNDED = {"type": "string", "maxLength": 60}
SAMPLINGS = {
    "A schema of free strings": _endless(**_FIELDS),
    "A schema of numbers and choices": _endless(age=_FIELDS["age"], tags=_FIELDS["tags"], new={"type": "boolean"}),
    "A schema with maxLength": _endless(**_FIELDS | {"name": _BOUNDED, "text": _BOUNDED}),
    "A schema of dates, codes and optional fields": _endless(
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        score={"type": "integer", "minimum": 1, "maximum": 5},
        note={"anyOf": [{"type": "string", "minLength": 1, "maxLength": 200}, {"type": "null"}]},
    ),
    "A schema with a counted pattern of words": _endless(text={"type": "string", "pattern": "^[A-Za-z ]{1,60}$"}),
    "Temperature": {"temperature": 0.8},
    "Top-p": {"temperature": 0.8, "top_p": 0.9},
    "Top-p with logprobs": {"temperature": 0.8, "top_p": 0.9, "logprobs": 5},
}
_LISTING = _endless(
    title={"type": "string", "maxLength": 45},
    price={"type": "number", "minimum": 0, "maximum": 999},
    kind={"enum": ["book", "film", "game"]},
    email={"anyOf": [{"type": "string", "format": "email", "maxLength": 30}, {"type": "null"}]},
    summary={"type": "string", "maxLength": 300},
)


def _model() -> RandomModel:
    model, folder = random_model("1B"), Path(mkdtemp(dir=scratch().name))
    for file in (model.checkpoint.folder / "config.json", *hub.fetch_settings(_REAL_VOCABULARY).glob("tokenizer*")):
        shutil.copyfile(file, folder / file.name)
    return replace(model, checkpoint=replace(model.checkpoint, folder=folder))


def in_engine() -> Iterator[Result]:
    engine, work = _model().engine(THREE_BITS), workload(64, (64, 64), (256, 256))
    # A host's speed drifts, so the kinds take turns. The first round pays for what a job sets up once.
    kinds = [replace(work, sampling=options) for options in ({}, *SAMPLINGS.values())]
    rounds = [[engine_cost(kind, engine)[0] for kind in kinds] for _ in range(6)]
    greedy, *others = map(median, zip(*rounds[1:], strict=True))
    for name, seconds in zip(SAMPLINGS, others, strict=True):
        yield Result(f"{name}, 64 rows of 256 out", "s", seconds, greedy, "our greedy")


def through_command(rows: int = 768, tokens: tuple[int, int] = (100, 400)) -> Iterator[Result]:
    """Each job reads the vocabulary and learns its masks anew. A tiny job shows what is paid once."""
    model, tiny, work = _model(), workload(64, (16, 16), (2, 8)), workload(rows, (16, 16), tokens)
    options = ("cache=turboquant", "cache.bits=3", "batch_size=64", "prompt.chat=false")
    jobs = [replace(size, sampling=sampling) for size in (tiny, work) for sampling in (_LISTING, {})]
    command_seconds(jobs[0], model, *options)  # Kernels are compiled before the clock starts.
    rounds = [[command_seconds(job, model, *options) for job in jobs] for _ in range(3)]
    start, greedy_start, ours, greedy = map(median, zip(*rounds, strict=True))
    name = f"A schema through the command, {rows} rows, 64 at once"
    yield Result(name, "s", ours, greedy, "our greedy")
    yield Result(f"{name}, less a tiny job", "s", ours - start, greedy - greedy_start, "our greedy")
