import pytest
import torch
from torch.optim import lr_scheduler as theirs

import purestep as ps
from kit import batch, batches, cross_entropy, mlp
from purestep import optim
from purestep.optim import schedules


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (schedules.constant(1.0), lambda o: theirs.ConstantLR(o, 1.0)),
        (schedules.linear(0.25, 1.0, steps=6), lambda o: theirs.LinearLR(o, 0.25, 1.0, 6)),
        (schedules.cosine(1.0, 0.1, steps=11), lambda o: theirs.CosineAnnealingLR(o, 11, 0.1)),
        (schedules.polynomial(1.0, steps=8, power=2), lambda o: theirs.PolynomialLR(o, 8, 2)),
        (schedules.step(1.0, every=3, factor=0.5), lambda o: theirs.StepLR(o, 3, 0.5)),
        (schedules.multi_step(1.0, [2, 7]), lambda o: theirs.MultiStepLR(o, [2, 7])),
        (
            schedules.warmup(schedules.cosine(1.0, steps=8), steps=4, start=0.2),
            lambda o: theirs.SequentialLR(
                o, [theirs.LinearLR(o, 0.2, 1.0, 4), theirs.CosineAnnealingLR(o, 8)], [4]
            ),
        ),
        (schedules.every(schedules.step(1.0, every=1), 5), lambda o: theirs.StepLR(o, 5)),
    ],
)
def test_matches_torch(ours, make):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = make(optimizer)
    for count in range(12):
        assert float(ours(count)) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        scheduler.step()


def test_cosine_by_progress():
    lr = schedules.by_progress(schedules.cosine(0.1, steps=1), 100)
    assert [round(float(lr(t)), 4) for t in (10, 20, 50, 500)] == [0.0976, 0.0905, 0.05, 0]


def applied_rates(lr, losses, wrap=lambda step: step):
    init, step = ps.make_step(mlp(), lambda m, loss: m[0].bias.sum() * 0 + loss, optim.sgd(lr))
    state, step, rates = init(), wrap(step), []
    for loss in losses:
        state, metrics = step(state, torch.tensor(float(loss), dtype=torch.float64))
        rates.append(float(metrics["lr"]))
    return rates


def test_plateau_with_warmup_on_a_constant_loss(wrap):
    lr = schedules.plateau(1.0, warmup=2, patience=1, factor=0.5)
    # The rate after a call is the one that the next call applies.
    assert applied_rates(lr, [1] * 9, wrap) == [0, 0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("cooldown", [0, 3])
def test_plateau_matches_torch(mode, cooldown):
    losses = (torch.rand(60) + 1).tolist()
    options = {"mode": mode, "factor": 0.5, "patience": 2, "threshold": 0.05, "cooldown": cooldown}
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = theirs.ReduceLROnPlateau(optimizer, min_lr=0.01, **options), []
    for loss in losses:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(loss)
    assert applied_rates(schedules.plateau(1.0, floor=0.01, **options), losses) == expected
    assert expected[-1] == 0.01


def test_fit_feeds_a_plateau_its_validation_metric():
    lr = schedules.plateau(1.0, monitor="val/flat", patience=1, factor=0.5)
    init, step = ps.make_step(
        mlp(), lambda m, b: (cross_entropy(m, b), {"flat": 1.0}), optim.sgd(lr)
    )
    _, history = ps.fit(step, init(), batches(2), epochs=6, val_data=[batch()], loggers=[])
    assert [epoch["lr"] for epoch in history] == [1, 1, 1, 0.5, 0.5, 0.25]
    with pytest.raises(ValueError, match="monitors 'val/flat'"):
        ps.fit(step, init(), batches(2), loggers=[])


def test_by_epoch(wrap):
    init, step = ps.make_step(
        mlp(), cross_entropy, optim.sgd(schedules.by_epoch(schedules.linear(1.0, steps=4)))
    )
    _, history = ps.fit(wrap(step), init(), batches(3), epochs=3, loggers=[])
    assert [epoch["lr"] for epoch in history] == [1, 0.75, 0.5]
