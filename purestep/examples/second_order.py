"""Train an MLP on digits with a second-order method. One flag chooses which."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import purestep as ps
from purestep import curvature, optim
from purestep.examples._shared import History, argument_parser, fit, load_digits, loss_and_accuracy

METHODS = {
    "plain": ps.GradientMaker,
    "kfac": curvature.kfac,
    "ekfac": curvature.ekfac,
    "natural_gradient": curvature.natural_gradient,
    "newton": curvature.newton,
    "shampoo": curvature.shampoo,
    "psgd": curvature.psgd,
    "seng": curvature.seng,
    "kbfgs": curvature.kbfgs,
}


def main(arguments: list[str] | None = None) -> History:
    parser = argument_parser("second_order", __doc__, epochs=10)
    parser.add_argument("--method", choices=METHODS, default="kfac", help="how to precondition")
    parser.add_argument("--lr", type=float, default=0.05, help="of SGD with momentum")
    args = parser.parse_args(arguments)

    train, held_out = load_digits()
    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(args.lr, momentum=0.9))
    maker: Any = METHODS[args.method]
    init, step = ps.make_step(model.to(args.device), loss_and_accuracy, optimizer, grads=maker())
    data = ps.data.batches(train, 96, seed=args.seed)
    folder = f"{args.run_dir}/{args.method}"
    _, history = fit(args, step, init(seed=args.seed), data, val_data=[held_out], run_dir=folder)
    last = history[-1]
    print(f"{args.method}: loss {last['loss']:.4f}, held-out accuracy {last['val/accuracy']:.2%}")
    return history


if __name__ == "__main__":
    main()
