"""Kernel sources. A `.inc` file is the body of one kernel, and the headers hold what they share.

`.h` files are in the C++ that Metal and CUDA have in common, given the few words that metal.h and cuda.h define.
`.cuh` files, and causal.inc, are for NVIDIA's tensor cores.

Each kernel is compiled for one format, whose constants go ahead of the headers. Lengths are never constants.
"""

from importlib.resources import files
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.kv import layout, store
from pipeline.kv.format import Format
from pipeline.kv.levels import STRETCHES, levels
from pipeline.kv.rotation import is_hadamard, signs

THREADS = 128
TYPES = {mx.float32: "float", mx.float16: "float16_t", mx.bfloat16: "bfloat16_t"}


def read(*names: str) -> str:
    return "".join(files(__name__).joinpath(name).read_text() for name in names)


def literal(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return "{" + ", ".join(map(literal, value)) + "}"
    if isinstance(value, float | np.floating):
        return f"{float(value)!r}f"
    return str(int(value) if isinstance(value, bool) else value)


def defines(**constants: Any) -> str:
    return "".join(f"#define {name} {literal(value)}\n" for name, value in constants.items())


def format_constants(form: Format) -> str:
    """What layout.h and codec.h need to know."""
    source = defines(
        **{name: getattr(layout, name) for name in ("PAGE", "ANCHORS", "RING", "EXACT")},
        **{name: getattr(store, name) for name in ("SLOT", "LENGTH", "TABLE")},
        HEADS=form.heads,
        DIM=form.dim,
        INVERSE_ROOT_DIM=form.dim**-0.5,
        WINDOW=form.window or 0,
        WINDOW_PAGES=layout.window_pages(form.window or 0),
        COMPRESSED=form.compressed,
        KEY_BITS=int(form.widths.keys),
        VALUE_BITS=int(form.widths.values),
        KEY_WORDS=form.keys.words,
        PAGE_WORDS=form.words,
        STRETCH_COUNT=len(STRETCHES),
    )
    source += f"typedef {TYPES[form.dtype]} T;\ntypedef {TYPES[form.exact_dtype]} Exact;\n"
    if form.compressed and is_hadamard(form.dim):
        flips = np.packbits(signs(form.dim) < 0, bitorder="little").view("<u4")
        source += f"CONSTANT uint SIGNS[] = {literal([f'{word}u' for word in flips])};\n"
    if form.compressed:
        source += f"CONSTANT float STRETCHES[] = {literal(STRETCHES)};\n"
        source += f"CONSTANT float KEY_LEVELS[] = {literal(levels(int(form.widths.keys)))};\n"
        source += f"CONSTANT float VALUE_LEVELS[] = {literal(levels(int(form.widths.values)))};\n"
    return source
