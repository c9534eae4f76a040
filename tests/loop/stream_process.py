"""What test_long_runs.py launches: python stream_process.py (kills | ranks) FOLDER [KILLS]"""

import itertools
import multiprocessing
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import torch

import kit
import purestep as ps
from purestep._checkpoint import storage
from purestep.hooks import EarlyStopping, Every, KeepBest, RecomputeBatchNorm


def build(**options):
    torch.manual_seed(0)
    model = kit.noisy_mlp()
    rate = ps.optim.schedules.plateau(0.02, monitor="val/loss", patience=1, factor=0.5)
    return model, *ps.make_step(model, kit.cross_entropy, ps.optim.adam(rate), **options)


def stream():
    """Endless, and drawn from the global generator."""
    while True:
        inputs = torch.randn(8, 4)
        yield inputs, (inputs[:, :3] + torch.randn(8, 3)).argmax(1)


def train(folder, *hooks, parallel=None, **options):
    model, init, step = build(ema=0.9, parallel=parallel)
    recompute = RecomputeBatchNorm(model, lambda m, b: m(b[0]), list(itertools.islice(stream(), 2)))
    hooks = [*hooks, recompute, EarlyStopping(patience=3), KeepBest(keep=2)]
    usual = {"steps": 5000, "val_batches": 4, "validate_every": Every(steps=50), "loggers": []}
    options = usual | {"val_data": stream(), "hooks": hooks, "run_dir": folder} | options
    state, history = ps.fit(step, init(), stream(), **options)
    return dict(state.params), kit.untimed(history)


def attempt(folder, cues):
    """Tells of each step, and of each wait for the disk by what is being written."""
    sync = storage._sync

    def slow_sync(path):
        cues.send("best" if "best" in path.parts else "checkpoint")
        time.sleep(0.001)
        sync(path)

    storage._sync = slow_sync
    torch.save(train(folder, lambda run: cues.send("step")), folder / "result.pt")


def kills(folder, count):
    """Forks, which spares each attempt the imports."""
    context, chance = multiprocessing.get_context("fork"), random.Random(0)

    def launch(name, cue=None, times=1):
        cues, sender = context.Pipe(duplex=False)
        process = context.Process(target=attempt, args=(folder / name, sender))
        process.start()
        sender.close()
        try:
            while times:
                times -= cues.recv() == cue
            time.sleep(chance.uniform(0, 0.003))
            process.kill()
        except EOFError:
            pass
        process.join()
        return process.exitcode

    assert launch("whole") == 0
    for cue in itertools.islice(itertools.cycle(["best", "step", "checkpoint"]), int(count)):
        code = launch("killed", cue, chance.randint(1, 70 if cue == "step" else 4))
        print("killed" if code == -signal.SIGKILL else f"ended with {code}")
    assert launch("killed") == 0


def ranks(folder):
    """Only rank 1's clock moves, by 10 seconds a step."""
    parallel, now = ps.parallel.data_parallel(timeout=120), [0.0]
    time.monotonic = lambda: now[0]

    def tick(run):
        now[0] += 10 * parallel.rank

    options = {"parallel": parallel, "validate_every": Every(steps=3), "steps": 10}
    found = {
        "whole": train(folder / "whole", **options),
        "parts": [train(folder / "parts", tick, seconds=35, **options) for _ in range(3)],
        "timed": train(folder / "timed", tick, **options | {"validate_every": Every(seconds=25)}),
    }
    torch.save(found, folder / f"rank-{parallel.rank}.pt")


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    {"kills": kills, "ranks": ranks}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
