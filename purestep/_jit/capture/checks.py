"""Tests of a tensor's value that a trace takes as passed, and that each call then verifies.

The graph also computes the tests, and writes nothing if one fails. That call then runs eagerly,
and so raises the code's own error. A wrong guess here therefore costs time, and nothing else.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import TraceError
from purestep._values.checks import is_library_frame


class FailedCheck(TraceError):
    """A call's data is not as its graph assumes."""


class Checks:
    """What one trace assumes. ``causes`` say, each as a clause, what a failure means."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self._flags: list[Tensor] = []

    def assume(self, condition: Tensor, cause: str) -> None:
        self._flags.append(condition.all())
        self.causes.append(cause)

    def verdicts(self) -> Tensor | None:
        """Whether each has held, or None if nothing is assumed."""
        if not self._flags:
            return None
        flags = self._flags
        self._flags = []
        device = next((flag.device for flag in flags if not flag.is_cpu), "cpu")
        return torch.stack([flag.to(device) for flag in flags])


def outcome_that_goes_on() -> bool | None:
    """For the tensor whose truth is being asked: if one answer only raises, the other one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _torch.TENSOR_CHECK:
            return True
        is_own = frame.f_globals.get("__name__", "").startswith("purestep.")
        outcome = None if is_own else _outcome_in(frame)
        if outcome is not None or not is_library_frame(frame):
            return outcome
        frame = frame.f_back
    return None


def _outcome_in(frame: FrameType) -> bool | None:
    """Reads the bytecode, as a notebook or an installed package may have no source."""
    code = list(dis.get_instructions(frame.f_code))
    running = max(x.offset for x in code if x.offset <= frame.f_lasti)
    code = [x for x in code if x.opname not in _IDLE]
    rest = [x for x in code if x.offset >= running]
    if rest[0].opname == "CALL" and not is_library_frame(frame):  # .item() or bool()
        rest = rest[1:]
    if not rest or not rest[0].opname.startswith("POP_JUMP"):
        return None

    jump = rest[0]
    jumps_if = {"TRUE": True, "FALSE": False}.get(jump.opname.split("_")[-1])
    raises_after_jump = _only_raises([x for x in code if x.offset >= jump.argval])
    if jumps_if is None or raises_after_jump == _only_raises(rest[1:]):
        return None
    return not jumps_if if raises_after_jump else jumps_if


_IDLE = ("TO_BOOL", "EXTENDED_ARG", "PRECALL")


def _only_raises(code: Sequence[dis.Instruction]) -> bool:
    for instruction in code:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith(("RETURN", "YIELD")):
            break
    return False
