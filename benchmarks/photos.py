"""Captioning photos of mixed sizes in SmolVLM-256M's shape, through the command, against mlx-vlm's batch_generate."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_vlm
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.models import idefics3
from PIL import Image

from benchmarks import synthetic_tokenizer
from benchmarks.result import Result
from benchmarks.shapes import release, scratch
from benchmarks.workloads import run_command

SIZES = [(640, 480), (1024, 768), (1080, 1350), (1920, 1080), (3024, 4032), (2048, 2048)]
"""Photos take these in turn. They make 13 or 17 tiles."""
QUESTION, ANSWER_TOKENS = "Describe this photo.", 64
SMOLVLM_256M: dict[str, Any] = {
    "model_type": "idefics3",
    "scale_factor": 4,
    "text_config": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "max_position_embeddings": 8192,
        "vocab_size": 49280,
    },
    "vision_config": {
        "model_type": "idefics3",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_model(folder: Path, shape: dict[str, Any]) -> Path:
    """Random weights, with a tokenizer and processor settings like SmolVLM's."""
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = synthetic_tokenizer.build(shape["text_config"]["vocab_size"] - len(marks))
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template, tokenizer.pad_token = _TEMPLATE, tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    tile, patch = shape["vision_config"]["image_size"], shape["vision_config"]["patch_size"]
    files = {
        "config": shape | {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")},
        "processor_config": {"image_seq_len": (tile // patch // shape["scale_factor"]) ** 2},
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": tile},
            "size": {"longest_edge": 4 * tile},
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    text, vision = idefics3.TextConfig(**shape["text_config"]), idefics3.VisionConfig(**shape["vision_config"])
    module = idefics3.Model(idefics3.ModelConfig(text, vision, "idefics3", scale_factor=shape["scale_factor"]))
    module.set_dtype(mx.bfloat16)
    # With these logits held at 0 the peer, which cannot ignore an end token, never draws one.
    module.language_model.lm_head.weight[: len(synthetic_tokenizer.CONTROL_TOKENS)] = 0
    module.language_model.lm_head.weight[-len(marks) :] = 0
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(module.parameters())), {"format": "mlx"})
    return folder


def save_photos(folder: Path, count: int, sizes: list[tuple[int, int]] = SIZES) -> list[str]:
    def save(number: int) -> str:
        (width, height), path = sizes[number % len(sizes)], folder / f"{number}.jpg"
        blotches = np.random.default_rng(number).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        Image.fromarray(blotches).resize((width, height)).save(path, quality=90)
        return str(path)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(save, range(count)))


def mlx_vlm_seconds(folder: Path, photos: list[str], count: int, tokens: int) -> float:
    """Its time for `count` photos, from a few. It runs each size as one batch, and decodes `count` in as many steps
    as it does a few, so only the time outside decoding is scaled.
    """
    release()
    model, processor = mlx_vlm.load(str(folder))

    def caption(images: list[str], limit: int) -> tuple[float, float]:
        started = time.perf_counter()
        stats = mlx_vlm.batch_generate(
            model, processor, images, prompts=[QUESTION] * len(images), max_tokens=limit
        ).stats
        return time.perf_counter() - started, stats.generation_time

    # The first call plans cuDNN's shapes, which scaling would count many times over.
    caption(photos, 2)
    total, decoding = caption(photos, tokens)
    print(f"  mlx-vlm, {len(photos)} photos: {total:.2f} s, of which decoding {decoding:.2f}", file=sys.stderr)
    return (total - decoding) * count / len(photos) + decoding


def run(
    count: int = 256, peer_count: int = 24, shape: dict[str, Any] = SMOLVLM_256M, tokens: int = ANSWER_TOKENS
) -> Iterator[Result]:
    folder = Path(scratch().name) / "photos"
    model, photos = save_model(folder, shape), save_photos(folder, count)
    rows = [{"prompt": QUESTION, "image": photo} for photo in photos]
    seconds = run_command(rows, model, f"sampling.max_tokens={tokens}", "cache=turboquant", "cache.bits=3")["seconds"]
    print(f"  ours: {seconds}", file=sys.stderr)
    peer = mlx_vlm_seconds(model, photos[:peer_count], count, tokens)
    what = f"{count} photos of mixed sizes, SmolVLM-256M's shape, {tokens} tokens out"
    yield Result(what, "s", seconds["total"] - seconds["load"], peer, f"mlx-vlm, scaled from {peer_count} photos")
