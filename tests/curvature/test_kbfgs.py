import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from curvature_kit import F64, matrices, params_of
from kit import assert_trees_close, batches, cross_entropy, run
from purestep import curvature, optim
from purestep.curvature import _kbfgs, _linalg


def inverse_step_and_change():
    root = torch.randn(4, 4, dtype=F64)
    return root @ root.T + torch.eye(4), torch.ones(4, dtype=F64), torch.rand(4, dtype=F64)


def test_a_bfgs_update_meets_the_secant_equation():
    inverse, step, change = inverse_step_and_change()
    assert_trees_close(_linalg.bfgs_update(inverse, step, change) @ change, step)


def test_powells_damping_makes_a_negative_curvature_positive():
    inverse, step, change = inverse_step_and_change()
    damped = _kbfgs.powell_damped(inverse, -step, change)
    assert_trees_close(damped @ change, 0.2 * change @ inverse @ change)


def test_kbfgs_matches_the_papers_recursion():
    model, data, root = nn.Linear(4, 3).double(), batches(5), 0.3**0.5
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.5), grads=curvature.kbfgs(0.3, 1, decay=0.9)
    )

    def bfgs(h, s, y):
        turn = torch.eye(len(s), dtype=F64) - torch.outer(s, y) / (s @ y)
        return turn @ h @ turn.T + torch.outer(s, s) / (s @ y)

    weight, earlier, outer = matrices(params_of(model))[""], None, torch.eye(3, dtype=F64)
    for x, labels in data:
        a = F.pad(x, (0, 1), value=1)
        errors = [
            (a @ w.T).softmax(1) - F.one_hot(labels, 3)
            for w in (weight, weight if earlier is None else earlier)
        ]
        if earlier is None:
            moment = a.T @ a / 8
            inner = (moment + root * torch.eye(5, dtype=F64)).inverse()
        else:
            moment = 0.9 * moment + 0.1 * a.T @ a / 8
            s, y = (weight - earlier) @ a.mean(0), (errors[0] - errors[1]).mean(0)
            if s @ y < 0.2 * y @ outer @ y:
                theta = 0.8 * y @ outer @ y / (y @ outer @ y - s @ y)
                s = theta * s + (1 - theta) * outer @ y
            outer = bfgs(outer, s, y + root * s)
        s = inner @ a.mean(0)
        inner = bfgs(inner, s, moment @ s + root * s)
        earlier, weight = weight, weight - 0.5 * outer @ (errors[0].T @ a / 8) @ inner
    assert_trees_close(matrices(run(step, init(), data).params)[""], weight)
