"""Fused attention on NVIDIA's tensor cores, straight from the packed pages."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.kv import kernels
from pipeline.kv.backends.contract import KV, Scoring
from pipeline.kv.backends.reference import Reference, join
from pipeline.kv.format import Format
from pipeline.kv.layout import CHUNK, PAGE, coded_pages
from pipeline.kv.levels import level_step, levels
from pipeline.kv.store import TABLE, Store

BLOCKS_WANTED = 1024
"""Decode splits each lane's pages until there are about this many blocks."""
MOST_SPLITS = 64
LEAST_SHARE = 8
"""The fewest pages that are worth a block of their own."""

_SIGNATURES = {
    "write": ("k v lanes first_page pages exact", "done", ["codec.h"]),
    "expand": ("pages lanes", "keys values", ["codec.h"]),
    "causal": ("q k v past_keys past_values sinks", "out", ["tensor_cores.cuh", "causal.cuh"]),
    "decode": (
        "q k v lanes sinks pages exact arrivals",
        "out parts",
        ["codec.h", "tensor_cores.cuh", "softmax.h", "tensor_tiles.cuh"],
    ),
}


def serves(form: Format) -> bool:
    return (
        mx.default_device() == mx.gpu
        and mx.cuda.is_available()
        and int(mx.device_info()["compute_capability_major"]) >= 8
        and form.dtype in (mx.bfloat16, mx.float16)
        and form.dim in (64, 128, 256)
        and (not form.compressed or (form.widths.codec == "turboquant" and max(form.widths[1:]) <= 4))
    )


class Cuda:
    name = "cuda"
    traceable = True

    def __init__(self, form: Format) -> None:
        self._format = form
        # One counter for each query head of a batch small enough to be split.
        self._arrivals = mx.zeros(4 * BLOCKS_WANTED, mx.uint32)
        mx.eval(self._arrivals)

    def write(self, store: Store, fresh: KV, lanes: mx.array, base: int) -> list[mx.array]:
        return _kernel("write", self._format)(
            inputs=[*fresh, lanes, mx.array([base]), store.pages, store.exact],
            **self._blocks(coded_pages(fresh.keys.shape[2]) + 1, len(lanes)),
            output_shapes=[(4,)],
            output_dtypes=[mx.int32],
        )

    def expand(self, store: Store, lanes: mx.array, pages: int) -> KV:
        form = self._format
        keys, values = _kernel("expand", form)(
            inputs=[store.pages, lanes],
            **self._blocks(pages, len(lanes)),
            output_shapes=[(len(lanes), form.heads, pages * PAGE, form.dim)] * 2,
            output_dtypes=[form.dtype] * 2,
        )
        return KV(keys, values)

    def causal(
        self, queries: mx.array, context: Sequence[KV], own: KV, scoring: Scoring, window: int | None
    ) -> mx.array:
        batch, query_heads, tokens, dim = queries.shape
        if tokens == CHUNK and len(context) > 1 and dim <= 128:
            # cuDNN is faster, but plans each new shape for 50 ms. Whole chunks of long prompts have few shapes.
            return Reference().causal(queries, context, own, scoring, window)
        by_token = [x.swapaxes(1, 2) for x in (queries, *own)]
        past = join(*context) if context else by_token[1:]
        kernel = _kernel("causal", self._format, HAS_CONTEXT=bool(context), **_scoring(query_heads, scoring))
        (out,) = kernel(
            inputs=[*by_token, *past, self._sinks(scoring)],
            **self._blocks(-(-tokens * query_heads // self._format.heads // 64), batch),
            output_shapes=[by_token[0].shape],
            output_dtypes=[queries.dtype],
        )
        return out.swapaxes(1, 2)

    def decode(self, store: Store, queries: mx.array, own: KV, lanes: mx.array, scoring: Scoring) -> mx.array:
        form = self._format
        batch, query_heads = queries.shape[:2]
        groups = -(-query_heads // form.heads // 4)
        wanted = BLOCKS_WANTED // (batch * form.heads * groups)
        splits = max(1, min(wanted, MOST_SPLITS, (lanes.shape[1] - TABLE) // LEAST_SHARE))
        # The exact block takes about as long as this many pages.
        exact_cost = 8 if form.compressed else 3
        kernel = _kernel(
            "decode", form, LEAST_SHARE=LEAST_SHARE, EXACT_COST=exact_cost, **_scoring(query_heads, scoring)
        )
        out, _ = kernel(
            inputs=[queries, *own, lanes, self._sinks(scoring), store.pages, store.exact, self._arrivals],
            **self._blocks(splits, batch, groups),
            output_shapes=[queries.shape, (batch, query_heads, splits, form.dim + 2) if splits > 1 else (4,)],
            output_dtypes=[queries.dtype, mx.float32],
        )
        return out

    def _blocks(self, count: int, batch: int, groups: int = 1) -> dict[str, Any]:
        grid = (count * kernels.THREADS, self._format.heads * groups, batch)
        return {"grid": grid, "threadgroup": (kernels.THREADS, 1, 1)}

    def _sinks(self, scoring: Scoring) -> mx.array:
        """Without sinks the kernels never read this input, and any array will do."""
        return self._arrivals if scoring.sinks is None else scoring.sinks


def _scoring(query_heads: int, scoring: Scoring) -> dict[str, Any]:
    return {"QUERY_HEADS": query_heads, "SCALE": float(scoring.scale), "SINKS": scoring.sinks is not None}


def _byte_table(side: str, bits: float) -> dict[str, Any]:
    """The levels as 8-bit integers in four words, as tensor_tiles.cuh looks them up, and the size of a unit."""
    table = levels(int(bits))
    whole = np.round(table / level_step(table)).astype(np.int8)
    words = np.resize(np.abs(whole) if bits == 4 else whole, 16).view("<u4")
    return {f"{side}_BYTES": [f"{word}u" for word in words], f"{side}_STEP": level_step(table)}


@cache
def _kernel(name: str, form: Format, **constants: Any) -> Any:
    inputs, outputs, headers = _SIGNATURES[name]
    constants["PTX_TYPE"] = '"bf16"' if form.dtype == mx.bfloat16 else '"f16"'
    if form.compressed:
        constants |= _byte_table("KEY", form.widths.keys) | _byte_table("VALUE", form.widths.values)
    constants_source = kernels.format_constants(form) + kernels.defines(**constants)
    return mx.fast.cuda_kernel(
        name=name,
        input_names=inputs.split(),
        output_names=outputs.split(),
        header=kernels.read("cuda.h") + constants_source + kernels.read("layout.h", *headers),
        source=kernels.read(f"{name}.inc"),
        # The other kernels follow strides, and a copy of a pool would take their writes.
        ensure_row_contiguous=name == "causal",
    )
