"""What two ranks run in test_endings_on_ranks.py: python endings_process.py FOLDER"""

import os
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import endings_kit
import torch
import torch.distributed as dist
from endings_kit import DATA, Counter, Noisy, Stream, at_event, throw
from torch.utils.data import DataLoader, DistributedSampler

import purestep as ps
from purestep._loop import signals

EVENTS = ["on_start", "on_epoch_start", "on_step", "revise", "on_epoch_end", "on_end"]


class Awkward(Exception):
    """Pickle cannot rebuild it."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def fit(data, *hooks, **options):
    parallel = ps.parallel.data_parallel(shard_optimizer=True)
    return endings_kit.fit(data, *hooks, parallel=parallel, **{"epochs": 2} | options)


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except BaseException as error:
        return " ".join([repr(error), *getattr(error, "__notes__", ())])


def newest(folder):
    return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


def failures(folder, rank):
    """One rank fails, and the run is resumed."""
    own = DATA[rank::2]

    def on(struck, error=OSError("it broke")):  # noqa: B008
        return lambda: rank == struck and throw(type(error)(*error.args))

    def evaluating(run):
        on(1)()
        ps.evaluate(lambda state, batch: {"one": 1}, run.state, own)

    def hanging():
        endings_kit.hang() if rank == 1 else signal.raise_signal(signal.SIGTERM)

    cases = {event: (own, at_event(event, on(1))) for event in EVENTS} | {
        "loader": (Stream(own, 2, on(1)),),
        "first loader": (Stream(own, 2, on(0)),),
        "exit": (own, at_event("on_step", on(1, SystemExit(3)))),
        "awkward": (own, lambda run: rank == 1 and throw(Awkward("it", "broke"))),
        "before a meeting": (own, ps.hooks.Call(evaluating, ps.hooks.Every(epochs=1))),
        "validation": (own,),
        "hang": (Stream(own, 2, hanging),),
    }
    found = {}
    for name, arguments in cases.items():
        options = {"run_dir": folder / name, "val_data": own}
        failing = {"val_data": Stream(own, 1, on(1))} if name == "validation" else {}
        hooks = Counter(rank + 1), ps.hooks.KeepBest()
        error = error_of(fit, *arguments, *hooks, **options | failing)
        step, stream, counter = newest(folder / name), Stream(own), Counter(rank + 1)
        dist.barrier()
        state = fit(stream, counter, ps.hooks.KeepBest(), **options)
        found[name] = error, step, dict(state.params), int(counter.total), len(stream.read)
    return found


def collectives(steps, folder):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gathers,
    ):
        fit(DATA, Counter(), steps=steps, run_dir=folder / f"counted-{steps}")
    return sums.call_count + gathers.call_count


def signalled(folder, rank, send):
    """The workers die with the signal, at a moment that they choose."""

    def train(*hooks, **options):
        dataset = Noisy()
        loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset), num_workers=1)
        return dict(fit(loader, *hooks, epochs=1, **options).params)

    def strike(run):
        dist.barrier()
        send()
        while signal.getitimer(signal.ITIMER_REAL) == (0, 0):  # until the signal has come
            time.sleep(0.01)

    expected = train()
    error = error_of(train, ps.hooks.Call(strike, 4), run_dir=folder)
    step = newest(folder)
    dist.barrier()
    return error, step, train(run_dir=folder), expected


def as_slurm_does():
    """To the workers and the rank, and once more, as torchrun passes its own signal on."""
    assert os.getpgid(0) == os.getpid()  # torchrun gives each rank a group of its own
    for _ in range(2):
        os.killpg(os.getpid(), signal.SIGTERM)


def main(folder):
    torchrun = os.getppid()  # asked later, an orphan would name the system's first process
    parallel = ps.parallel.data_parallel(timeout=120)
    rank, numbers = parallel.rank, torch.arange(20)
    with mock.patch.dict(
        signals._grace, {code: grace / 4 for code, grace in signals._grace.items()}
    ):
        found = failures(folder, rank)
    found["no folder"] = error_of(fit, DATA, lambda run: rank == 1 and throw(OSError("it broke")))
    found["per step"] = collectives(5, folder) - collectives(4, folder)
    found["order"] = error_of(fit, ps.data.batches(numbers, 4, seed=rank, parallel=parallel))
    found["sizes"] = error_of(fit, ps.data.batches(numbers[rank:], 4, parallel=parallel))
    sampler = DistributedSampler(Noisy(), seed=rank)
    found["sampler"] = error_of(fit, DataLoader(Noisy(), 2, sampler=sampler))
    fit(DATA[rank::2], Counter(rank + 1), steps=2, run_dir=folder / "own values")
    fit(DATA[rank::2], Counter(), steps=2, run_dir=folder / "equal values")
    found["slurm"] = signalled(folder / "slurm", rank, as_slurm_does)
    # Last, as torchrun then waits only for the ranks to end.
    to_torchrun = lambda: rank == 0 and os.kill(torchrun, signal.SIGTERM)  # noqa: E731
    found["torchrun"] = signalled(folder / "torchrun", rank, to_torchrun)
    torch.save(found, folder / f"rank-{rank}.pt")


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    main(Path(sys.argv[1]))
