"""What `fit` tells its user about a run's end, and about mistakes in its arguments."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import purestep as ps
from purestep.hooks import EarlyStopping, Every, KeepBest, StopAtLocalOptimum

DATA = [torch.ones(4, 2)] * 2


def fit(optimizer=None, **options):
    def loss(model, x):
        by_class = ps.metrics.f1(torch.eye(40), torch.arange(40), average=None)
        return model(x).square().mean(), {"f1": by_class}

    torch.manual_seed(0)
    init, step = ps.make_step(nn.Linear(2, 1), loss, optimizer or ps.optim.sgd(0.01))
    return ps.fit(step, init(), DATA, **{"val_data": DATA} | options)


def endings(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Stopped")]


@pytest.mark.parametrize("every", [1, Every(steps=2)])
@pytest.mark.parametrize(
    ("hook", "finding"),
    [
        (
            EarlyStopping(patience=1, min_delta=9),
            "has not improved by more than 9 within patience=1",
        ),
        (StopAtLocalOptimum(mode="max"), "got worse after an improvement"),
    ],
)
def test_a_stopped_run_says_why_also_when_run_again(tmp_path, capsys, hook, finding, every):
    line = f"Stopped at step 4: {type(hook).__name__} found that val/loss {finding}."
    for _ in range(2):
        fit(epochs=9, hooks=[hook], validate_every=every, run_dir=tmp_path)
        assert endings(capsys) == [line]


def test_a_hook_of_the_users_can_say_why_it_stops(capsys):
    fit(epochs=9, hooks=[lambda run: run.stop("the budget is spent"), lambda run: True])
    assert endings(capsys) == ["Stopped at step 1: the budget is spent."]


def test_a_run_says_that_its_time_is_up(capsys):
    state, _ = fit(seconds=1e-9)
    assert endings(capsys) == [
        f"Stopped at step {state.step}: this call has used its seconds=1e-09."
    ]


def test_a_finished_run_and_one_without_a_console_say_nothing(capsys, caplog):
    fit(epochs=2, hooks=[EarlyStopping(patience=1, min_delta=9)])
    fit(seconds=1e-9, loggers=[])
    assert not endings(capsys) and not caplog.messages


def test_a_monitor_that_is_missing_is_shown_the_nearest_names_first(tmp_path):
    with pytest.raises(ValueError, match=r"history has val/f1\[0\], val/f1\[1\]"):
        fit(hooks=[KeepBest("val/f1", "max", path=tmp_path)], loggers=[])
    with pytest.raises(ValueError, match=r"history has val/f1\[0\], val/f1\[1\]"):
        fit(ps.optim.sgd(ps.optim.schedules.plateau(0.01, monitor="val/f1")), loggers=[])


@pytest.mark.parametrize("loader", [DataLoader(DATA[0]), ps.data.batches(DATA[0], 2)])
def test_a_list_of_loaders_is_refused_before_any_step(loader):
    with pytest.raises(TypeError, match=r"val_data holds a loader.*pass a dict"):
        fit(val_data=[loader, loader], hooks=[lambda run: pytest.fail("it took a step")])
