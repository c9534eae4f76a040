"""After any change to a Python value, a compiled function gives what the plain one gives."""

import collections
import contextvars
import cProfile
import dataclasses
import functools
import gc
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import purestep as ps
from kit import assert_trees_close, batch, cross_entropy, mlp, momentum_step, traced

X = torch.tensor([1.0, -2.0])


def module_with(source):
    """A module of a user's, with globals of its own."""
    module = types.ModuleType("settings_of_a_test")
    vars(module).update(torch=torch, nn=nn, functools=functools)
    exec(source, vars(module))
    return module


# Each of these keeps a value somewhere, and returns a way to read it and a way to replace it.
PLACES = {}


def place(make):
    PLACES[make.__name__] = make


def in_source(name, source, read, write):
    """``source`` keeps VALUE, ``read`` is an expression, and ``write`` a statement about NEW."""

    def make(value):
        module = module_with("")
        module.VALUE = value
        exec(f"{source}\ndef read(): return {read}\ndef write(NEW): {write}", vars(module))
        return module.read, module.write

    PLACES[name] = make


in_source("global", "", "VALUE", "global VALUE; VALUE = NEW")
in_source("globals_by_name", "", "globals()['VALUE']", "globals()['VALUE'] = NEW")
for name, method, read in [
    ("method", "def get(self)", "a.get()"),
    ("property", "@property\n def get(self)", "a.get"),
    ("static_method", "@staticmethod\n def get()", "A.get()"),
    ("operator", "def __getitem__(self, at)", "a[0]"),
    ("decorated_method", "@torch.no_grad()\n def get(self)", "a.get()"),
]:
    source = f"class A:\n {method}: return VALUE\na = A()"
    in_source(f"global_of_a_{name}", source, read, "global VALUE; VALUE = NEW")
FAMILY = "class A: v = VALUE\nclass B(A): pass\nb = B()"
in_source("class_attribute", FAMILY, "b.v", "A.v = NEW")
in_source("hidden_by_a_subclass", FAMILY, "b.v", "B.v = NEW")
in_source("hidden_by_an_instance", FAMILY, "b.v", "b.v = NEW")
in_source("class_of_a_new_object", FAMILY, "B().v", "A.v = NEW")
in_source("changed_class", FAMILY, "b.v", "b.__class__ = type('C', (), {'v': NEW})")
in_source("default_of_getattr", FAMILY, "getattr(b, 'w', VALUE)", "b.w = NEW")
in_source("computed_name", f"{FAMILY}\nb.w1 = VALUE", "getattr(b, f'w{1}')", "b.w1 = NEW")
in_source(
    "replaced_method",
    "class A:\n def get(self): return VALUE\na = A()",
    "a.get()",
    "A.get = lambda self: NEW",
)
in_source("slot", "class A: __slots__ = ('v',)\na = A(); a.v = VALUE", "a.v", "a.v = NEW")
in_source("default_argument", "def f(v=VALUE): return v", "f()", "f.__defaults__ = (NEW,)")
in_source("keyword_default", "def f(*, v=VALUE): return v", "f()", "f.__kwdefaults__['v'] = NEW")
in_source("function_attribute", "def f(): return f.v\nf.v = VALUE", "f()", "f.v = NEW")
in_source(
    "reloaded_code",
    "def f(): return VALUE\ndef g(): return OTHER",
    "f()",
    "global OTHER; OTHER = NEW; f.__code__ = g.__code__",
)
in_source(
    "aliased_name",
    "class A:\n def __getattr__(self, key): return self.__dict__[key + '_']\na = A(); a.v_ = VALUE",
    "a.v",
    "a.v_ = NEW",
)


@place
def enclosed(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


@place
def python_module(value):
    config = module_with("")
    config.alpha = value
    return lambda: config.alpha, functools.partial(setattr, config, "alpha")


@place
def dataclass(value):
    held = dataclasses.make_dataclass("Held", ["beta"])(value)
    return lambda: held.beta, functools.partial(setattr, held, "beta")


@place
def attribute_of_a_layer(value):
    layer = nn.Identity()
    layer.gain = value
    return lambda: layer.gain, functools.partial(setattr, layer, "gain")


@place
def list_of_dicts(value):
    held = [{"w": 0}, {"w": value}]
    return lambda: held[1]["w"], functools.partial(held[1].__setitem__, "w")


@place
def deep_in_tuples(value):
    inner = [value]
    held = ({"a": ({"b": collections.deque([inner])},)},)
    return lambda: held[0]["a"][0]["b"][0][0], functools.partial(inner.__setitem__, 0)


@place
def long_list(value):
    held = [value] * 1500
    return lambda: held[1234], functools.partial(held.__setitem__, 1234)


@place
def key_of_a_dict(value):
    held = {0: None}
    values = [value]

    def write(new):
        values.append(new)
        held.clear()
        held[len(values) - 1] = None

    return lambda: values[next(iter(held))], write


@place
def argument_of_a_partial(value):
    held = [value]
    return functools.partial(lambda some: some[0], held), functools.partial(held.__setitem__, 0)


@place
def method_of_a_dict(value):
    held = {"k": value}
    get = held.get
    return lambda: get("k"), functools.partial(held.__setitem__, "k")


@place
def read_only_view(value):
    held = {"k": value}
    view = types.MappingProxyType(held)
    return lambda: view["k"], functools.partial(held.__setitem__, "k")


@place
def user_dict(value):
    held = collections.UserDict(k=value)
    return lambda: held["k"], functools.partial(held.__setitem__, "k")


@place
def weak_reference(value):
    held = type("Held", (), {})()
    held.v, reference = value, weakref.ref(held)
    return lambda: reference().v, functools.partial(setattr, held, "v")


@place
def thread_local(value):
    held = threading.local()
    held.v = value
    return lambda: held.v, functools.partial(setattr, held, "v")


@place
def context_variable(value):
    held = contextvars.ContextVar("held", default=value)
    return lambda: held.get(), held.set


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
