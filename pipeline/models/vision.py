"""A vision model: its tower turns images into embeddings, which take the places of the image tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.model import Model, Span
from pipeline.models.towers import Idefics3Tower
from pipeline.prompts.tiles import Tiler
from pipeline.records import Prompt

_BATCHED = {"idefics3", "smolvlm"}
"""The families in which embeddings are all that the language model gets from an image."""


class VisionModel(Model):
    def __init__(self, module: Any, checkpoint: Checkpoint) -> None:
        super().__init__(module)
        self.batches = checkpoint.config["model_type"] in _BATCHED and Tiler.serves(checkpoint.processor)
        self._image_token = checkpoint.image_token
        self._tower = Idefics3Tower(module, checkpoint) if self.batches else None

    def reserve(self, allowed: int) -> int:
        return self._tower.reserve(allowed) if self._tower else 0

    def prefill(self, tokens: np.ndarray, cache: list[Any], spans: Sequence[Span]) -> None:
        assert self._tower
        ids, places = mx.array(tokens), tokens == self._image_token
        embeddings = self.module.get_input_embeddings(ids, None).inputs_embeds
        if shown := [span for span, row in zip(spans, places, strict=False) if row.any()]:
            tasks = [span.task for span in shown if span.task.embedded is None]
            for task, features in zip(tasks, self._tower.features([task.prompt for task in tasks]), strict=True):
                task.embedded = features
            parts = []
            for span in shown:
                seen = span.task.prompt.tokens[: span.end] == self._image_token
                parts.append(span.task.embedded[int(seen[: span.start].sum()) : int(seen.sum())])
            embeddings[tuple(map(mx.array, np.nonzero(places)))] = mx.concatenate(parts)
        self.module.language_model(ids, inputs_embeds=embeddings, cache=cache)

    def step(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return self.module.language_model(tokens[:, None], cache=cache).logits.squeeze(1)

    def start_alone(self, prompt: Prompt, cache: list[Any]) -> Callable[[mx.array], mx.array]:
        """The whole prompt goes in at once, as not every family can take its images in chunks."""
        features, options = self._embed(prompt)
        options |= {name: value for name, value in features.to_dict().items() if value is not None}

        def step(token: mx.array) -> mx.array:
            nonlocal options
            ids = mx.array(prompt.tokens[None]) if "inputs_embeds" in options else token[None]
            output = self.module.language_model(ids, cache=cache, logits_to_keep=1, **options)
            carried = {name: getattr(output, name) for name in ("cross_attention_states", "encoder_outputs")}
            options = {name: value for name, value in carried.items() if value is not None}
            return output.logits[:, -1]

        return step

    def _embed(self, prompt: Prompt) -> tuple[Any, dict[str, Any]]:
        """The prompt's features, and the processor's outputs other than pixels."""
        options = {name: mx.array(x) if isinstance(x, np.ndarray) else x for name, x in prompt.media.items()}
        ids, pixels = mx.array(prompt.tokens[None]), options.pop("pixel_values", None)
        return self.module.get_input_embeddings(ids, pixels, mask=mx.ones_like(ids), **options), options
