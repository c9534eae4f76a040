"""Why a function cannot be compiled, in the terms of its own code, and what to do about it."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._tracing.context import TraceError
from purestep._values.checks import is_library_frame

Stack = Iterable[tuple[FrameType, int]]
"""Frames and their lines, from the innermost."""

_HIDE = "use another operation, or wrap this one in a torch.library.custom_op"
_SPEC_AUGMENT = (
    "that is SpecAugment: set apply_spec_augment=False in the config, with any layerdrop at 0, and "
    "augment in the loader"
)
# Library code that its users cannot edit, by a part of a running function's qualified name.
_REPAIRS = {
    "_mask_hidden_states": _SPEC_AUGMENT,
    "_mask_input_features": _SPEC_AUGMENT,
    "use_experts_implementation": "call model.set_experts_implementation('grouped_mm')",
    "HungarianMatcher.forward": (
        "that is Hungarian matching: call the model without labels, and match in a "
        "torch.library.custom_op whose result has a fixed shape"
    ),
}


class Uncompilable(RuntimeError):
    """An error of torch's, as a clause. Unlike after a `TraceError`, other sizes may succeed."""


def place(stack: Stack | None = None) -> str:
    """A stack's innermost line outside torch and purestep, as " at file:line"."""
    file, line = _users_line(traceback.walk_stack(None) if stack is None else stack)
    return f" at {file}:{line}" if file else ""


def _users_line(stack: Stack) -> tuple[str, int]:
    lines = ((x.f_code.co_filename, line) for x, line in stack if not is_library_frame(x))
    return next(lines, ("", 0))


def _stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def with_repair(refusal: TraceError) -> str:
    """Inside a library, a setting takes the place of the advice to change the code."""
    running = " ".join(frame.f_code.co_qualname for frame, _ in _stack_of(refusal))
    repair = next((text for name, text in _REPAIRS.items() if name in running), None)
    if repair is None:
        return str(refusal)
    return f"{str(refusal).partition('; ')[0]}; {repair}"


def without_repair(message: str) -> str:
    return message.rsplit("; ", 1)[0]


def gist(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"


@contextlib.contextmanager
def naming_the_call() -> Iterator[None]:
    """Around the traced code: an error says which line, and which operator, it came from."""
    try:
        yield
    except TraceError:
        raise
    except Exception as error:
        if _torch.explain_if_missing(error):
            raise
        stack = list(_stack_of(error))
        # Dispatch modes have the operator in their frames.
        seen = (x.f_locals.get("op") for x, _ in stack if x.f_code.co_name == "__torch_dispatch__")
        op = next(filter(None, seen), None)
        code = linecache.getline(*_users_line(stack)).strip()
        if not (op or code):
            raise
        call = (_name(op) if op else "the code") + place(stack)
        if code:
            call += f", in `{code}`"
        is_torchs_own = getattr(op, "namespace", "aten") == "aten"
        repair = f"; {_HIDE}" if is_torchs_own else ""
        raise Uncompilable(f"torch cannot trace {call} ({gist(error)}){repair}") from error


@contextlib.contextmanager
def naming_the_operator() -> Iterator[None]:
    """Around a backend: an error says which operator it is about, if that can be told."""
    try:
        yield
    except Exception as error:
        found = re.search(r"target: (\w+\.\w+)", str(error))
        if found is None:
            raise
        name = found[1].removeprefix("aten.")
        raise Uncompilable(f"the backend cannot compile {name}; {_HIDE}") from error


def refuse_sparse_tensors(graph: fx.Graph) -> None:
    """Inductor either fails on them, or writes code that does."""
    for node in nodes.work(graph):
        near = [x for one in (node, *node.all_input_nodes) for x in nodes.tensors(one)]
        if any(tensor.layout is not torch.strided for tensor in near):
            raise TraceError(
                f"Inductor takes no sparse tensors, and {_name(node.target)} has one; use dense "
                "ones and index_add, leave out sparse_grad=True, or pass backend='aot_eager'"
            )


def _name(op: Any) -> str:
    return getattr(op, "overloadpacket", op).__name__
