"""`from_torch` with classes as users write them, which no torch scheduler could drive."""

import pytest
import pytorch_optimizer
import torch

import purestep as ps
from purestep import optim

PARAMS = {"a": torch.ones(1), "b": torch.ones(1)}


def descent(rate, *, counts=False):
    """It never asks whether a gradient is None. The n-th step is n * ``rate(self, group)``."""

    class Descent(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr} | rate.in_group(lr))
            vars(self).update(rate.on_self(lr))

        def step(self, closure=None):
            (group,) = self.param_groups
            if counts:
                self.calls = getattr(self, "calls", 0) + 1
            for param in group["params"]:
                count = self.state[param]["count"] = self.state[param].get("count", 0) + 1
                param.data.sub_(count * rate.read(self, group) * param.grad)

    return Descent


class Rate:
    def __init__(self, read, on_self=lambda lr: {}, in_group=lambda lr: {}):
        self.read, self.on_self, self.in_group = read, on_self, in_group


RATES = {
    "attribute": Rate(lambda self, _: self.lr, on_self=lambda lr: {"lr": lr}),
    "closure": Rate(lambda self, _: self.lr(), on_self=lambda lr: {"lr": lambda: lr}),
    "defaults": Rate(lambda self, _: self.defaults["lr"]),
    "other key": Rate(lambda _, group: group["size"], in_group=lambda lr: {"size": lr}),
}
BOTH = Rate(lambda self, group: (self.lr + group["lr"]) / 2, on_self=lambda lr: {"lr": lr})


def moves(transform, change=lambda state: state):
    state, seen = change(transform.init(PARAMS)), []
    for _ in range(3):
        updates, state = transform.update(PARAMS, state, PARAMS)
        seen.append(-updates["a"].item())
    return seen


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("place", RATES)
def test_a_rate_follows_wherever_the_constructor_puts_it(place, counts):
    cls = descent(RATES[place], counts=counts)
    assert moves(optim.from_torch(cls, lr=lambda n: n / 4)) == [0, 0.5, 1.5]
    constant = optim.from_torch(cls, lr=0.5)
    assert moves(constant, lambda state: optim.with_hyperparams(state, lr=2.0)) == [2, 4, 6]


def test_two_copies_of_a_rate_must_stay_constant():
    assert moves(optim.from_torch(descent(BOTH), lr=0.5)) == [0.5, 1, 1.5]
    with pytest.raises(ValueError, match=r"copy of lr in optimizer\.lr"):
        moves(optim.from_torch(descent(BOTH), lr=lambda n: n / 4))


def test_a_copy_that_would_stay_behind_is_refused():
    transform = optim.from_torch(descent(BOTH, counts=True), lr=1.0)
    with pytest.raises(ValueError, match=r"copy of lr in optimizer\.lr"):
        moves(transform, lambda s: optim.with_hyperparams(s, lr=0.5))


@pytest.mark.parametrize("compile_", [lambda f: f, lambda f: ps.jit(f, backend="eager")])
def test_a_class_need_not_look_for_missing_gradients(compile_):
    transform = optim.from_torch(descent(RATES["attribute"]), lr=1.0)
    update, state, seen = compile_(transform.update), transform.init(PARAMS), []
    for names in ("a", "ab", "b"):
        updates, state = update({name: PARAMS[name] for name in names}, state, PARAMS)
        seen.append({name: -move.item() for name, move in updates.items()})
    assert seen == [{"a": 1}, {"a": 2, "b": 1}, {"b": 2}]


def test_a_rate_that_the_class_rewrites_must_stay_constant():
    def halving(self, group):
        self.lr /= 2
        return self.lr

    cls = descent(Rate(halving, on_self=lambda lr: {"lr": lr}))
    with pytest.raises(ValueError, match="keeps a copy of lr"):
        moves(optim.from_torch(cls, lr=lambda n: 1 + n))


def test_sam_is_pointed_to_a_gradient_maker():
    with pytest.raises(ValueError, match="closure.*gradient maker"):
        optim.from_torch(pytorch_optimizer.SAM, base_optimizer=torch.optim.SGD).init(PARAMS)
