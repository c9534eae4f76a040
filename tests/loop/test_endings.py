"""Every signal, error and hang that can be survived leaves a checkpoint, with its place."""

import collections
import multiprocessing
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
from endings_kit import (
    DATA,
    Counter,
    Noisy,
    Stream,
    at_event,
    build,
    by_hand,
    fit,
    hang,
    saved,
    throw,
)
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import kit
import purestep as ps
from kit import assert_matches, assert_trees_equal
from purestep._loop import position, signals

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*set_vital.*", "ignore:This DataLoader will create"),
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]


@pytest.fixture(autouse=True)
def _handlers_and_timer_are_put_back():
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM
    before = list(map(signal.getsignal, numbers))
    yield
    assert list(map(signal.getsignal, numbers)) == before
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert "purestep" not in repr(signal.getsignal(signal.SIGCHLD))


@pytest.fixture
def impatient(monkeypatch):
    for code, grace in signals._grace.items():
        monkeypatch.setitem(signals._grace, code, grace / 1000)


def broken():
    raise OSError("the connection broke")


@pytest.mark.parametrize("at", [0, 1, 4])
@pytest.mark.parametrize("hooks", [(), (lambda run: None,)], ids=["alone", "watched"])
def test_a_stream_that_raises_goes_on_at_its_place_without_a_replay(tmp_path, at, hooks):
    for _ in range(2):  # the second time, before any step of the resumed run
        with pytest.raises(OSError, match="broke"):
            fit(Stream(DATA, at, broken), *hooks, run_dir=tmp_path)
    assert_matches(fit(stream := Stream(), run_dir=tmp_path), by_hand(DATA))
    assert stream.read == list(range(at, 6))


@pytest.mark.parametrize("at", [0, 3])
def test_a_stream_that_raised_can_be_passed_again(tmp_path, at):
    stream = Stream(DATA, at, broken)
    with pytest.raises(OSError, match="broke"):
        fit(stream, run_dir=tmp_path)
    assert_matches(fit(stream, run_dir=tmp_path), by_hand(DATA))


def test_a_generator_that_raised_is_not_taken_for_a_finished_epoch(tmp_path):
    generator = iter(Stream(DATA, 3, broken))
    with pytest.raises(OSError, match="broke"):
        fit(generator, run_dir=tmp_path)
    with pytest.raises(ValueError, match="3 batches into its epoch, but data has only 0"):
        fit(generator, run_dir=tmp_path)
    assert_matches(fit(iter(DATA), run_dir=tmp_path), by_hand(DATA))


def test_a_fit_with_nothing_to_do_does_not_move_the_place_in_an_iterator(tmp_path):
    fit(iter(DATA), steps=2, run_dir=tmp_path)
    fit(fresh := iter(DATA), steps=2, run_dir=tmp_path)
    assert_matches(fit(fresh, run_dir=tmp_path), by_hand(DATA))


def test_a_costly_state_is_taken_rarely_and_the_rest_is_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(position, "_FREE_SECONDS", 0)
    monkeypatch.setattr(position, "_SHARE", 1e-12)
    with pytest.raises(OSError, match="broke"):
        fit(Stream(DATA, 4, broken), run_dir=tmp_path)
    assert_matches(fit(stream := Stream(), run_dir=tmp_path), by_hand(DATA))
    assert stream.read == [1, 2, 3, 4, 5]


def test_a_step_that_raises_gets_its_batch_again_without_a_replay(tmp_path):
    init, step = build()
    with pytest.raises(OSError, match="broke"):
        failing = lambda state, batch: broken() if state.step == 3 else step(state, batch)  # noqa: E731
        ps.fit(failing, init(), Stream(), run_dir=tmp_path, loggers=[])
    assert_matches(fit(stream := Stream(), run_dir=tmp_path), by_hand(DATA))
    assert stream.read == [3, 4, 5]


def test_a_signal_ends_a_replay_at_once(tmp_path):
    fit(DATA, steps=5, run_dir=tmp_path)
    stream = Stream(DATA, 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        fit(iter(stream), run_dir=tmp_path)
    assert stream.read == [0, 1] and saved(tmp_path).step == 5
    assert_matches(fit(DATA, run_dir=tmp_path), by_hand(DATA))


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_ends_a_loader_that_hangs(tmp_path, number, error):
    with pytest.raises(error):
        fit(Stream(DATA, 3, lambda: hang(number)), run_dir=tmp_path)
    assert_matches(saved(tmp_path), by_hand(DATA[:3]))
    assert_matches(fit(stream := Stream(), run_dir=tmp_path), by_hand(DATA))
    assert stream.read == [3, 4, 5]


class Hanging(ps.loggers.Logger):
    def write(self, step, values):
        hang()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("part", ["val_data", "on_step", "revise", "loggers"])
def test_a_signal_ends_whatever_else_hangs(tmp_path, part):
    own = {"val_data": Stream(DATA, 1, hang), "loggers": [Hanging(2)]}
    options, hooks = ({part: own[part]}, ()) if part in own else ({}, [at_event(part, hang)])
    with pytest.raises(SystemExit, match="143"):
        fit(DATA, *hooks, epochs=2, run_dir=tmp_path, **options)
    assert saved(tmp_path).step == {"on_step": 1, "loggers": 2}.get(part, 6)
    assert_matches(fit(DATA, epochs=2, run_dir=tmp_path), by_hand(DATA * 2))


@pytest.mark.usefixtures("impatient")
def test_a_signal_never_breaks_into_the_step_or_the_end(tmp_path):
    (init, step), ended = build(), []

    def slow(state, batch):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGALRM)
        return step(state, batch)

    last = at_event("on_end", lambda: (signal.raise_signal(signal.SIGALRM), ended.append(True)))
    with pytest.raises(SystemExit, match="143"):
        ps.fit(slow, init(), DATA, run_dir=tmp_path, hooks=[last], loggers=[])
    assert ended and saved(tmp_path).step == 1


@pytest.mark.parametrize("names", [["SIGTERM"] * 3, ["SIGINT", "SIGTERM"], ["SIGHUP"], ["SIGUSR1"]])
def test_signals_that_would_kill_the_process_wait_for_the_checkpoint(tmp_path, names):
    numbers = [getattr(signal, name) for name in names]
    if signal.getsignal(numbers[0]) is signal.SIG_IGN:
        pytest.skip("this process ignores the signal, as under nohup")
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        fit(
            DATA,
            ps.hooks.Call(lambda run: [*map(signal.raise_signal, numbers)], 2),
            run_dir=tmp_path,
        )
    assert_matches(saved(tmp_path), by_hand(DATA[:2]))


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(DATA, lambda run: [*map(signal.raise_signal, [signal.SIGINT] * 2)], run_dir=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("error", [OSError(), SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_the_other_hooks_hear_of_the_step_at_which_one_raised(tmp_path, error):
    with pytest.raises(type(error)):
        fit(DATA, ps.hooks.Call(lambda run: throw(error), 3), Counter(), run_dir=tmp_path)
    assert_matches(saved(tmp_path), by_hand(DATA[:3]))
    fit(DATA, counter := Counter(), run_dir=tmp_path)
    assert counter.total == 6


class Unsavable:
    def state_dict(self):
        return {"halves": 0, "recent": collections.deque()}

    def write(self, step, values):
        pass


@pytest.mark.parametrize("base", [ps.hooks.Hook, ps.loggers.Logger, Stream])
def test_a_state_that_cannot_be_saved_is_found_before_the_first_step(tmp_path, base):
    own = type("Mine", (Unsavable, base), {})()
    name = {ps.hooks.Hook: "hooks", ps.loggers.Logger: "loggers"}.get(base)
    options = {"data": DATA, name: [own]} if name else {"data": own}
    init, step = build()
    with pytest.raises(TypeError, match=r"Mine.state_dict\(\).*\['recent'\] holds a deque"):
        ps.fit(lambda *_: pytest.fail("a step"), init(), run_dir=tmp_path, **options)
    assert ps.fit(step, init(), **options)[0].step == 6  # with nothing to save, it does no harm


def test_a_state_dict_that_raises_at_first_is_announced(tmp_path):
    class Late(Counter):
        def state_dict(self):
            return {"mean": 1 / float(self.total)}

    with pytest.warns(ps.PurestepWarning, match="Late.state_dict.. raises before the first step"):
        assert fit(DATA, Late(), run_dir=tmp_path).step == 6


@pytest.mark.parametrize("owner", ["hook", "loader"])
@pytest.mark.parametrize("options", [{"checkpoint_every": 3}, {"steps": 3}], ids=str)
def test_a_state_that_turns_unsavable_does_not_lose_the_run(tmp_path, owner, options):
    class Hook(Counter):
        def state_dict(self):
            return {"total": object() if self.total else 0}

    class Loader(Stream):
        def state_dict(self):
            return {"halves": object() if self.halves > 2 else self.halves}

    with pytest.raises(TypeError, match="holds a object") as caught:
        fit(*((DATA, Hook()) if owner == "hook" else (Loader(),)), run_dir=tmp_path, **options)
    assert f"lacks {owner.title()}.state_dict()" in caught.value.__notes__[0]
    assert saved(tmp_path).step == 3
    assert_matches(fit(Stream(), run_dir=tmp_path), by_hand(DATA))


def shuffled(kind, dataset, **options):
    generator = torch.Generator().manual_seed(0)
    return kind(dataset, 4, shuffle=True, **{"num_workers": 2, "generator": generator} | options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fit restarts")
@pytest.mark.parametrize(
    ("draw", "options"),
    [
        (lambda: torch.randn(()), {}),
        (random.random, {"generator": None}),
        (np.random.rand, {"persistent_workers": True}),
        (lambda: 0, {"num_workers": 0}),
    ],
    ids=["torch", "python", "numpy", "no workers"],
)
def test_a_stateful_loader_whose_workers_draw_resumes_to_the_same_bits(tmp_path, draw, options):
    def train(**limits):
        torch.manual_seed(0)
        return fit(shuffled(StatefulDataLoader, Noisy(draw), **options), **limits)

    for stop in (3, 6, 9, 14):
        state = train(steps=stop, run_dir=tmp_path)
    assert_trees_equal(state, train(steps=14))


@pytest.mark.slow
def test_a_stateful_loader_whose_workers_draw_nothing_is_not_replayed(tmp_path):
    def train(**options):
        loader = shuffled(StatefulDataLoader, Noisy(lambda: 0), worker_init_fn=np.random.seed)
        state = fit(loader, **options)
        assert loader.worker_init_fn is np.random.seed
        return state, int(loader.dataset.reads.sum())

    train(steps=4, run_dir=tmp_path)
    assert_trees_equal(train(run_dir=tmp_path), (train()[0], 8))


@pytest.mark.slow
@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_worker_that_dies_does_not_break_into_a_step_that_donates(tmp_path, is_signalled):
    init, step = build()
    fast, others = kit.traced(step, donate=True), set(multiprocessing.active_children())

    def struck(state, batch):
        result = fast(state, batch)
        if result[0].step == 2:
            worker, _ = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, signal.SIGKILL)
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            signal.raise_signal(signal.SIGCHLD)
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)
        return result

    def train(step, **options):
        data = shuffled(DataLoader, Noisy(), prefetch_factor=1)
        return ps.fit(step, init(), data, loggers=[], **options)[0]

    with pytest.raises(SystemExit if is_signalled else RuntimeError, match="143|killed by signal"):
        train(struck, run_dir=tmp_path)
    assert saved(tmp_path).step == 2
    assert_trees_equal(train(fast, run_dir=tmp_path), train(fast))
