"""Train a small CNN on handwritten digits. Run it again, and it resumes."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import Split, argument_parser, load_digits


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * 4 * 4, 10),
    )


def loss_fn(model: nn.Module, batch: Split) -> tuple[Tensor, dict[str, Any]]:
    images, labels = batch
    logits = model(images)
    loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
    return loss, {"accuracy": ps.metrics.accuracy(logits, labels)}


def main(arguments: list[str] | None = None) -> float:
    args = argument_parser("digits", __doc__, epochs=15).parse_args(arguments)

    train, held_out = load_digits()
    train_data = ps.data.batches(train, 32, seed=args.seed)
    torch.manual_seed(args.seed)
    model = make_model().to(args.device)
    lr = optim.schedules.cosine(3e-3, steps=args.epochs * len(train_data))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(lr))
    init, step = ps.make_step(model, loss_fn, optimizer)

    print("The first step compiles, which can take a minute. Later runs use the cache.", flush=True)
    state, _ = ps.fit(
        ps.jit(step, donate=True, backend=args.backend),
        init(seed=args.seed),
        train_data,
        epochs=args.epochs,
        val_data=[held_out],
        eval_step=step.evaluate,  # one batch an epoch is not worth compiling
        run_dir=args.run_dir,
    )
    accuracy = ps.evaluate(step.evaluate, state, [held_out])["accuracy"]
    print(f"Held-out accuracy: {accuracy:.2%}")
    print(f"See the curves with: tensorboard --logdir {args.run_dir}")
    return accuracy


if __name__ == "__main__":
    main()
