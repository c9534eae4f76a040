"""What each rank runs in test_parallel.py: python ranks_process.py SCENARIO FOLDER [ARGUMENTS]"""

import atexit
import datetime
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import kit
import purestep as ps
from purestep import optim
from purestep._values import tree

F32 = torch.float32


def loss_fn(model, batch):
    logits = model(batch[0])
    metrics = {
        "accuracy": ps.metrics.accuracy(logits, batch[1]),
        "auc": ps.metrics.roc_auc(logits[:, 0], batch[1] == 0),
    }
    return F.cross_entropy(logits, batch[1]), metrics


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 4, sparse=True), kit.mlp()

    def forward(self, x):
        return self.head(self.table((x.abs() * 9).long().clamp(max=29)).sum(1))


def two_phases(**options):
    model = nn.ModuleDict({"net": kit.mlp(), "loss": nn.Linear(3, 3).double()})

    def learned_loss(model, batch):
        return F.cross_entropy(model.loss(model.net(batch[0])), batch[1])

    phases = {
        "net": ps.Phase(
            learned_loss, optim.adam(optim.schedules.plateau(0.1, patience=0)), "net.*"
        ),
        "loss": ps.Phase(learned_loss, optim.sgd(0.1), "loss.*", ps.Window(every=2)),
    }
    return ps.make_step(model, phases=phases, **options)


def single(model=kit.mlp, optimizer=None, **fixed):
    def build(**options):
        chained = optim.chain(optim.clip_by_global_norm(0.3), optimizer or optim.adamw(0.01))
        return ps.make_step(model(), loss_fn, chained, **fixed, **options)

    return build


def normalised():
    return nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)
    ).double()


SGD = optim.sgd(0.1, 0.9)
# name: (builder, options of data_parallel, tolerance)
CASES = {
    "plain": (single(ema=0.9), {}, 1e-9),
    "large": (
        single(lambda: nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)).double(), SGD),
        {},
        1e-9,
    ),
    "accumulation": (single(accumulate=2), {}, 1e-9),
    "float16": (
        single(lambda: kit.mlp(F32), SGD, precision=ps.Precision(torch.float16, init_scale=64)),
        {},
        2e-3,
    ),
    "half exchange": (single(lambda: kit.mlp(F32), SGD), {"exchange": torch.float16}, 2e-3),
    "phases": (two_phases, {}, 1e-9),
    "sparse": (
        single(
            lambda: Tables().double(),
            optim.partition({"table.*": optim.sparse_adam(0.01), "*": SGD}),
        ),
        {},
        1e-9,
    ),
    "kfac": (
        single(optimizer=SGD, grads=ps.curvature.kfac(every=2, fisher="exact"), accumulate=2),
        {},
        1e-8,
    ),
    "ekfac": (single(optimizer=SGD, grads=ps.curvature.ekfac(0.1, 2, "empirical")), {}, 1e-8),
    "natural gradient": (
        single(
            optimizer=SGD, grads=ps.curvature.natural_gradient(0.1, 2, "exact", structure="full")
        ),
        {},
        1e-8,
    ),
    "seng": (single(optimizer=SGD, grads=ps.curvature.seng(every=2, examples=12)), {}, 1e-8),
    "sharded": (single(accumulate=2), {"shard_optimizer": True}, 1e-9),
    "batch norm": (single(normalised, SGD), {"sync_batch_norm": True}, 1e-8),
}
JITTED = ("accumulation", "float16", "phases", "sparse", "kfac", "sharded", "batch norm")


def train(name, backend=None, seed=0, **options):
    """Batches of 7, 7 and 2: unequal on any ranks, and the last has nothing for a third."""
    build, settings, _ = CASES[name]
    parallel = ps.parallel.data_parallel(**settings)
    torch.manual_seed(parallel.rank)  # so the ranks' models start apart
    init, step = build(parallel=parallel)
    state = init(seed)
    dtype = next(iter(state.params.values())).dtype
    data, held_out = (
        ps.data.batches(kit.batch(n, n, dtype), 7, parallel=parallel) for n in (16, 11)
    )
    fast = (
        ps.jit(step, backend=backend, strict=True, donate=True, dynamic=True) if backend else step
    )
    state, history = ps.fit(
        fast,
        state,
        data,
        **{"epochs": 2, "val_data": held_out, "eval_step": step.evaluate, "loggers": []} | options,
    )
    return {
        "state": {**state.params, **state.buffers},
        "ema": dict(state.ema),
        "samples": int(state.samples),
        "history": kit.untimed(history),
    }


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in str(op) and "wait" not in str(op):
            self.sizes.append(args[0].numel())
        return op(*args, **(kwargs or {}))


def survey(folder):
    """Everything that one launch can check, as starting processes is slow."""
    parallel = ps.parallel.data_parallel()
    found = {(name, None): train(name) for name in CASES}
    if parallel.size == 3:  # where a rank is also idle
        found |= {(name, "eager"): train(name, "eager") for name in JITTED}

    init, step = single(accumulate=3)(parallel=parallel)
    state, found["collectives"] = init(), []
    for one in kit.batches(3):
        with Collectives() as seen:
            state, _ = step(state, one)
        found["collectives"].append(seen.sizes)

    sharded = ps.parallel.data_parallel(shard_optimizer=True)
    states = (single(lambda: nn.Linear(200, 100))(parallel=p)[0]() for p in (sharded, parallel))
    found["bytes"] = [
        sum(t.untyped_storage().nbytes() for t in tree.tensors(s.opt_state)) for s in states
    ]

    torch.manual_seed(0)
    init, step = single(kit.noisy_mlp, precision=ps.Precision(torch.float16, init_scale=64))(
        parallel=parallel
    )
    # Batch 0 has no label 0, so an epoch that kept only that one would have an AUC of NaN.
    data = kit.batches(6 if parallel.rank == 0 else 4, dtype=F32)[1:]
    data[1] = kit.poisoned(data[1]) if parallel.rank == 1 else data[1]
    stop_alone = [lambda run: parallel.rank == 1 and run.step == 7]
    state, history = ps.fit(
        step, init(), data, epochs=2, hooks=stop_alone, run_dir=folder / "uneven"
    )
    found["uneven"] = kit.learned(state), state.scaler, int(state.step), kit.untimed(history)
    with ps.randomness(state):
        found["noise"] = torch.rand(()).item()

    torch.manual_seed(0)
    init, step = single()(parallel=parallel)
    dataset = TensorDataset(*kit.batch(11))
    loader = DataLoader(
        dataset, 2, sampler=DistributedSampler(dataset, parallel.size, parallel.rank)
    )
    found["evaluation"] = ps.evaluate(
        lambda s, b: step.evaluate(s, b) | {"count": Count(torch.tensor(len(b[0])))}, init(), loader
    )

    packed = DataLoader(
        [torch.full((3,), float(n)) for n in range(11)],
        4,
        sampler=loader.sampler,
        collate_fn=torch.cat,
    )
    found["packed"] = ps.evaluate(lambda s, x: {"mean": ps.Mean(x.sum(), len(x))}, init(), packed)[
        "mean"
    ]
    with pytest.raises(ValueError, match="differ in their hyperparameters"):
        ps.fit(step, optim.with_hyperparams(init(), lr=parallel.rank), kit.batches(1))

    model, data = normalised(), ps.data.batches(kit.batch(12), 12, parallel=parallel)
    hook = ps.hooks.RecomputeBatchNorm(model, lambda m, b: m(b[0]), data)
    state = hook.revise(ps.make_step(model, loss_fn, SGD, parallel=parallel)[0]())
    found["recomputed"] = (
        state.buffers["1.running_mean"],
        kit.batch(12)[0].mean(0) @ state.params["0.weight"].T,
    )

    for name in ("sharded", "kfac"):
        if (folder / "resume" / name).exists():
            found["resumed", name] = train(name, run_dir=folder / "resume" / name)
        train(name, steps=4, run_dir=folder / "stopped" / name)  # in the middle of a window
    return found


class Count(ps.metrics.Meter):
    examples: torch.Tensor

    def compute(self):
        return self.examples


def interrupted(folder, backend, how):
    """A run with dropout, BatchNorm, accumulation and sharding, in which rank 1 is struck once."""
    parallel = ps.parallel.data_parallel(shard_optimizer=True, timeout=120)
    torch.manual_seed(0)
    model = kit.noisy_mlp() if backend == "none" else nn.Linear(4, 3)
    init, step = ps.make_step(
        model,
        kit.cross_entropy,
        optim.adam(0.01),
        accumulate=2 if backend == "none" else 1,
        parallel=parallel,
    )
    step = step if backend == "none" else ps.jit(step, donate=True, strict=True)

    def strike(run):
        if (
            how != "none"
            and parallel.rank == 1
            and run.step == 8
            and not (folder / "struck").exists()
        ):
            (folder / "struck").touch()
            os.kill(os.getpid(), getattr(signal, how))

    data = ps.data.batches(kit.batch(96, dtype=F32), 16, parallel=parallel)
    runs = (("struck-run", [strike]), ("whole", []))
    return [
        kit.learned(
            ps.fit(
                step, init(), data, epochs=2, run_dir=folder / name, checkpoint_every=5, hooks=hooks
            )[0]
        )
        for name, hooks in runs
    ]


def abandoned(folder):
    """Rank 1 stops answering before step 4, until rank 0 has given up on it."""
    parallel = ps.parallel.data_parallel(timeout=120)
    notes = {}
    for name, shard in (("whole", False), ("sharded", True)):
        # As beside NCCL: the hosts have a group of their own, which gives up first.
        hosts = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=5))
        gave_up = folder / f"{name}-gave-up"

        def hang(run, gave_up=gave_up):
            if parallel.rank == 1 and run.step == 3:
                while not gave_up.exists():
                    time.sleep(0.05)
                raise TimeoutError

        torch.manual_seed(0)
        init, step = ps.make_step(
            kit.mlp(),
            kit.cross_entropy,
            optim.adam(0.01),
            parallel=ps.parallel.data_parallel(shard),
        )
        data, state = kit.batches(10)[parallel.rank :: 2], init()
        with (
            mock.patch("purestep._hosts._host_group", return_value=hosts),
            pytest.raises((RuntimeError, TimeoutError)) as caught,
        ):
            ps.fit(step, state, data, run_dir=folder / name, checkpoint_every=2, hooks=[hang])
        gave_up.touch()
        notes[name] = " ".join(caught.value.__notes__)
        dist.barrier()
    return notes


def note_threads(folder):
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    (folder / f"threads-{os.environ['RANK']}").write_text(" ".join(names))


if __name__ == "__main__":
    atexit.register(note_threads, Path(sys.argv[2]))  # the first, so it runs last
    warnings.simplefilter("error", ps.PurestepWarning)
    result = globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    torch.save(result, f"{sys.argv[2]}/rank-{os.environ['RANK']}.pt")
