"""The calls of torch that traced code makes, to tell whether symbols have led it astray.

Code can tell a symbol from an int, as ``isinstance(size, int)`` does. So a general trace must
make the calls that a trace at the real values made. Their graphs could not be compared instead:
below these calls, torch itself takes other ways for a dynamic size.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._jit.capture import causes
from purestep._tracing.context import TraceError
from purestep._values.checks import is_library_frame

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (int, float, bool, complex, str, type(None), torch.dtype, torch.device)


class WentAstray(TraceError):
    """The traced code treats a symbol otherwise than the value that it stands for."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"the code{place} tells a dynamic size from its value, as isinstance(size, int) does"
        )


class Transcript(TorchFunctionMode):
    """Notes each call that makes or changes a tensor. It raises where that is not ``expected``."""

    def __init__(self, expected: list[str] | None = None) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._expected = expected
        self._names = _torch.by_tensor_identity()
        self._is_paused = False

    def name(self, tensor: Tensor, name: str) -> None:
        self._names[tensor] = name

    def copied(self, tensor: Tensor) -> Tensor:
        """A copy under the same name, and with no line: a trace makes none of an unread tensor."""
        with self.paused():
            copy = tensor.clone()
        self.name(copy, self.described(tensor))
        return copy

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In the backward pass, torch's own formulas come here too.
        if _torch.in_backward_pass() and is_library_frame(sys._getframe(1)):
            is_operator = hasattr(func, "tags")  # which no other mode needs to see either
            with _torch.without_function_modes() if is_operator else contextlib.nullcontext():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        tensors = [one for one in results if isinstance(one, Tensor)]
        name = getattr(func, "__name__", "")
        if (tensors or name == "__setitem__") and not self._is_paused:
            self.add(f"{name} {self.described([args, list(kwargs.items())])}")
            for at, tensor in enumerate(tensors):
                self.name(tensor, f"%{len(self.lines)}.{at}")
        return result

    def add(self, line: str, *, is_last: bool = False) -> None:
        at = len(self.lines)
        self.lines.append(line)
        if self._expected is not None and self._expected[at : at + 1] != [line]:
            raise WentAstray("" if is_last else causes.place())

    def described(self, value: Any) -> str:
        """The same text for a symbol as for the value that it stands for."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._names.get(value, "a tensor")
        if issubclass(kind, tuple | list):
            return f"[{', '.join(map(self.described, value))}]"
        if kind is slice:
            return f"slice{self.described([value.start, value.stop, value.step])}"
        if kind in _SYMBOLIC:
            return repr(_torch.size_hint(value))
        if issubclass(kind, _PLAIN):
            return repr(value)
        return kind.__name__
