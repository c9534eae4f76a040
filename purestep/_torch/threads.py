"""What torch keeps for each thread: its switches, its modes and its workers."""

from __future__ import annotations

import contextlib
import ctypes
import sys

import torch

_c = torch._C
_SOFT_PAUSE = 1


def thread_switches() -> tuple[bool, bool, int, int]:
    """Grad mode, autocast, and how many modes of either kind are active."""
    modes = _c._len_torch_function_stack(), _c._len_torch_dispatch_stack()
    return _c.is_grad_enabled(), _c._is_any_autocast_enabled(), *modes


def set_thread_switches(switches: tuple[bool, bool, int, int]) -> None:
    """Ends the contexts that were entered since `thread_switches`, and never left."""
    grad, autocast, function_modes, dispatch_modes = switches
    while _c._len_torch_function_stack() > function_modes:
        _c._pop_torch_function_stack()
    while _c._len_torch_dispatch_stack() > dispatch_modes:
        _c._pop_torch_dispatch_stack(None)
    if _c._is_any_autocast_enabled() and not autocast:
        for device in ("cpu", "cuda", "mps", "xpu"):
            torch.set_autocast_enabled(device, False)
        for _ in range(torch.autocast_increment_nesting()):
            torch.autocast_decrement_nesting()
    _c._set_grad_enabled(grad)


def end_worker_threads() -> None:
    """Ends this thread's idle OpenMP workers. The next large operator starts new ones.

    A forked child has none of its parent's workers, but GNU's OpenMP would wait for them for ever.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # a build without OpenMP 5
            ctypes.CDLL(_c.__file__).omp_pause_resource_all(_SOFT_PAUSE)
