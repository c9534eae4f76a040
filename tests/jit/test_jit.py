import dataclasses
import random

import numpy as np
import pytest
import torch

import kit
import purestep as ps
from kit import (
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    mlp,
    momentum_step,
    run,
    traced,
)
from purestep import optim
from purestep._jit.backends.cuda_graph import obstacle


def test_one_graph_holds_forward_backward_and_update():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    init, step = ps.make_step(mlp(), cross_entropy, optim.adam())
    run(ps.jit(step, backend=backend), init(), batches(3))
    assert len(graphs) == 1
    assert all(name in graphs[0] for name in ("tanh.default", "tanh_backward", "sqrt"))


def test_schedules_a_plateau_cut_and_a_restore_compile_once(tmp_path):
    lr = optim.schedules.plateau(0.1, patience=0, warmup=2)
    optimizer = optim.sgd(lr, momentum=optim.schedules.linear(0.5, 0.9, steps=5))
    init, step = ps.make_step(mlp(), cross_entropy, optimizer)
    fast = traced(step, donate=True)
    state = run(fast, init(), batches(8))
    assert float(optim.hyperparams(state)["lr"]) < 0.05
    ps.save(tmp_path, optim.with_hyperparams(state, weight_decay=0.1))
    run(fast, ps.load(tmp_path, like=init()), batches(2))
    assert fast.compilations == 1


def test_host_decisions_are_guards_inside_a_users_function():
    def loss_fn(model, batch, context):
        return cross_entropy(model, batch) * (2 if context.step >= 4 else 1)

    init, step = momentum_step(loss_fn, accumulate=3)
    inner = traced(step)

    def twice(state, one):
        return inner(step(state, one)[0], one)

    assert_trees_close(
        run(traced(twice, donate=True), init(), batches(6)), run(twice, init(), batches(6))
    )


@dataclasses.dataclass
class Example:
    inputs: torch.Tensor
    labels: torch.Tensor


def test_dataclasses_and_odd_strides():
    init, step = momentum_step(lambda m, b: cross_entropy(m, (b.inputs, b.labels)))
    inputs, labels = batch()
    fast, data = traced(step), [Example(inputs, labels), Example(inputs.T.contiguous().T, labels)]
    assert_trees_close(run(fast, init(), data), run(step, init(), data))
    assert fast.compilations == 1


def forgiving(batch):
    try:
        return float(batch[0].max())
    except RuntimeError:
        return 1


UNTRACEABLE = {
    "on the host at": forgiving,
    "reads a tensor's value on the host at .*test_jit.py": lambda b: 2 if b[0].sum() > 0 else 1,
    "Python's random": lambda b: random.random(),
    "NumPy's random": lambda b: np.random.rand(),
    "torch.Generator": lambda b: torch.rand((), generator=torch.Generator().manual_seed(1)),
    "depends on the data": lambda b: b[0][b[0] > 0].mean(),
    "a tensor's address": lambda b: 1 + (b[0].data_ptr() == 0),
    "with numpy": lambda b: b[1].numpy()[0],
}


@pytest.mark.parametrize("cause", UNTRACEABLE)
def test_an_untraceable_step_warns_once_and_runs_eagerly(cause):
    init, step = momentum_step(lambda m, b: cross_entropy(m, b) * UNTRACEABLE[cause](b))
    with pytest.warns(ps.PurestepWarning, match=cause) as caught:
        state = run(ps.jit(step, backend="eager", donate=True), init(), batches(3))
    assert len(caught) == 1
    assert_trees_equal(state, run(step, init(), batches(3)))
    with pytest.raises(ps.TraceError, match=cause):
        traced(step)(init(), batch())


def test_a_users_own_error_comes_through_and_spares_the_state():
    init, step = momentum_step()
    fast, state = ps.jit(step, backend="eager", donate=True), init()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(state, (torch.ones(8, 5, dtype=torch.float64), batch()[1]))
    assert int(fast(state, batch())[0].step) == 1


CACHED = """
import sys, torch, purestep as ps
from torch._dynamo.utils import counters
model = torch.nn.Linear(2, 1, bias=False)
init, step = ps.make_step(model, lambda m, x: m(x).sum(), ps.optim.sgd(1.0))
state = init()
new, _ = ps.jit(step)(state, torch.ones(1, 2))
assert torch.allclose(new.params["weight"], state.params["weight"] - 1)
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_second_process_finds_the_compiled_step_in_the_cache():
    assert [kit.python("-c", CACHED).stdout.strip() for _ in range(2)][1] == "1"


@pytest.mark.slow
def test_without_a_compiler_it_warns_and_runs_eagerly(tmp_path):
    done = kit.python("-c", CACHED, CXX="/no/such/compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert done.stderr.count("no working C++ compiler") == 1


def test_distributions_compile_and_their_nan_is_skipped(wrap, monkeypatch):
    # torch.compile turns this off for the whole process, so an earlier test may have.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def loss_fn(model, batch):
        return -torch.distributions.Normal(model(batch[0]), 1.0).log_prob(torch.ones(3)).mean()

    init, step = momentum_step(loss_fn)
    step = wrap(step)
    assert [bool(step(init(), one)[1]["skipped"]) for one in (batch(), kit.poisoned(batch()))] == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match="constraint"):
        torch.distributions.Normal(0.0, -1.0)


def test_off_the_cpu_the_counters_stay_out_of_the_compiled_graph():
    """A CUDA graph can hold only work on the device."""
    graphs = []

    def backend(graph, inputs):
        graphs.append({x.device.type for x in inputs})
        return graph.forward

    init, step = momentum_step(model=kit.noisy_mlp().to("meta"), accumulate=2)
    one = tuple(part.to("meta") for part in batch(dtype=torch.float32))
    state = run(traced(step, backend=backend, donate=True), init(), [one] * 3)
    assert graphs == [{"meta"}] * 2
    assert (int(state.step), int(state.counters["accumulated"])) == (3, 1)


@pytest.mark.parametrize(
    ("optimizer", "expected"), [(optim.adamw(), True), (optim.from_torch(torch.optim.RAdam), False)]
)
def test_which_steps_can_be_cuda_graphs(optimizer, expected):
    found = []
    init, step = ps.make_step(
        mlp(), kit.with_accuracy, optim.chain(optim.clip_by_global_norm(1), optimizer)
    )
    traced(step, backend=lambda g, _: (found.append(obstacle(g.graph) is None), g.forward)[1])(
        init(), batch()
    )
    assert found == [expected]
