"""After any change to a Python value, a compiled function gives what the plain one gives."""

import cProfile
import dataclasses
import functools
import gc
import os
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from value_places import PLACES, module_with

import purestep as ps
from kit import assert_trees_close, batch, cross_entropy, mlp, momentum_step, traced

X = torch.tensor([1.0, -2.0])


def assert_follows(function, change):
    fast = traced(function)
    before = fast(X)
    change()
    assert_trees_close(fast(X), function(X))
    assert not torch.equal(before, function(X))


@pytest.mark.parametrize("name", PLACES)
def test_a_value_is_followed_wherever_it_is_kept(name):
    read, write = PLACES[name](2.0)
    assert_follows(lambda x: x * read(), lambda: write(3.0))


def test_arrays_sets_orders_and_the_environment_are_followed(monkeypatch):
    array, names, order = np.ones(5000), {"a"}, {"a": 1, "bb": 1}
    assert_follows(lambda x: x * array[77], lambda: array.fill(2))
    assert_follows(lambda x: x * len(names), lambda: names.add("b"))
    assert_follows(lambda x: x * len(next(iter(order))), lambda: order.update(a=order.pop("a")))
    assert_follows(
        lambda x: x * int(os.environ.get("TEST_GAIN", "1")),
        lambda: monkeypatch.setenv("TEST_GAIN", "2"),
    )
    assert_follows(lambda x: F.silu(x), lambda: monkeypatch.setattr(F, "silu", torch.tanh))


def test_a_module_that_is_imported_in_the_function_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_a_test", config := module_with("alpha = 1"))

    def function(x):
        from settings_of_a_test import alpha

        return x * alpha

    assert_follows(function, lambda: setattr(config, "alpha", 2))


def test_what_the_arguments_lead_to_is_followed():
    @dataclasses.dataclass
    class Example:
        x: torch.Tensor
        gain = 1.0

        def scaled(self):
            return self.x * self.gain

    fast, layer = traced(lambda one, layer: layer(one.scaled())), nn.LeakyReLU(0.5)
    assert fast(Example(X), layer).tolist() == [1, -1]
    Example.gain = 2.0
    assert fast(Example(X), layer).tolist() == [2, -2]
    layer.negative_slope = 0.25
    assert fast(Example(X), layer).tolist() == [2, -1]


def test_an_iterator_is_not_frozen():
    for gains in (iter([1, 2, 3]), (gain for gain in range(3))):
        with pytest.raises(ps.TraceError, match="draws from gains"):
            traced(lambda x: x * next(gains))(X)  # noqa: B023


NETWORK = """
GAIN = SLOPE = 1.0
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): return grad * SLOPE
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.ReLU()).double()
        self.criterion = nn.SmoothL1Loss(beta=1.0)
    def gain(self): return GAIN
    def forward(self, x):
        y = Scaled.apply(self.layers(x)) * self.gain()
        return self.criterion(y, torch.ones_like(y))
"""


def test_changes_to_a_model_are_followed():
    code = module_with(NETWORK)
    model = code.Network()
    init, step = ps.make_step(model, lambda model, batch: model(batch[0]), ps.optim.sgd(0.1))
    fast, state, hooks = traced(step), init(), []
    for_all = nn.modules.module.register_module_forward_hook
    changes = [
        lambda: None,
        lambda: setattr(code, "GAIN", 2.0),
        lambda: setattr(code, "SLOPE", -1.0),
        lambda: setattr(model.criterion, "beta", 0.1),
        lambda: model.layers.__setitem__(1, nn.Tanh()),
        lambda: setattr(model.layers[1], "forward", torch.sin),
        lambda: model.layers[0].weight.register_hook(lambda grad: grad * 3),
        lambda: hooks.append(for_all(lambda module, inputs, output: output + 1)),
    ]
    try:
        for count, change in enumerate(changes, 1):
            change()
            assert_trees_close(fast(state, batch()), step(state, batch()))
            assert fast.compilations == count
    finally:
        [hook.remove() for hook in hooks]


def test_a_users_optimizer_is_followed():
    rate = [0.1]

    def update(grads, state, params, context=None):
        return {name: grad * -rate[0] for name, grad in grads.items()}, state

    optimizer = ps.optim.chain(ps.optim.Transform(lambda params: (), update))
    init, step = ps.make_step(nn.Linear(4, 3).double(), cross_entropy, optimizer)
    fast = traced(step)
    for rate[0] in (0.1, 0.2):
        assert_trees_close(fast(init(), batch())[0], step(init(), batch())[0])


class Generated(nn.Module):
    """Reads one value in its forward pass, or in the backward pass."""

    def __init__(self, read, when):
        super().__init__()
        self.read, self.when = read, when

    def gain(self):
        return self.read()

    def forward(self, x):
        if self.when == "backward":
            x.register_hook(lambda grad: grad * self.gain())
            return x
        return x * self.gain() if self.when == "value" else x.sin() if self.gain() > 2 else x


def nested(names):
    """A value in the last of some places, each of which is kept in the one before."""
    read, write = PLACES[names[0]](2.0)
    writes = [write]
    for name in names[1:]:
        outer, write = PLACES[name](read)
        read = functools.partial(lambda outer: outer()(), outer)
        writes.append(functools.partial(lambda write, new: write(lambda: new), write))
    return read, writes


# A function that is kept in a class would become a method.
HOLD_FUNCTIONS = [name for name in PLACES if "class" not in name and "hidden" not in name]
LAYERS = st.tuples(
    st.sampled_from(list(PLACES)),
    st.lists(st.sampled_from(HOLD_FUNCTIONS), max_size=2),
    st.sampled_from(["value", "branch", "backward"]),
)


@settings(max_examples=12)
@given(st.lists(LAYERS, min_size=1, max_size=2), st.data())
def test_a_random_change_to_a_generated_model_gives_the_eager_result(layers, data):
    torch.manual_seed(0)
    model, writes = nn.Sequential(nn.Linear(4, 3, bias=False).double()), []
    for first, others, when in layers:
        read, own = nested([first, *others])
        model.append(Generated(read, when))
        writes += own
    init, step = ps.make_step(model, cross_entropy, ps.optim.sgd(0.1))
    fast = traced(step, donate=True)
    state, _ = fast(init(), batch())
    data.draw(st.sampled_from(writes))(data.draw(st.floats(2.5, 9)))
    expected = step(state.clone(), batch())
    assert_trees_close(fast(state, batch()), expected)


def test_what_no_line_has_read_costs_no_trace(caplog):
    class Trainer:
        def loss(self, x):
            if self.verbose:
                print(self.steps, self.history)
            return x * self.gain

    trainer = Trainer()
    vars(trainer).update(verbose=False, steps=0, history=[], gain=2.0)
    fast = traced(trainer.loss)
    for trainer.steps in range(8):
        trainer.history.append(fast(X))
    assert fast.compilations == 1
    assert "traced again" not in caplog.text or sys.gettrace() is not None  # as under coverage


def test_a_change_that_leaves_the_graph_alone_compiles_nothing(caplog):
    weights, epoch = torch.ones(2), 0
    fast = traced(lambda x: x * weights if epoch < 100 else x)
    for epoch in range(7):
        weights = torch.full((2,), float(epoch))
        assert fast(X).tolist() == [epoch, -2 * epoch]
    assert fast.compilations == 1
    assert caplog.text.count("is traced again whenever") == 1


def test_the_models_own_weights_can_still_be_freed():
    model = mlp()
    init, step = momentum_step(lambda _, batch: cross_entropy(model, batch), model)
    fast, own = traced(step), weakref.ref(model[0].weight.untyped_storage())
    state, _ = fast(init(), batch())
    model.to("meta")
    fast(state, batch())
    assert fast.compilations == 1
    gc.collect()
    assert own() is None


@pytest.mark.parametrize(("debugs", "profiles"), [(1, 0), (0, 1), (1, 1)])
def test_debuggers_and_profilers_go_on_and_values_are_still_followed(debugs, profiles):
    read, write = nested(["global_of_a_method", "list_of_dicts"])
    seen, before, profiler = set(), sys.gettrace(), cProfile.Profile()

    def debugger(frame, event, argument):
        seen.add(frame.f_code.co_name)

    fast = traced(lambda x: x * read())
    sys.settrace(debugger if debugs else None)
    profiler.enable() if profiles else None
    try:
        hooks = sys.gettrace(), sys.getprofile()
        fast(X)
        assert (sys.gettrace(), sys.getprofile()) == hooks
    finally:
        profiler.disable()
        sys.settrace(before)
    assert ("get" in seen) == bool(debugs)
    write[0](5.0)
    assert fast(X).tolist() == [5, -10]


@pytest.mark.slow
def test_the_branches_of_cond_are_followed():
    read, write = PLACES["dataclass"](2.0)
    fast = traced(lambda x: torch.cond(x.sum() < 0, lambda x: x * read(), lambda x: x + 1, [x]))
    assert fast(X).tolist() == [2, -4]
    write(3.0)
    assert fast(X).tolist() == [3, -6]
