"""A vision model: its tower turns images into embeddings, which take the places of the image tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.model import Model, Span
from pipeline.models.towers import RowTower, Tower, library_inputs
from pipeline.records import Prompt


class VisionModel(Model):
    """Any of mlx-vlm's models, run one row at a time as `mlx_vlm.generate` would."""

    batches = False

    def __init__(self, module: Any, checkpoint: Checkpoint) -> None:
        super().__init__(module)
        self._checkpoint = checkpoint

    def step(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return self.module.language_model(tokens[:, None], cache=cache).logits.squeeze(1)

    def start_alone(self, prompt: Prompt, cache: list[Any]) -> Callable[[mx.array], mx.array]:
        """The whole prompt goes in at once, as not every family can take its images in chunks."""
        tokens, pixels, options = library_inputs(prompt, self._checkpoint)
        features = self.module.get_input_embeddings(tokens, pixels, mask=mx.ones_like(tokens), **options)
        options |= {name: value for name, value in features.to_dict().items() if value is not None}

        def step(token: mx.array) -> mx.array:
            nonlocal options
            ids = tokens if "inputs_embeds" in options else token[None]
            output = self.module.language_model(ids, cache=cache, logits_to_keep=1, **options)
            carried = {name: getattr(output, name) for name in ("cross_attention_states", "encoder_outputs")}
            options = {name: value for name, value in carried.items() if value is not None}
            return output.logits[:, -1]

        return step


class BatchedVisionModel(VisionModel):
    """A model whose language part gets nothing from an image but embeddings. A family that needs more extends it."""

    batches = True

    def __init__(self, module: Any, checkpoint: Checkpoint, tower: Tower | None = None) -> None:
        super().__init__(module, checkpoint)
        self._image_token, self._tower = checkpoint.image_token, tower or RowTower(module, checkpoint)

    def reserve(self, allowed: int) -> int:
        return self._tower.reserve(allowed)

    def warm_up(self) -> None:
        self._tower.warm_up()

    def forget(self) -> None:
        self._tower.forget()

    def prefill(self, tokens: np.ndarray, cache: list[Any], spans: Sequence[Span]) -> None:
        ids, places = mx.array(tokens), tokens == self._image_token
        for row, span in zip(places, spans, strict=True):
            row[span.end - span.start if span.task and span.task.prompt.media else 0 :] = False
        options = self._embed(ids)
        features = self._features([span for span, row in zip(spans, places, strict=True) if row.any()])
        if features is not None:
            embeddings = options["inputs_embeds"]
            embeddings[tuple(map(mx.array, np.nonzero(places)))] = features[:, : embeddings.shape[-1]]
        self.module.language_model(ids, cache=cache, **options, **self._options(spans, places, features))

    def _embed(self, tokens: mx.array) -> dict[str, Any]:
        """What the language model takes for these tokens as text, `inputs_embeds` among it."""
        return {"inputs_embeds": self.module.get_input_embeddings(tokens, None).inputs_embeds}

    def _options(self, spans: Sequence[Span], places: np.ndarray, features: mx.array | None) -> dict[str, Any]:
        """What else it takes. `places` (B, L) marks the image tokens, for each of which `features` has a row."""
        return {}

    def _features(self, spans: list[Span]) -> mx.array | None:
        tasks = [span.task for span in spans if span.task.embedded is None]
        for task, features in zip(tasks, self._tower.features([task.prompt for task in tasks]), strict=True):
            task.embedded = features
        parts = []
        for span in spans:
            seen = span.task.prompt.tokens[: span.end] == self._image_token
            parts.append(span.task.embedded[int(seen[: span.start].sum()) : int(seen.sum())])
        return mx.concatenate(parts) if parts else None
