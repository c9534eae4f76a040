"""Each second-order method's step beside ASDL's, with the same settings, on MNIST."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import asdl
import torch
import torch.nn.functional as F
from mlxtend.data import mnist_data
from torch import Tensor, nn

import purestep as ps
from benchmarks import models, timing
from purestep import curvature, optim

BATCH = 125
EVERY = 10
LR = 0.01
# name: (damping, ours, ASDL's)
METHODS: dict[str, tuple[float, Callable[[float], ps.GradientMaker | None], Any]] = {
    "SGD": (0.0, lambda _: None, None),
    "K-FAC": (
        0.03,
        lambda damping: curvature.kfac(damping, EVERY, "mc", bias="separate"),
        asdl.KfacGradientMaker,
    ),
    "Shampoo": (1e-3, lambda damping: curvature.shampoo(damping, EVERY), asdl.ShampooGradientMaker),
    "PSGD": (0.0, lambda _: curvature.psgd(0.01, EVERY), asdl.KronPsgdGradientMaker),
    "K-BFGS": (0.3, lambda damping: curvature.kbfgs(damping, EVERY), asdl.KronBfgsGradientMaker),
    "SENG": (
        1.0,
        lambda damping: curvature.seng(damping, EVERY, examples=BATCH, sketch=256),
        asdl.SengGradientMaker,
    ),
}
warnings.filterwarnings("ignore", message="shampoo leaves the plain gradient")


def mnist() -> tuple[Tensor, Tensor]:
    """The 5,000 images that mlxtend ships, shuffled."""
    images, labels = mnist_data()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 255, dtype=torch.float32)[order], torch.tensor(labels)[order]


def with_asdl(model: nn.Module, cls: Any, damping: float) -> timing.Contender:
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9)
    decay = {"ema_decay": 0.1} if cls is asdl.KronBfgsGradientMaker else {}
    config = asdl.PreconditioningConfig(
        data_size=BATCH, damping=damping, preconditioner_upd_interval=EVERY, **decay
    )
    maker = asdl.GradientMaker(model) if cls is None else cls(model, config)

    def train(batch: tuple[Tensor, Tensor]) -> Tensor:
        optimizer.zero_grad()
        maker.setup_loss_call(F.cross_entropy, maker.setup_model_call(model, batch[0]), batch[1])
        _, loss = maker.forward_and_backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return timing.in_turn(train)


def pure(model: nn.Module, name: str, optimizer: optim.Transform, **options: Any) -> Any:
    damping, make, _ = METHODS[name]
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optimizer)
    return ps.make_step(model, models.cross_entropy, optimizer, grads=make(damping), **options)


def main() -> None:
    torch.manual_seed(0)
    model = models.mlp(784, 256, 256, 10)
    batches = list(ps.data.batches(mnist(), BATCH))
    for name, (damping, _, cls) in METHODS.items():
        init, step = pure(model, name, optim.sgd(LR, 0.9))
        contenders = {
            "ASDL": with_asdl(model, cls, damping),
            "purestep": timing.carrying(ps.jit(step, donate=True, strict=True), init()),
        }
        timing.interleaved(contenders, batches, steps=EVERY, rounds=2)  # compiles
        timing.report(name, timing.interleaved(contenders, batches, steps=EVERY), ["ASDL"])
