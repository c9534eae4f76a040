"""Steps whose update draws random numbers. As a script, what each of two ranks runs."""

import dataclasses
import os
import sys
import warnings

import torch

import kit
import purestep as ps
from purestep import optim


def noisy(values):
    return {name: value + 0.1 * torch.randn_like(value) for name, value in values.items()}


NOISE = optim.Transform(lambda params: (), lambda g, s, p, context=None: (noisy(g), s))


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for param in self.param_groups[0]["params"]:
            param.add_(0.1 * torch.randn_like(param))


class NoisyDirection(ps.GradientMaker):
    def precondition(self, grads, statistics, state, context):
        return noisy(grads), state


class NoisyPoint(ps.GradientMaker):
    def gradients(self, objective, state):
        here = objective()
        return dataclasses.replace(here, grads=objective(noisy(objective.params)).grads)


def jittered(count):
    return 0.1 + 0.1 * torch.rand((), dtype=torch.float64)


def random_masks():
    def update(grads, masks, params, context=None):
        return {name: -grad * masks[name] for name, grad in grads.items()}, masks

    return optim.Transform(lambda params: noisy(params), update)


CASES = {
    "transform": {"optimizer": NOISE},
    "chain": {"optimizer": optim.chain(optim.sgd(0.1), NOISE)},
    "partition": {"optimizer": optim.partition({"0.*": optim.chain(NOISE), "*": optim.sgd()})},
    "schedule": {"optimizer": optim.sgd(optim.schedules.every(jittered, 1))},
    "from_torch": {"optimizer": optim.from_torch(Langevin, lr=0.1)},
    "init": {"optimizer": random_masks()},
    "precondition": {"grads": NoisyDirection()},
    "gradients": {"grads": NoisyPoint()},
    "after_update": {"after_update": noisy},
}


def built(name, **options):
    torch.manual_seed(0)
    options = {"optimizer": optim.sgd(0.1)} | CASES[name] | options
    return ps.make_step(kit.mlp(), kit.cross_entropy, **options)


def on_a_rank():
    parallel, found = ps.parallel.data_parallel(), {}
    data = kit.batches(4)[parallel.rank :: 2]
    for name in CASES:
        init, step = built(name, parallel=parallel)
        torch.manual_seed(parallel.rank)
        for kind, wrapped in (("eager", step), ("jitted", kit.traced(step))):
            found[name, kind] = dict(kit.run(wrapped, init(), data).params)

    def counts(params):
        return {name: torch.poisson(param.abs()) for name, param in params.items()}

    init, step = built("after_update", parallel=parallel, after_update=counts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ps.PurestepWarning)
        state = kit.run(ps.jit(step, backend="eager"), init(), data)
    found["no formula", "jitted"] = dict(state.params)
    return found, [str(warning.message) for warning in caught]


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    torch.save(on_a_rank(), f"{sys.argv[1]}/rank-{os.environ['RANK']}.pt")
