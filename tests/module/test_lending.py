"""A step borrows the user's module and batch, and leaves both as they were."""

import copy
import threading

import torch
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
    noisy_mlp,
    run,
)
from purestep import optim

F32 = torch.float32


def test_batch_norm_returns_new_buffers(wrap):
    init, step = ps.make_step(nn.BatchNorm1d(4).double(), cross_entropy, optim.sgd())
    old = init()
    new, _ = wrap(step)(old, batch())
    assert_trees_close(new.buffers["running_mean"], 0.1 * batch()[0].mean(0))
    assert (int(new.buffers["num_batches_tracked"]), int(old.buffers["num_batches_tracked"])) == (
        1,
        0,
    )
    assert not old.buffers["running_mean"].any()


def modes(model):
    """Of the BatchNorm and the dropout, in a step and then in an evaluation."""
    init, step = ps.make_step(
        model,
        lambda m, b: (cross_entropy(m, b), {"bn": m[1].training, "drop": m[3].training}),
        optim.sgd(),
    )
    found = step(init(), batch(dtype=F32))[1], step.evaluate(init(), batch(dtype=F32))
    return [float(metrics[name]) for metrics in found for name in ("bn", "drop")]


def test_a_part_in_eval_mode_stays_in_it():
    model = noisy_mlp()
    model[1].eval()
    assert modes(model) == [0, 1, 0, 0]


def test_a_model_in_eval_mode_trains_and_is_left_as_it_was():
    model = noisy_mlp().eval()
    assert modes(model) == [1, 1, 0, 0]
    assert not any(module.training for module in model.modules())


def test_a_loss_may_write_to_its_batch(wrap):
    init, step = ps.make_step(
        mlp(), lambda m, b: cross_entropy(m, (b[0].div_(255), b[1])), optim.sgd()
    )
    one = batch()
    wrap(step)(init(), one)
    assert_trees_equal(one, batch())


def test_threads_do_not_disturb_each_other(wrap):
    model, data = noisy_mlp(), batches(30, dtype=F32)
    weights = copy.deepcopy(model.state_dict())
    init, step = ps.make_step(model, cross_entropy, optim.adam(0.01))
    alone, step, together = [run(wrap(step), init(seed), data) for seed in range(2)], wrap(step), {}
    threads = [
        threading.Thread(target=lambda s=s: together.update({s: run(step, init(s), data)}))
        for s in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_trees_equal([together[0], together[1]], alone)
    assert_trees_equal(model.state_dict(), weights)


FROM_TORCH_LOAD = """
import io, torch, purestep as ps

def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

model = torch.nn.Sequential(torch.nn.Embedding(5, 4, max_norm=0.5), torch.nn.BatchNorm1d(4))
init, step = ps.make_step(model, lambda m, x: m(x.clamp_(max=3)).exp().mean(), ps.optim.adam())
state, batch = reloaded(init()), reloaded(torch.arange(5))
ps.testing.assert_trees_equal(step(state, batch), step(init(), torch.arange(5)))
ps.testing.assert_trees_equal((state, batch), (init(), torch.arange(5)))
"""


def test_the_model_may_write_to_tensors_that_came_from_torch_load():
    """In a process of its own, as torch's copy on write would crash it."""
    assert kit.python("-c", FROM_TORCH_LOAD, check=False).returncode == 0
