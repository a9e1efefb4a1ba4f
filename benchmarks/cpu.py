"""Whole jobs on the CPU with a 3-bit cache, beside mlx-lm and llama.cpp.

LLAMA_CPP_PYTHON names a Python that has `gguf` and a `llama-cpp-python` built for this CPU.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from benchmarks.result import Result
from benchmarks.shapes import scratch
from benchmarks.workloads import run_command
from pipeline.models.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_OUT, REPEATS = 32, 3
JOBS = [(1, 128, "f16"), (16, 128, "f16"), (64, 128, "f16"), (8, 1024, "q4_0")]
"""Rows, prompt tokens, and llama.cpp's cache."""
WEIGHT_KINDS = ("f16", "bf16")


class Timing(NamedTuple):
    seconds: float
    prefill: float
    decode: float
    name: str


def peer(python: str, function: str, **arguments: Any) -> Any:
    command = [python, "-m", "benchmarks.cpu_peers", function]
    done = subprocess.run(command, input=json.dumps(arguments, default=str), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def random_prompts(checkpoint: Checkpoint, rows: int, length: int) -> list[list[int]]:
    """Whole words, so that their text comes back as the same tokens. No two rows share a prefix."""
    pieces = checkpoint.tokenizer.batch_decode([[token] for token in range(1000, 9000)])
    words = [1000 + i for i, piece in enumerate(pieces) if piece[0] == " " and piece[1:].isalpha()]
    random = np.random.default_rng(0)
    return np.column_stack([random.permutation(words)[:rows], random.choice(words, (rows, length - 1))]).tolist()


def ours(checkpoint: Checkpoint, prompts: list[list[int]]) -> Timing:
    """All of a job's time but the loading of the model."""
    rows = [{"prompt": text} for text in checkpoint.tokenizer.batch_decode(prompts)]
    options = ["prompt.chat=false", f"sampling.max_tokens={TOKENS_OUT}", "cache=turboquant", "cache.bits=3"]
    summary = run_command(rows, checkpoint.folder, *options)
    tokens, seconds = summary["tokens"], summary["seconds"]
    if (tokens["prompt_computed"], tokens["completion"]) != (np.size(prompts), len(rows) * TOKENS_OUT):
        sys.exit(f"the job computed other tokens than the peers are given: {summary}")
    return Timing(seconds["total"] - seconds["load"], seconds["prefill"], seconds["decode"], "pipeline")


def llama_cpp(python: str, space: Path, prompts: list[list[int]], cache: str) -> Timing:
    """Tries each setting once, and repeats the fastest. A quantized cache needs flash attention."""

    def timed(kind: str, flash: bool) -> Timing:
        options = {"prompts": prompts, "tokens": TOKENS_OUT, "cache": cache, "flash": flash}
        found = peer(python, "llama_cpp", path=space / f"{kind}.gguf", **options)
        name = f"llama.cpp, {cache} cache ({kind} weights{', flash' * flash})"
        return Timing(found["prefill"] + found["decode"], found["prefill"], found["decode"], name)

    settings = [(kind, flash) for kind in WEIGHT_KINDS for flash in (True, False) if flash or cache == "f16"]
    first, best = min((timed(*setting), setting) for setting in settings)
    return min([first, *(timed(*best) for _ in range(REPEATS - 1))])


def make_ggufs(python: str, space: Path, folder: Path) -> None:
    weights = mx.load(str(folder / "model.safetensors"))
    mx.savez(str(space / "weights.npz"), **{name: x.astype(mx.float32) for name, x in weights.items()})
    for kind in WEIGHT_KINDS:
        path = space / f"{kind}.gguf"
        peer(python, "make_gguf", folder=folder, weights=space / "weights.npz", kind=kind, path=path)


def mlx_lm(folder: Path, prompts: list[list[int]]) -> Timing:
    """The whole job would take minutes, so its rates on 8 tokens in and 4 out are scaled up."""
    rates = peer(sys.executable, "mlx_lm", folder=folder, prompts=[p[:8] for p in prompts], tokens=4)
    prefill, decode = (
        np.size(prompts) / rates["prefill_rate"],
        len(prompts) * TOKENS_OUT / rates["decode_rate"],
    )
    return Timing(prefill + decode, prefill, decode, "mlx-lm as installed, scaled")


def run() -> Iterator[Result]:
    checkpoint, python = Checkpoint.open(MODEL), os.environ.get("LLAMA_CPP_PYTHON")
    folder, space = checkpoint.fetch_weights(), Path(scratch().name)
    if python:
        make_ggufs(python, space, folder)
    else:
        print("Leaving llama.cpp out, as LLAMA_CPP_PYTHON is not set.", file=sys.stderr)
    for rows, length, cache in JOBS:
        prompts = random_prompts(checkpoint, rows, length)
        peers = [llama_cpp(python, space, prompts, cache)] if python else []
        peers += [mlx_lm(folder, prompts)] if rows == 16 else []
        if peers:
            mine = min(ours(checkpoint, prompts) for _ in range(REPEATS))
            print(*(f"  {timing}" for timing in (mine, *peers)), sep="\n", file=sys.stderr)
            what = f"SmolLM2-135M, {rows} x {length:,} in, {TOKENS_OUT} out"
            yield from (Result(what, "s", mine.seconds, other.seconds, other.name) for other in peers)
