"""Images through a vision tower: in batches of bounded size, and each only once.

The layers are mlx-vlm's. Its own way in takes one row at a time, waits for the device at every tile, and keeps
every layer's output.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.models.checkpoint import Checkpoint
from pipeline.prompts.tiles import pixel_levels
from pipeline.records import Prompt

_MOST_PATCHES = 16384
"""A larger batch is no faster."""
_MOST_RECENT_BYTES = 256 << 20


class Tower:
    """An image's features are (its tokens, width). A subclass says how they are made."""

    def __init__(self, module: Any, patch_bytes: int, least_patches: int = 1) -> None:
        self._module, self._patch_bytes = module, patch_bytes
        self._least_patches = self._batch_patches = least_patches
        self._recent: OrderedDict[int, mx.array] = OrderedDict()
        self._recent_bytes = self._most_recent_bytes = 0

    def reserve(self, allowed: int) -> int:
        """Size the batches and the store of recent features to about `allowed` bytes. Returns what they take."""
        self._batch_patches = max(self._least_patches, min(_MOST_PATCHES, allowed * 3 // 4 // self._patch_bytes))
        self._most_recent_bytes = min(_MOST_RECENT_BYTES, allowed // 4)
        self._recent, self._recent_bytes = OrderedDict(), 0
        return self._batch_patches * self._patch_bytes + self._most_recent_bytes

    def features(self, prompts: list[Prompt]) -> list[mx.array]:
        """For each prompt, the features of its image tokens in order."""
        found, new = {}, {}
        for prompt in prompts:
            for digest, image in self._images(prompt):
                if digest in self._recent:
                    self._recent.move_to_end(digest)
                    found[digest] = self._recent[digest]
                else:
                    new[digest] = image
        if new:
            made = self._encode(list(new.values()))
            mx.async_eval(made)
            for digest, features in zip(new, made, strict=True):
                found[digest] = self._recent[digest] = features
                self._recent_bytes += features.nbytes
        while self._recent_bytes > self._most_recent_bytes:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return [mx.concatenate([found[digest] for digest, _ in self._images(prompt)]) for prompt in prompts]

    def _images(self, prompt: Prompt) -> Iterator[tuple[int, Any]]:
        """Each image's digest, and its part of the processor's output."""
        raise NotImplementedError

    def _encode(self, images: list[Any]) -> list[mx.array]:
        raise NotImplementedError


def _in_turn(batches: Iterator[mx.array]) -> mx.array:
    """Join the batches' outputs. Each is started before the last is waited for, so at most two hold work space."""
    outputs: list[mx.array] = []
    for output in batches:
        mx.async_eval(output)
        mx.eval(outputs[-1:])
        outputs.append(output)
    return mx.concatenate(outputs)


def _apart(features: mx.array, counts: list[int]) -> list[mx.array]:
    """Copies, since a slice would keep the whole alive."""
    return [features[mx.arange(end - n, end)] for n, end in zip(counts, np.cumsum(counts).tolist(), strict=True)]


def _layer_bytes(config: Any, dtype: mx.Dtype) -> int:
    """A patch's work space in two layers."""
    return 2 * (3 * config.intermediate_size + 8 * config.hidden_size) * dtype.size


class _TileTower(Tower):
    """For images that come as square tiles of one size."""

    def __init__(self, module: Any, dtype: mx.Dtype) -> None:
        config = module.config.vision_config
        patches = (config.image_size // config.patch_size) ** 2
        # MLX's attention writes out its scores at head sizes for which it has no kernel.
        fused = config.hidden_size // config.num_attention_heads in (64, 128)
        scores = 0 if fused else 2 * config.num_attention_heads * patches * dtype.size
        super().__init__(module, _layer_bytes(config, dtype) + scores + 24 * config.patch_size**2, patches)
        self._dtype = dtype

    def _encode(self, images: list[np.ndarray]) -> list[mx.array]:
        features = _in_turn(self._batches([tile for image in images for tile in image]))
        return _apart(features.flatten(0, 1), [len(image) * features.shape[1] for image in images])

    def _batches(self, tiles: list[np.ndarray]) -> Iterator[mx.array]:
        """cuDNN plans each new shape for 50 ms, so a batch holds 16 tiles, 4 or 1."""
        while tiles:
            size = next(n for n in (16, 4, 1) if n <= min(len(tiles), self._batch_patches // self._least_patches))
            yield self._forward(mx.array(np.stack(tiles[:size]))).astype(self._dtype)
            del tiles[:size]

    def _forward(self, tiles: mx.array) -> mx.array:
        """-> (tiles, tokens, width)"""
        raise NotImplementedError


class Idefics3Tower(_TileTower):
    """Takes the Tiler's bytes, which reach the device in a quarter of the time that floats would."""

    def __init__(self, module: Any, checkpoint: Checkpoint) -> None:
        super().__init__(module, module.vision_model.post_layernorm.weight.dtype)
        self._levels = mx.array(pixel_levels(checkpoint.processor))
        # Every tile has the same positions: those that the library adds to patches of zeros.
        blank, side = copy.copy(module.vision_model.embeddings), module.vision_model.embeddings.num_patches_per_side
        blank.patch_embedding = mx.zeros_like
        self._positions = blank(mx.zeros((1, side, side, 1)), mx.ones((1, side, side), mx.bool_))
        mx.eval(self._positions)

    def _images(self, prompt: Prompt) -> Iterator[tuple[int, np.ndarray]]:
        images = np.split(prompt.media["pixel_values"], np.cumsum(prompt.media["tile_counts"])[:-1])
        return zip(prompt.image_digests, images, strict=True)

    def _forward(self, tiles: mx.array) -> mx.array:
        tower = self._module.vision_model
        pixels = self._levels.flatten()[tiles + mx.array([0, 256, 512], mx.uint16)]
        patches = tower.embeddings.patch_embedding(pixels).flatten(1, 2) + self._positions
        hidden = tower.post_layernorm(tower.encoder(patches.astype(self._dtype))[0])
        return self._module.connector(hidden.astype(pixels.dtype))
