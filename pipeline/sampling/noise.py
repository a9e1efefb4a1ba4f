"""Counter-based randomness: every number is a hash of (seed, sample, step, proposal, position)."""

import hashlib
from functools import lru_cache

import mlx.core as mx
import numpy as np

# A little under 2**-32, so that float32 never rounds a uniform number up to 1.
_TO_UNIT = 2.3283e-10


def sequence_key(seed: int, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=8).digest(), "little")


def step_keys(sequence_keys: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """(B, 2) uint32: output number `steps` of the SplitMix64 stream that each uint64 key starts."""
    x = sequence_keys + (steps.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return (x ^ x >> 31).view(np.uint32).reshape(-1, 2)


def race(weights: mx.array, keys: mx.array, proposals: int, level: int) -> mx.array:
    """Draw (B, proposals) positions in proportion to `weights`, which is (B, 1 or proposals, N).

    The winner has the highest weight over an exponential number. Unlike a search of cumulative sums, this
    seldom changes when the weights change by rounding. Races at different `level`s are independent.
    """
    return _race(weights, keys, _counters(proposals, weights.shape[2], level))


@mx.compile
def _race(weights: mx.array, keys: mx.array, counters: mx.array) -> mx.array:
    x = (counters ^ keys[:, :1, None]) * _word(0x7FEB352D)
    x = ((x ^ x >> 16) + keys[:, 1:, None]) * _word(0x846CA68B)
    x = (x ^ x >> 15) * _word(0x9E3779B1)
    # Winners have the smallest numbers, where float32 keeps all 32 bits.
    exponential = -mx.log1p((x.astype(mx.float32) + 0.5) * -_TO_UNIT)
    return mx.argmax(weights / exponential, axis=2)


def _word(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


@lru_cache(maxsize=32)
def _counters(proposals: int, size: int, level: int) -> mx.array:
    """Scrambled counters (proposals, size). A proposal's do not depend on how many others there are."""
    words = step_keys(np.array([level], np.uint64), np.arange(proposals * size))[:, 0]
    return mx.array(words.reshape(proposals, size).copy())
