"""Pointers and float32 vectors for Numba kernels.

LLVM splits a `Vector` into whatever registers the CPU has, so one source serves AVX-512, AVX2 and NEON.
Nothing here checks bounds, and nothing here can be called from Python.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
"""Of the CPU that Numba compiles for, in LLVM's words."""
LANES = 16 if "+avx512f" in FEATURES else 8

Pointer = Any
"""A C pointer: `p[i]` reads or writes an element, and `p + i` moves by elements."""
Vector = Any
"""`LANES` floats. Arithmetic and `max` work on two of them, or on one and a number."""

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# Numba's type stubs leave out the options that skip its wrappers, which are half of what it compiles.
jit: Any = numba.njit
routine: Callable[[Callable[..., Any]], Any] = jit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Decorates a function that only kernels call."""


class _VectorType(types.Type):
    pass


vector = _VectorType("Vector")
floats = types.CPointer(types.float32)
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def instruction(result: types.Type, *parameters: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM IR, callable in kernels with this signature."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        template = type(emit.__name__, (ConcreteTemplate,), {"key": emit, "cases": [result(*parameters)]})
        infer_global(emit, types.Function(template))
        lower_builtin(emit, *parameters)(lower)
        return emit

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def repeat(builder: ir.IRBuilder, value: ir.Value, count: int = LANES) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, align: int = 4) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), typ=kind, align=align)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def _at(typing: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`. `index` is a tuple, which may leave out the last axes."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        offset = I64(0)
        for axis, kind in enumerate(index):
            position = context.cast(builder, builder.extract_value(values[1], axis), kind, types.int64)
            offset = builder.add(offset, builder.mul(position, builder.extract_value(view.strides, axis)))
        start = builder.bitcast(view.data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [offset]), view.data.type)

    return types.CPointer(array.dtype)(array, index), lower


at: Any = intrinsic(_at)


@type_callable(operator.add)
def _type_move(context: Any) -> Any:
    return lambda p, count: p(p, types.int64) if isinstance(p, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.int64)
def _move(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@instruction(floats, types.CPointer(types.uint32))
def as_floats(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.bitcast(address, F32.as_pointer())


@instruction(floats, types.int64)
def scratch(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Stack room for `count` floats and a vector more, until the function returns. Not for loops."""
    room = builder.alloca(F32, builder.add(count, I64(LANES)))
    room.align = 64
    return room


@instruction(floats, types.int64)
def zeros(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """As `scratch`, but cleared."""
    room = scratch(builder, count)
    cgutils.memset(builder, room, builder.mul(count, I64(4)), 0)
    return room


@instruction(vector, types.float32)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return repeat(builder, value)


@instruction(vector, floats)
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return read(builder, address, FLOATS)


@instruction(types.void, floats)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start to bring a line into the cache. Any address will do, even one past the end."""
    line = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@instruction(types.void, floats, vector)
def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    write(builder, address, value)


def _first(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), repeat(builder, builder.trunc(count, I32)))


@instruction(vector, vector, types.int64, types.float32)
def keep(builder: ir.IRBuilder, value: ir.Value, count: ir.Value, rest: ir.Value) -> ir.Value:
    """The first `count` lanes, and `rest` in the others."""
    return builder.select(_first(builder, count), value, repeat(builder, rest))


@instruction(vector, floats, types.int64)
def load_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Read at most `count` floats. The other lanes are zero."""
    source = builder.bitcast(address, FLOATS.as_pointer())
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return call(builder, name, FLOATS, source, I32(4), _first(builder, count), FLOATS(None))


@instruction(types.void, floats, vector, types.int64)
def store_some(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, count: ir.Value) -> None:
    """Write at most `count` floats."""
    target = builder.bitcast(address, FLOATS.as_pointer())
    name = f"llvm.masked.store.v{LANES}f32.p0"
    call(builder, name, ir.VoidType(), value, target, I32(4), _first(builder, count))


@instruction(types.float32, vector)
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(0), value, fastmath=("reassoc",))


@instruction(types.float32, vector)
def largest(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, value, fastmath=("nnan",))


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@instruction(vector, vector, vector, vector, vector)
def where_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), yes, no)


@instruction(vector, vector)
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Within two units in the last place. Zero below e**-80, so that no slow subnormal follows from it."""

    def fma(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def constant(number: float) -> ir.Value:
        return FLOATS([number] * LANES)

    tiny = builder.fcmp_ordered("<", x, constant(-80))
    x = builder.select(tiny, constant(0), x)
    x = builder.select(builder.fcmp_ordered(">", x, constant(88)), constant(88), x)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to a whole number, which lands in the low bits.
    rounder = constant(1.5 * 2**23 + 127)
    shifted = fma(x, constant(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    high = 355 / 512
    r = fma(n, constant(high - math.log(2)), fma(n, constant(-high), x))
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(series, r, constant(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS([23] * LANES)), FLOATS)
    return builder.select(tiny, constant(0), builder.fmul(series, scale))


def define_operator(function: Any, emit: Callable[..., ir.Value], number: types.Type = types.float32) -> None:
    """Make `function` work on two vectors, or on a vector and a number, which is repeated in each lane."""

    def typer(a: Any, b: Any) -> Any:
        if vector in (a, b):
            return vector(*(kind if kind == vector else number for kind in (a, b)))

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return emit(builder, *(value if value.type == FLOATS else repeat(builder, value) for value in values))

    type_callable(function)(lambda context: typer)
    for kinds in ((vector, vector), (vector, number), (number, vector)):
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Callable[..., ir.Value]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


define_operator(max, _larger)
for _operators, _name in (
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv,), "fdiv"),
):
    for _operator in _operators:
        define_operator(_operator, _arithmetic(_name))
