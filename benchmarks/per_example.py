"""A whole step of DP-SGD on two small CNNs, against each of Opacus's modes."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import purestep as ps
from benchmarks import contenders, models, timing

CLIP = 1.0
NOISE = 1.0
LR = 0.1
MODES = {f"Opacus, `{mode}`": mode for mode in ("hooks", "functorch", "ew", "ghost")}


def strided() -> nn.Module:
    """Mostly convolutions, with 26 thousand parameters: the usual size for DP-SGD on MNIST."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def pooled() -> nn.Module:
    """With 207 thousand parameters, most of them in one linear layer."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def with_opacus(model: nn.Module, batch: Any, mode: str, noise: float) -> timing.Contender:
    model = copy.deepcopy(model)
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LR),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(*batch), len(batch[0])),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion  # it runs both backward passes

    def train(batch: tuple[Tensor, Tensor]) -> float:
        optimizer.zero_grad(set_to_none=True)
        loss = criterion(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    return timing.in_turn(train)


def everyone(model: nn.Module, batch: Any, noise: float) -> dict[str, timing.Contender]:
    grads = ps.per_example(clip=CLIP, noise=noise)
    init, step = ps.make_step(model, models.cross_entropy, ps.optim.sgd(LR), grads=grads)
    return {name: with_opacus(model, batch, mode, noise) for name, mode in MODES.items()} | {
        contenders.EAGER: timing.carrying(step, init()),
        contenders.JITTED: timing.carrying(contenders.jitted(step), init()),
    }


def compare(build: Callable[[], nn.Module], size: int) -> None:
    torch.manual_seed(0)
    model = build()
    batches = [(torch.randn(size, 1, 28, 28), torch.randint(10, (size,))) for _ in range(4)]
    # Each draws other noise, so the losses are compared with next to none.
    timing.check_losses(everyone(model, batches[0], 1e-6), timing.learnable(batches))
    noisy = everyone(model, batches[0], NOISE)
    for train in noisy.values():
        train(batches)
    times = timing.interleaved(noisy, batches, steps=4, rounds=15)
    timing.report(f"DP-SGD, {build.__name__} CNN, batch of {size}", times, MODES)


def main() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
        compare(strided, 256)
        compare(pooled, 64)
