"""Which tokens each sequence's JSON Schema allows next.

A worker thread waits for a draw, advances the matchers and finds their next masks, all while the main
thread launches the next forward pass. MLX and llguidance both release the GIL for their part.
"""

import json
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from xxhash import xxh3_128_intdigest

from pipeline.errors import RowError
from pipeline.sampling.blocks import padded_size
from pipeline.sampling.grammar import schema_grammar

_MOST_MASKS = 1024
_SLICE_LENGTHS = (2, 4, 6, 8, 10, 14, 20, 30)


class _Mask(NamedTuple):
    digest: int
    words: np.ndarray
    """uint32, a bit a token."""


@dataclass(slots=True)
class _Constraint:
    schema: str
    matcher: LLMatcher
    mask: _Mask


class _MaskTable:
    """The masks seen lately, on the device. A grammar has few, and sending each row's at each step would be slow."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._parts: list[mx.array] = []

    def gather(self, masks: list[_Mask]) -> mx.array:
        """(masks, words)"""
        if len(self._rows) > _MOST_MASKS:
            self._rows, self._parts = {}, []
        if new := {mask.digest: mask.words for mask in masks if mask.digest not in self._rows}:
            self._rows |= {digest: len(self._rows) + row for row, digest in enumerate(new)}
            self._parts = [mx.concatenate([*self._parts, mx.array(np.stack(list(new.values())))])]
        return self._parts[0][mx.array([self._rows[mask.digest] for mask in masks])]


class SchemaMasks:
    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._hf_tokenizer = tokenizer
        self._end_tokens = sorted(end_tokens)
        self._size = padded_size(max(vocab_size, len(tokenizer)))
        self._constraints: dict[int, _Constraint] = {}
        self._table = _MaskTable()
        self._anything = _Mask(-1, np.full(self._size // 32, 0xFFFFFFFF, np.uint32))
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="schema-masks")
        self._start = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        ends = self._end_tokens or None
        # llguidance admits a slice of the vocabulary at once. Its own are too coarse near a string's maxLength.
        spaces, *_, text = LLTokenizer.json_slices()
        slices = [spaces, *(f"{text.removesuffix('+')}{{1,{length}}}" for length in _SLICE_LENGTHS), text]
        return from_tokenizer(self._hf_tokenizer, self._size, ends, slices=slices)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(4)  # More were no faster at 64 rows, on 16 cores.

    def join(self, slot: int, schema: str) -> None:
        try:
            start = self._start(schema)
        except ValueError as error:
            raise RowError("schema_failed", str(error)) from error
        _raise_if_failed(start.matcher)
        self._constraints[slot] = _Constraint(schema, start.matcher.deep_copy(), start.mask)

    def leave(self, slot: int) -> None:
        del self._constraints[slot]
        if not self._constraints:  # As after running out of memory, which may have left garbage in the table.
            self._table = _MaskTable()

    def is_complete(self, slot: int, text: str) -> bool:
        """Whether the answer is a whole, valid value. Raises RowError if it broke the schema."""
        constraint = self._constraints[slot]
        _raise_if_failed(constraint.matcher)
        complete = constraint.matcher.is_stopped() and constraint.matcher.is_accepting()
        # A grammar counts a key each time it is written, and a parser only once.
        if complete and '"minProperties"' in constraint.schema:
            json.loads(text, object_pairs_hook=_raise_if_repeated, parse_int=str)
        return complete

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
        self, tokens: mx.array, lanes: np.ndarray, constraints: list[_Constraint]
    ) -> tuple[np.ndarray, list[bool]]:
        drawn = np.array(tokens)
        matchers = [constraint.matcher for constraint in constraints]
        self._executor.consume_token_par(list(zip(matchers, drawn[lanes].tolist(), strict=True)))
        for constraint, mask in zip(constraints, self._next_masks(matchers), strict=True):
            constraint.mask = mask
        return drawn, [matcher.is_stopped() for matcher in matchers]

    def _compile(self, schema: str) -> _Constraint:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, schema_grammar(schema), log_level=0, limits=limits)
        return _Constraint(schema, matcher, self._next_masks([matcher])[0])

    def _next_masks(self, matchers: list[LLMatcher]) -> list[_Mask]:
        words = np.empty((len(matchers), self._size // 32), np.int32)
        fill_next_token_bitmask_par(self._executor, [(m, row) for row, m in enumerate(matchers)], words)
        return [_Mask(xxh3_128_intdigest(row.data), row) for row in words.view(np.uint32)]


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = " ".join(matcher.get_error().split())[:400]
        raise RowError("schema_failed", f"the answer could not be held to the schema: {cause}")


def _raise_if_repeated(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            message = f"the answer repeats the key {json.dumps(key)}, and its schema has minProperties"
            raise RowError("schema_failed", message)


@mx.compile
def _forbid(logits: mx.array, words: mx.array) -> mx.array:
    groups = logits.reshape(len(logits), -1, 32)
    bits = words[:, : groups.shape[1], None] & mx.array(1 << np.arange(32, dtype=np.uint32))
    return mx.where(bits != 0, groups, -mx.inf).reshape(logits.shape)
