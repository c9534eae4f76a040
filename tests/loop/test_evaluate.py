import pytest

import kit
import purestep as ps
from kit import batch, cross_entropy, mlp
from purestep import optim


def simple(model=None, **options):
    return ps.make_step(model or mlp(), kit.with_accuracy, optim.sgd(0.1), **options)


def test_evaluation_raises_on_a_loss_that_is_not_finite():
    init, step = simple()
    with pytest.raises(FloatingPointError, match="batch 1 of data"):
        ps.evaluate(step.evaluate, init(), [batch(), kit.poisoned(batch())])


def test_evaluation_does_not_depend_on_the_batch_size():
    model, whole = mlp(), batch(11)
    init, step = simple(model)
    expected = {
        "loss": cross_entropy(model, whole).item(),
        "accuracy": (model(whole[0]).argmax(1) == whole[1]).double().mean().item(),
    }
    for size in (1, 4, 11):
        assert ps.evaluate(step.evaluate, init(), ps.data.batches(whole, size)) == pytest.approx(
            expected
        )
