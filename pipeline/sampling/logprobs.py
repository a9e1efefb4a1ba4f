"""Log-probabilities under the model's own distribution, before any temperature, penalty or mask."""

import mlx.core as mx
import numpy as np

from pipeline.records import LEAST_LOGPROB, TokenLogprob
from pipeline.sampling.blocks import BLOCK, best_blocks
from pipeline.sampling.text import Vocabulary


class Logprobs:
    def __init__(self, vocabulary: Vocabulary, slots: int) -> None:
        self._vocabulary = vocabulary
        self._alternatives = np.zeros(slots + 1, np.int32)
        self._records: dict[int, bytearray] = {}
        """For each slot, its rows of `measure` so far, cut to its own number of alternatives."""
        self._labels: dict[int, tuple[str, list[int]]] = {}

    def join(self, slot: int, alternatives: int) -> None:
        self._alternatives[slot] = alternatives
        self._records[slot] = bytearray()

    def leave(self, slot: int) -> None:
        self._alternatives[slot] = 0
        del self._records[slot]

    def measure(self, logits: mx.array, tokens: mx.array, slots: np.ndarray) -> mx.array:
        """(B, 1 + alternatives, 2) float32 pairs of token and logprob: the drawn one, then the likeliest."""
        most = int(self._alternatives[slots].max())
        return _measure(logits, tokens, most + -most % 5)

    def record(self, slots: np.ndarray, measured: np.ndarray) -> None:
        counts = (self._alternatives[slots] + 1).tolist()
        for slot, count, pairs in zip(slots.tolist(), counts, measured, strict=True):
            self._records[slot] += pairs[:count].tobytes()

    def report(self, slot: int) -> list[TokenLogprob]:
        pairs = np.frombuffer(self._records[slot], np.float32).reshape(-1, 2)
        tokens = pairs[:, 0].astype(np.int32).tolist()
        for token in set(tokens).difference(self._labels):
            piece = self._vocabulary.piece(token)
            self._labels[token] = piece.decode(errors="replace"), list(piece)
        values = np.fmax(pairs[:, 1], LEAST_LOGPROB).tolist()
        entries = [TokenLogprob(*self._labels[t], value) for t, value in zip(tokens, values, strict=True)]
        stride = int(self._alternatives[slot]) + 1
        for start in range(0, len(entries), stride):
            entries[start].top = entries[start + 1 : start + stride]
        return entries[::stride]


def _measure(logits: mx.array, drawn: mx.array, alternatives: int) -> mx.array:
    tokens = drawn[:, None]
    if alternatives:
        numbers, candidates = best_blocks(logits, alternatives)
        places = mx.argsort(-candidates, axis=1)[:, :alternatives]
        likeliest = mx.take_along_axis(numbers, places // BLOCK, axis=1) * BLOCK + places % BLOCK
        tokens = mx.concatenate([tokens, likeliest], axis=1)
    total = mx.logsumexp(logits.astype(mx.float32), axis=1, keepdims=True)
    # One array, since each read costs the host a transfer. float32 holds a token's id exactly.
    return mx.stack([tokens.astype(mx.float32), mx.take_along_axis(logits, tokens, axis=1) - total], axis=2)
