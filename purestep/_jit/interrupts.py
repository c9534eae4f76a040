"""Keeping a donated state through Ctrl-C.

The state that was given comes to stand for the new one whenever the caller misses the result. A
large graph holds the signal back; a small one, for which that costs too much, is finished instead.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import linecache
import signal
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch

from purestep import _torch
from purestep._values.state import TrainState, stand_for


class Heir(weakref.ref[TrainState]):
    """Kept by a donated state, to see whether the new one is dropped on its way to the caller.

    Python raises a pending interrupt as a call ends, and so discards the result.
    """

    __slots__ = ("caller", "fields", "instruction", "old")
    fields: dict[str, Any]
    old: weakref.ref[TrainState]
    caller: int
    instruction: int


def bequeath(old: object, result: Any) -> None:
    """For `Jitted.__call__` alone, as it counts the frames up to that one's caller."""
    new = result[0] if type(result) is tuple and result else result
    if type(old) is TrainState and type(new) is TrainState:
        try:
            caller = sys._getframe(4)  # past its two decorators
        except ValueError:  # it was called from C
            return
        heir = Heir(new, _on_drop)
        heir.fields, heir.old, heir.caller = new.__dict__, weakref.ref(old), id(caller)
        heir.instruction = caller.f_lasti
        old.__dict__["_donated"] = heir


def _on_drop(heir: Any) -> None:
    fields = heir.fields
    heir.fields = {}
    frame = sys._getframe().f_back  # the caller, or the wrapper that it called
    for one in (frame, frame.f_back) if frame else ():
        is_at_call = one and (id(one), one.f_lasti) == (heir.caller, heir.instruction)
        if is_at_call and (old := heir.old()) is not None:
            stand_for(old, fields)


def finish_graph(interrupt: BaseException) -> bool:
    """Runs what an interrupt left undone of a whole graph that has begun. Says if it could.

    The graph's code is a list of statements, and the traceback has the values of its variables.
    """
    entry = next(filter(_is_graph, _entries(interrupt)), None)
    if entry is None:  # it had returned
        return True
    code = entry.tb_frame.f_code
    scope = entry.tb_frame.f_globals
    source = ast.parse("".join(linecache.getlines(code.co_filename, scope)))
    functions = (node for node in ast.walk(source) if isinstance(node, ast.FunctionDef))
    body = next((one.body for one in functions if one.lineno == code.co_firstlineno), [])
    _, line, _, column = list(code.co_positions())[entry.tb_lasti // 2]
    rest = [
        one for one in body if column and (one.end_lineno, one.end_col_offset) >= (line, column)
    ]
    if not rest or not isinstance(rest[0], ast.Expr | ast.Assign | ast.Delete | ast.Return):
        return False
    # A tape's functions have lost their place. Those of the code's own module need none.
    own = getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", {})
    if _torch.ALLOCATE in scope and _torch.ALLOCATE not in own:
        return False
    scope = scope | own | entry.tb_frame.f_locals
    call = getattr(rest[0], "value", None)
    is_outermost = (rest[0].end_lineno, rest[0].end_col_offset) == (line, column)
    if isinstance(call, ast.Call) and is_outermost and _is_at_call(entry):
        callee = eval(ast.unparse(call.func), scope)
        if isinstance(callee, types.BuiltinFunctionType):  # C's code runs to its end
            rest = rest[isinstance(rest[0], ast.Expr) :]  # one with a result only makes a buffer
        elif not _can_repeat(callee):
            return False
    statements = [one for one in rest if not isinstance(one, ast.Return | ast.Delete)]
    exec(compile(ast.Module(statements, []), code.co_filename, "exec"), scope)
    return True


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_graph(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_name in ("call", "forward")  # Inductor's name, and fx's


def _is_at_call(entry: TracebackType) -> bool:
    earlier = [x for x in dis.get_instructions(entry.tb_frame.f_code) if x.offset <= entry.tb_lasti]
    return "CALL" in earlier[-1].opname


def _can_repeat(op: Any) -> bool:
    """Whether an operator that may or may not have run can simply be run again."""
    if getattr(op, "namespace", None) not in ("aten", "prims") or "batch_norm" in str(op):
        return False
    is_copy = op is torch.ops.aten.copy_.default
    return is_copy or not (_torch.is_mutating(op) or torch.Tag.nondeterministic_seeded in op.tags)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Raises a first Ctrl-C only at the end. A script's own handler, or `fit`'s, is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    noted: list[int] = []

    def note(number: int, frame: object) -> None:
        if noted:
            raise KeyboardInterrupt
        noted.append(number)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if noted:
        raise KeyboardInterrupt
