"""The preprocess stage alone, beside mlx-lm's and mlx-vlm's own preparation of the same rows."""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_vlm import apply_chat_template, prepare_inputs

from benchmarks.photos import QUESTION, SIZES, save_photos
from benchmarks.result import Result
from pipeline.config import Config
from pipeline.job import Job
from pipeline.records import Row
from pipeline.stages.preprocess import Preprocess

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS, PHOTOS = 50_000, 256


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


def text(count: int) -> Iterator[Result]:
    job = make_job(TEXT_MODEL)
    prompts = [f"Write one sentence about the number {number} and what it means." for number in range(count)]
    ours = stage_rate(job, [{"prompt": prompt} for prompt in prompts])
    apply = job.checkpoint.tokenizer.apply_chat_template
    peer = rate((apply([{"role": "user", "content": p}], add_generation_prompt=True) for p in prompts), count)
    yield Result("Preprocessing a short row", "ms", 1e3 / ours, 1e3 / peer, "apply_chat_template, as mlx-lm calls it")


def photos(count: int, folder: Path) -> Iterator[Result]:
    paths = save_photos(folder, count, SIZES[:5])
    inputs = [{"prompt": QUESTION, "image": path} for path in paths]
    job = make_job(VISION_MODEL)
    ours, small = stage_rate(job, inputs), stage_rate(make_job(VISION_MODEL, 512), inputs)
    processor = job.checkpoint.processor
    prompt = apply_chat_template(processor, job.checkpoint.config, QUESTION, num_images=1)
    peer = rate((prepare_inputs(processor, images=[path], prompts=prompt) for path in paths), count)
    yield Result("Preprocessing a photo", "ms", 1e3 / ours, 1e3 / peer, "mlx-vlm's prepare_inputs")
    yield Result("Preprocessing a photo at images.max_side=512", "ms", 1e3 / small, 1e3 / ours, "our full size")


def run(row_count: int = ROWS, photo_count: int = PHOTOS) -> Iterator[Result]:
    if row_count:
        yield from text(row_count)
    if photo_count:
        with tempfile.TemporaryDirectory() as folder:
            yield from photos(photo_count, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--photos", type=int, default=PHOTOS)
    options = parser.parse_args()
    for result in run(options.rows, options.photos):
        print(f"{result.what}: {1e3 / result.ours:,.1f} a second ({result.peer_name}: {1e3 / result.peer:,.1f})")


if __name__ == "__main__":
    main()
