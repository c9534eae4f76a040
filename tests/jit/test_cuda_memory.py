"""CUDA graphs take little more memory than plain launches, and give way to other work."""

import contextlib
import gc
import random

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_equal, run
from purestep import optim

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MIB = 2**20


def spread(model, x):
    """Much memory for little arithmetic: a row of the batch takes 128 KiB in each activation."""
    return model(x).sin().mean()


def wide_step(**options):
    torch.manual_seed(0)
    init, step = ps.make_step(nn.Linear(1, 2**15).cuda(), spread, optim.sgd(0.1))
    return init, ps.jit(step, donate=True, backend="eager", dynamic=True, strict=True, **options)


def rows(*counts):
    return [torch.linspace(0, 1, count, device="cuda")[:, None] for count in counts]


def emptied():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


@contextlib.contextmanager
def room_for(size):
    torch.cuda.set_per_process_memory_fraction((emptied() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(autouse=True)
def _workspaces():
    """cuBLAS keeps one for each stream, whatever the step's size."""
    init, fast = wide_step()
    run(fast, init(), rows(2, 2, 2))


def test_many_lengths_take_the_memory_of_plain_launches():
    lengths = random.Random(0).choices(range(100, 150, 5), k=30)

    def trained(cuda_graphs):
        before, (init, fast) = emptied(), wide_step(cuda_graphs=cuda_graphs)
        state = run(fast, init(), rows(*lengths))
        return state, torch.cuda.max_memory_reserved() - before

    (expected, plain), (found, graphed) = trained(False), trained(True)
    assert graphed <= 1.15 * plain
    assert_trees_equal(found, expected)


def test_a_recording_holds_no_inputs_and_no_outputs():
    fast = ps.jit(lambda x: x + 1, backend="eager", dynamic=True)
    before = torch.cuda.memory_allocated()
    for size in [*range(MIB, MIB + 10)] * 3:
        assert fast(torch.ones(size, device="cuda")).sum() == 2 * size
    assert torch.cuda.memory_allocated() - before < MIB


def test_a_step_that_needs_much_of_the_memory_leaves_it_to_other_work(caplog):
    init, fast = wide_step()
    with room_for(256 * MIB):
        state = run(fast, init(), rows(*[128] * 4))
        assert torch.empty(224 * MIB, dtype=torch.uint8, device="cuda").numel()
    assert int(state.step) == 4
    assert caplog.text.count("over an eighth of the memory") == 1


def test_a_graph_that_is_never_recorded_may_have_the_pools_memory():
    def large(x):
        return torch.multinomial(x.flatten(), 1) + x.new_ones(60 * MIB).mul_(2)[0]

    init, fast = wide_step()
    with room_for(256 * MIB):
        state = run(fast, init(), rows(*[32] * 3))
        assert ps.jit(large, backend="eager")(*rows(2)).item() == 3
        assert int(run(fast, state, rows(32, 32)).step) == 5
