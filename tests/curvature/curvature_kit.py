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
                named[layer + "weight"][..., None].flatten(lead + 1),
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


def flat(named):
    """Layer after layer, and in each, every output's weights and then its bias."""
    return torch.cat([matrix.flatten() for matrix in matrices(named).values()])


def example_gradients(model, params, batch, fisher):
    """Rows, in the order of `flat`, whose Σggᵀ/n is the Fisher matrix. By brute force."""
    params = {name: param.clone().requires_grad_() for name, param in params.items()}
    rows, logits = [], functional_call(model, params, batch[0])
    for logs, label in zip(logits.log_softmax(1), batch[1], strict=True):
        for chosen in [label] if fisher == "empirical" else range(len(logs)):
            grads = torch.autograd.grad(logs[chosen], list(params.values()), retain_graph=True)
            weight = 1 if fisher == "empirical" else logs[chosen].exp().sqrt().item()
            rows.append(flat(dict(zip(params, grads, strict=True))) * weight)
    return torch.stack(rows)


def unflat(vector, like):
    order = flat(numbered(like)).long()
    parts = vector[order.argsort()].split([value.numel() for value in like.values()])
    return {name: part.view_as(like[name]) for name, part in zip(like, parts, strict=True)}


def numbered(like):
    sizes = [value.numel() for value in like.values()]
    parts = torch.arange(sum(sizes)).split(sizes)
    return {name: part.view_as(like[name]) for name, part in zip(like, parts, strict=True)}


def descended(model, data, rate, direction):
    """θ ← θ − rate·direction(t, θ, batch, g) for each batch, with g in the order of `flat`."""
    params = params_of(model)
    for number, one in enumerate(data):
        slope = flat(torch.func.grad(loss_of(model))(params, *one))
        params = unflat(flat(params) - rate * direction(number, params, one, slope), params)
    return params


def trained(model, maker, data, rate=0.1, loss_fn=cross_entropy, wrap=lambda step: step, **options):
    init, step = ps.make_step(model, loss_fn, optim.sgd(rate), grads=maker, **options)
    return dict(run(wrap(step), init(), data).params)
