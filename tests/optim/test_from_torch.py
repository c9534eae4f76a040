"""`from_torch` with optimizers that keep more than tensors in ``optimizer.state``."""

import collections
import itertools
import types

import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from own_loop import compare
from torch import nn

import purestep as ps
from kit import assert_matches, batches, by_hand, cross_entropy, mlp, run, traced
from purestep import optim
from purestep.testing import assert_trees_close, assert_trees_equal, check_step, check_transform

UNUSED = {0: ["square"], 3: ["square"]}


def descent(remember, prepare=lambda self: None):
    """An optimizer whose step is scaled by ``remember(self, group, state, count)``."""

    class Descent(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})
            prepare(self)

        @torch.no_grad()
        def step(self, closure=None):
            (group,) = self.param_groups
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                factor = remember(self, group, state, state["count"])
                param.sub_(group["lr"] * factor * param.grad)

    return Descent


def in_a_helper(self, group, state, count):
    helper = state.setdefault("helper", types.SimpleNamespace(seen=np.zeros(20), mode=None))
    helper.seen[count % 20] += 1
    helper.mode = "late" if count > 15 else np.float32(count)
    return 1 / helper.seen.sum() if helper.mode == "late" else float(helper.mode) / 20


def in_a_queue(self, group, state, count):
    state.setdefault("past", collections.deque(maxlen=40)).append(torch.rand(20))
    return sum(state["past"]).mean() / count


def through_an_alias(self, group, state, count):
    if count == 1:
        state["one"] = state["other"] = torch.zeros(20)
    state["one"] += 1
    return 1 / state["other"][0]


def late_and_removed(self, group, state, count):
    group["calls"] = group.get("calls", 0) + 1
    if count == 9:
        self.brake, group["tensor"] = 0.5, torch.tensor([0.25])
        vars(self).pop("boost", None)
    return getattr(self, "brake", 1) * getattr(self, "boost", 1) * group.get("tensor", 1)


def on_the_parameter(self, group, state, count):
    first = group["params"][0]
    first.visits = getattr(first, "visits", 0) + 1
    return 1 / first.visits


MEMORIES = {
    "numbers": descent(lambda self, group, state, count: 1 / count),
    "helper": descent(in_a_helper),
    "queue": descent(in_a_queue),
    "alias": descent(through_an_alias),
    "late": descent(late_and_removed, lambda self: setattr(self, "boost", 2)),
    "parameter": descent(on_the_parameter),
    "drawn once": descent(
        lambda s, *_: s.luck, lambda s: setattr(s, "luck", torch.rand(()).item())
    ),
    "first weights": descent(
        lambda s, *_: s.size,
        lambda s: setattr(s, "size", s.param_groups[0]["params"][0].std().item()),
    ),
    "generator": descent(
        lambda s, *_: torch.rand((), generator=s.own),
        lambda s: setattr(s, "own", torch.Generator()),
    ),
}


@pytest.mark.parametrize("name", MEMORIES)
def test_every_kind_of_memory_is_kept(name, tmp_path):
    compare(MEMORIES[name], {}, tmp_path, unused=UNUSED, shapes={"w": (2, 3), "square": (2, 2)})


def with_lookahead(params, lr):
    return pytorch_optimizer.Lookahead(torch.optim.AdamW(params, lr), k=5)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (prodigyopt.Prodigy, {"weight_decay": 0.1, "d0": 1e-3, "slice_p": 2}),
        (schedulefree.AdamWScheduleFree, {"warmup_steps": 5}),
        (schedulefree.RAdamScheduleFree, {}),
        (schedulefree.SGDScheduleFreeReference, {"lr": 0.1}),
        (pytorch_optimizer.SPAM, {"density": 0.5, "update_proj_gap": 9, "warmup_epoch": 4}),
        (pytorch_optimizer.AdaShift, {"reduce_func": torch.mean, "keep_num": 3}),
        (pytorch_optimizer.DASH, {"start_preconditioning_step": 15, "precondition_frequency": 4}),
        (with_lookahead, {"lr": 0.01}),
    ],
)
def test_installed_optimizers_equal_their_own_loops(make, options, tmp_path):
    compare(make, options, tmp_path, unused=UNUSED)


@pytest.mark.parametrize(
    "cls",
    [pytest.param(prodigyopt.Prodigy, marks=pytest.mark.slow), schedulefree.AdamWScheduleFree],
)
def test_the_laws_hold(cls):
    check_transform(optim.from_torch(cls))
    init, step = ps.make_step(mlp(), cross_entropy, optim.from_torch(cls))
    check_step(init, step, batches(3), compiled="eager")


def test_a_constructor_greets_nobody(capsys):
    transform = optim.from_torch(prodigyopt.Prodigy, weight_decay=0.1)
    params = {"w": torch.ones(2)}
    transform.update(params, transform.init(params), params)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "compile_", [traced, pytest.param(lambda s: ps.jit(s, strict=True), marks=pytest.mark.slow)]
)
def test_evaluation_and_export_use_the_weights_of_eval(compile_):
    model, data, cls = mlp(), batches(5), schedulefree.AdamWScheduleFree
    init, step = ps.make_step(model, cross_entropy, optim.from_torch(cls, lr=0.1))
    assert_trees_equal(ps.to_module(model, init()).state_dict(), model.state_dict())
    state = run(compile_(step), init(), data)
    exported, optimizer = ps.to_module(model, state), cls(model.parameters(), lr=0.1)
    optimizer.train()
    for batch in data:
        model.zero_grad()
        cross_entropy(model, batch).backward()
        optimizer.step()
    assert_matches(state, model)
    optimizer.eval()
    assert_trees_close(exported.state_dict(), model.state_dict())


def scheduled(cls, peak, schedule):
    def make(params):
        optimizer, count = cls(params, peak), itertools.count()
        optimizer.register_step_pre_hook(
            lambda o, *_: o.param_groups[0].update(lr=schedule(next(count)))
        )
        return optimizer

    return make


def test_a_schedule_acts_as_a_scheduler_does():
    model, data, cls = mlp(), batches(5), prodigyopt.Prodigy  # its constructor refuses 0
    init, step = ps.make_step(model, cross_entropy, optim.from_torch(cls, lr=lambda n: n / 4))
    expected = by_hand(model, cross_entropy, scheduled(cls, 1.0, lambda n: n / 4), data)
    assert_matches(run(step, init(), data), expected)


def test_a_warm_up_is_refused_for_an_optimizer_that_keeps_its_first_rate():
    params, cls = {"w": torch.ones(2)}, pytorch_optimizer.AdaBound
    with pytest.raises(ValueError, match="base_lrs.*cannot be 0"):
        optim.from_torch(cls, lr=lambda n: n / 10).init(params)
    transform = optim.from_torch(cls, lr=lambda n: (n + 1) / 10)
    _, state = transform.update(params, transform.init(params), params)
    with pytest.raises(ValueError, match="chain optim.scale"):
        transform.update(params, state, params)


def test_with_hyperparams_overrides_a_rate_that_the_optimizer_changes():
    def halving(self, group, state, count):
        group["lr"] /= 2
        return 1

    transform, params = optim.from_torch(descent(halving), lr=1.0), {"w": torch.ones(1)}
    state, moves = transform.init(params), []
    for at in range(4):
        state = optim.with_hyperparams(state, lr=4.0) if at == 2 else state
        updates, state = transform.update(params, state, params)
        moves.append(-updates["w"].item())
    assert moves == [0.5, 0.25, 2.0, 1.0]


@pytest.mark.slow
def test_a_parameter_that_only_the_device_knows_to_be_unused_has_no_say():
    def loss_fn(model, batch):
        return (model[0](batch[0]) if batch[1] else model[1](model[0](batch[0]))).square().mean()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    data = [(torch.randn(3, 2).double(), at > 5) for at in range(12)]
    transform = optim.from_torch(prodigyopt.Prodigy, d0=1e-2)
    init, step = ps.make_step(model, loss_fn, transform, accumulate=2)
    assert_trees_close(run(traced(step), init(), data), run(step, init(), data))


def test_two_compiled_optimizers_of_one_name_stay_apart():
    params, results = {"w": torch.ones(1)}, []
    transforms = [optim.from_torch(descent(lambda *_, k=k: k), lr=1.0) for k in (1, 2)]
    updates = [ps.jit(transform.update, backend="eager", strict=True) for transform in transforms]
    for at in (0, 1, 0):
        results.append(updates[at](params, transforms[at].init(params), params)[0]["w"].item())
    assert results == [-1, -2, -1]


def test_moving_an_unused_parameter_is_refused():
    class Drifting(torch.optim.SGD):
        def step(self, closure=None):
            self.has_run = True
            self.param_groups[0]["params"][1].data.mul_(0.5)

    transform, params = optim.from_torch(Drifting), {"a": torch.ones(2), "b": torch.ones(2)}
    with pytest.raises(ValueError, match="moves b without a gradient"):
        transform.update({"a": params["a"]}, transform.init(params), params)


def with_a_closure(self):
    calls = itertools.count(1)
    self.next = lambda: next(calls)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (torch.optim.LBFGS, "closure"),
        (torch.optim.SparseAdam, "sparse_adam"),
        (descent(lambda s, g, state, n: state.setdefault("past", []).append(n) or 1), "growing"),
        (descent(lambda s, *_: 1 / s.next(), with_a_closure), "not among its attributes"),
        (descent(lambda *_: 1, lambda s: setattr(s, "n", itertools.count())), "n is a count"),
    ],
)
def test_what_cannot_be_pure_is_refused(cls, reason):
    with pytest.raises(ValueError, match=reason):
        optim.from_torch(cls).init({"w": torch.ones(2)})


def test_a_tensor_that_no_trial_showed_is_refused_when_it_appears():
    def late(self, group, state, count):
        return state.setdefault("late", torch.ones(20))[0] if count == 8 else 1

    transform, params = optim.from_torch(descent(late)), {"w": torch.ones(2)}
    state = transform.init(params)
    for _ in range(7):
        _, state = transform.update(params, state, params)
    with pytest.raises(ValueError, match=r"state\[w\]\['late'\] has become float32\[20\]"):
        transform.update(params, state, params)
