"""Train a grid of learning rates and seeds on digits, all in one compiled step."""

from __future__ import annotations

import itertools
import statistics

import torch
from torch import nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import argument_parser, fit, load_digits, loss_and_accuracy


def make_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    hidden = nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def main(arguments: list[str] | None = None) -> dict[float, float]:
    """Returns each learning rate's mean held-out accuracy."""
    parser = argument_parser("sweep", __doc__, epochs=10)
    rates = [1e-4, 1e-3, 1e-2, 1e-1]
    parser.add_argument("--lr", type=float, nargs="+", default=rates, help="of AdamW")
    parser.add_argument("--seeds", type=int, default=4, help="runs for each learning rate")
    args = parser.parse_args(arguments)
    if min(args.seeds, args.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")

    train, held_out = load_digits()
    model = make_model(args.seed).to(args.device)
    init, step = ps.make_step(model, loss_and_accuracy, optim.adamw())
    grid = list(itertools.product(args.lr, range(args.seed, args.seed + args.seeds)))
    members = []
    for lr, seed in grid:
        model.load_state_dict(make_model(seed).state_dict())  # init copies the current weights
        members.append(optim.with_hyperparams(init(seed), lr=lr))

    data = ps.data.batches(train, 96, seed=args.seed)
    population, history = fit(args, ps.vmap(step), ps.stack(members), data, val_data=[held_out])

    # From the states and not the flags, as a resumed run keeps its own learning rates.
    rates = optim.hyperparams(population)["lr"].tolist()
    scores = [history[-1][f"val/accuracy/{member}"] for member in range(len(rates))]
    means = {}
    for lr in dict.fromkeys(rates):
        own = [score for rate, score in zip(rates, scores, strict=True) if rate == lr]
        means[lr] = statistics.mean(own)
        print(f"lr {lr:<8g} held-out accuracy {means[lr]:.1%} ({min(own):.1%} to {max(own):.1%})")
    best = int(torch.tensor(scores).nan_to_num().argmax())  # a member that diverged has NaN
    ps.save(f"{args.run_dir}/best", ps.unstack(population)[best])
    print(f"Member {best} is the best. Its state is in {args.run_dir}/best.")
    return means


if __name__ == "__main__":
    main()
