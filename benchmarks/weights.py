"""`model.weight_bits` beside mlx-lm's uniform quantizer: peak memory, the width reached, and fidelity.

python -m benchmarks.weights                    # all of it
python -m benchmarks.weights memory 1.7B
python -m benchmarks.weights fidelity 135M 3 4  # against uniform 3 and 4 bits
"""

import multiprocessing
import pydoc_data.topics
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.convert import convert as convert_uniformly
from mlx_lm.utils import compute_bits_per_weight, dequantize_model, load_model

from benchmarks.command import peak_bytes
from benchmarks.result import Result
from pipeline.models.checkpoint import Checkpoint
from pipeline.weights.convert import convert

TOKENS = 256
# None of this is in the calibration text. Python's manual comes with Python, so nothing is downloaded.
MANUAL = ("class", "exceptions", "naming")
PROSE = (
    "Glaciers form where more snow falls each winter than melts in summer. Over decades the lower layers are pressed "
    "into ice, and once the mass is some thirty metres thick it begins to creep downhill under its own weight. Rocks "
    "frozen into its base scour the valley into the shape of a U. When the climate warms, the ice does not flow "
    "backwards; its front simply melts faster than it is replaced, leaving ridges of gravel called moraines. Millions "
    "of people in Asia and South America depend on the meltwater, which arrives in the dry season, when farms need it.",
    "Dear Ms Okafor,\n\nThank you for your letter of 3 March about the delayed order. I am sorry that the chairs did "
    "not reach you before your café opened. Our supplier sent the wrong fabric, and we should have told you at once. "
    "The full set will be delivered on Friday morning, and we have refunded the cost of shipping. If that day does not "
    "suit you, please call me and I will arrange another.\n\nYours sincerely,\nThe customer service team",
    "The old dog heard the gate before anyone else did. He lifted his head from the kitchen floor, considered the "
    "matter, and decided that it was worth standing up for. By the time the children had run downstairs he was at the "
    "door, and there was their father, thinner than they remembered, with snow on his shoulders and a paper parcel "
    "under one arm. Nobody spoke. Then the youngest, who had been a baby when he left, asked politely who he was.",
)


def run() -> Iterator[Result]:
    yield from fidelity("135M", (3, 4, 5))
    yield from fidelity("360M", (4,))
    yield from memory("1.7B")


def memory(size: str) -> Iterator[Result]:
    """Peak resident memory, each quantizer in a fresh process. A GPU's own memory is not in it."""
    checkpoint, figures = _open(size), []
    for quantize in (_ours, _uniform):
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            figures.append(pool.submit(_cost, quantize, size, Path(scratch, "model")).result())
    (peak, seconds, width), (peer_peak, peer_seconds, peer_width) = figures
    yield Result(f"{size} peak memory", "GB", peak / 1e9, checkpoint.weight_bytes / 3e9, "a third of the source")
    yield Result(f"{size} peak memory", "GB", peak / 1e9, peer_peak / 1e9, "mlx-lm")
    yield Result(f"{size} width for a budget of 4.5", "bits", width, peer_width, "mlx-lm")
    yield Result(f"{size} processor time", "s", seconds, peer_seconds, "mlx-lm")


def fidelity(size: str, uniform_bits: Sequence[int]) -> Iterator[Result]:
    """Our budget is the size that mlx-lm's checkpoint came to."""
    checkpoint = _open(size)
    texts = [*PROSE, *(pydoc_data.topics.topics[topic] for topic in MANUAL)]
    tokens = [mx.array([checkpoint.tokenizer.encode(text[: 8 * TOKENS])[:TOKENS]]) for text in texts]
    truth = list(_log_probabilities(checkpoint.fetch_weights(), tokens))
    for bits in uniform_bits:
        with tempfile.TemporaryDirectory() as scratch:
            ours, peer = Path(scratch, "ours"), Path(scratch, "peer")
            _uniform(checkpoint, peer, bits)
            _ours(checkpoint, ours, _width(peer))
            ours_kl, peer_kl = (_divergence(truth, _log_probabilities(it, tokens)) for it in (ours, peer))
            name = f"mlx-lm {bits}-bit"
            yield Result(f"{size} width", "bits", _width(ours), _width(peer), name)
            yield Result(f"{size} KL on {sum(it.size for it in tokens)} tokens", "nats", ours_kl, peer_kl, name)


def _open(size: str) -> Checkpoint:
    return Checkpoint.open(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def _ours(checkpoint: Checkpoint, folder: Path, bits: float = 4.5) -> None:
    folder.mkdir()
    convert(checkpoint, bits, folder)


def _uniform(checkpoint: Checkpoint, folder: Path, bits: int = 4) -> None:
    convert_uniformly(str(checkpoint.fetch_weights()), str(folder), quantize=True, q_bits=bits, q_group_size=64)


def _cost(quantize: Callable[[Checkpoint, Path], None], size: str, folder: Path) -> tuple[int, float, float]:
    quantize(_open(size), folder)
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF)), time.process_time(), _width(folder)


def _width(folder: Path) -> float:
    return compute_bits_per_weight(load_model(folder, lazy=True)[0])


def _log_probabilities(folder: Path, texts: list[mx.array]) -> Iterator[np.ndarray]:
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    model = dequantize_model(model)
    for tokens in texts:
        logits = model(tokens)[0]
        yield np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def _divergence(truth: list[np.ndarray], found: Iterator[np.ndarray]) -> float:
    each = [(np.exp(p) * (p - q)).sum(-1, dtype=np.float64) for p, q in zip(truth, found, strict=True)]
    return float(np.concatenate(each).mean())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["memory", size]:
            results = memory(size)
        case ["fidelity", size, *bits]:
            results = fidelity(size, [int(it) for it in bits] or [4])
        case []:
            results = run()
        case _:
            sys.exit(__doc__)
    for result in results:
        print(result, flush=True)
