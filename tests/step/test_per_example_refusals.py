"""What per_example refuses, because it would be wrong or would leak."""

import pytest
import torch
import torch.nn.functional as F
from example_loop import private_step
from torch import nn

import kit
import purestep as ps

X, Y = kit.batch()
CHUNKS = pytest.mark.parametrize("chunk", [None, 1])


@pytest.mark.parametrize(
    "bad",
    [{"clip": 0}, {"clip": torch.inf}, {"noise": -1}, {"batch_size": 0}, {"chunk": 2.5}],
    ids=str,
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        ps.per_example(**{"clip": 1.0} | bad)


class Centering(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.centre = in_place, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        mean = x.detach().mean()
        self.centre = self.centre.add_(mean) if self.in_place else mean
        return x


@CHUNKS
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(3), "BatchNorm in training mode"),
        (nn.BatchNorm1d(3, track_running_stats=False).eval(), "BatchNorm in training mode"),
        (Centering(in_place=True), "writes to 1.centre"),
        (Centering(in_place=False), "writes to 1.centre"),
    ],
)
def test_statistics_of_the_data_are_refused(layer, message, chunk):
    init, step = private_step(nn.Sequential(kit.mlp(), layer).double(), grads={"chunk": chunk})
    with pytest.raises(ValueError, match=message):
        step(init(), (X, Y))


def test_a_write_that_ignores_the_data_is_kept_once():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3).double())
    steps = private_step(model, grads={"chunk": 3}), kit.momentum_step(model=model)
    kit.assert_trees_close(*(step(init(), (X, Y))[0].buffers for init, step in steps))


def test_max_norm_is_refused():
    init, step = private_step(nn.Embedding(3, 3, max_norm=1.0))
    with pytest.raises(ValueError, match="max_norm"):
        step(init(), (Y, Y))


@CHUNKS
@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: ps.Mean(m(b[0]).sum(), b[1].sum()), "weight of this loss depends"),
        (lambda m, b: F.cross_entropy(m(b[0]), b[1], X[0, :3].abs()), "class weights"),
    ],
)
def test_weights_that_depend_on_the_example_are_refused(loss_fn, message, chunk):
    init, step = private_step(kit.mlp(), loss_fn, grads={"chunk": chunk})
    with pytest.raises(ValueError, match=message):
        step(init(), (X, Y))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X, Y, torch.ones(3)), r"batch/2 is float32\[3\]"),
        ((X, Y.numpy()), "batch/1"),
        ((X, Y.tolist()), "list of 8"),
        (torch.ones(()), "no tensor with an axis"),
    ],
)
def test_examples_must_be_told_apart(batch, message):
    init, step = private_step(kit.mlp())
    with pytest.raises(ValueError, match=f"cannot tell.*{message}"):
        step(init(), batch)


def test_mixing_examples_is_refused_with_noise():
    with pytest.raises(ValueError, match="mixes examples"):
        private_step(kit.mlp(), grads={"noise": 1.0}, augment=ps.augment.mixup(3))


def test_an_empty_batch_with_no_expected_size_is_refused():
    init, step = private_step(kit.mlp(), grads={"noise": 1.0})
    with pytest.raises(ValueError, match="batch_size="):
        step(init(), kit.batch(0))


def test_a_norm_that_overflows_skips_the_update():
    init, step = private_step(nn.Linear(1, 1), lambda m, x: m(x).mean())
    assert step(init(), torch.tensor([[1.0], [1e30]]))[1]["nonfinite"]


def test_too_many_chunks_are_not_traced():
    init, step = private_step(kit.mlp(), grads={"chunk": 2})
    with pytest.raises(ps.TraceError, match=r"32 chunks.*accumulate="):
        kit.traced(step)(init(), kit.batch(64))


def test_the_step_cannot_be_differentiated():
    init, step = private_step(kit.mlp())
    params = {name: param.requires_grad_() for name, param in init().params.items()}
    with pytest.raises(ValueError, match="cannot be differentiated"):
        step(init().replace(params=params), (X, Y))


def test_an_error_in_the_loss_is_not_blamed_on_vmap():
    init, step = private_step(kit.mlp())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(init(), (X[:, :2], Y))
