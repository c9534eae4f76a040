"""Where a step's time, memory and FLOPs go."""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from purestep import _torch
from purestep._jit.jit import Jitted, for_timing, graphs_of
from purestep._jit.programs import Graph
from purestep._tracing.context import Section
from purestep._tracing.costs import Labels, spent
from purestep._values import tree
from purestep._values.state import TrainState, is_accumulating, require_state
from purestep._values.tree import Tree

_SECTIONS = [section.value for section in Section]
_WARM_UPS = 3  # on CUDA, the third call is the first replay
_ROUNDS = 5
_SHORTEST_ROUND = 0.02  # seconds
_MOST_OPERATORS = 8
_FUSED = "outside any operator: Python, and fused kernels"


@dataclasses.dataclass(frozen=True)
class Report:
    """What one call of a step costs. Printing it gives a table.

    Attributes:
        seconds: Of the whole call.
        section_seconds: Of ``"forward"``, ``"backward"`` and ``"update"``.
        peak_bytes: The most that each of those has allocated beside the state.
        state_bytes: Of the state itself.
        operators: The seconds of the dearest operators, by name.
        flops: Of its matrix products and convolutions, as torch's ``FlopCounterMode`` counts them.
        skipped_flops: Of those that it leaves out, as no result needs them.
        graphs: The ``cause`` of each graph so far, and the ``seconds`` that it took to compile.
        replays: Whether the call is one replay of a CUDA graph.
    """

    seconds: float
    section_seconds: dict[str, float]
    peak_bytes: dict[str, int]
    state_bytes: int
    operators: dict[str, float]
    flops: float
    skipped_flops: float
    graphs: list[Graph]
    replays: bool

    def __str__(self) -> str:
        lines = [f"{'':10}{'ms':>10}{'peak MiB':>10}"]
        for name, seconds in self.section_seconds.items():
            lines.append(_row(name, seconds, self.peak_bytes[name]))
        lines.append(_row("step", self.seconds, max(self.peak_bytes.values())))
        lines.append(f"The peaks are beside the state's {self.state_bytes / 2**20:.2f} MiB.")
        done, skipped, rate = (
            tqdm.format_sizeof(flops)
            for flops in (self.flops, self.skipped_flops, self.flops / self.seconds)
        )
        lines += ["", f"FLOPs: {done} done, at {rate} a second; {skipped} skipped.", ""]
        lines += [f"{1000 * seconds:10.3f} ms  {name}" for name, seconds in self.operators.items()]
        lines.append("")
        for number, (cause, seconds) in enumerate(self.graphs, start=1):
            lines.append(f"Graph {number} took {seconds:.1f} s to compile, as {cause}.")
        if not self.graphs:
            lines.append("The step runs uncompiled.")
        elif self.replays:
            lines.append("Each call is one replay of a CUDA graph.")
        else:
            lines.append("It replays no CUDA graph.")
        return "\n".join(lines)


def _row(name: str, seconds: float, peak: int) -> str:
    return f"{name:10}{1000 * seconds:10.3f}{peak / 2**20:10.2f}"


class _Training:
    """A copy of a state, which goes on from call to call on one batch."""

    def __init__(self, state: TrainState, batch: Tree) -> None:
        self._state = state.clone()
        self._batch = tree.to_device(batch, state.device)
        self.device = state.device

    def run(self, step: Callable[..., Any], calls: int) -> None:
        for _ in range(calls):
            result = step(self._state, self._batch)
            # An evaluation step, or a function from make_apply, gives no state.
            if type(result) is tuple and result and isinstance(result[0], TrainState):
                self._state = result[0]
            del result
            if spent.on_section is not None:
                spent.on_section(None)

    def warm_up(self, step: Callable[..., Any]) -> int:
        """Returns the number of calls from one update to the next."""
        for _ in range(_WARM_UPS):
            calls = 1
            self.run(step, 1)
            while is_accumulating(self._state):
                calls += 1
                self.run(step, 1)
        return calls

    def now(self) -> float:
        """The time, once the device has caught up."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def seconds(self, step: Callable[..., Any], calls: int) -> float:
        started = self.now()
        compiling = spent.compiling
        self.run(step, calls)
        return (self.now() - started - (spent.compiling - compiling)) / calls

    def section_seconds(self, step: Callable[..., Any], calls: int) -> dict[str, float]:
        """What comes before a step's first section, such as checking the call, counts as that."""
        totals = dict.fromkeys(_SECTIONS, 0.0)
        current = _SECTIONS[0]
        since = self.now() - spent.compiling

        def on_section(name: str | None) -> None:
            nonlocal current, since
            if name != current:
                now = self.now() - spent.compiling
                totals[current] += (now - since) / calls
                current = name if name in totals else _SECTIONS[0]
                since = now

        with _listening(on_section):
            self.run(step, calls)
        return totals


@contextlib.contextmanager
def _listening(on_section: Callable[[str | None], None]) -> Iterator[None]:
    before = spent.on_section
    spent.on_section = on_section
    try:
        yield
    finally:
        on_section(None)
        spent.on_section = before


def report(step: Callable[..., Any], state: TrainState, batch: Tree) -> Report:
    """Prints, and returns, where a step's time, memory and FLOPs go.

    It trains a copy of the state on the batch for some twenty updates. With accumulation, the
    figures are means over the calls of one update. A compiled step is compiled once more, with its
    three sections apart, to time those.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd())
    >>> found = ps.debug.report(step, init(), torch.ones(8, 2))  # doctest: +ELLIPSIS
                      ms  peak MiB
    forward...
    >>> found.flops
    64.0
    """
    require_state(state, "report(step, state, batch)")
    if isinstance(step, torch.nn.Module) or not callable(step):
        raise TypeError(f"report takes a step first, but got a {type(step).__name__}.")
    training = _Training(state, batch)
    cycle = training.warm_up(step)
    counts = _counts(training, step, cycle)
    in_sections = step
    if isinstance(step, Jitted) and step.compilations:
        in_sections = for_timing(step)
    if in_sections is not step:
        training.warm_up(in_sections)

    calls = cycle * max(int(_SHORTEST_ROUND / (training.seconds(step, cycle) * cycle)), 1)
    calls_seconds = []
    parts = []
    for _ in range(_ROUNDS):  # in turn, so that both meet the same noise
        calls_seconds.append(training.seconds(step, calls))
        parts.append(training.section_seconds(in_sections, calls))
    profile = _profile(training, in_sections, cycle)
    found = Report(
        seconds=statistics.median(calls_seconds),
        section_seconds={name: statistics.median(x[name] for x in parts) for name in _SECTIONS},
        peak_bytes=_peaks(profile, state.device),
        state_bytes=sum({id(x): x.numel() * x.itemsize for x in tree.tensors(state)}.values()),
        operators=_dearest(profile, state.device, cycle),
        graphs=graphs_of(step) if isinstance(step, Jitted) else [],
        **counts,
    )
    print(found)
    return found


def _counts(training: _Training, step: Callable[..., Any], cycle: int) -> dict[str, Any]:
    """The FLOPs of one call, and whether it replays."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    flops = spent.flops
    skipped = spent.skipped_flops
    replays = spent.replays
    training.run(step, cycle)
    flops = spent.flops - flops
    skipped = spent.skipped_flops - skipped
    is_replayed = spent.replays - replays >= cycle
    if not flops:  # only a compiled graph counts by itself
        with FlopCounterMode(display=False) as counter:
            training.run(step, cycle)
        flops = counter.get_total_flops()
    return {"flops": flops / cycle, "skipped_flops": skipped / cycle, "replays": is_replayed}


def _profile(training: _Training, step: Callable[..., Any], cycle: int) -> Any:
    profile = torch.profiler.profile(profile_memory=True, acc_events=True)
    with profile, _listening(Labels()):
        training.run(step, cycle)
        training.now()
    return profile


def _peaks(profile: Any, device: torch.device) -> dict[str, int]:
    ranges = [x for x in profile.events() if x.name in _SECTIONS and x.device_type.name == "CPU"]
    ranges.sort(key=lambda event: event.time_range.start)
    starts = [event.time_range.start for event in ranges]
    peaks = dict.fromkeys(_SECTIONS, 0)
    in_use = 0
    for moment, change in _torch.allocations(profile, device):
        at = bisect.bisect(starts, moment) - 1
        name = ranges[at].name if at >= 0 else _SECTIONS[0]
        peaks[name] = max(peaks[name], in_use, in_use + change)
        in_use += change
    return peaks


def _dearest(profile: Any, device: torch.device, cycle: int) -> dict[str, float]:
    totals: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        if device.type == "cpu":  # the profiler does not see Inductor's kernels there
            totals[_FUSED if event.key in _SECTIONS else event.key] += event.self_cpu_time_total
        elif event.key not in _SECTIONS and event.device_type.name != "CPU":
            totals[event.key] += event.self_device_time_total
    dearest = totals.most_common(_MOST_OPERATORS)
    return {name: microseconds / 1e6 / cycle for name, microseconds in dearest if microseconds}
