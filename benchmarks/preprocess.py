"""The preprocess stage alone, beside mlx-lm's and mlx-vlm's own preparation of the same rows."""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config import Config
from pipeline.job import Job
from pipeline.records import Row
from pipeline.stages.preprocess import Preprocess

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO_SIZES = [(640, 480), (1024, 768), (1080, 1350), (1920, 1080), (3024, 4032)]
QUESTION = "Describe this photo."


def make_job(model: str, max_side: int | None = None) -> Job:
    config = Config()
    config.model.path, config.images.max_side = model, max_side
    return Job(config)


def rate(results: Iterator[Any], count: int) -> float:
    start = time.perf_counter()
    deque(results, maxlen=0)
    return count / (time.perf_counter() - start)


def preprocess(job: Job, inputs: list[dict[str, Any]]) -> Iterator[Row]:
    rows = (Row(line, Path("rows.jsonl"), line, fields) for line, fields in enumerate(inputs, 1))
    for row in Preprocess()(rows, job):
        if row.error:
            raise row.error
        yield row


def stage_rate(job: Job, inputs: list[dict[str, Any]]) -> float:
    deque(preprocess(job, inputs[:1]))  # Loads the tokenizer.
    return rate(preprocess(job, inputs), len(inputs))


def text(count: int) -> None:
    job = make_job(TEXT_MODEL)
    prompts = [f"Write one sentence about the number {number} and what it means." for number in range(count)]
    ours = stage_rate(job, [{"prompt": prompt} for prompt in prompts])
    apply = job.checkpoint.tokenizer.apply_chat_template
    peer = rate((apply([{"role": "user", "content": p}], add_generation_prompt=True) for p in prompts), count)
    print(f"short rows a second: {ours:,.0f} (apply_chat_template, as mlx-lm calls it: {peer:,.0f})")


def photos(count: int, folder: Path) -> None:
    from mlx_vlm import apply_chat_template, prepare_inputs

    random, paths = np.random.default_rng(0), [str(folder / f"{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        width, height = PHOTO_SIZES[number % len(PHOTO_SIZES)]
        blotches = random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        Image.fromarray(blotches).resize((width, height)).save(path, quality=90)
    inputs = [{"prompt": QUESTION, "image": path} for path in paths]
    job = make_job(VISION_MODEL)
    ours, small = stage_rate(job, inputs), stage_rate(make_job(VISION_MODEL, 512), inputs)
    processor = job.checkpoint.processor
    prompt = apply_chat_template(processor, job.checkpoint.config, QUESTION, num_images=1)
    peer = rate((prepare_inputs(processor, images=[path], prompts=prompt) for path in paths), count)
    print(f"photos a second: {ours:.1f}, or {small:.1f} at max_side=512 (mlx-vlm's prepare_inputs: {peer:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--photos", type=int, default=256)
    options = parser.parse_args()
    if options.rows:
        text(options.rows)
    if options.photos:
        with tempfile.TemporaryDirectory() as folder:
            photos(options.photos, Path(folder))


if __name__ == "__main__":
    main()
