"""Compares `from_torch` with an optimizer's own loop, bit for bit."""

import random

import numpy as np
import torch
from torch import nn

import purestep as ps
from purestep import optim
from purestep.testing import assert_trees_equal

SHAPES = {"conv": (3, 2, 2, 2), "matrix": (6, 5), "square": (5, 5), "bias": (5,)}


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def weights(shapes, seed):
    seed_all(seed)
    # A bias starts at zero, which some optimizers treat apart.
    return {n: torch.randn(shape) * 0.3 * (len(shape) > 1) for n, shape in shapes.items()}


def gradients(params, step, unused):
    """Those of a noisy quadratic. Leaves the generators seeded for the update."""
    seed_all(1000 + step)
    grads = {n: p.detach() - 1 + 0.3 * torch.randn_like(p) for n, p in params.items()}
    return {name: grad for name, grad in grads.items() if name not in unused.get(step, ())}


def by_own_loop(make, options, params, steps, unused):
    """The weights after each step, and those to evaluate with at the end."""
    own, path = {n: nn.Parameter(p.clone()) for n, p in params.items()}, []
    for step in range(steps):
        grads = gradients(own, step, unused)
        if step == 0:
            optimizer = make(list(own.values()), **options)
            getattr(optimizer, "train", list)()
        for name, param in own.items():
            param.grad = grads.get(name)
        optimizer.step()
        # A transform gives an update to add, which rounds once more.
        params = {name: params[name] + (own[name].detach() - params[name]) for name in own}
        for name, param in own.items():
            param.data.copy_(params[name])
        path.append(params)
    getattr(optimizer, "eval", list)()
    return path, {name: param.detach() for name, param in own.items()}


def compare(make, options, folder, *, shapes=SHAPES, steps=24, unused=None):
    """Half way, the run goes through a checkpoint into a new transform's first state."""
    unused, params = unused or {}, weights(shapes, 0)
    transform = optim.from_torch(make, **options)
    state = transform.init(params)
    path, evaluated = by_own_loop(make, options, params, steps, unused)
    for step, expected in enumerate(path):
        if step == steps // 2 + 1:
            ps.save(folder, (params, state))
            transform, other = optim.from_torch(make, **options), weights(shapes, 1)
            params, state = ps.load(folder, like=(other, transform.init(other)))
        updates, state = transform.update(gradients(params, step, unused), state, params)
        params = optim.apply_updates(params, updates)
        assert_trees_equal(params, expected)
    assert_trees_equal(
        {n: state.slots[n].get("evaluated", p) for n, p in params.items()}, evaluated
    )
    return params
