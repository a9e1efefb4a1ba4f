"""The register-tiled float32 products that the linear layers and attention are built on."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pipeline.cpu.simd import (
    F32,
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    call,
    floats,
    instruction,
    prefetch,
    read,
    repeat,
    vector,
    write,
)

PANEL = 64 if LANES == 16 else 16
"""Columns made at once. With `TILE_ROWS` rows, the sums fill three quarters of the vector registers on x86."""
TILE_ROWS = 6
_HALF = PANEL // 2
_FLOATS, _WORDS = ir.VectorType(F32, _HALF), ir.VectorType(I32, _HALF)
_int = types.int64
_words = types.CPointer(types.uint32)


@instruction(types.void, floats, _int, floats, _int, _int, floats, _int, _int, _int, types.boolean)
def multiply(builder: ir.IRBuilder, *values: ir.Value) -> None:
    """`multiply(c, c_stride, a, a_stride, a_step, b, b_stride, rows, depth, add)`: c = a @ b, or c += a @ b.

    c is (rows, PANEL). a is (rows, depth), with `a_step` elements between columns, and b is
    (depth, PANEL). Strides are between rows. A row's result does not depend on the rows that come with it.
    """
    _emit_call(builder, "multiply", values)


@instruction(types.void, floats, _int, floats, _int, _int, _words, _int, _int, _int, types.boolean)
def multiply_bfloat16(builder: ir.IRBuilder, *values: ir.Value) -> None:
    """As `multiply`. Word j of a row of b holds column j in its low half, and j + PANEL / 2 in its high."""
    _emit_call(builder, "multiply_bfloat16", values)


@instruction(vector, floats, floats, _int, _int)
def dots(builder: ir.IRBuilder, probe: ir.Value, rows: ir.Value, stride: ir.Value, depth: ir.Value) -> ir.Value:
    """The inner products of `probe` with LANES rows, a lane each. `depth` is rounded up to whole vectors."""
    running = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(LANES)]
    with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (axis, _):
        x = read(builder, builder.gep(probe, [axis]), FLOATS)
        for row, held in enumerate(running):
            y = read(builder, builder.gep(rows, [builder.add(builder.mul(stride, I64(row)), axis)]), FLOATS)
            builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, builder.load(held)), held)
    # Adding neighbouring lanes of two vectors at once takes far fewer shuffles than a sum across each.
    sums = [builder.load(held) for held in running]
    evens, odds = (WORDS(list(range(start, 2 * LANES, 2))) for start in (0, 1))
    while len(sums) > 1:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [builder.fadd(*(builder.shuffle_vector(*pair, lanes) for lanes in (evens, odds))) for pair in pairs]
    return sums[0]


def _emit_call(builder: ir.IRBuilder, name: str, values: tuple[ir.Value, ...]) -> None:
    """One copy of the loops serves every call in a function, which keeps compiling short."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [v.type for v in values]), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _emit_rows(ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.call(function, values)


def _emit_rows(builder: ir.IRBuilder, *values: ir.Value) -> None:
    c, c_stride, a, a_stride, a_step, b, b_stride, rows, depth, add = values
    with cgutils.for_range_slice(builder, I64(0), rows, I64(TILE_ROWS)) as (first, _):
        left = builder.sub(rows, first)
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed(">=" if count == TILE_ROWS else "==", left, I64(count))):
                indices = [builder.add(first, I64(row)) for row in range(count)]
                c_rows = [builder.gep(c, [builder.mul(index, c_stride)]) for index in indices]
                a_rows = [builder.gep(a, [builder.mul(index, a_stride)]) for index in indices]
                _emit_tile(builder, c_rows, a_rows, a_step, b, b_stride, depth, add)
    builder.ret_void()


def _emit_tile(
    builder: ir.IRBuilder,
    c_rows: list[ir.Value],
    a_rows: list[ir.Value],
    a_step: ir.Value,
    b: ir.Value,
    b_stride: ir.Value,
    depth: ir.Value,
    add: ir.Value,
) -> None:
    targets = [builder.gep(row, [I64(half * _HALF)]) for row in c_rows for half in range(2)]
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in targets]
    with builder.if_then(add):
        for target, running in zip(targets, sums, strict=True):
            builder.store(read(builder, target, _FLOATS), running)
    with cgutils.for_range(builder, depth) as loop:
        halves = _emit_columns(builder, builder.gep(b, [builder.mul(loop.index, b_stride)]))
        for row, a_row in enumerate(a_rows):
            factor = repeat(builder, builder.load(builder.gep(a_row, [builder.mul(loop.index, a_step)])), _HALF)
            for columns, running in zip(halves, sums[2 * row : 2 * row + 2], strict=True):
                name = f"llvm.fmuladd.v{_HALF}f32"
                builder.store(call(builder, name, _FLOATS, factor, columns, builder.load(running)), running)
    for target, running in zip(targets, sums, strict=True):
        write(builder, target, builder.load(running))


def _emit_columns(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    """The two halves of a row of b, as float32."""
    if row.type.pointee == F32:
        return [read(builder, builder.gep(row, [I64(half * _HALF)]), _FLOATS) for half in range(2)]
    # Weights come from main memory, and the CPU's own prefetcher stops at the end of every page.
    for line in range(0, _HALF, 16):
        prefetch(builder, builder.gep(row, [I64(1024 + line)]))
    words = read(builder, row, _WORDS)
    halves = builder.shl(words, _WORDS([16] * _HALF)), builder.and_(words, _WORDS([-(1 << 16)] * _HALF))
    return [builder.bitcast(half, _FLOATS) for half in halves]
