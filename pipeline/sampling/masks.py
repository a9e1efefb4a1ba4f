"""Forbids, on the device, the tokens that would break each sequence's JSON Schema.

A worker thread waits for a draw, advances the matchers and finds their next masks, all while the main
thread launches the next forward pass. MLX and llguidance both release the GIL for their part.
"""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.sampling.blocks import padded_size, power_of_two
from pipeline.sampling.matchers import Constraint, Mask, Matchers

_MOST_MASKS = 2048


class _MaskTable:
    """The masks seen lately, on the device. A grammar has few, and sending each row's at each step would be slow."""

    def __init__(self, width: int) -> None:
        self._rows: dict[int, int] = {}
        self._words = mx.zeros((1, width), mx.uint32)

    def gather(self, masks: list[Mask]) -> mx.array:
        """(masks, words)"""
        if len(self._rows) + len(masks) > _MOST_MASKS:
            self._rows = {}
        if new := {mask.digest: mask.words for mask in masks if mask.digest not in self._rows}:
            start, end = len(self._rows), len(self._rows) + len(new)
            # It doubles, since MLX keeps a freed buffer of each size that it has had.
            if end > len(self._words):
                self._words = mx.pad(self._words, [(0, power_of_two(end) - len(self._words)), (0, 0)])
            self._words[start:end] = mx.array(np.stack(list(new.values())))
            self._rows.update(zip(new, range(start, end), strict=True))
        return self._words[mx.array([self._rows[mask.digest] for mask in masks])]


class SchemaMasks:
    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        size = padded_size(max(vocab_size, len(tokenizer)))
        self._matchers = Matchers(tokenizer, size, end_tokens)
        self._constraints: dict[int, Constraint] = {}
        self._table = _MaskTable(size // 32)
        self._anything = Mask(-1, np.full(size // 32, 0xFFFFFFFF, np.uint32))
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="schema-masks")

    def join(self, slot: int, schema: str) -> None:
        self._constraints[slot] = self._matchers.open(schema)

    def leave(self, slot: int) -> None:
        self._matchers.close(self._constraints.pop(slot))
        if not self._constraints:  # As after running out of memory, which may have left garbage in the table.
            self._table = _MaskTable(len(self._anything.words))

    def is_complete(self, slot: int, text: str) -> bool:
        return self._constraints[slot].is_complete(text)

    def apply(self, logits: mx.array, lanes: np.ndarray, slots: np.ndarray) -> mx.array:
        """Forbid tokens in these lanes of logits (B, whole blocks), which hold these constrained slots."""
        masks = [self._anything] * len(logits)
        for lane, slot in zip(lanes.tolist(), slots.tolist(), strict=True):
            masks[lane] = self._constraints[slot].mask
        return _forbid(logits, self._table.gather(masks))

    def advance(self, tokens: mx.array, lanes: np.ndarray, slots: np.ndarray) -> Future[tuple[np.ndarray, list[bool]]]:
        """Feed these lanes of `tokens` to these slots' matchers, once the device has drawn them.

        Gives all of `tokens` on the host, and whether each matcher has stopped. No other thread may read
        `tokens`: waiting for an MLX array changes it.
        """
        constraints = [self._constraints[slot] for slot in slots.tolist()]
        return self._worker.submit(self._advance, tokens, lanes, constraints)

    def _advance(
        self, tokens: mx.array, lanes: np.ndarray, constraints: list[Constraint]
    ) -> tuple[np.ndarray, list[bool]]:
        drawn = np.array(tokens)
        return drawn, self._matchers.advance(constraints, drawn[lanes].tolist())


@mx.compile
def _forbid(logits: mx.array, words: mx.array) -> mx.array:
    groups = logits.reshape(len(logits), -1, 32)
    bits = words[:, : groups.shape[1], None] & mx.array(1 << np.arange(32, dtype=np.uint32))
    return mx.where(bits != 0, groups, -mx.inf).reshape(logits.shape)
