"""Timing contenders in turn, so that all meet the same noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import purestep as ps

Contender = Callable[[Any], SupportsFloat]
"""Trains on one batch, and returns its loss."""


def carrying(step: Callable[..., Any], state: ps.TrainState) -> Contender:
    def train(batch: Any) -> SupportsFloat:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return train


def check_losses(
    contenders: Mapping[str, Contender], batches: Sequence[Any], tolerance: float = 1e-3
) -> None:
    """Warms each contender up, and stops unless all have done the same work."""
    losses = {
        name: [float(train(batch)) for batch in batches] for name, train in contenders.items()
    }
    first, expected = next(iter(losses.items()))
    for name, own in losses.items():
        if not all(abs(a - b) <= tolerance * abs(b) for a, b in zip(own, expected, strict=True)):
            raise SystemExit(f"The losses of {name}, {own}, are not those of {first}, {expected}.")


def interleaved(
    contenders: Mapping[str, Contender], batches: Iterable[Any], steps: int, rounds: int = 15
) -> dict[str, list[float]]:
    """Milliseconds a step, in each round. All see the same batches."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    stream = itertools.cycle(batches)
    for _ in range(rounds):
        some = list(itertools.islice(stream, steps))
        for name, train in contenders.items():
            started = time.perf_counter()
            for batch in some:
                loss = train(batch)
            float(loss)
            times[name].append((time.perf_counter() - started) / steps * 1000)
    return times


def report(title: str, times: Mapping[str, list[float]], peers: Iterable[str]) -> None:
    """A table of medians and quartiles, and of speed relative to the fastest of the peers."""
    best = min(statistics.median(times[name]) for name in peers)
    print(f"\n| {title} | ms a step | quartiles | speed |\n|---|---|---|---|")
    for name, own in times.items():
        low, median, high = statistics.quantiles(own, n=4)
        print(
            f"| {name} | {median:.3g} | {low:.3g} to {high:.3g} | {best / median:.2f}× |",
            flush=True,
        )
