import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import kit
import purestep as ps
from kit import (
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    mlp,
    run,
    traced,
)
from purestep import optim
from purestep._jit.backends.cuda_graph import obstacle


def simple(loss_fn=cross_entropy, model=None, **options):
    return ps.make_step(model or mlp(), loss_fn, optim.sgd(0.1, 0.9), **options)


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


def test_donation_reuses_memory_and_any_later_use_raises():
    init, step = simple()
    fast, state = traced(step, donate=True), init()
    weight, sibling = state.params["0.weight"], state.replace(epoch=1)
    address = weight.data_ptr()
    second, first_metrics = fast(state, batch())
    third, _ = fast(second, batch())
    assert third.params["0.weight"].data_ptr() == address
    assert_trees_close(third, run(step, init(), [batch()] * 2))
    assert_trees_close(first_metrics, step(init(), batch())[1])
    for use in (
        lambda: fast(state, batch()),
        lambda: fast(second, batch()),
        lambda: step(second, batch()),
        lambda: fast(sibling, batch()),
        lambda: state.params,
        lambda: weight + 1,
    ):
        with pytest.raises(RuntimeError, match="donated"):
            use()


def test_donation_never_changes_another_state_silently():
    init, step = simple(accumulate=2)
    keeping, donating = traced(step), traced(step, donate=True)
    # A call that only accumulates passes the parameters on, and the next one overwrites them.
    first = init()
    sibling = first.replace(epoch=1)
    second = run(donating, first, batches(2))
    third, _ = keeping(second, batch())
    donating(third, batch())
    for state in (sibling, second):
        with pytest.raises(RuntimeError, match="donated"):
            keeping(state, batch())


def test_metrics_outlive_a_state_that_is_donated_later():
    init, step = simple()
    state, metrics = step(init(), batch())
    traced(step, donate=True)(state, batch())
    assert float(metrics["lr"]) == 0.1


def test_donation_copes_with_shared_and_swapped_leaves():
    one = torch.ones(2)
    swap = traced(lambda s: ({"a": s["b"], "b": s["a"] * 2, "c": s["c"] + 1}, s["a"]), donate=True)
    new, old = swap({"a": one, "b": torch.zeros(2), "c": one})
    assert_trees_equal((new, old), ({"a": 0 * one, "b": 2 * one, "c": 2 * one}, torch.ones(2)))
    with pytest.raises(ValueError, match="same structure"):
        traced(lambda s: s["a"].sum(), donate=True)({"a": one})


def test_without_donation_old_states_and_metrics_keep_their_values():
    init, step = simple()
    fast, kept, expected = traced(step), [(init(), None)], [(init(), None)]
    for one in batches(3):
        kept.append(fast(kept[-1][0], one))
        expected.append(step(expected[-1][0], one))
    assert_trees_close(kept, expected)


def test_a_recompilation_says_what_changed(caplog):
    init, step = simple()
    fast = traced(step)
    run(fast, init(), [batch(size) for size in (8, 8, 3, 8, 5)])
    assert fast.compilations == 2
    (message,) = (record.message for record in caplog.records if record.name == "purestep")
    assert "batch/0 changed from float64[8, 4] to float64[3, 4]" in message


def sequence_step():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    return simple(
        lambda m, x: F.cross_entropy(m(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten()), model
    )


@pytest.mark.parametrize(("dynamic", "most"), [(None, 5), (True, 2)])
def test_fifty_sequence_lengths_take_a_handful_of_graphs(dynamic, most):
    init, step = sequence_step()
    data = [torch.randint(9, (8, length)) for length in range(3, 53)]
    fast = traced(step, dynamic=dynamic)
    assert_trees_close(run(fast, init(), data), run(step, init(), data))
    assert fast.compilations <= most


def test_what_a_backend_gets_does_not_depend_on_earlier_calls():
    def last_compiled(lengths):
        ran = []

        def backend(graph, inputs):
            hints = [
                [getattr(getattr(n, "node", n), "hint", n) for n in x.shape]
                for x in inputs
                if isinstance(x, torch.Tensor)
            ]
            return lambda *values: (ran.append((graph.code, hints)), graph.forward(*values))[1]

        init, step = sequence_step()
        run(traced(step, backend=backend), init(), [torch.randint(9, (8, n)) for n in lengths])
        return ran[-1]

    assert last_compiled([16, 7, 21]) == last_compiled([21])


def test_branches_on_sizes_are_guarded():
    fast = traced(lambda x: x * 2 if len(x) > 20 else x + len(x))
    for size in (5, 30, 7, 21, 20):
        assert fast(torch.ones(size)).tolist() == [2 if size > 20 else 1 + size] * size


def test_host_decisions_are_guards_inside_a_users_function():
    def loss_fn(model, batch, context):
        return cross_entropy(model, batch) * (2 if context.step >= 4 else 1)

    init, step = simple(loss_fn, accumulate=3)
    inner = traced(step)

    def twice(state, one):
        return inner(step(state, one)[0], one)

    assert_trees_close(
        run(traced(twice, donate=True), init(), batches(6)), run(twice, init(), batches(6))
    )


SETTINGS = {"factor": 1.0}


def test_python_values_that_change_between_calls_are_not_frozen(caplog):
    model, weights, extra = mlp(), torch.ones(3, dtype=torch.float64), 1.0
    model.temperature = 1.0

    def loss_fn(model, batch):
        logits = model(batch[0]) / model.temperature
        return F.cross_entropy(logits, batch[1], weights) * SETTINGS["factor"] * extra

    init, step = simple(loss_fn, model)
    fast = traced(step)

    def agrees(compilations):
        assert_trees_close(fast(init(), batch()), step(init(), batch()))
        assert fast.compilations == compilations

    agrees(1)
    weights[0] = 5
    model.eval()
    agrees(1)
    model.temperature = 2.0
    agrees(2)
    SETTINGS["factor"] += 1
    agrees(3)
    extra = 3.0
    agrees(4)
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    agrees(5)
    assert "model.temperature changed from 1.0 to 2.0" in caplog.text


def test_a_side_effect_that_a_graph_drops_is_announced(caplog):
    calls = []
    init, step = simple(lambda m, b: (calls.append(1), cross_entropy(m, b))[1])
    run(traced(step), init(), batches(3))
    assert len(calls) == 1
    assert "changes calls as it runs" in caplog.text


def test_strings_cost_a_graph_only_if_they_are_read():
    for loss_fn, graphs in (
        (cross_entropy, 1),
        (lambda m, b: cross_entropy(m, b) * (2 if b[2][0] == "a" else 1), 3),
        (lambda m, b: cross_entropy(m, b) * (2 if isinstance(b[2][0], str) else 1), 3),
    ):
        init, step = simple(loss_fn)
        fast, data = traced(step), [(*batch(), [name]) for name in "abc"]
        assert_trees_close(run(fast, init(), data), run(step, init(), data))
        assert fast.compilations == graphs


@dataclasses.dataclass
class Example:
    inputs: torch.Tensor
    labels: torch.Tensor


def test_dataclasses_and_odd_strides():
    init, step = simple(lambda m, b: cross_entropy(m, (b.inputs, b.labels)))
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
    init, step = simple(lambda m, b: cross_entropy(m, b) * UNTRACEABLE[cause](b))
    with pytest.warns(ps.PurestepWarning, match=cause) as caught:
        state = run(ps.jit(step, backend="eager", donate=True), init(), batches(3))
    assert len(caught) == 1
    assert_trees_equal(state, run(step, init(), batches(3)))
    with pytest.raises(ps.TraceError, match=cause):
        traced(step)(init(), batch())


def test_a_users_own_error_comes_through_and_spares_the_state():
    init, step = simple()
    fast, state = ps.jit(step, backend="eager", donate=True), init()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(state, (torch.ones(8, 5, dtype=torch.float64), batch()[1]))
    assert int(fast(state, batch())[0].step) == 1


DRAWS = {
    "rand": (lambda x: torch.rand_like(x), stats.uniform()),
    "randn": (lambda x: torch.randn(x.shape), stats.norm()),
    "normal_": (lambda x: x.clone().normal_(2, 3), stats.norm(2, 3)),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), stats.uniform(-1, 4)),
    "exponential_": (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
    "randint": (lambda x: torch.randint(3, 9, x.shape) + torch.rand_like(x), stats.uniform(3, 6)),
    "randperm": (lambda x: torch.randperm(len(x)).float(), stats.uniform(0, 2**14)),
    "dropout": (lambda x: F.dropout(x, 0.25) * 0.75, stats.bernoulli(0.75)),
    "gamma, which has no formula": (lambda x: torch._standard_gamma(x * 3), stats.gamma(3)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_random_numbers_have_their_distribution_and_follow_the_state(name):
    draw, distribution = DRAWS[name]

    def function(state, x):
        with ps.randomness(state):
            return draw(x), draw(x)

    fast, state, ones = traced(function), ps.TrainState({}), torch.ones(2**14)
    before = torch.get_rng_state()
    (first, second), (later, _) = fast(state, ones), fast(state.replace(step=1), ones)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(7)
    assert torch.equal(fast(state, ones)[0], first)
    if name == "dropout":
        assert stats.binomtest(int(first.sum().round()), 2**14, 0.75).pvalue > 1e-3
    else:
        assert stats.kstest(first, distribution.cdf).pvalue > 1e-3
    for other in (second, later, first.roll(1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.03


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


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_private_generator_is_not_frozen(make):
    generator = make(0)
    init, step = simple(lambda m, b: cross_entropy(m, b) * generator.random())
    with pytest.raises(ps.TraceError, match="draws from generator"):
        traced(step)(init(), batch())


def test_closed_over_modules_and_arrays_are_watched():
    criterion, factor = nn.CrossEntropyLoss(torch.ones(3).double()), np.ones(1)
    init, step = simple(lambda m, b: criterion(m(b[0]), b[1]) * factor[0])
    fast = traced(step)
    for change in (
        lambda: None,
        lambda: setattr(criterion, "weight", torch.rand(3).double()),
        lambda: factor.fill(3),
    ):
        change()
        assert_trees_close(fast(init(), batch()), step(init(), batch()))


def test_distributions_compile_and_their_nan_is_skipped(wrap):
    def loss_fn(model, batch):
        return -torch.distributions.Normal(model(batch[0]), 1.0).log_prob(torch.ones(3)).mean()

    init, step = simple(loss_fn)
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

    init, step = simple(model=kit.noisy_mlp().to("meta"), accumulate=2)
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
