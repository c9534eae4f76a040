"""The memory of `fit` on a GPU, against a hand-written loop's."""

import copy

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal, peak_of
from purestep import optim

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDTH = 4096


@pytest.mark.slow
@pytest.mark.parametrize("caller_keeps_the_state", [False, True])
def test_fit_takes_the_memory_of_a_hand_written_loop(tmp_path, caller_keeps_the_state):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))).cuda()
    data = [(torch.randn(8, WIDTH).cuda(), torch.arange(8).cuda()) for _ in range(4)]
    init, step = ps.make_step(model, kit.cross_entropy, optim.adamw(1e-5))

    def by_hand():
        kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.AdamW(p, fused=True), data)

    def fit(epochs):
        kept = init() if caller_keeps_the_state else None
        hooks = [ps.hooks.KeepBest()]
        ps.fit(
            step, kept or init(), data, epochs=epochs, val_data=data, run_dir=tmp_path, hooks=hooks
        )

    most = 1.15 * peak_of(by_hand)
    assert peak_of(lambda: fit(2)) <= most
    assert peak_of(lambda: fit(3)) <= most  # resumed


def test_the_callers_state_leaves_the_gpu_and_comes_back_unchanged():
    model = nn.Conv2d(64, 512, 3).cuda().to(memory_format=torch.channels_last)
    init, step = ps.make_step(model, lambda m, x: m(x).square().mean(), optim.adamw())
    data = [torch.randn(2, 64, 4, 4)]
    held, _ = ps.fit(step, init(), data, compile=False, loggers=[])
    expected = copy.deepcopy(held)
    before = torch.cuda.memory_allocated()
    ps.fit(step, held, data, epochs=2, compile=False, loggers=[])
    assert before - torch.cuda.memory_allocated() >= 3 * model.weight.nbytes
    assert held.params["weight"].is_cuda and held.params["weight"].stride() == model.weight.stride()
    assert_trees_equal(held, expected)


def test_the_host_waits_for_the_step_before_the_last(monkeypatch):
    """Or a checkpoint on SIGTERM would first have to wait for a long queue."""
    recorded, waited = [], []

    class Event:
        def __init__(self, *args, **kwargs):
            self.elapsed_time = lambda other: 1.0

        def record(self, stream):
            recorded.append(self)

        def synchronize(self):
            waited.append((len(recorded) // 2, recorded.index(self) // 2))  # two marks a step

    monkeypatch.setattr(torch, "Event", Event)
    init, step = ps.make_step(nn.Linear(2, 1).cuda(), lambda m, x: m(x).sum(), optim.sgd())
    ps.fit(step, init(), [torch.ones(4, 2)] * 5, compile=False, loggers=[])
    assert waited == [(2, 0), (3, 1), (4, 2)]
