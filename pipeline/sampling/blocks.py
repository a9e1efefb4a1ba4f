"""A row of logits as blocks of tokens, so that a search reads the row once and then only a few blocks."""

import mlx.core as mx

BLOCK = 128


def padded_size(size: int) -> int:
    return size + -size % BLOCK


def pad_to_blocks(logits: mx.array) -> mx.array:
    """Widen (B, V) to whole blocks, with tokens that are never drawn."""
    missing = -logits.shape[1] % BLOCK
    return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf) if missing else logits


def best_blocks(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The `count` blocks of each row with the highest maxima, which hold the row's `count` highest logits.

    Returns their numbers (B, count) and their logits (B, count * BLOCK), or all blocks if there are fewer.
    MLX's own `topk` sorts the whole row on a GPU.
    """
    blocks = logits.reshape(logits.shape[0], -1, BLOCK)
    numbers = mx.argsort(-blocks.max(axis=2), axis=1)[:, :count]
    return numbers, mx.take_along_axis(blocks, numbers[..., None], axis=1).flatten(1)


def power_of_two(size: int, least: int = 1) -> int:
    """Round a size up, so that compiled functions see few shapes."""
    return max(1 << (size - 1).bit_length(), least)
