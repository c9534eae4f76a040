"""Batches of many sizes take few graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit import assert_trees_close, batch, momentum_step, run, traced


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
