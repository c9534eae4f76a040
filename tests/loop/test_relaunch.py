"""A run does what its script says, and nothing of the user's is lost or destroyed."""

import io
import os
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal, batches, cross_entropy, mlp, run, traced, untimed
from purestep import optim

DATA = batches(4)


def built(lr=0.1, **options):
    torch.manual_seed(0)
    return ps.make_step(mlp(), cross_entropy, optim.sgd(lr, 0.9), **options)


def fit(step, state, run_dir=None, data=DATA, **options):
    return ps.fit(step, state, data, run_dir=run_dir, **{"loggers": []} | options)


def test_a_rate_that_the_script_has_changed_applies_once_and_is_told(tmp_path, caplog):
    init, step = built(0.1)
    half, _ = fit(step, init(), tmp_path)
    init, step = built(0.01)
    state, history = fit(step, init(), tmp_path, epochs=2)
    assert "lr changes from 0.1 to 0.01 at step 4" in caplog.text
    assert [entry["lr"] for entry in history] == [0.1, 0.01]
    assert_trees_equal(state.params, run(step, optim.with_hyperparams(half, lr=0.01), DATA).params)
    caplog.clear()
    fit(step, init(), tmp_path, epochs=3)
    assert "changes" not in caplog.text


def test_so_does_one_that_the_script_sets_on_its_first_state(tmp_path):
    init, step = built()
    for epochs, lr in ((1, 0.5), (2, 0.5), (3, 0.25), (4, 0.1)):
        state = init() if lr == 0.1 else optim.with_hyperparams(init(), lr=lr)
        _, history = fit(step, state, tmp_path, epochs=epochs)
    assert [entry["lr"] for entry in history] == [0.5, 0.5, 0.25, 0.1]


class Halving(ps.hooks.Hook):
    def revise(self, state):
        return optim.with_hyperparams(state, lr=optim.hyperparams(state)["lr"] / 2)


def test_a_rate_that_the_run_has_changed_is_not_reset(tmp_path):
    init, step = built()
    for epochs in (1, 2, 3):
        resumed, _ = fit(step, init(), tmp_path, epochs=epochs, hooks=[Halving()])
    assert_trees_equal(resumed, fit(step, init(), epochs=3, hooks=[Halving()])[0])


def test_the_seed_stays_the_runs(tmp_path, caplog):
    init, step = built()
    fit(step, init(seed=1), tmp_path)
    assert int(fit(step, init(seed=2), tmp_path, epochs=2)[0].seed) == 1
    assert "its own seed, 1" in caplog.text


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edited_state_is_used_with_the_runs_history(tmp_path, in_place):
    init, step = built()
    state, _ = fit(step, init(), tmp_path)
    if in_place:
        state.params["2.bias"].fill_(3)
    else:
        state = state.replace(params=state.params | {"2.bias": torch.full((3,), 3.0).double()})
    end, history = fit(step, state, tmp_path, epochs=2)
    assert len(history) == 2
    assert_trees_equal(end.params, run(step, state, DATA).params)


def test_the_returned_state_resumes_from_before_its_last_validation(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    hooks = [ps.hooks.RecomputeBatchNorm(model, cross_entropy, DATA)]
    state, _ = fit(step, init(), tmp_path, steps=2, val_data=DATA, hooks=hooks)
    assert_trees_equal(fit(step, state, tmp_path, steps=3)[0], fit(step, init(), steps=3)[0])


def test_a_later_state_and_another_model_are_refused(tmp_path):
    init, step = built()
    state, _ = fit(step, init(), tmp_path)
    with pytest.raises(ValueError, match="at step 8, but the run .* only at step 4"):
        fit(step, run(step, state, DATA), tmp_path, epochs=3)
    other_init, other = ps.make_step(nn.Linear(4, 3).double(), cross_entropy, optim.sgd())
    with pytest.raises(ps.CheckpointError, match="another model"):
        fit(other, fit(other, other_init())[0], tmp_path, epochs=3)
    assert_trees_equal(ps.load(tmp_path, like=init()), state)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("donates", [False, True])
def test_an_error_has_the_training_and_fit_goes_on_from_it(kind, donates):
    def fail(run):
        if run.step == 6:
            raise kind

    init, step = built()
    step = traced(step, donate=True) if donates else step
    with pytest.raises(kind) as raised:
        fit(step, init(), epochs=3, hooks=[fail])
    error, (expected, history) = raised.value, fit(step, init(), epochs=3)
    assert "sys.last_value.state" in "".join(error.__notes__)
    assert untimed(error.history) == untimed(history[:1])
    assert_trees_equal(fit(step, error.state, epochs=3)[0], expected)


def test_the_console_says_where_the_weights_are_and_passes_on_no_control_code(tmp_path):
    (init, step), stream = built(), io.StringIO()
    hooks = [lambda run: run.log({"sample": "a\x1b[2J\x9bb\rc\nd"})]
    fit(step, init(), tmp_path, hooks=hooks, loggers=[ps.loggers.Console(stream=stream)])
    assert "a\\x1b[2J\\x9bb\\rc\nd" in stream.getvalue()
    assert f"state that fit returns, and in {tmp_path}" in stream.getvalue().splitlines()[-1]


def test_a_path_may_begin_at_home_and_survives_chdir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    init, step = built()
    loggers = [ps.loggers.CSV("~/log.csv"), ps.loggers.TensorBoard("board")]
    state, _ = fit(
        step, init(), "run", hooks=[lambda run: os.chdir(tmp_path / "elsewhere")], loggers=loggers
    )
    ps.save("~/saved", state)
    for folder in (tmp_path / "run", "~/saved"):
        assert_trees_equal(ps.load(folder, like=init()), state)
    assert not any((tmp_path / "elsewhere").iterdir()) and (tmp_path / "home/log.csv").exists()


def test_a_csv_that_was_there_keeps_its_rows(tmp_path):
    (tmp_path / "metrics.csv").write_text(own := "step,loss\n10,0.5\n")
    init, step = built()
    fit(step, init(), tmp_path, loggers=[ps.loggers.CSV()])
    assert (tmp_path / "metrics-earlier-1.csv").read_text() == own


def test_two_runs_that_share_their_logs_cut_only_their_own(tmp_path):
    def stage(name, epochs, **options):
        loggers = [ps.loggers.CSV(tmp_path / "log.csv"), ps.loggers.TensorBoard(tmp_path / "board")]
        init, step = built()
        fit(step, init(), tmp_path / name, epochs=epochs, loggers=loggers, **options)
        rows = (tmp_path / "log.csv").read_text().splitlines()[1:]
        points = sum(x.read_bytes().count(b"epoch/loss") for x in (tmp_path / "board").iterdir())
        return len([row for row in rows if row.split(",")[1]]), points

    assert [stage("first", 1), stage("second", 2), stage("first", 1)] == [(1, 1), (3, 3), (3, 3)]
    assert stage("first", 3) == (5, 5)
    # As if it had been killed before its last checkpoint.
    ps._checkpoint.storage.remove(tmp_path / "first/checkpoints/step-00000012")
    assert stage("first", 3) == (5, 5)


def test_a_csv_goes_on_after_a_write_that_failed(tmp_path, monkeypatch):
    def full_for_one_step(run):
        if run.step == 1:
            monkeypatch.setattr(ps._checkpoint.storage, "_sync", lambda path: os.close(-1))
        else:
            monkeypatch.undo()

    init, step = built()
    with pytest.warns(ps.PurestepWarning, match="CSV failed"):
        fit(step, init(), tmp_path, hooks=[full_for_one_step], loggers=[ps.loggers.CSV(every=1)])
    fit(step, init(), tmp_path, epochs=2, loggers=[ps.loggers.CSV(every=1)])
    steps = [row.split(",")[0] for row in (tmp_path / "metrics.csv").read_text().splitlines()]
    assert steps == ["step", *"234456788"]


def with_a_frozen_layer(loss_fn=cross_entropy, seed=0):
    torch.manual_seed(seed)
    model = mlp()
    model[0].requires_grad_(False)
    return ps.make_step(model, loss_fn, optim.sgd(0.1))


def test_a_flipped_bit_among_the_frozen_weights_is_repaired(tmp_path):
    init, step = with_a_frozen_layer()
    fit(step, init(), tmp_path)
    (file,) = (tmp_path / "frozen").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    state, _ = fit(step, init(), tmp_path, epochs=2)
    assert_trees_equal(ps.load(tmp_path, like=with_a_frozen_layer(seed=1)[0]()), state)


def test_a_frozen_weight_that_the_model_moves_resumes_in_silence(tmp_path, caplog):
    def loss_fn(model, batch):
        model[0].weight.mul_(0.9)
        return cross_entropy(model, batch)

    init, step = with_a_frozen_layer(loss_fn)
    for epochs in (1, 2, 3):
        state, _ = fit(step, init(), tmp_path, epochs=epochs)
    assert "other frozen weights" not in caplog.text
    assert_trees_equal(state, fit(step, init(), epochs=3)[0])


class Shuffling:
    """With generators of its own, and neither set_epoch nor state_dict."""

    def __init__(self):
        self.rng, self.helper = np.random.default_rng(0), nn.Module()
        self.pythons, self.torchs = random.Random(1), torch.Generator().manual_seed(2)

    def __iter__(self):
        for at in self.rng.permutation(4):
            noise = self.pythons.random() + torch.rand((), generator=self.torchs)
            yield DATA[at][0] + noise, DATA[at][1]


@pytest.mark.parametrize("stop", [4, 6])
def test_data_with_private_generators_resumes_in_the_same_order(tmp_path, stop):
    init, step = built()
    fit(step, init(), tmp_path, Shuffling(), steps=stop)
    resumed, _ = fit(step, init(), tmp_path, Shuffling(), steps=11)
    assert_trees_equal(resumed, fit(step, init(), None, Shuffling(), steps=11)[0])


def test_a_wrapper_without_flush_is_refused_and_loses_nothing():
    init, step = built(accumulate=3)
    with pytest.raises(TypeError, match="wrapper.flush = step.flush") as raised:
        fit(lambda state, batch: step(state, batch), init(), epochs=2)
    assert_trees_equal(raised.value.state.params, run(step, init(), DATA).params)


@pytest.mark.parametrize(("monitor", "steps"), [("val_loss", 4), ("bleu", 12)])
def test_a_monitor_that_the_run_never_reports_is_an_error(monitor, steps):
    init, step = built()
    with pytest.raises(ValueError, match=f"monitors '{monitor}'.*val/loss") as raised:
        fit(step, init(), epochs=3, val_data=DATA, hooks=[ps.hooks.EarlyStopping(monitor)])
    assert int(raised.value.state.step) == steps


def test_fit_leaves_another_threads_random_numbers_alone():
    inside, is_seeded, losses = threading.Event(), threading.Event(), []

    def slow_loss(model, batch):
        inside.set()
        is_seeded.wait(0.2)
        return cross_entropy(model, batch)

    def data():
        is_seeded.set()
        yield DATA[0]

    init, step = ps.make_step(kit.noisy_mlp(torch.float64), slow_loss, optim.sgd(0.1))
    (other_init, other), first = built(), init()
    state = other_init()
    thread = threading.Thread(target=lambda: losses.append(step(first, DATA[0])[1]["loss"]))
    thread.start()
    inside.wait()
    fit(other, state, data=data())
    thread.join()
    assert_trees_equal(losses[0], step(first, DATA[0])[1]["loss"])


def test_importing_installs_no_hook_on_fork():
    script = (
        "import os, torch, optree, tqdm, cloudpickle, logging, random, concurrent.futures.thread\n"
        "seen = []; os.register_at_fork = lambda **hooks: seen.extend(hooks.values())\n"
        "import purestep as ps\n"
        "ours = lambda: [x for x in seen if 'purestep' in str(getattr(x, '__module__', ''))]\n"
        "assert not ours()\n"
        "ps.make_step(torch.nn.Linear(1, 1), lambda m, x: x, ps.optim.sgd()); assert ours()"
    )
    assert kit.python("-c", script, check=False).returncode == 0
