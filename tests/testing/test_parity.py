"""`check_parity` passes what trains as by hand, and names what does not."""

import pytest
import torch
from torch import nn

import purestep as ps
from kit import batches, cross_entropy, mlp, noisy_mlp
from purestep._module.attributes import Carrier
from purestep._step import gradient
from purestep.testing import LawViolation, check_parity

F32 = batches(3, dtype=torch.float32)


def test_dropout_gets_the_same_draws_and_no_generator_moves():
    before = torch.get_rng_state()
    assert check_parity(noisy_mlp, cross_entropy, F32, backend="eager") == []
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: (cross_entropy(m, b), {"size": b[0].shape[0]}),
        lambda m, b: ps.Mean(3 * cross_entropy(m, b), 3),
        lambda m, b, context: cross_entropy(m, b) * (1 + context.step),
    ],
)
def test_every_form_of_a_loss(loss_fn):
    assert check_parity(mlp, loss_fn, batches(3), backend="eager") == []


def test_it_says_why_a_batch_ran_uncompiled():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * float(batch[0].abs().mean())

    (reason,) = check_parity(noisy_mlp, loss_fn, F32, backend="eager")
    assert "reads a tensor's value" in reason


def test_a_gradient_that_is_off_by_a_hundredth_is_named(monkeypatch):
    def off(grad, param):
        return grad * (1.01 if grad.shape == (3,) else 1)

    monkeypatch.setattr(gradient, "like_parameter", off)
    with pytest.raises(LawViolation, match=r"the step must train.* 2\.bias is .* from the loop's"):
        check_parity(mlp, cross_entropy, batches(3), backend=None)


def test_a_lost_attribute_is_found(monkeypatch):
    def loss_fn(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        return cross_entropy(model, batch) / model.calls

    monkeypatch.setattr(Carrier, "changes", lambda *_: {})
    with pytest.raises(LawViolation, match=r"0\.weight is"):
        check_parity(mlp, loss_fn, batches(3), backend=None)


def test_a_fault_of_the_compiled_step_alone_is_found():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * (0.5 if type(batch[0]) is torch.Tensor else 0.25)

    with pytest.raises(LawViolation, match="the compiled step must train"):
        check_parity(mlp, loss_fn, batches(3), backend="eager")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Linear(1, 1), cross_entropy, F32), "Pass lambda: Model"),
        ((lambda model=nn.Linear(1, 1): model, cross_entropy, F32), "the same model twice"),  # noqa: B008
        ((mlp, cross_entropy, F32[0]), r"For one, pass \[batch\]"),
        ((mlp, cross_entropy, []), "is empty"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_parity(*arguments)
