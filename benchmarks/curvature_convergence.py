"""Whether second-order methods pay: steps and seconds to a target loss on MNIST, and the curves.

Each method gets the same tuning: one run at each of four learning rates, on seed 0.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch

import purestep as ps
from benchmarks import models, second_order
from purestep import optim

STEPS = 200
LOOK_EVERY = 10
TARGET = 0.05
SEEDS = (1, 2, 3)
RATES = {"AdamW": (3e-4, 1e-3, 3e-3, 1e-2)} | dict.fromkeys(
    second_order.METHODS, (0.01, 0.03, 0.1, 0.3)
)
CHART = Path(__file__).parents[1] / "docs" / "second-order.png"


class Curve(NamedTuple):
    losses: list[float]
    seconds: list[float]
    accuracy: float

    def reaches_target(self) -> tuple[float, float]:
        at = next((at for at, loss in enumerate(self.losses) if loss <= TARGET), None)
        if at is None:
            return (math.inf, math.inf)
        return ((at + 1) * LOOK_EVERY, self.seconds[at])


def trainer(name: str, train: Any, held_out: Any) -> Callable[[float, int], Curve]:
    model = models.mlp(784, 256, 256, 10)
    if name == "AdamW":
        init, step = second_order.pure(model, "SGD", optim.adamw())
    else:
        init, step = second_order.pure(model, name, optim.sgd(second_order.LR, 0.9))
    fast = ps.jit(step, donate=True, strict=True)

    def run(lr: float, seed: int) -> Curve:
        torch.manual_seed(seed)
        model.load_state_dict(models.mlp(784, 256, 256, 10).state_dict())
        state = optim.with_hyperparams(init(seed), lr=lr)
        data = ps.data.batches(train, second_order.BATCH, seed=seed)
        stream = itertools.chain.from_iterable(itertools.repeat(data))
        losses = []
        spans = []
        for _ in range(STEPS // LOOK_EVERY):
            some = list(itertools.islice(stream, LOOK_EVERY))
            started = time.perf_counter()
            for batch in some:
                state, _ = fast(state, batch)
            spans.append(time.perf_counter() - started)
            losses.append(float(step.evaluate(state, train)["loss"]))
        accuracy = float(ps.metrics.accuracy(ps.to_module(model, state)(held_out[0]), held_out[1]))
        return Curve(losses, list(itertools.accumulate(spans)), accuracy)

    return run


def spread(values: list[float], form: str) -> str:
    low, middle, high = (format(v, form) if math.isfinite(v) else "more" for v in sorted(values))
    if low == "more":
        return "not reached"
    return f"{middle} ({low} to {high})"


def main() -> None:
    images, labels = second_order.mnist()
    train = (images[:4000], labels[:4000])
    held_out = (images[4000:], labels[4000:])
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    print(
        f"\n| Method | lr | Steps to {TARGET} | Seconds to {TARGET} | Held-out accuracy "
        "|\n|---|---|---|---|---|"
    )
    for name, rates in RATES.items():
        run = trainer(name, train, held_out)
        trials = {lr: run(lr, 0) for lr in rates}
        lr = min(rates, key=lambda lr: (trials[lr].reaches_target()[0], min(trials[lr].losses)))
        curves = [run(lr, seed) for seed in SEEDS]
        steps, seconds = map(list, zip(*(curve.reaches_target() for curve in curves), strict=True))
        accuracy = spread([curve.accuracy for curve in curves], ".1%")
        print(
            f"| {name} | {lr} | {spread(steps, 'd')} | {spread(seconds, '.2f')} | {accuracy} |",
            flush=True,
        )
        losses, seconds = (
            [statistics.median(at) for at in zip(*(c[part] for c in curves), strict=True)]
            for part in (0, 1)
        )
        axes[0].plot(range(LOOK_EVERY, STEPS + 1, LOOK_EVERY), losses, label=name)
        axes[1].plot(seconds, losses)
    for panel, unit in zip(axes, ("steps", "seconds"), strict=True):
        panel.axhline(TARGET, color="grey", linestyle=":")
        panel.set(xlabel=unit, yscale="log", ylim=(1e-3, 3))
    axes[0].set_ylabel("training loss, median of three seeds")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(CHART, dpi=100)
