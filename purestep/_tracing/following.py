"""Following the lines of Python that run during a trace, to learn which names they read."""

from __future__ import annotations

import dis
import enum
import functools
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import torch

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TRACING_LIBRARIES = ("torch", "numpy", "optree", "sympy", "mpmath")
_TYPE_TESTS = frozenset({"isinstance", "type"})
_SIZE_AS_TEXT = (torch.SymInt.__repr__.__code__, torch.SymFloat.__repr__.__code__)


class Origin(enum.Enum):
    """Whose code something is."""

    USER = enum.auto()
    INSTALLED = enum.auto()
    CORE = enum.auto()
    """Python's and torch's own, whose variables are mostly the tracer's working memory."""
    PURESTEP = enum.auto()


@functools.cache
def origin(module: str | None) -> Origin:
    package = str(module).partition(".")[0]
    if package == "purestep":
        if str(module).startswith("purestep.examples"):
            return Origin.USER
        return Origin.PURESTEP
    if package in _TRACING_LIBRARIES or package.startswith("namedtuple_"):
        return Origin.CORE
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__") or ""
    if _INSTALLED.search(file):
        return Origin.INSTALLED
    is_standard = file.startswith(_STANDARD_LIBRARY) if file else package in sys.stdlib_module_names
    return Origin.CORE if is_standard else Origin.USER


class Names(NamedTuple):
    """What a line mentions. A string counts as an attribute, since getattr may be given it.

    Attributes:
        used: The names of variables and attributes that it needs for more than their length.
        measured: Those that it gives to ``len``.
    """

    attributes: list[str]
    variables: list[str]
    enclosed: list[str]
    imports: list[str]
    used: list[str]
    measured: list[str]


def strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from strings(constant)
        elif isinstance(constant, str):
            yield constant


def names_by_line(code: CodeType) -> dict[int, Names]:
    lines: dict[int, Names] = {}
    ops = list(dis.get_instructions(code))
    measured = _arguments_of_len(ops)
    for op in ops:
        line = (op.positions and op.positions.lineno) or code.co_firstlineno
        names = lines.setdefault(line, Names([], [], [], [], [], []))
        uses = names.measured if op.offset in measured else names.used
        uses.extend(strings([op.argval]))
        if op.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            names.variables.append(op.argval)
        elif op.opcode in dis.hasname or op.opcode in dis.hasconst:
            names.attributes.extend(strings([op.argval]))
            if op.opname.startswith("IMPORT_"):
                names.imports.append(op.argval)
        else:
            names.enclosed.extend(name for name in strings([op.argval]) if name in code.co_freevars)
    return lines


def _arguments_of_len(ops: list[dis.Instruction]) -> set[int]:
    """The offsets at which ``rows`` is loaded in each ``len(rows)`` or ``len(self.rows)``."""
    found = set()
    for at, op in enumerate(ops):
        if op.opname != "LOAD_GLOBAL" or op.argval != "len":
            continue
        last = at + 1
        while ops[last + 1].opname == "LOAD_ATTR":
            last += 1
        call = ops[last + 1]
        if call.opname in ("PRECALL", "CALL") and call.arg == 1:
            found.add(ops[last].offset)
    return found


class Listener(Protocol):
    def on_call(self, frame: FrameType, whose: Origin) -> bool:
        """A function begins. Returns whether it has lines that are of interest."""

    def on_line(self, code: CodeType, line: int | None) -> None:
        """A line of that function is about to run; with None, any of them may."""

    def on_blindness(self) -> None:
        """Code will run that is not reported."""


class Follower:
    """A context in which this thread's code is reported to a listener, before it runs.

    It takes a hook of Python's only if that is free, so debuggers, coverage and profilers go on.

    Attributes:
        path: The instructions that ran in those of the user's functions that ask for a type.
        printed_size: The file and line at which the user's code first made text of a dynamic size.
        in_place_of_int: What a line that calls ``int`` is to call instead.
    """

    in_place_of_int: Callable[..., Any] | None = None
    _shadowed: dict[str, Any] | None = None

    def __init__(self, listener: Listener) -> None:
        self.path: set[tuple[CodeType, int]] = set()
        self.printed_size: str | None = None
        self._listener = listener
        self._hook = self._on_call
        self._sees_lines = sys.gettrace() is None
        self._get: Callable[[], Any] = sys.gettrace if self._sees_lines else sys.getprofile
        self._set: Callable[[Any], None] = sys.settrace if self._sees_lines else sys.setprofile

    def __enter__(self) -> None:
        if self._get() is None:
            self.resume()
        else:
            self._listener.on_blindness()

    def __exit__(self, *error: object) -> None:
        if not self.pause():  # a breakpoint has taken the hook
            self._listener.on_blindness()

    def pause(self) -> bool:
        """Returns whether it was following."""
        self._restore_int()
        if self._get() is not self._hook:
            return False
        self._set(None)
        return True

    def resume(self) -> None:
        self._set(self._hook)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if event != "call":
            return None
        self._restore_int()
        code = frame.f_code
        whose = origin(frame.f_globals.get("__name__"))
        if whose is Origin.PURESTEP:
            return None
        if code.co_name == "__repr__" and code in _SIZE_AS_TEXT:
            self._note_printing(frame.f_back)
        # A dynamic size may take another branch there, without any call of torch to show it.
        asks_for_type = whose is Origin.USER and not _TYPE_TESTS.isdisjoint(code.co_names)
        if asks_for_type:
            frame.f_trace_opcodes = True
        calls_int = self.in_place_of_int and whose is not Origin.CORE and "int" in code.co_names
        if not self._listener.on_call(frame, whose) and not (asks_for_type or calls_int):
            return None
        self._listener.on_line(code, frame.f_lineno if self._sees_lines else None)
        return self._on_line

    def _note_printing(self, caller: FrameType | None) -> None:
        if caller is not None and origin(caller.f_globals.get("__name__")) is Origin.USER:
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self.printed_size = self.printed_size or place

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "opcode":
            self.path.add((frame.f_code, frame.f_lasti))
            return self._on_line
        self._restore_int()
        if event == "line":
            self._listener.on_line(frame.f_code, frame.f_lineno)
            is_wanted = self.in_place_of_int is not None and "int" not in frame.f_globals
            if is_wanted and frame.f_lineno in _lines_that_call_int(frame.f_code):
                self._shadowed = frame.f_globals
                frame.f_globals["int"] = self.in_place_of_int
        return self._on_line

    def _restore_int(self) -> None:
        """As soon as that line has looked the name up, since other code has the same globals."""
        if self._shadowed is not None:
            self._shadowed.pop("int", None)
            self._shadowed = None


@functools.lru_cache(maxsize=1024)
def _lines_that_call_int(code: CodeType) -> set[int | None]:
    """Not those that also use it as a type."""
    loads = [
        x for x in dis.get_instructions(code) if (x.opname, x.argval) == ("LOAD_GLOBAL", "int")
    ]
    lines = [(x.positions and x.positions.lineno, "NULL" in x.argrepr) for x in loads]
    return {line for line, _ in lines} - {line for line, is_call in lines if not is_call}
