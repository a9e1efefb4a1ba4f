"""Vectors as bit patterns: integer operators, table look-ups and 16-bit floats.

`&`, `|`, `<<` and `>>` treat each lane of a `Vector` as an unsigned 32-bit word.
"""

import operator
import platform
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pipeline.cpu.simd import (
    F32,
    FEATURES,
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    call,
    define_operator,
    floats,
    instruction,
    read,
    repeat,
    vector,
    write,
)

CONVERTS_FLOAT16 = "+f16c" in FEATURES or platform.machine() == "aarch64"
"""Whether `widen` and `narrow` can be compiled."""
FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""The kinds of stored number."""

_LARGEST_FLOAT16 = 65504.0
_EIGHT_FLOATS, _EIGHT_WORDS = ir.VectorType(F32, 8), ir.VectorType(I32, 8)
_EIGHT_HALVES, _EIGHT_SHORTS = ir.VectorType(ir.HalfType(), 8), ir.VectorType(ir.IntType(16), 8)
_FIELD_SHIFTS = list(range(0, 32, 4))


def _bitwise(name: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.bitcast(getattr(builder, name)(*(builder.bitcast(v, WORDS) for v in values)), FLOATS)

    return emit


for _operator, _name in (
    (operator.and_, "and_"),
    (operator.or_, "or_"),
    (operator.lshift, "shl"),
    (operator.rshift, "lshr"),
):
    define_operator(_operator, _bitwise(_name), types.uint32)


@instruction(vector, floats, vector, types.int64)
def look_up(builder: ir.IRBuilder, table: ir.Value, codes: ir.Value, bits: ir.Value) -> ir.Value:
    """`table[code]` for each lane. Codes are below `2 ** bits`, and the table has at least 16 entries."""
    codes = builder.bitcast(codes, WORDS)

    def gathered() -> ir.Value:
        out = FLOATS(None)
        for lane in map(I32, range(LANES)):
            entry = builder.load(builder.gep(table, [builder.extract_element(codes, lane)]))
            out = builder.insert_element(out, entry, lane)
        return out

    def permuted() -> ir.Value:
        if LANES == 16:
            return call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, read(builder, table, FLOATS), codes)
        halves = (read(builder, builder.gep(table, [I64(start)]), FLOATS) for start in (8, 0))
        high, low = (call(builder, "llvm.x86.avx2.permps", FLOATS, half, codes) for half in halves)
        return builder.select(builder.icmp_signed(">", codes, WORDS([7] * LANES)), high, low)

    if "+avx2" not in FEATURES:
        return gathered()
    out = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed("<=", bits, I64(4)), likely=True) as branches:
        for branch, way in zip(branches, (permuted, gathered), strict=True):
            with branch:
                builder.store(way(), out)
    return builder.load(out)


@instruction(vector, floats, types.int64)
def split_fields(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value) -> ir.Value:
    """The eight 4-bit fields of the word at `address`, a lane each, then those of the word `stride` on."""
    words = repeat(builder, read(builder, address, I32))
    if LANES == 16:
        second = repeat(builder, read(builder, builder.gep(address, [stride]), I32))
        words = builder.shuffle_vector(words, second, WORDS([*range(8), *range(24, 32)]))
    fields = builder.and_(builder.lshr(words, WORDS(_FIELD_SHIFTS * (LANES // 8))), WORDS([15] * LANES))
    return builder.bitcast(fields, FLOATS)


@instruction(types.void, floats, floats, types.int32)
def join_fields(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, shift: ir.Value) -> None:
    """Write one word, whose 4-bit fields are the bits from `shift` up of eight words at `source`."""
    words = builder.lshr(read(builder, source, _EIGHT_WORDS), repeat(builder, shift, 8))
    fields = builder.shl(builder.and_(words, _EIGHT_WORDS([15] * 8)), _EIGHT_WORDS(_FIELD_SHIFTS))
    write(builder, target, call(builder, "llvm.vector.reduce.or.v8i32", I32, fields))


@instruction(types.void, floats, floats, types.int64, types.int64)
def widen(builder: ir.IRBuilder, *values: ir.Value) -> None:
    """`widen(target, source, count, kind)` reads numbers of a kind as float32. `count` is a multiple of 8."""

    def from_bfloat16(x: ir.Value) -> ir.Value:
        return builder.shl(builder.zext(x, _EIGHT_WORDS), _EIGHT_WORDS([16] * 8))

    ways = {
        FLOAT32: (_EIGHT_FLOATS, lambda x: x),
        FLOAT16: (_EIGHT_HALVES, lambda x: builder.fpext(x, _EIGHT_FLOATS)),
        BFLOAT16: (_EIGHT_SHORTS, from_bfloat16),
    }
    _convert(builder, ways, *values)


@instruction(types.void, floats, floats, types.int64, types.int64)
def narrow(builder: ir.IRBuilder, *values: ir.Value) -> None:
    """The reverse of `widen`, rounding to even. What float16 cannot hold becomes its largest number."""

    def to_float16(x: ir.Value) -> ir.Value:
        for order, limit in ((">", _LARGEST_FLOAT16), ("<", -_LARGEST_FLOAT16)):
            limits = _EIGHT_FLOATS([limit] * 8)
            x = builder.select(builder.fcmp_ordered(order, x, limits), limits, x)
        return builder.fptrunc(x, _EIGHT_HALVES)

    def to_bfloat16(x: ir.Value) -> ir.Value:
        sixteen = _EIGHT_WORDS([16] * 8)
        odd = builder.and_(builder.lshr(x, sixteen), _EIGHT_WORDS([1] * 8))
        rounded = builder.add(builder.add(x, odd), _EIGHT_WORDS([0x7FFF] * 8))
        return builder.trunc(builder.lshr(rounded, sixteen), _EIGHT_SHORTS)

    ways = {
        FLOAT32: (_EIGHT_FLOATS, lambda x: x),
        FLOAT16: (_EIGHT_FLOATS, to_float16),
        BFLOAT16: (_EIGHT_WORDS, to_bfloat16),
    }
    _convert(builder, ways, *values)


def _convert(
    builder: ir.IRBuilder, ways: dict[int, tuple[ir.Type, Callable[..., ir.Value]]], *values: ir.Value
) -> None:
    target, source, count, kind = values

    def eighth(start: ir.Value, form: ir.Type, index: ir.Value) -> ir.Value:
        return builder.gep(builder.bitcast(start, form.as_pointer()), [index])

    for number, (form, convert) in ways.items():
        with (
            builder.if_then(builder.icmp_signed("==", kind, I64(number))),
            cgutils.for_range(builder, builder.lshr(count, I64(3))) as loop,
        ):
            value = convert(read(builder, eighth(source, form, loop.index), form))
            write(builder, eighth(target, value.type, loop.index), value)
