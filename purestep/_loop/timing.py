"""Times and memory, measured without letting the device run idle between log points."""

from __future__ import annotations

import re
import sys
import time
from typing import Any

import torch
from torch import Tensor

from purestep._loop.tally import EXAMPLES, Last, Sum
from purestep._tracing.costs import spent
from purestep._values.meters import Mean, Meter

_MOST_AHEAD = 2
"""A step is queued once the one so many before it has ended. That keeps the device busy."""
_PEAK_TERAFLOPS = {
    "B200": 2250,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "V100": 125,
    "T4": 65,
}
"""Of dense products in 16 bits, by the words in a GPU's name. The first match counts."""


def peak_flops(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    for words, teraflops in _PEAK_TERAFLOPS.items():
        if re.search(rf"\b{words}\b", name):
            return teraflops * 1e12
    return None


def peak_memory(device: torch.device) -> float:
    """Bytes: the most that torch has allocated on a GPU, or the most that the process has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return float("nan")
    import resource  # which Windows lacks

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class Stopwatch:
    """Times the steps between two log points.

    A call to an asynchronous device returns before its work is done, so the host's clock would
    time only the queueing. There, events in the device's own queue mark each step.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._asynchronous = device.type not in ("cpu", "meta")
        self._marks: list[Any] = []
        self._fetching = 0.0
        self._since = time.perf_counter()
        self._is_paused = True
        self._peak = peak_flops(device)
        self._flops = 0
        self._compiling = 0.0
        self._spent_before = 0, 0.0

    def start(self, fetch_time: float) -> None:
        """Before a step, whose batch took so many seconds to fetch."""
        if self._is_paused:
            self._is_paused = False
            self._since = time.perf_counter() - fetch_time
        self._fetching += fetch_time
        if self._asynchronous and len(self._marks) >= 2 * _MOST_AHEAD:
            # A signal is obeyed when the device has caught up, so it must not lag far behind.
            self._marks[1 - 2 * _MOST_AHEAD].synchronize()
        self._mark()
        self._spent_before = spent.flops, spent.compiling

    def stop(self) -> None:
        self._mark()
        flops, compiling = self._spent_before
        self._flops += spent.flops - flops
        self._compiling += spent.compiling - compiling

    def pause(self) -> None:
        """Leaves out the time until the next step: validation, or finding a place in the data."""
        self._is_paused = True

    def _mark(self) -> None:
        if self._asynchronous:
            event = torch.Event(self._device, enable_timing=True)
            event.record(torch.accelerator.current_stream(self._device))
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())

    def read(self, steps: int, examples: int) -> dict[str, list[Any]]:
        """Meters of the time since the last reading. It waits for the device."""
        pairs = list(zip(self._marks[::2], self._marks[1::2], strict=False))
        if self._asynchronous:
            torch.accelerator.synchronize(self._device)
            stepping = sum(start.elapsed_time(end) for start, end in pairs) / 1000
        else:
            stepping = sum(end - start for start, end in pairs)
        stepping = max(stepping - self._compiling, 0.0)

        now = time.perf_counter()
        meters: dict[str, Meter] = {
            "data_time": Mean(_number(self._fetching), steps),
            "step_time": Mean(_number(stepping), steps),
            "total_time": Sum(_number(now - self._since)),
            EXAMPLES: Sum(_number(examples)),
            "peak_memory": Last(_number(peak_memory(self._device))),
        }
        if self._flops and stepping:
            meters["flops_per_second"] = Mean(_number(self._flops), _number(stepping))
            if self._peak is not None:
                meters["mfu"] = Mean(_number(self._flops / self._peak), _number(stepping))

        self._marks = []
        self._fetching = 0.0
        self._since = now
        self._flops = 0
        self._compiling = 0.0
        return {name: [meter] for name, meter in meters.items()}
