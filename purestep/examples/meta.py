"""Differentiate through training: MAML on sine waves, and the gradient of a learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import Split, argument_parser, fit

INNER_LR = 0.01
OUTER_LR = 3e-3
SHOTS = 10
Tasks = tuple[Split, Split]
"""Points to adapt on, and points to be tested on, with a first axis of tasks."""


def make_model() -> nn.Module:
    hidden = nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(40, 1))


def squared_error(model: nn.Module, points: Split) -> Tensor:
    return F.mse_loss(model(points[0]), points[1])


def sine_waves(count: int, seed: int, device: str) -> Tasks:
    """Each task is one wave, with an amplitude in [0.1, 5] and a phase in [0, π]."""
    generator = torch.Generator().manual_seed(seed)
    amplitude, phase = torch.rand(2, count, 1, 1, generator=generator)
    x = torch.rand(2, count, SHOTS, 1, generator=generator) * 10 - 5
    y = (0.1 + 4.9 * amplitude) * torch.sin(x + math.pi * phase)
    x = x.to(device)
    y = y.to(device)
    return (x[0], y[0]), (x[1], y[1])


class Maml:
    """Learns first weights from which one step of SGD fits a new task (Finn et al., 2017)."""

    def __init__(self, model: nn.Module) -> None:
        init, self._inner = ps.make_step(model, squared_error, optim.sgd(INNER_LR))
        self._blank = init()
        self._outer = optim.adam(OUTER_LR)
        self.first = ps.init_state(model, self._outer)

    def adapted_loss(self, params: Any, tasks: Tasks, lr: Tensor | float = INNER_LR) -> Tensor:
        """The mean test loss of the tasks, after a step from ``params`` on each."""
        start = optim.with_hyperparams(self._blank.replace(params=params), lr=lr)

        def one_task(support: Split, query: Split) -> Tensor:
            adapted, _ = self._inner(start, support)
            return self._inner.evaluate(adapted, query)["loss"].compute()

        return torch.func.vmap(one_task)(*tasks).mean()

    def step(self, state: ps.TrainState, tasks: Tasks) -> tuple[ps.TrainState, dict[str, Tensor]]:
        grads, loss = torch.func.grad_and_value(self.adapted_loss)(state.params, tasks)
        updates, opt_state = self._outer.update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        state = state.replace(params=params, opt_state=opt_state, step=state.step + 1)
        return state, {"loss": loss}


def slopes(function: Callable[[Tensor], Tensor], at: float) -> tuple[float, float]:
    """A function's derivative, by torch.func.grad and by central differences."""
    point = torch.tensor(at, dtype=torch.float64)
    shift = at / 100
    differences = (function(point + shift) - function(point - shift)) / (2 * shift)
    return float(torch.func.grad(function)(point)), float(differences)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    args = argument_parser("meta", __doc__, epochs=10).parse_args(arguments)
    torch.manual_seed(args.seed)
    maml = Maml(make_model().to(args.device))
    tasks = [sine_waves(16, seed, args.device) for seed in range(1, 201)]
    state, _ = fit(args, maml.step, maml.first, tasks, log_every=1000)

    unseen = sine_waves(256, 0, args.device)
    before, after = (float(maml.adapted_loss(state.params, unseen, lr)) for lr in (0.0, INNER_LR))
    print(f"On unseen waves, one step takes the squared error from {before:.2f} to {after:.2f}.")
    at = INNER_LR / 2
    exact, estimate = slopes(lambda lr: maml.adapted_loss(state.params, unseen, lr), at)
    print(f"d error / d lr at lr={at}: {exact:.2f}; by finite differences {estimate:.2f}.")
    return {"before": before, "after": after, "slope": exact, "estimated_slope": estimate}


if __name__ == "__main__":
    main()
