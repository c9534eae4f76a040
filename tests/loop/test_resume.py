import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import kit
import purestep as ps
import training_process
from kit import assert_trees_equal, noisy_mlp, untimed
from purestep import optim

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital.*", "ignore:This DataLoader will create"
)


class Jittered(Dataset):
    reads = 0

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.reads += 1
        return torch.randn(4) + index / 10 + random.random() + np.random.randn(), index % 3


LOADERS = {
    "0 workers": lambda: DataLoader(Jittered(), 4, shuffle=True),
    "2 workers": lambda: DataLoader(Jittered(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(
        Jittered(), 4, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "own generator": lambda: DataLoader(
        Jittered(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stateful": lambda: StatefulDataLoader(Jittered(), 4, shuffle=True),
    "batches": lambda: ps.data.batches(kit.batch(22, dtype=torch.float32), 4),
    "wrapped": lambda: ps.data.prefetch(
        ps.data.map_batches(LOADERS["own generator"](), tuple), "cpu"
    ),
    "mapped batches": lambda: ps.data.map_batches(
        LOADERS["batches"](), lambda b: (b[0] + torch.rand(()), b[1])
    ),
}


def fit(loader, seed, **options):
    torch.manual_seed(0)
    init, step = ps.make_step(
        noisy_mlp(), kit.with_accuracy, optim.adam(0.01), accumulate=4, ema=0.9
    )
    data = loader()
    for seeding in (torch.manual_seed, random.seed, np.random.seed):
        seeding(seed)  # a resumed process has other global generators
    noisy_hook = [lambda run: (torch.rand(3), np.random.randn(), random.random())]
    return ps.fit(step, init(), data, **{"epochs": 3, "loggers": [], "hooks": noisy_hook} | options)


@pytest.mark.filterwarnings("ignore:fit restarts")
@pytest.mark.parametrize("name", LOADERS)
def test_stopping_anywhere_changes_nothing(tmp_path, name):
    expected, history = fit(LOADERS[name], 0)
    for stop in (1, 6, 9, 10, 12, 17, 100):
        state, resumed = fit(LOADERS[name], stop, steps=stop, run_dir=tmp_path)
    assert_trees_equal(state, expected)
    assert untimed(resumed) == untimed(history)


def test_epochs_are_shuffled_differently():
    seen = []
    fit(
        LOADERS["0 workers"],
        0,
        hooks=[
            ps.hooks.Call(
                lambda run: seen.append(run.last_batch.batch[1].tolist()), needs_last_batch=True
            )
        ],
    )
    assert seen[:6] != seen[6:12] != seen[12:]


@pytest.mark.parametrize(("name", "reads"), [("stateful", 4), ("0 workers", 16)])
def test_a_loaders_own_state_saves_replaying(tmp_path, name, reads):
    fit(LOADERS[name], 0, steps=3, run_dir=tmp_path)
    loader = LOADERS[name]()
    fit(lambda: loader, 0, steps=4, run_dir=tmp_path)
    assert loader.dataset.reads == reads


def test_data_that_does_not_repeat_itself_is_refused(tmp_path):
    fit(lambda: kit.batches(5, dtype=torch.float32), 0, steps=2, run_dir=tmp_path)
    with pytest.raises(ValueError, match="did not repeat its batches"):
        fit(lambda: kit.batches(5, dtype=torch.float32)[::-1], 0, run_dir=tmp_path)


def test_resuming_says_so_and_a_finished_run_stays_finished(tmp_path, capsys):
    first, history = fit(LOADERS["batches"], 0, run_dir=tmp_path)
    again, same = fit(LOADERS["batches"], 0, run_dir=tmp_path, loggers=None)
    assert_trees_equal(again, first)
    assert same == history
    assert "Resuming from" in capsys.readouterr().out


def test_tensorboard_sees_one_value_a_step_after_going_back(tmp_path):
    options = {
        "epochs": None,
        "run_dir": tmp_path,
        "checkpoint_every": 50,
        "log_every": 10,
        "loggers": None,
    }
    fit(LOADERS["batches"], 0, steps=150, **options)
    before = [(e.step, e.value) for e in kit.events(tmp_path).Scalars("train/loss")]
    (tmp_path / "checkpoints/step-00000150/manifest.json").unlink()
    fit(LOADERS["batches"], 0, steps=200, **options)
    log = kit.events(tmp_path)
    assert [e.step for e in log.Scalars("train/loss")] == list(range(10, 201, 10))
    assert [(e.step, e.value) for e in log.Scalars("train/loss")][:15] == before
    assert [e.step for e in log.Scalars("epoch/loss")] == list(range(6, 201, 6))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_finishes_the_step_and_saves(tmp_path, number, error):
    init, step = ps.make_step(noisy_mlp(), kit.with_accuracy, optim.adam(0.01))
    fast, data = kit.traced(step, donate=True), kit.batches(5, dtype=torch.float32)

    def interrupted(state, batch):
        if int(state.step) == 7:
            signal.raise_signal(number)
        return fast(state, batch)

    handler = signal.getsignal(number)
    with pytest.raises(error):
        ps.fit(interrupted, init(), data, epochs=3, run_dir=tmp_path)
    assert signal.getsignal(number) is handler
    assert int(ps.load(tmp_path, like=init()).step) == 8
    assert_trees_equal(
        ps.fit(fast, init(), data, epochs=3, run_dir=tmp_path)[0],
        ps.fit(fast, init(), data, epochs=3)[0],
    )


def test_a_loader_that_fails_loses_no_step(tmp_path):
    def failing(batch):
        if next(calls) == 8:
            raise OSError("the disk went away")
        return batch

    calls = iter(range(100))
    with pytest.raises(OSError, match="went away"):
        fit(lambda: ps.data.map_batches(LOADERS["batches"](), failing), 0, run_dir=tmp_path)
    assert (tmp_path / "checkpoints/step-00000008").exists()
    assert_trees_equal(
        fit(LOADERS["batches"], 0, run_dir=tmp_path)[0], fit(LOADERS["batches"], 0)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["none", "inductor"])
def test_a_process_killed_at_random_moments_ends_bit_identical(tmp_path, backend):
    """KILLS=20 is the full form."""
    kills = int(os.environ.get("KILLS", 4 if backend == "none" else 2))
    chance, script = random.Random(0), [kit.TESTS / "training_process.py", backend, str(kills)]
    kit.python(*script, tmp_path / "whole")
    for kill in range(kills):
        process = subprocess.Popen(
            [sys.executable, *script, tmp_path / "killed"],
            env=kit.environment(),
            stdout=subprocess.PIPE,
            text=True,
        )
        # Odd kills come while a checkpoint is being written, even ones at any moment.
        cue, remaining = "saving" if kill % 2 else "step", chance.randint(1, 3 if kill % 2 else 12)
        for line in process.stdout:
            if line.startswith(cue) and not (remaining := remaining - 1):
                break
        time.sleep(chance.uniform(0, 0.004))
        process.kill()
        process.stdout.close()
        assert process.wait() == -signal.SIGKILL
    kit.python(*script, tmp_path / "killed")
    like = training_process.build()[0]()
    whole, killed = (ps.load(tmp_path / name, like) for name in ("whole", "killed"))
    assert_trees_equal(killed, whole)
    logs = [
        [(e.step, e.value) for e in kit.events(tmp_path / name).Scalars("train/loss")]
        for name in ("whole", "killed")
    ]
    assert logs[0] == logs[1]


def test_a_hook_may_read_the_training_data(tmp_path):
    def with_reader(**options):
        data = LOADERS["batches"]()
        return fit(lambda: data, 0, hooks=[ps.hooks.Call(lambda run: list(data), 2)], **options)[0]

    for stop in (2, 3, 8, 18):
        state = with_reader(steps=stop, run_dir=tmp_path)
    assert_trees_equal(state, with_reader())
