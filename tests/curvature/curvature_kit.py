"""Models and probes that the tests of the curvature methods share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import purestep as ps
from kit import cross_entropy, run
from purestep import optim

F32, F64 = torch.float32, torch.float64


def cnn():
    layers = [nn.Conv2d(2, 3, 2, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 2, stride=1), nn.Tanh()]
    return nn.Sequential(
        nn.Unflatten(1, (2, 1, 2)), *layers, nn.Flatten(), nn.Linear(4, 3)
    ).double()


def shaped(model, maker, data, loss_fn=cross_entropy):
    """The last batch's preconditioned gradient as {layer: [weight | bias]}, and the state."""
    spy = optim.Transform(
        lambda p: {n: 0 * v for n, v in p.items()}, lambda g, s, p, context=None: ({}, dict(g))
    )
    init, step = ps.make_step(model, loss_fn, spy, grads=maker)
    state = run(step, init(), data)
    return matrices(state.opt_state), state


def matrices(named, lead=0):
    layers = [name.removesuffix("weight") for name in named if name.endswith("weight")]
    return {
        layer: torch.cat(
            [
                named[layer + "weight"].flatten(lead + 1),
                *([named[layer + "bias"][..., None]] if layer + "bias" in named else []),
            ],
            -1,
        )
        for layer in layers
    }


def loss_of(model):
    return lambda params, x, y: F.cross_entropy(functional_call(model, params, x), y)


def params_of(model):
    return {name: param.detach() for name, param in model.named_parameters()}
