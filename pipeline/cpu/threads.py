"""Threads that share out a kernel's tasks.

A decode step makes hundreds of calls of some tens of microseconds, which is what waking a thread costs. So
workers watch a shared board for a moment before they sleep. Tasks are claimed one at a time, by the caller
too, so a worker that is asleep or has lost its core holds nothing up. Numba's own pools would need libgomp
or TBB for this.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.cpu.simd import I32, I64, at, call, instruction, routine

COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
"""The cores that this process may use, unless NUMBA_NUM_THREADS says otherwise."""

# The board's slots. The two counters each have a cache line to themselves.
_ENTRY, _FRAME, _TASKS, _UNCLAIMED, _UNFINISHED = 0, 1, 2, 16, 32
_IDLE_POLLS = 1000
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I64])
_slot = types.CPointer(types.int64)


@instruction(types.int64, _slot)
def _peek(builder: ir.IRBuilder, slot: ir.Value) -> ir.Value:
    return builder.load_atomic(slot, "acquire", 8)


@instruction(types.void, _slot, types.int64)
def _post(builder: ir.IRBuilder, slot: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, slot, "release", 8)


@instruction(types.int64, _slot)
def _count_down(builder: ir.IRBuilder, slot: ir.Value) -> ir.Value:
    return builder.atomic_rmw("sub", slot, I64(1), "acq_rel")


@instruction(types.void)
def _give_way(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@instruction(types.void, types.int64, types.int64, types.int64)
def _enter(builder: ir.IRBuilder, entry: ir.Value, frame: ir.Value, task: ir.Value) -> None:
    function = builder.inttoptr(entry, _ENTRY_TYPE.as_pointer())
    builder.call(function, [builder.inttoptr(frame, cgutils.voidptr_t), task])


@intrinsic
def _bind(typing: Any, address: Any, arguments: Any) -> Any:
    """Addresses `entry` and `frame` such that `entry(frame, task)` is `cfunc(task, *arguments)`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        entry = ir.Function(builder.module, _ENTRY_TYPE, builder.module.get_unique_name("entry"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        saved = inner.load(inner.bitcast(entry.args[0], frame.type))
        passed = [entry.args[1], *cgutils.unpack_tuple(inner, inner.extract_value(saved, 1), len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        inner.call(inner.inttoptr(inner.extract_value(saved, 0), kind.as_pointer()), passed)
        inner.ret_void()
        return cgutils.pack_array(builder, [builder.ptrtoint(entry, I64), builder.ptrtoint(frame, I64)])

    return types.UniTuple(types.int64, 2)(address, arguments), lower


@routine
def _work(board: Any) -> None:
    while _peek(board + _UNCLAIMED) > 0:
        # The other slots are read only with a task in hand, while the caller cannot move on.
        left = _count_down(board + _UNCLAIMED)
        if left > 0:
            _enter(board[_ENTRY], board[_FRAME], board[_TASKS] - left)
            _count_down(board + _UNFINISHED)


def watch(slots: np.ndarray) -> None:
    """Run the tasks that appear on the board, until none has for a while."""
    board = at(slots, (0,))
    polls = 0
    while polls < _IDLE_POLLS:
        polls += 1
        if _peek(board + _UNCLAIMED) > 0:
            _work(board)
            polls = 0
        _give_way()


def launch(slots: np.ndarray, address: int, tasks: int, arguments: tuple[Any, ...]) -> None:
    """Put a kernel on the board, and return once all of its tasks are done."""
    board = at(slots, (0,))
    board[_ENTRY], board[_FRAME] = _bind(address, arguments)  # type: ignore[call-arg]
    board[_TASKS] = board[_UNFINISHED] = tasks
    _post(board + _UNCLAIMED, tasks)
    _work(board)
    while _peek(board + _UNFINISHED) > 0:
        _give_way()


class Pool:
    def __init__(self, watch: Callable[[np.ndarray], None]) -> None:
        self._board = np.zeros(48, np.int64)
        self._one_caller = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        for _ in range(COUNT - 1):
            threading.Thread(target=self._serve, args=(watch,), name="pipeline-cpu", daemon=True).start()

    def run(self, launch: Callable[..., None], address: int, tasks: int, arguments: tuple[Any, ...]) -> None:
        with self._one_caller:
            for _ in range(min(tasks - 1, len(self._sleepers))):
                self._sleepers.pop().release()
            launch(self._board, address, tasks, arguments)

    def _serve(self, watch: Callable[[np.ndarray], None]) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._sleepers.append(alarm)
            alarm.acquire()
            watch(self._board)
