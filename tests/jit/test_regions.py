"""A graph that is cut into regions gives the same results, and compiles each distinct one once."""

import functools
import logging
import re
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import purestep as ps
from kit import (
    assert_trees_close,
    assert_trees_equal,
    reconstruction,
    run,
    sequences,
    traced,
    transformer,
)
from purestep import optim
from purestep._jit import programs
from purestep._jit.backends import cpu, job
from purestep._jit.regions.driver import Tuning
from purestep._values import tree

# A budget has every backend's graph cut, and 1 keeps all that is worth keeping.
cut = functools.partial(traced, donate=True, memory_budget=1)


def clipped_adamw():
    return optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(0.01))


def training(model, **options):
    return ps.make_step(model, reconstruction, clipped_adamw(), **options)


def noting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return backend


def operators(graphs, name=""):
    calls = (node for graph in graphs for node in graph.graph.nodes if node.op == "call_function")
    return sum(name in str(node.target) for node in calls)


@pytest.mark.parametrize("budget", [0, 0.5, 1])
def test_regions_equal_a_hand_written_loop_on_varying_lengths(budget):
    model, data = transformer().double(), [x.double() for x in sequences(5, 7, 6)]
    init, step = ps.make_step(model, reconstruction, optim.adamw(0.01))
    fast = cut(step, memory_budget=budget)
    state = run(fast, init(), data)
    trained = kit.by_hand(model, reconstruction, lambda p: torch.optim.AdamW(p, 0.01), data)
    kit.assert_matches(state, trained)
    assert fast.compilations == 1


def test_deeper_models_compile_nothing_more():
    compiled = {2: [], 5: []}
    for layers, graphs in compiled.items():
        init, step = training(transformer(layers, dropout=0.1), ema=0.9)
        cut(step, backend=noting(graphs))(init(), *sequences(8))
    assert operators(compiled[5]) == operators(compiled[2])


def test_every_kind_of_call_shares_the_passes():
    graphs = []
    init, step = training(transformer(2), accumulate=2)
    fast, data = cut(step, backend=noting(graphs)), sequences(8, 8, 8)
    state, _ = fast(init(), data[0])
    products = operators(graphs, "mm.default")
    state, _ = fast.flush(run(fast, state, data[1:]))
    assert operators(graphs, "mm.default") == products > 0
    assert operators(graphs, "sqrt") == 1
    assert_trees_close(state, step.flush(run(step, init(), data))[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_recomputed_dropout_draws_the_same_numbers(checkpointed):
    data = [x.double() for x in sequences(8, 8)]
    init, step = training(transformer(2, 0.3).double())
    expected = run(traced(step), init(), data)
    init, step = training(transformer(2, 0.3, checkpointed).double())
    assert_trees_close(run(cut(step, memory_budget=0), init(), data), expected)


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(width=3, lanes=16)])
def test_grouped_updates_keep_layouts_and_skip_a_bad_batch(tuning, monkeypatch):
    monkeypatch.setattr(cpu, "TUNING", tuning)
    layers = [part for _ in range(5) for part in (nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4))]
    model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    init, step = ps.make_step(model, reconstruction, optim.sgd(0.1, 0.9), ema=0.5)
    fast, images = cut(step), torch.randn(8, 4, 3, 3).double()
    state = run(fast, init(), [images] * 2)
    assert_trees_close(state, run(step, init(), [images] * 2))
    assert state.params["0.weight"].stride() == model[0].weight.stride()
    before = state.clone()
    state, _ = fast(state, images * torch.inf)
    assert_trees_equal(state.replace(step=before.step, samples=before.samples), before)


def test_a_tables_new_rows_are_written_in_the_region_that_stores_the_table():
    """Apart, each step would copy the whole table."""
    graphs, tables = [], nn.ModuleList(nn.Embedding(50, 2, sparse=True) for _ in range(5))
    init, step = ps.make_step(tables, lambda m, x: sum(t(x).sum() for t in m), optim.sparse_adam())
    cut(step, backend=noting(graphs))(init(), torch.arange(8))
    puts = [n for g in graphs for n in g.graph.nodes if "index_put" in str(n.target)]
    users = {str(user.target) for node in puts for user in node.users}
    assert len(puts) == 15 and users == {"aten.copy_.default"}


def test_16_bit_gradients_are_widened_in_the_update():
    graphs, data = [], sequences(8, 8)
    init, step = training(transformer(2), precision=ps.Precision(torch.bfloat16))
    state = run(cut(step, backend=noting(graphs)), init(), data)
    assert_trees_close(state, run(traced(step), init(), data))
    updates = [graph for graph in graphs if operators([graph], "sqrt")]
    assert any(operators([graph], "_to_copy") for graph in updates)


ASSIGNMENTS = st.lists(st.tuples(*[st.integers(0, 5)] * 2, st.booleans()), min_size=6, max_size=6)


@given(ASSIGNMENTS)
def test_an_update_in_place_reads_every_old_value_before_it_is_overwritten(assignments):
    """Each new tensor is made of any old ones, turned over or not."""
    init, step = ps.make_step(nn.Linear(4, 4), reconstruction, optim.sgd(0.1))

    def mixing(state, batch):
        state, _ = step(state, batch)
        old = state.extras["old"]
        new = [old[a] + 2 * (old[b].T if turned else old[b]) for a, b, turned in assignments]
        return state.replace(extras={"old": new})

    state = init().replace(extras={"old": [torch.randn(4, 4) for _ in range(6)]})
    expected = mixing(state.clone(), torch.ones(8, 4))
    assert_trees_close(cut(mixing)(state, torch.ones(8, 4)), expected)


def test_an_update_may_read_a_view_of_its_own_result():
    init, step = training(transformer(1))

    def doubling(state, batch):
        state, _ = step(state, batch)
        doubled = {name: 2 * param for name, param in state.params.items()}
        return state.replace(params={n: x + x.view_as(x).abs() for n, x in doubled.items()})

    (batch,) = sequences(8)
    assert_trees_close(cut(doubling)(init(), batch), traced(doubling)(init(), batch))


def test_branches_that_differ_only_in_a_constant_share_no_code():
    def function(x, k):
        return torch.cond(x.sum() > 0, lambda x: x * torch.tensor([k, 2.0]), lambda x: x + 1, (x,))

    fast = traced(function)
    assert [fast(torch.ones(2), k).tolist() for k in (3.0, 5.0)] == [[3, 2], [5, 2]]


@pytest.mark.slow
def test_inductor_gives_no_result_the_memory_of_a_parameter():
    init, step = ps.make_step(nn.Linear(4, 4), reconstruction, optim.sgd(0.5))

    def remembering(state, batch):
        old = torch.zeros(4) + state.params["bias"]
        return step(state, batch)[0], old

    _, old = cut(remembering, backend="inductor")(init(), torch.ones(8, 4))
    assert torch.equal(old, init().params["bias"])


class PeakBytes(TorchDispatchMode):
    """The most memory that operators' results hold at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree.tensors(result):
            self.alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.alive = {memory: size for memory, size in self.alive.items() if not memory.expired()}
        self.most = max(self.most, sum(self.alive.values()))
        return result


def peak_bytes(step, state):
    (batch,) = sequences(64, size=32)
    state, _ = step(state, batch)
    with PeakBytes() as peak:
        step(state, batch)
    return peak.most


@pytest.mark.slow
def test_a_smaller_budget_takes_less_memory():
    init, step = training(transformer(8))
    none, half, full = (peak_bytes(cut(step, memory_budget=x), init()) for x in (0, 0.5, 1))
    assert none < 0.85 * half < 0.85**2 * full
    assert full <= peak_bytes(step, init())


@pytest.mark.slow
def test_checkpointing_saves_what_it_saves_eagerly():
    init, plain = training(transformer(8, 0.1))
    _, step = training(transformer(8, 0.1, checkpointed=True))
    checkpointed = peak_bytes(cut(step), init())
    assert checkpointed < 0.6 * peak_bytes(cut(plain), init())


def test_a_budget_of_0_keeps_no_dropout_mask():
    def peak(rate):
        blocks = [(nn.Linear(4, 64), nn.Dropout(rate), nn.Linear(64, 4)) for _ in range(12)]
        init, step = training(nn.Sequential(*sum(blocks, ())))
        return peak_bytes(cut(step, memory_budget=0), init())

    masks = 12 * (32 * 64 * 64) * 4
    assert peak(0.3) < masks


@pytest.mark.parametrize("budget", [-0.1, 50, "half", True])
def test_a_budget_is_a_share(budget):
    with pytest.raises((TypeError, ValueError), match="memory_budget"):
        ps.jit(lambda x: x, memory_budget=budget)


def test_a_graph_that_resizes_a_tensor_stays_whole_and_says_so(caplog):
    def function(x):
        return torch.add(x, 1, out=x.new_empty(0)) * 2

    assert traced(function, memory_budget=0.5)(torch.ones(8)).tolist() == [4] * 8
    assert "ignores memory_budget" in caplog.text


@pytest.mark.parametrize(("failing", "survives"), [("mm.default", True), ("sqrt", False)])
def test_a_failure_says_whether_the_donated_state_survived(failing, survives):
    failures = [torch.OutOfMemoryError("no memory")]

    def backend(graph, inputs):
        def run_or_fail(*values):
            if failures and operators([graph], failing):
                raise failures.pop()
            return graph.forward(*values)

        return run_or_fail

    init, step = training(transformer(1))
    fast, state, (batch,) = cut(step, backend=backend), init(), sequences(8)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fast(state, batch)
    assert ("still valid" if survives else "is lost") in caught.value.__notes__[0]
    if survives:
        assert_trees_equal(fast(state, batch), fast(init(), batch))
    else:
        with pytest.raises(RuntimeError, match="donated"):
            fast(state, batch)


@pytest.mark.slow
def test_regions_through_inductor(monkeypatch):
    monkeypatch.setattr(job, "MOST_TENSORS", 0)
    model, data = transformer(2, dropout=0.2).double(), [x.double() for x in sequences(5, 7, 6)]
    init, step = training(model)
    found = run(ps.jit(step, donate=True, strict=True), init(), data)
    assert_trees_close(found, run(traced(step), init(), data), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("level", [logging.WARNING, logging.ERROR])
def test_a_long_compilation_is_announced_with_its_time(level, monkeypatch, capsys, caplog):
    monkeypatch.setattr(programs, "QUIET_SECONDS", 0)
    with caplog.at_level(level, "purestep"), programs.announcing("step"):
        time.sleep(0.3)
    said = re.fullmatch(r".*compiling step;.*\n.*step took \d+ s\.\n", capsys.readouterr().err)
    assert bool(said) is (level == logging.WARNING)
