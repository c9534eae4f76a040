import json
import time

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batch, batches, mlp
from purestep import hooks, optim

MODEL = mlp()
INIT, STEP = ps.make_step(MODEL, kit.with_accuracy, optim.sgd(0.1), ema=0.5)


def fit(*own, data=None, step=STEP, state=None, **options):
    return ps.fit(step, state or INIT(), data or batches(2), hooks=own, **{"loggers": []} | options)


def validated(losses, *own, **options):
    scripted = {
        "val_data": [batch()],
        "eval_step": lambda state, _: {"loss": losses[int(state.epoch)]},
    }
    return fit(*own, **{"epochs": len(losses)} | scripted | options)


def test_events_come_in_order():
    seen = []
    events = ("on_start", "on_epoch_start", "on_step", "on_epoch_end", "on_end")
    recorder = type(
        "Recorder",
        (hooks.Hook,),
        {e: lambda self, run, e=e: seen.append(f"{e[3:]} {run.step}") for e in events},
    )
    fit(recorder(), steps=3)
    assert seen == [
        "start 0",
        "epoch_start 0",
        "step 1",
        "step 2",
        "epoch_end 2",
        "epoch_start 2",
        "step 3",
        "end 3",
    ]


def test_a_function_stops_the_run_by_returning_true():
    state, _ = fit(lambda run: run.state.step == 3, epochs=5)
    assert int(state.step) == 3


@pytest.mark.parametrize(
    ("losses", "last"),
    [([0.5, 0.4, 0.45, 0.1], 2), ([0.5, 0.6, 0.1], 1), ([0.5, 0.5, 0.6, 0.7, 0.8], 4)],
)
def test_the_first_local_optimum(losses, last):
    assert validated(losses, hooks.StopAtLocalOptimum())[1][-1]["epoch"] == last


def test_patience_survives_resume_and_a_stopped_run_stays_stopped(tmp_path):
    losses = [5, 4, 4.5, 3, 2.95, 3.5, 3.1, 1, 1]
    for epochs in (5, 9, 9):
        own = hooks.EarlyStopping(patience=3, min_delta=0.1), hooks.KeepBest()
        _, history = validated(losses, *own, epochs=epochs, run_dir=tmp_path)
    assert len(history) == 7
    assert_trees_equal(ps.load(tmp_path / "best", INIT()), fit(epochs=5)[0])


def test_a_monitor_that_does_not_exist_is_named():
    with pytest.raises(ValueError, match="monitors 'val/acc'.*val/loss"):
        validated([1, 2], hooks.EarlyStopping("val/acc"))


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (hooks.Every(samples=10_000), [8, 17, 26]),
        (hooks.Every(samples=1), list(range(30))),
        (12, [11, 23]),
        (hooks.Every(epochs=2), [19]),
    ],
)
def test_cadences_survive_resume(tmp_path, every, expected):
    fired = []
    for stop in (5, 13, 30):
        fit(
            hooks.Call(lambda run: fired.append(run.step - 1), every),
            data=[batch(1024)] * 10,
            steps=stop,
            run_dir=tmp_path,
        )
    assert fired == expected


def test_a_cadence_in_seconds(monkeypatch):
    now, fired = [0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    fit(
        lambda run: now.__setitem__(0, 25 * run.step),
        hooks.Call(lambda run: fired.append(run.step), hooks.Every(seconds=60)),
        steps=7,
    )
    assert fired == [3, 6]


def test_a_hooks_own_state_is_saved(tmp_path):
    class Counter(hooks.Hook):
        total = torch.zeros(())

        def on_step(self, run):
            self.total = self.total + run.step

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    fit(Counter(), steps=3, run_dir=tmp_path)
    fit(counter := Counter(), steps=5, run_dir=tmp_path)
    assert counter.total == 15


def seen_by_a_hook(wrap, asks):
    """The last batch, and the names of the metrics."""
    init, step = ps.make_step(
        MODEL, kit.with_accuracy, optim.sgd(), augment=ps.augment.mixup(3, 5.0)
    )
    seen = []
    hook = hooks.Call(
        lambda run: seen.append((run.last_batch, set(run.metrics))), needs_last_batch=asks
    )
    fit(hook, step=wrap(step), state=init(), steps=1)
    (only,) = seen
    return only


def test_the_last_batch_is_there_only_for_those_who_ask(wrap):
    (last, names), (nothing, same_names) = (seen_by_a_hook(wrap, asks) for asks in (True, False))
    assert last is not None and nothing is None and names == same_names


def test_the_last_batch_has_what_went_in_and_what_came_out(wrap):
    last, _ = seen_by_a_hook(wrap, asks=True)
    assert_trees_equal(last.batch, batch())
    assert_trees_close(last.output, MODEL(last.sample[0]))
    assert float(last.loss) == pytest.approx(kit.cross_entropy(MODEL, last.sample).item())
    assert last.sample[1].shape == (8, 3) and last.fetch_time > 0


def test_sampling_uses_the_average_in_eval_mode(tmp_path):
    seen = []

    def sample(module):
        seen.append((module.training, torch.is_grad_enabled(), module[0].bias))
        return {"pictures": torch.rand(3, 1, 4, 4), "words": ["one", "two"]}

    state, _ = fit(hooks.Sample(MODEL, sample, every=2), steps=4, run_dir=tmp_path, loggers=None)
    assert_trees_equal(seen[-1], (False, False, state.ema["0.bias"]))
    log = kit.events(tmp_path)
    assert [(e.step, e.width, e.height) for e in log.Images("pictures")] == [
        (2, 10, 10),
        (4, 10, 10),
    ]
    assert log.Tensors("words/text_summary")[0].tensor_proto.string_val == [b"one\n\ntwo"]


def test_recomputed_statistics_match_torchs_update_bn():
    model, data = kit.noisy_mlp(torch.float64), batches(4)
    init, step = ps.make_step(model, kit.with_accuracy, optim.sgd(0.5), ema=0.5)
    hook = hooks.RecomputeBatchNorm(model, lambda m, b: m(b[0]), data)
    state, history = fit(hook, step=step, state=init(), data=data, val_data=data)
    for ema in (False, True):
        ours, theirs = (ps.to_module(model, state, ema=ema) for _ in range(2))
        torch.optim.swa_utils.update_bn(data, theirs)
        assert_trees_close(ours.state_dict(), theirs.state_dict())
    assert history[0]["val/loss"] == ps.evaluate(step.evaluate, state, data)["loss"]
    with pytest.raises(ValueError, match="no BatchNorm"):
        hooks.RecomputeBatchNorm(nn.Linear(1, 1), print, data)


def test_the_profiler_covers_its_steps(tmp_path):
    fit(hooks.Profile(start=1, steps=2), steps=5, run_dir=tmp_path)
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert sum(event.get("name") == "aten::tanh" for event in trace["traceEvents"]) == 2


def test_a_profile_that_would_start_after_the_run_says_so(tmp_path):
    with pytest.warns(ps.PurestepWarning, match="starts at step 5, but the run ends at step 3"):
        fit(hooks.Profile(), steps=3, run_dir=tmp_path)
