"""One step with clipping and AdamW, against hand-written loops."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import purestep as ps
from benchmarks import models, timing
from purestep import optim

# name: (title, model, batches, steps in a round)
WORKLOADS: dict[str, tuple[str, Callable[[], nn.Module], Callable[[], list[Any]], int]] = {
    "mlp": (
        "MLP 64-128-128-10, batch 32",
        lambda: models.mlp(64, 128, 128, 10),
        lambda: models.examples(32, 64, count=2048),
        100,
    ),
    "wide_mlp": (
        "MLP 784-512-512-10, batch 128",
        lambda: models.mlp(784, 512, 512, 10),
        lambda: models.examples(128, 784, count=512),
        20,
    ),
    "gpt": ("GPT, 4 layers of width 128, 12×64 tokens", models.GPT, models.texts, 4),
}


def hand_written(
    model: nn.Module, *, fused: bool, wrap: Callable[[Any], Any] = lambda m: m
) -> timing.Contender:
    model = copy.deepcopy(model)
    params, forward = list(model.parameters()), wrap(model)
    optimizer = torch.optim.AdamW(params, 1e-3, fused=fused or None)

    def train(batch: Any) -> Tensor:
        optimizer.zero_grad()
        loss = models.cross_entropy(forward, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        return loss.detach()

    return train


def pure(model: nn.Module, **options: Any) -> tuple[Callable[..., ps.TrainState], Any]:
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
    return ps.make_step(model, models.cross_entropy, optimizer, **options)


def main(name: str) -> None:
    title, make_model, make_batches, steps = WORKLOADS[name]
    torch.manual_seed(0)
    model, batches = make_model(), make_batches()
    init, step = pure(model)
    peers = {
        "Fused AdamW": hand_written(model, fused=True),
        "Fused AdamW, `torch.compile(model)`": hand_written(model, fused=True, wrap=torch.compile),
        "Default AdamW": hand_written(model, fused=False),
    }
    contenders = peers | {
        "`step`": timing.carrying(step, init()),
        "`ps.jit(step, donate=True)`": timing.carrying(
            ps.jit(step, donate=True, strict=True), init()
        ),
    }
    timing.check_losses(contenders, batches[:8])
    timing.report(title, timing.interleaved(contenders, batches, steps), peers)
