"""Whole jobs on the CPU with a 3-bit cache, beside mlx-lm and llama.cpp.

    python -m benchmarks.cpu [--llama-python PYTHON] [--repeats 3]

PYTHON has `gguf` and a `llama-cpp-python` built for this CPU. Without it, llama.cpp is left out.
docs/cpu.md gives the method.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from PIL import Image

import pipeline
from pipeline.models.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_OUT = 32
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


def ours(scratch: Path, rows: list[dict[str, str]], *options: str) -> tuple[Timing, dict[str, Any]]:
    """All of a job's time but the loading of the model, and its summary."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = [f"input={folder / 'in.jsonl'}", f"output={folder / 'out'}"]
    sampling = [f"sampling.max_tokens={TOKENS_OUT}", "sampling.ignore_eos=true"]
    summary = pipeline.run([*files, *sampling, "cache=turboquant", "cache.bits=3", *options])
    if summary["tokens"]["completion"] != len(rows) * TOKENS_OUT:
        sys.exit(f"the job did not answer every row in full: {summary}")
    seconds = summary["seconds"]
    return Timing(seconds["total"] - seconds["load"], seconds["prefill"], seconds["decode"], "pipeline"), summary


def ours_on_text(scratch: Path, checkpoint: Checkpoint, prompts: list[list[int]]) -> Timing:
    rows = [{"prompt": text} for text in checkpoint.tokenizer.batch_decode(prompts)]
    timing, summary = ours(scratch, rows, f"model.path={MODEL}", "prompt.chat=false")
    if summary["tokens"]["prompt_computed"] != np.size(prompts):
        sys.exit(f"the job computed other tokens than the peers are given: {summary}")
    return timing


def llama_cpp(python: str, scratch: Path, prompts: list[list[int]], cache: str, repeats: int) -> Timing:
    """Tries each setting once, and repeats the fastest. A quantized cache needs flash attention."""

    def run(kind: str, flash: bool) -> Timing:
        options = {"prompts": prompts, "tokens": TOKENS_OUT, "cache": cache, "flash": flash}
        found = peer(python, "llama_cpp", path=scratch / f"{kind}.gguf", **options)
        name = f"llama.cpp, {cache} cache ({kind} weights, flash attention {'on' if flash else 'off'})"
        return Timing(found["prefill"] + found["decode"], found["prefill"], found["decode"], name)

    settings = [(kind, flash) for kind in WEIGHT_KINDS for flash in (True, False) if flash or cache == "f16"]
    first, best = min((run(*setting), setting) for setting in settings)
    return min([first, *(run(*best) for _ in range(repeats - 1))])


def make_ggufs(python: str, scratch: Path, folder: Path) -> None:
    weights = mx.load(str(folder / "model.safetensors"))
    mx.savez(str(scratch / "weights.npz"), **{name: x.astype(mx.float32) for name, x in weights.items()})
    for kind in WEIGHT_KINDS:
        path = scratch / f"{kind}.gguf"
        peer(python, "make_gguf", folder=folder, weights=scratch / "weights.npz", kind=kind, path=path)


def mlx_lm(folder: Path, prompts: list[list[int]]) -> Timing:
    """The whole job would take minutes, so its rates on 8 tokens in and 4 out are scaled up."""
    rates = peer(sys.executable, "mlx_lm", folder=folder, prompts=[p[:8] for p in prompts], tokens=4)
    prefill, decode = (
        np.size(prompts) / rates["prefill_rate"],
        len(prompts) * TOKENS_OUT / rates["decode_rate"],
    )
    return Timing(prefill + decode, prefill, decode, "mlx-lm as installed (scaled from a sample)")


def show(job: str, timings: list[Timing]) -> None:
    for timing in timings:
        figures = [f"{seconds:.2f}" for seconds in timing[:3]]
        print(
            "|",
            " | ".join([job, timing.name, *figures, f"{timing[0] / timings[0][0]:.2f}x"]),
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-python", metavar="PYTHON")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    python, repeats = arguments.llama_python, arguments.repeats
    checkpoint = Checkpoint.open(MODEL)
    folder = checkpoint.fetch_weights()

    print("| job | engine | seconds | prefill | decode | against ours |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if python:
            make_ggufs(python, scratch, folder)
        for rows, length, cache in JOBS:
            prompts = random_prompts(checkpoint, rows, length)
            timings = [min(ours_on_text(scratch, checkpoint, prompts) for _ in range(repeats))]
            if python:
                timings.append(llama_cpp(python, scratch, prompts, cache, repeats))
            if rows == 16:
                timings.append(mlx_lm(folder, prompts))
            show(f"{rows} x {length:,}", timings)

        noise = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((1600, 1200)).save(scratch / "photo.jpg")
        row = {"prompt": "Describe this photo.", "image": str(scratch / "photo.jpg")}
        for label, side in (("one tile", 512), ("13 tiles", "null")):
            options = ("model=smolvlm_256m", f"images.max_side={side}")
            show(
                f"SmolVLM-256M, a photo as {label}",
                [min(ours(scratch, [row], *options)[0] for _ in range(repeats))],
            )


if __name__ == "__main__":
    main()
