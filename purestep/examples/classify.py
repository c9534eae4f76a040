"""Classify digits with mixup, accumulation, mixed precision, and a loss that has parameters."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import History, InitAndStep, Split, argument_parser, fit, load_digits

ACCUMULATE = 2
PEAK_LR = 1e-2
WEIGHT_DECAY = 0.05
AUGMENT = ps.augment.mixup(10, alpha=0.2, smoothing=0.1)


class TemperedLoss(nn.Module):
    """Cross-entropy with a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.float() / self.log_temperature.exp(), target)


def make_model() -> nn.ModuleDict:
    layers = [nn.Flatten(), nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10)]
    return nn.ModuleDict({"net": nn.Sequential(*layers), "loss": TemperedLoss()})


def loss_fn(model: Any, batch: Split) -> tuple[Tensor, dict[str, Any]]:
    images, target = batch  # mixed and soft in training, plain class indices in evaluation
    logits = model.net(images)
    meters = {f"top{k}": ps.metrics.accuracy(logits, target, k) for k in (1, 3)}
    return model.loss(logits, target), meters


def build(model: nn.Module, dtype: torch.dtype, updates: int) -> InitAndStep:
    lr = optim.schedules.by_progress(optim.schedules.cosine(PEAK_LR, steps=1), updates)
    groups = {
        optim.norms_and_biases: optim.adamw(lr, weight_decay=0.0),
        "*": optim.adamw(lr, weight_decay=WEIGHT_DECAY),
    }
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.partition(groups))
    precision = ps.Precision(dtype)
    return ps.make_step(
        model, loss_fn, optimizer, precision=precision, accumulate=ACCUMULATE, augment=AUGMENT
    )


def main(arguments: list[str] | None = None) -> History:
    parser = argument_parser("classify", __doc__, epochs=20)
    choices = ["bfloat16", "float16", "float32"]
    parser.add_argument("--precision", choices=choices, default="bfloat16", help="for autocast")
    args = parser.parse_args(arguments)

    train, held_out = load_digits()
    data = ps.data.batches(train, 48, seed=args.seed)
    torch.manual_seed(args.seed)
    updates = args.epochs * len(data) // ACCUMULATE
    init, step = build(make_model().to(args.device), getattr(torch, args.precision), updates)
    state = init(seed=args.seed)
    hooks = [ps.hooks.KeepBest("val/top1", mode="max")]
    _, history = fit(args, step, state, data, val_data=[held_out], hooks=hooks, log_every=150)
    print(f"Held-out top-1 {history[-1]['val/top1']:.2%}, top-3 {history[-1]['val/top3']:.2%}")
    return history


if __name__ == "__main__":
    main()
