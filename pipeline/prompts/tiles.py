"""SmolVLM's and Idefics3's tiles, equal bit for bit to their processor's.

That processor copies each photo a dozen times, partly in float64, and adds a 36 MB mask of ones. Here a photo
stays in Pillow, which resizes with the GIL released, until one table look-up writes the float32 result.
"""

import math
import sys
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

_PROCESSORS = ("mlx_vlm.models.idefics3.", "mlx_vlm.models.smolvlm.")
_STEPS = ("do_resize", "do_rescale", "do_normalize")


class Tiler:
    @staticmethod
    def serves(processor: Any) -> bool:
        return type(processor).__module__.startswith(_PROCESSORS) and all(
            getattr(processor.image_processor, step) for step in _STEPS
        )

    def __init__(self, processor: Any, max_side: int | None) -> None:
        settings = processor.image_processor
        self._processor = processor
        self._resample = Image.Resampling(settings.resample)
        self._splits = settings.do_image_splitting
        self._tile = settings.max_image_size["longest_edge"]
        self._side = settings.size["longest_edge"]
        if max_side is not None and max_side < self._side:
            # Edges are later rounded up to whole tiles, which must not take them past the bound.
            self._side = max_side // self._tile * self._tile or max_side
        ramp = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        scaled = settings.rescale(ramp, settings.rescale_factor)
        self._levels = settings.normalize(scaled, settings.image_mean, settings.image_std)[:, 0].copy()

    def count_tokens(self, height: int, width: int) -> int:
        """The image slots that a photo of this size fills."""
        return (math.prod(self._grid(height, width)) + 1) * self._processor.image_seq_len

    def widen(self, text: str, images: list[Image.Image]) -> str:
        """The text with each placeholder replaced by the tokens of its image's tiles."""
        processor = self._processor
        spell = sys.modules[type(processor).__module__].get_image_prompt_string
        whole = getattr(processor, "global_image_tag", None) or processor.global_image_token
        words = (processor.image_seq_len, processor.fake_image_token, processor.image_token, whole)
        first, *rest = text.split(processor.image_token)
        return first + "".join(
            spell(*self._grid(image.height, image.width), *words) + after
            for image, after in zip(images, rest, strict=True)
        )

    def pixel_values(self, images: list[Image.Image]) -> np.ndarray:
        """float32 (1, tiles, 3, side, side): for each image its tiles row by row, then the whole of it."""
        tiles = [tile for image in images for tile in self._cut(image)]
        values = np.empty((1, len(tiles), 3, self._tile, self._tile), np.float32)
        for planes, tile in zip(values[0], tiles, strict=True):
            for channel, plane in enumerate(planes):
                # Any mode but "raise" writes straight into `out`.
                self._levels[channel].take(tile[..., channel], out=plane, mode="wrap")
        return values

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        return get_resize_output_image_size(np.empty((0, height, width)), self._side)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns of tiles, or zeros for an image that is shown only whole."""
        height, width = self._scaled(height, width)
        if not self._splits or max(height, width) <= self._tile:
            return 0, 0
        aspect = width / height
        if width >= height:
            columns = math.ceil(width / self._tile)
            return math.ceil(int(columns * self._tile / aspect) / self._tile), columns
        rows = math.ceil(height / self._tile)
        return rows, math.ceil(int(rows * self._tile * aspect) / self._tile)

    def _cut(self, image: Image.Image) -> list[np.ndarray]:
        """uint8 (side, side, 3) each."""
        side, tiles = self._tile, []
        rows, columns = self._grid(image.height, image.width)
        height, width = self._scaled(image.height, image.width)
        image = image.resize((width, height), self._resample)
        if rows:
            image = image.resize((columns * side, rows * side), self._resample)
            tiles = [tile for band in np.vsplit(np.asarray(image), rows) for tile in np.hsplit(band, columns)]
        return [*tiles, np.asarray(image.resize((side, side), self._resample))]
