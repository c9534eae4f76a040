"""Timing contenders in turn, so that all meet the same noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch

import purestep as ps

Contender = Callable[[Sequence[Any]], Sequence[SupportsFloat]]
"""Goes on training on some batches, and returns their losses."""
Times = dict[str, list[float]]
# Without oneDNN's kernels for it, a product in bfloat16 is many times slower than in float32.
DTYPES = ["float32", *["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]


def in_turn(train: Callable[[Any], SupportsFloat]) -> Contender:
    return lambda batches: [train(batch) for batch in batches]


def carrying(step: Callable[..., Any], state: ps.TrainState) -> Contender:
    def train(batch: Any) -> SupportsFloat:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return in_turn(train)


def learnable(batches: Sequence[Any]) -> list[Any]:
    """Eight steps in which the loss falls even on random labels, so that a wrong update shows."""
    return list(batches[:2]) * 4


def differences(losses: Mapping[str, Sequence[SupportsFloat]], tolerance: float) -> Iterator[str]:
    """A sentence for each contender whose losses are not the first one's."""
    numbers = {name: [float(loss) for loss in own] for name, own in losses.items()}
    first, expected = next(iter(numbers.items()))
    for name, own in numbers.items():
        if not all(abs(a - b) <= tolerance * abs(b) for a, b in zip(own, expected, strict=True)):
            yield f"The losses of {name}, {own}, are not those of {first}, {expected}."


def require_same(losses: Mapping[str, Sequence[SupportsFloat]], tolerance: float = 1e-3) -> None:
    """Stops unless all contenders have done the same work."""
    difference = next(differences(losses, tolerance), None)
    if difference:
        raise SystemExit(difference)


def check_losses(
    contenders: Mapping[str, Contender], batches: Sequence[Any], tolerance: float = 1e-3
) -> None:
    """Warms each contender up, and compares their losses."""
    require_same({name: train(batches) for name, train in contenders.items()}, tolerance)


def interleaved(
    contenders: Mapping[str, Contender], batches: Iterable[Any], steps: int, rounds: int = 21
) -> Times:
    """Milliseconds a step, in each round. All see the same batches."""
    times: Times = {name: [] for name in contenders}
    stream = itertools.cycle(batches)
    for _ in range(rounds):
        some = list(itertools.islice(stream, steps))
        for name, train in contenders.items():
            started = time.perf_counter()
            float(train(some)[-1])  # waits for the device
            times[name].append((time.perf_counter() - started) / steps * 1000)
    return times


def spread(values: Sequence[float]) -> str:
    """The median with its quartiles; of fewer than five values, with their range."""
    if len(values) > 4:
        low, _, high = statistics.quantiles(values)
    else:
        low = min(values)
        _ = 0
        high = max(values)
    median, low, high = (
        f"{x:.0f}" if x >= 100 else f"{x:#.3g}" for x in (statistics.median(values), low, high)
    )
    if len(values) > 1:
        return f"{median} ({low} to {high})"
    return median


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def report(title: str, times: Times, peers: Iterable[str], **columns: Mapping[str, str]) -> None:
    """Prints a table. A speed is relative to the fastest peer's median."""
    best = min(statistics.median(times[name]) for name in peers)
    table(
        [title, "ms a step", "Speed", *columns],
        (
            [
                name,
                spread(own),
                f"{best / statistics.median(own):.2f}×",
                *(column[name] for column in columns.values()),
            ]
            for name, own in times.items()
        ),
    )
