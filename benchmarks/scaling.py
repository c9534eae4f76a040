"""How a step's overhead grows with the number of tensors. The layers are too thin to count."""

import statistics

import torch

from benchmarks import contenders, models, timing
from benchmarks.contenders import EAGER, FUSED, JITTED

LAYERS = (10, 100)
WIDTH = 10


def main() -> None:
    torch.manual_seed(0)
    batches = models.examples(8, WIDTH)
    everyone = {}
    for layers in LAYERS:
        model = models.mlp(*[WIDTH] * (layers + 1))
        init, step = contenders.pure(model)
        own = {
            FUSED: contenders.hand_written(model, fused=True),
            EAGER: timing.carrying(step, init()),
            JITTED: timing.carrying(contenders.jitted(step), init()),
        }
        timing.check_losses(own, timing.learnable(batches))
        everyone |= {f"{label}/{layers}": train for label, train in own.items()}
    times = timing.interleaved(everyone, batches, steps=20)
    rows = []
    for label in own:
        few, many = (times[f"{label}/{layers}"] for layers in LAYERS)
        growth = statistics.median(many) / statistics.median(few)
        rows.append([label, timing.spread(few), timing.spread(many), f"{growth:.1f}×"])
    timing.table(["ms a step", *(f"{2 * layers} tensors" for layers in LAYERS), "Growth"], rows)
