"""Validation by steps, samples and seconds, on one set or several."""

import itertools
import time

import pytest
import torch
from endings_kit import Stream, at_event, throw
from torch.utils.data import DataLoader, Dataset

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batch, batches, untimed
from purestep import optim
from purestep.hooks import EarlyStopping, Every, Hook, RecomputeBatchNorm

MODEL, DATA, HELD_OUT = kit.mlp(), batches(5), [batch(seed=10), batch(3, seed=11)]
INIT, STEP = ps.make_step(MODEL, kit.cross_entropy, optim.sgd(0.1))


def fit(data=DATA, *hooks, built=(INIT, STEP), **options):
    usual = {"val_data": HELD_OUT, "validate_every": Every(steps=3), "loggers": []}
    return ps.fit(built[1], built[0](), data, hooks=hooks, **usual | options)


def column(history, name):
    return [entry[name] for entry in history]


def loss_after(steps, data):
    trained = (DATA * 3)[:steps]
    model = kit.by_hand(MODEL, kit.cross_entropy, lambda p: torch.optim.SGD(p, 0.1), trained)
    return pytest.approx(kit.cross_entropy(model, kit.joined(data)).item())


@pytest.fixture
def clock(monkeypatch):
    """Each step takes 10 seconds, if the hook that this gives is passed to fit."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda run: now.__setitem__(0, now[0] + 10)


@pytest.mark.parametrize("every", [Every(steps=3), Every(samples=24), Every(seconds=25)])
@pytest.mark.parametrize("data", [DATA, itertools.cycle(DATA)], ids=["epochs", "endless"])
def test_the_history_has_an_entry_for_each_validation_and_one_for_the_end(every, data, clock):
    _, history = fit(data, clock, steps=10, validate_every=every)
    assert column(history, "step") == [3, 6, 9, 10]
    assert column(history, "epoch") == ([0, 1, 1, 1] if data is DATA else [0] * 4)
    assert column(history, "val/loss") == [loss_after(n, HELD_OUT) for n in (3, 6, 9, 10)]


def test_an_entry_has_the_steps_since_the_last_and_a_logger_gets_whole_epochs():
    losses, logged = [], {}

    class Noting(ps.loggers.Logger):
        def write(self, step, values):
            logged.update({(name, step): value for name, value in values.items()})

    _, history = fit(
        DATA, lambda run: losses.append(float(run.metrics["loss"])), epochs=3, loggers=[Noting()]
    )
    means = [sum(losses[at : at + 3]) / 3 for at in range(0, 15, 3)]
    assert column(history, "loss") == pytest.approx(means)
    assert logged["epoch/loss", 10] == pytest.approx(sum(losses[5:10]) / 5)
    assert [logged["val/loss", step] for step in range(3, 16, 3)] == column(history, "val/loss")


def test_one_that_ends_an_epoch_is_the_same_as_by_epochs():
    built = ps.make_step(MODEL, kit.cross_entropy, optim.sgd(0.1), accumulate=2)
    runs = [
        fit(built=built, epochs=2, validate_every=every)
        for every in (1, Every(epochs=1), Every(steps=5))
    ]
    for state, history in runs[1:]:
        assert_trees_equal(state, runs[0][0])
        assert untimed(history) == untimed(runs[0][1])


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (Every(steps=2), "V2 V4 R E5 V6 V8 R V10 E10 V11"),
        (2, "R E5 R V10 E10 V11"),
    ],
)
def test_hooks_hear_of_each_validation(every, expected):
    heard = []

    class Noting(Hook):
        def revise(self, state):
            heard.append("R")
            return state

        def on_validation(self, run):
            assert "val/loss" in run.history[-1] and "val/loss" in run.meters
            heard.append(f"V{run.history[-1]['step']:.0f}")

        def on_epoch_end(self, run):
            heard.append(f"E{run.step}")

    fit(DATA, Noting(), steps=11, validate_every=every)
    assert heard == expected.split()


def test_several_sets_and_a_limit_on_batches():
    endless = (batch(seed=n) for n in itertools.count(20))
    sets = {"near": HELD_OUT + DATA, "far": endless, "placed": Stream(DATA)}
    _, history = fit(steps=6, val_data=sets, val_batches=2)
    firsts = {"near": HELD_OUT, "far": [batch(seed=20), batch(seed=21)], "placed": DATA[:2]}
    for name, data in firsts.items():
        assert column(history, f"val/{name}/loss") == [loss_after(n, data) for n in (3, 6)]
    found = ps.evaluate(STEP.evaluate, INIT(), itertools.cycle(HELD_OUT), batches=2)
    assert found["loss"] == loss_after(0, HELD_OUT)


def test_data_that_only_looks_like_a_dict_is_one_set():
    class Keyed(list):
        keys = values = items = lambda self: throw(AssertionError())

    assert fit(steps=3, val_data=Keyed(HELD_OUT))[1][0]["val/loss"] == loss_after(3, HELD_OUT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_data": {}}, "empty dict"),
        ({"val_data": {0: DATA}}, "names for its sets"),
        ({"val_data": {"input": torch.ones(2)}}, r"val_data\['input'\] must be an iterable"),
        ({"val_data": {"rare": []}}, r"val_data\['rare'\] is empty"),
        ({"val_data": None, "val_batches": 2}, "val_batches needs val_data"),
        ({"val_batches": 0}, "val_batches"),
        ({"validate_every": 0.5}, "validate_every"),
        ({"seconds": -1}, "seconds"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_plateau_and_early_stopping_count_validations():
    losses = {2: 5.0, 4: 4.0, 6: 4.5, 8: 4.2, 10: 4.1, 12: 0.0}
    rate = optim.schedules.plateau(0.1, monitor="val/loss", patience=0, factor=0.5)
    state, history = fit(
        itertools.cycle(DATA),
        EarlyStopping(patience=3),
        built=ps.make_step(MODEL, kit.cross_entropy, optim.sgd(rate)),
        eval_step=lambda state, _: {"loss": losses[int(state.step)]},
        validate_every=Every(steps=2),
        steps=100,
    )
    assert column(history, "lr") == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.025])
    assert state.step == 10


def test_a_stream_without_held_out_data_can_stop_on_its_training_loss():
    built = ps.make_step(MODEL, kit.cross_entropy, optim.sgd(0.0))
    stopping = EarlyStopping("loss", patience=2)
    _, history = fit(itertools.repeat(DATA[0]), stopping, built=built, steps=50, val_data=None)
    assert column(history, "step") == [3, 6, 9]


def test_batch_norm_is_recomputed_before_each_validation_only():
    model, passes = kit.noisy_mlp(torch.float64), []
    built = ps.make_step(model, kit.cross_entropy, optim.sgd(0.5))

    class Checking(Hook):
        def on_validation(self, run):
            ours, theirs = (ps.to_module(model, run.state) for _ in range(2))
            torch.optim.swa_utils.update_bn(DATA[:1], theirs)
            assert_trees_close(
                dict(ours.named_buffers()), dict(theirs.named_buffers()) | counts(ours)
            )

    def counts(module):
        return {name: value for name, value in module.named_buffers() if "tracked" in name}

    hook = RecomputeBatchNorm(model, lambda m, b: passes.append(m(b[0])), DATA, batches=1)
    state, history = fit(DATA, hook, Checking(), built=built, steps=7)
    assert len(passes) == len(history) == 3
    assert history[-1]["val/loss"] == ps.evaluate(built[1].evaluate, state, HELD_OUT)["loss"]


def full_run(*hooks, **options):
    """All that follows validations, with the training data read for them too."""
    torch.manual_seed(0)
    model, data = kit.noisy_mlp(torch.float64), ps.data.batches(batch(40), 8)
    rate = optim.schedules.plateau(0.5, monitor="val/loss", patience=0, factor=0.5, threshold=0.2)
    built = ps.make_step(model, kit.cross_entropy, optim.sgd(rate), accumulate=2)
    recompute = RecomputeBatchNorm(model, lambda m, b: m(b[0]), data, batches=2)
    usual = {"built": built, "steps": 17, "val_data": data, "val_batches": 2}
    state, history = fit(data, recompute, *hooks, **usual | options)
    return state, untimed(history)


@pytest.mark.parametrize("every", [Every(steps=3), Every(samples=30)])
def test_a_run_that_is_extended_equals_an_unbroken_one(tmp_path, every):
    for stop in (1, 3, 4, 5, 10, 10, 15, 17):
        extended = full_run(steps=stop, run_dir=tmp_path, validate_every=every)
        assert extended[1][-1]["step"] == stop
    assert_trees_equal(extended, full_run(validate_every=every))
    assert len(set(column(extended[1], "lr"))) > 1


@pytest.mark.parametrize("step", [3, 15])  # 15 also ends an epoch
@pytest.mark.parametrize("event", ["on_step", "revise", "on_validation"])
def test_an_error_around_a_validation_neither_loses_nor_repeats_it(tmp_path, event, step):
    steps = []
    failing = at_event(event, lambda: steps[-1] == step and throw(OSError("it broke")))
    failing.prepares_validation = True
    with pytest.raises(OSError, match="it broke"):
        full_run(lambda run: steps.append(run.step), failing, run_dir=tmp_path)
    assert_trees_equal(full_run(run_dir=tmp_path), full_run())


def test_validation_may_share_a_dataset_that_follows_the_epoch():
    class Shifted(Dataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return DATA[index][0] + self.epoch, DATA[index][1]

    loader = DataLoader(Shifted(), batch_size=None)
    state, _ = fit(loader, val_data=DataLoader(loader.dataset, batch_size=None), epochs=2)
    assert_trees_equal(state, fit(loader, val_data=None, validate_every=1, epochs=2)[0])


@pytest.mark.parametrize("data", [iter(DATA), Stream(DATA)])
def test_validation_may_not_use_up_the_training_stream(data):
    with pytest.raises(ValueError, match="val_data shares a .* with the training data"):
        fit(data, val_data=ps.data.map_batches(data, tuple), val_batches=1)


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def counting(state, batch):
    return state.replace(step=state.step + 1), {}


def test_an_endless_stream_is_saved_with_each_validation(tmp_path):
    fit(itertools.cycle(DATA), steps=7, run_dir=tmp_path)
    assert saved_steps(tmp_path) == [3, 6, 7]


def test_an_endless_stream_is_saved_without_validation(tmp_path):
    ps.fit(counting, INIT(), itertools.repeat(DATA[0]), steps=1001, run_dir=tmp_path, loggers=[])
    assert saved_steps(tmp_path) == [500, 1000, 1001]


def test_a_long_epoch_is_saved_every_ten_minutes(tmp_path, clock):
    ps.fit(counting, INIT(), DATA * 26, run_dir=tmp_path, hooks=[clock], loggers=[])
    assert saved_steps(tmp_path) == [60, 120, 130]


@pytest.mark.parametrize("every", [1, Every(steps=3)])
def test_a_limit_in_seconds_ends_each_call_cleanly(tmp_path, clock, every):
    for reached in (4, 8):
        state, history = fit(DATA, clock, seconds=35, run_dir=tmp_path, validate_every=every)
        assert state.step == history[-1]["step"] == saved_steps(tmp_path)[-1] == reached
        assert history[-1]["val/loss"] == loss_after(reached, HELD_OUT)
    state, history = fit(DATA, clock, seconds=35, steps=9, run_dir=tmp_path, validate_every=every)
    whole = fit(steps=9, validate_every=every)
    assert_trees_equal((state, untimed(history)), (whole[0], untimed(whole[1])))


def test_the_interval_in_seconds_leaves_out_validation_itself(clock):
    def slow(state, batch):
        clock(None), clock(None)
        return {"loss": 0.0}

    _, history = fit(DATA, clock, steps=6, eval_step=slow, validate_every=Every(seconds=25))
    assert column(history, "step") == [3, 6]


def test_a_run_by_epochs_can_go_on_by_steps(tmp_path):
    fit(steps=7, validate_every=1, run_dir=tmp_path)
    _, history = fit(steps=10, validate_every=Every(steps=5), run_dir=tmp_path)
    assert untimed(history) == untimed(fit(epochs=2, validate_every=1)[1])
