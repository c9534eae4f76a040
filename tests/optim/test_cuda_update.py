"""The uncompiled update on a GPU: first what it costs, and then its values."""

import collections
import contextlib
import gc

import pytest
import torch
from test_bundles import OPTIMIZERS, gated, gated_model
from test_optim import CASES
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import optim
from purestep._values import tree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ADAMW = OPTIMIZERS["adamw"]
SETUPS = {
    "adamw": (ADAMW, {}),
    "scheduled": (optim.adamw(optim.schedules.cosine(0.01, steps=9), eps=1e-3), {}),
    "sgd": (optim.sgd(0.1, momentum=0.9, dampening=0.1, weight_decay=0.1), {}),
    "rmsprop": (optim.rmsprop(momentum=0.9, centered=True), {}),
    "adagrad": (optim.adagrad(lr_decay=0.1), {}),
    "accumulate": (ADAMW, {"accumulate": 2}),
    "ema": (ADAMW, {"ema": 0.9}),
}


class Weights(nn.Module):
    """Parameters whose gradients take the same operators however many there are."""

    def __init__(self, count, size=8):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(size, device="cuda") for _ in range(count))

    def forward(self, batch):
        return (torch.cat(list(self.weights)).square() * batch).sum()


def started(setup, count, size=8):
    optimizer, options = SETUPS[setup]
    init, step = ps.make_step(Weights(count, size), lambda m, x: m(x), optimizer, **options)
    return step, init(), [torch.ones(1, device="cuda")] * 2


def on_gpu(values):
    return tree.to_device(values, torch.device("cuda", 0))


@contextlib.contextmanager
def no_waiting():
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@pytest.mark.parametrize("setup", SETUPS)
def test_cost_in_operators_does_not_grow_with_the_parameters(setup):
    launch_nothing = ("empty", "view", "as_strided", "expand", "select", "narrow", "slice")
    launch_nothing += ("detach", "_lazy_clone", "result_type", "alias", "reshape", "unsqueeze")

    def operators(count):
        step, state, data = started(setup, count)
        # The profiler also sees a foreach operator fall back on one kernel for each tensor.
        with torch.autograd.profiler.profile() as profile:
            kit.run(step, state, data)
        names = (e.name[6:] for e in profile.function_events if e.name.startswith("aten::"))
        return collections.Counter(name for name in names if not name.startswith(launch_nothing))

    few = operators(6)
    assert few["_foreach_norm"] and operators(20) == few


@pytest.mark.parametrize("setup", SETUPS)
def test_cost_includes_no_wait_from_the_first_step_on(setup):
    step, state, data = started(setup, 6)
    with no_waiting():
        state = kit.run(step, state, data)
        state = optim.with_hyperparams(state, weight_decay=0.25)
        kit.run(step, state, data)


def test_cost_includes_no_wait_for_a_rate_that_changes_on_the_device():
    step, state, data = started("adamw", 6)
    with no_waiting():
        kit.run(step, optim.with_hyperparams(state, lr=torch.rand((), device="cuda")), data)


@pytest.mark.parametrize(
    ("setup", "most"), [("adamw", 7), ("sgd", 6), ("accumulate", 10), ("ema", 8)]
)
def test_cost_in_memory_beyond_the_state(setup, most):
    step, state, data = started(setup, 8, 2**18)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for one in data:
        state = step(state, one)[0]
    assert torch.cuda.max_memory_allocated() - before < (most + 0.1) * 8 * 2**18 * 4


@pytest.mark.parametrize(("name", "options"), CASES)
def test_values_match_torch_optim(name, options):
    model, data = gated_model().cuda(), [kit.batch(n, n, torch.float32) for n in (8, 6, 7, 6)]
    options = options if name == "SGD" else options | {"eps": 1e-3}  # or rounding is magnified
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), getattr(optim, name.lower())(**options))
    init, step = ps.make_step(model, gated, optimizer)
    expected = kit.by_hand(
        model,
        lambda model, batch: gated(model, batch)[0],
        lambda params: getattr(torch.optim, name)(params, **options),
        on_gpu(data),
        clip=0.5,
    )
    kit.assert_matches(kit.run(step, init(), on_gpu(data)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("setup", ["adamw", "scheduled", "sgd", "accumulate", "ema"])
def test_values_equal_the_cpus_and_a_bad_batch_changes_no_bit(setup):
    (optimizer, options), model = SETUPS[setup], gated_model()
    data = [kit.batch(size, at, torch.float32) for at, size in enumerate((8, 8, 6, 8))]
    init, step = ps.make_step(model, gated, optimizer, **options)
    expected = kit.run(step, init(), data)
    init, step = ps.make_step(model.cuda(), gated, optimizer, **options)
    state = kit.run(step, init(), on_gpu(data))
    assert_trees_close(state.to("cpu"), expected, rtol=1e-3, atol=1e-4)
    after = kit.run(step, state, on_gpu([kit.poisoned(data[2])] * 2))
    assert_trees_equal(kit.learned(after), kit.learned(state))
