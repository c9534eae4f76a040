"""Batches of many sizes take few graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit import (
    assert_trees_close,
    batch,
    momentum_step,
    reconstruction,
    run,
    sequences,
    traced,
    transformer,
)
from purestep._torch import FakeMode


def test_a_recompilation_says_what_changed(caplog):
    init, step = momentum_step()
    fast = traced(step)
    run(fast, init(), [batch(size) for size in (8, 8, 3, 8, 5)])
    assert fast.compilations == 2
    (message,) = (record.message for record in caplog.records if record.name == "purestep")
    assert "batch/0 changed from float64[8, 4] to float64[3, 4]" in message


def sequence_step():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    return momentum_step(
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


@pytest.mark.slow
def test_inductors_kernels_serve_every_length_of_a_magnitude():
    """Inductor sums in another way beyond 4,096 terms, and would guard that choice."""
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    init, step = momentum_step(lambda m, x: (m(x) - x).square().mean(), model)
    data = [torch.randn(rows, length, 16) for rows, length in ((2, 3), (4, 181), (150, 2500))]
    fast = traced(step, backend="inductor")
    assert_trees_close(run(fast, init(), data), run(step, init(), data), rtol=1e-4, atol=1e-5)
    assert fast.compilations == 1


def test_kernels_that_are_wrong_for_a_call_are_made_again_whichever_call_came_first():
    def with_short_indices(graph, inputs):
        is_short = bool(inputs[0].numel() <= 4000)  # which it may then assume
        if not is_short:
            inputs[0].numel().node.shape_env.guards.pop()  # long indices are always right
        return lambda *values: [graph.forward(*values)[0] + is_short]

    for lengths in ((11, 700, 900, 30), (900, 30, 700, 11)):
        fast = traced(lambda x: x * 2, backend=with_short_indices)
        found = {length: int(fast(torch.zeros(8, length))[0, 0]) for length in lengths}
        assert found == {11: 1, 30: 1, 700: 0, 900: 0}
        assert fast.compilations == 2


@pytest.mark.slow
def test_accumulating_and_updating_calls_share_the_kernels_of_both_passes(monkeypatch):
    compiled, compile_region = [], FakeMode.compile
    monkeypatch.setattr(
        FakeMode, "compile", lambda *a: (compiled.append(a[1].code), compile_region(*a))[1]
    )
    init, step = momentum_step(reconstruction, transformer(), accumulate=2)
    fast = traced(step, backend="aot_eager", memory_budget=1, donate=True)
    state = run(fast, init(), sequences(5))
    assert any("aten.mm" in code for code in compiled)
    compiled.clear()
    run(fast, state, sequences(7))
    assert compiled and not any("aten.mm" in code for code in compiled)


def test_batch_norm_over_transposed_sequences_runs_as_it_was_traced():
    """Its kernel gives other strides than its traced form."""
    model = nn.ModuleList([nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5)])
    init, step = momentum_step(lambda m, x: m[2](m[1](m[0](x).mT).mT).square().mean(), model)
    data = [torch.randn(8, 8, 5)]
    assert_trees_close(run(traced(step), init(), data), run(step, init(), data))


def test_the_first_call_that_updates_is_not_blamed_on_its_size(caplog):
    init, step = momentum_step(accumulate=2)
    fast = traced(step)
    run(fast, init(), [batch(size) for size in (5, 6, 7, 5)])
    assert fast.compilations == 2 and "again" not in caplog.text
