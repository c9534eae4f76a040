import pytest
import torch
from torch import nn

import purestep as ps
from kit import NAN, batch, batches, cross_entropy, mlp
from purestep import optim

INIT, STEP = ps.make_step(mlp(), cross_entropy, optim.sgd())


def stepping(loss_fn=cross_entropy, optimizer=None, model=None, **options):
    def attempt():
        init, step = ps.make_step(model or mlp(), loss_fn, optimizer or optim.sgd(), **options)
        step(init(), batch())

    return attempt


def fitting(data, step=STEP, **options):
    return lambda: ps.fit(step, INIT(), data, loggers=[], **options)


def scheduled():
    return ps.init_state(mlp(), optim.sgd(optim.schedules.constant(1)))


CASES = {
    r"scalar, but is float64\[8, 3\]. Return loss.mean": stepping(lambda m, b: m(b[0])),
    "does not depend on any parameter": stepping(lambda m, b: cross_entropy(m, b).detach()),
    r"\.item\(\) called": stepping(lambda m, b: cross_entropy(m, b).item()),
    "dict of named metrics": stepping(lambda m, b: (cross_entropy(m, b), m(b[0]))),
    "reports 'lr' itself": stepping(lambda m, b: (cross_entropy(m, b), {"lr": 1})),
    "metric 'name' is a str": stepping(lambda m, b: (cross_entropy(m, b), {"name": "x"})),
    "weight.detach": stepping(lambda m, b: ps.Mean(cross_entropy(m, b), m[0].bias.sum())),
    r"not \(output, target\)": stepping(nn.CrossEntropyLoss()),
    "optim.from_torch": stepping(optimizer=torch.optim.SGD(mlp().parameters())),
    r"'head\.\*' of partition matches no": stepping(
        optimizer=optim.partition({"head.*": optim.sgd(), "*": optim.sgd()})
    ),
    r"Write '0\.\*'": stepping(optimizer=optim.partition({"0": optim.sgd()})),
    "covers 2.weight, 2.bias": stepping(optimizer=optim.partition({"0.*": optim.sgd()})),
    "first match wins": stepping(optimizer=optim.partition({"*": optim.sgd(), "0.*": optim.sgd()})),
    "of the phase 'a' matches no": lambda: ps.make_step(
        mlp(), phases={"a": ps.Phase(cross_entropy, optim.sgd(), "x*")}
    ),
    "dense gradient for '0.weight'": stepping(optimizer=optim.sparse_adam()),
    "accumulate must be at least 1": stepping(accumulate=0),
    "decay of ema": stepping(ema=1.5),
    "ps.Precision": stepping(precision=torch.float16),
    "lazy layer": stepping(model=nn.LazyLinear(3)),
    "no parameter with requires_grad": stepping(model=mlp().requires_grad_(False)),
    "several devices": stepping(
        model=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3, device="meta"))
    ),
    "batch/0 is on meta, but the state is on cpu": lambda: STEP(
        INIT(), (batch()[0].to("meta"), batch()[1])
    ),
    "the meta device has no values": lambda: STEP(INIT().to("meta"), batch()),
    "For a model on that device, pass": lambda: ps.fit(STEP, INIT().to("meta"), [batch()]),
    "does not fit this model": lambda: STEP(ps.init_state(nn.Linear(1, 1), optim.sgd()), batch()),
    "needs a TrainState, but got a tuple": lambda: STEP(STEP(INIT(), batch()), batch()),
    r"lr must be in \[0, inf\), but is -1": lambda: optim.adam(-1),
    "weight_decay must be in .* nan": lambda: optim.sgd(weight_decay=NAN),
    r"beta2 must be in \[0, 1\)": lambda: optim.adamw(betas=(0.9, 1.0)),
    "Clipping alone": stepping(optimizer=optim.clip_by_global_norm(1)),
    "max_norm=0": lambda: optim.clip_by_global_norm(0),
    "Write every=10": lambda: ps.loggers.CSV(10),
    "CSV needs a path": lambda: ps.fit(STEP, INIT(), batches(1), loggers=[ps.loggers.CSV()]),
    "Two KeepBest": fitting(batches(1), hooks=[ps.hooks.KeepBest(path="best") for _ in range(2)]),
    "max_norm must be": lambda: optim.clip_by_global_norm(-1),
    "start must be": lambda: optim.schedules.cosine(-1, steps=5),
    "first value of the schedule for lr": stepping(optimizer=optim.sgd(lambda count: count - 1)),
    "lr must be in .* nan": lambda: optim.with_hyperparams(INIT(), lr=NAN),
    "no 'learning_rate'; it has lr": lambda: optim.with_hyperparams(INIT(), learning_rate=1),
    "lr follows a schedule": lambda: optim.with_hyperparams(scheduled(), lr=1),
    "end_step must be at least 5": lambda: ps.Window(start_step=5, end_step=2),
    "data is empty": fitting([]),
    "val_data is empty": fitting(batches(1), val_data=[]),
    "exhausted at the start of epoch 2": fitting((one for one in batches(2)), epochs=2),
    "iterable of batches, but is a Tensor": fitting(torch.ones(3)),
    "checkpoint_every needs a run_dir": fitting(batches(1), checkpoint_every=5),
    "one step for each batch": fitting(batches(1), step=lambda state, batch: (state, {})),
    "a training step will not do": lambda: ps.evaluate(STEP, INIT(), batches(1)),
    "no backend 'indcutor'": lambda: ps.jit(STEP, backend="indcutor"),
    "equally many examples": lambda: ps.data.batches((torch.ones(3), torch.ones(4)), 2),
    "needs a state with an EMA": lambda: ps.to_module(mlp(), INIT(), ema=True),
    r"labels must have the shape \[3\]": lambda: ps.metrics.roc_auc(
        torch.ones(3), torch.ones(3, 3)
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


def test_a_loss_that_raises_leaves_the_module_as_it_was():
    model = mlp().eval()
    own = list(model.parameters())
    with pytest.raises(ZeroDivisionError):
        stepping(lambda m, b: 1 / 0, model=model)()
    assert all(a is b for a, b in zip(model.parameters(), own, strict=True)) and not model.training


def test_an_exhausted_generator_keeps_the_first_epoch(tmp_path):
    with pytest.raises(ValueError, match="exhausted"):
        fitting(iter(batches(3)), epochs=2, run_dir=tmp_path, checkpoint_every=100)()
    assert int(ps.load(tmp_path, INIT()).step) == 3
