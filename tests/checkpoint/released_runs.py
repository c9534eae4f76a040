"""Small runs that together use everything that is stored, and values that users pickle.

Commit abdd3c3 wrote tests/fixtures/format-1/released from them, with itself on the path:
PYTHONPATH=<a checkout of it> python tests/checkpoint/released_runs.py FOLDER

So what a run computes must never change, nor the name of this module, which the fixtures hold.
It uses nothing from the other tests. Weights and data come from formulas, and only the runs in
`DRAWING` use random numbers, which a new torch may change.
"""

import csv
import io
import lzma
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep import curvature, optim
from purestep.hooks import Every
from purestep.optim import schedules

# An epoch has 5 batches. Step 8 is in the middle of one, and with accumulate=2 its gradient
# waits for an update that refreshes the curvature.
STOP, END = 8, 19
TIMED = (
    "data_time",
    "step_time",
    "total_time",
    "peak_memory",
    "samples_per_second",
    "flops_per_second",
)
SCALED = ps.Precision(torch.float32, scaled=True, growth_interval=3)


def weighted(model):
    for number, param in enumerate(model.double().parameters(), 1):
        param.data = (torch.arange(param.numel()).double() + number).sin().view_as(param) / 2
    return model


def mlp(*middle):
    return weighted(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), *middle, nn.Linear(3, 2)))


def examples(start=0):
    """Eighths, which are exact on any machine: a resumed run checks the bits of a batch."""
    inputs = (torch.arange(start, start + 38).square() % 23 - 11).double().view(19, 2) / 8
    return inputs, (torch.arange(start, start + 19) % 3 == 0).long()


def batches(start=0):
    return list(zip(*(column.split(4) for column in examples(start)), strict=True))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class RootMeanSquare(ps.metrics.Meter):
    squares: torch.Tensor
    count: torch.Tensor

    def compute(self):
        return (self.squares / self.count).sqrt()


def with_meters(model, batch):
    scores, labels = model(batch[0]), batch[1]
    logits = scores[:, 1] - scores[:, 0]
    return F.cross_entropy(scores, labels), {
        "accuracy": ps.metrics.accuracy(scores, labels),
        "auc": ps.metrics.roc_auc(logits, labels),
        "binned": ps.metrics.roc_auc(logits, labels, bins=8),
        "entropy": ps.metrics.normalized_entropy(logits, labels),
        "size": RootMeanSquare(logits.square().sum(), torch.ones_like(labels).sum()),
    }


class Collector(ps.hooks.Hook):
    """Keeps meters and tensors over the whole run, and parts of the state of step 3."""

    def __init__(self):
        self.kept = {"meters": {}, "losses": torch.zeros(0), "steps": np.zeros(0, np.int64)}

    def on_step(self, run):
        kept, meters = self.kept, self.kept["meters"]
        for name in ("loss", "auc", "binned", "entropy", "size"):
            meter = run.metrics[name]
            meters[name] = meters[name].merge(meter) if name in meters else meter
        kept["losses"] = torch.cat([kept["losses"], run.metrics["loss"].compute()[None]])
        kept["steps"] = np.append(kept["steps"], run.step)
        if run.step == 3:
            state = run.state.clone()
            kept["early"] = state.opt_state[0], state.scaler, state.pending

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


def observed():
    """Hooks, loggers and meters, and a plateau on a validation metric."""
    cut = schedules.plateau(1.0, monitor="val/entropy", factor=0.5, patience=0, threshold=0.5)
    optimizer = optim.chain(optim.adam(0.1), optim.scale(cut))
    init, step = ps.make_step(
        mlp(), with_meters, optimizer, precision=SCALED, accumulate=2, ema=ps.EMA(0.5)
    )
    hooks = [
        Collector(),
        ps.hooks.Call(lambda run: run.log({"called": run.step}), Every(samples=13)),
        ps.hooks.EarlyStopping("val/loss", patience=2, min_delta=10),  # after the third epoch
        ps.hooks.KeepBest("epoch"),  # the first, so from before the run stopped
    ]
    loggers = [ps.loggers.CSV(every=Every(samples=22))]
    return step, init(), {"val_data": batches(3)[:2], "hooks": hooks, "loggers": loggers}


def phases():
    """Two phases, each with pending sums and a loss scale; buffers; a plateau on the loss."""
    cut = schedules.plateau(0.05, factor=0.5, patience=0, threshold=0.2, cooldown=1, warmup=1)
    clip = optim.clip_by_global_norm(0.1, window=ps.Window(end_step=12))
    later = ps.Window(start_step=2, end_epoch=3)
    both = {
        "first": ps.Phase(cross_entropy, optim.chain(clip, optim.adamw(cut)), "[02].*"),
        "second": ps.Phase(cross_entropy, optim.sgd(0.1, momentum=0.9), "3.weight", later),
    }
    model = mlp(nn.BatchNorm1d(3, affine=False))
    model[3].bias.requires_grad_(False)
    init, step = ps.make_step(
        model, phases=both, precision=SCALED, accumulate=2, ema=ps.EMA(0.5, every=3)
    )
    return step, init(), {}


def optimizers():
    """One optimizer for each parameter."""
    slowing = schedules.by_epoch(schedules.step(0.1, every=1, factor=0.5))
    groups = {
        "0.weight": optim.from_torch(torch.optim.NAdam, lr=schedules.cosine(0.1, steps=END)),
        "0.bias": optim.adagrad(0.1, lr_decay=0.5),
        "2.weight": optim.rmsprop(momentum=0.5, centered=True),
        "2.bias": optim.adam(slowing, amsgrad=True),
        "3.weight": optim.sgd(0.1, momentum=0.9, dampening=0.5),
        "3.bias": optim.sgd(0.1),
    }
    init, step = ps.make_step(mlp(nn.Linear(3, 3)), cross_entropy, optim.partition(groups))
    return step, init(), {}


def curved(method, accumulate=2):
    def build():
        optimizer = optim.sgd(0.05)
        init, step = ps.make_step(
            mlp(), cross_entropy, optimizer, accumulate=accumulate, grads=method()
        )
        return step, init(), {}

    return build


def looking_up(model, batch):
    rows = (batch[0] * 8 + 11).long() % 7
    return F.cross_entropy(model["words"](rows[:, 0]) + model["bag"](rows), batch[1])


def sparse(accumulate):
    def build():
        tables = {
            "words": nn.Embedding(7, 2, sparse=True),
            "bag": nn.EmbeddingBag(7, 2, sparse=True),
        }
        groups = {"words.*": optim.sparse_adam(0.1), "bag.*": optim.adagrad(0.1, lr_decay=0.1)}
        model = weighted(nn.ModuleDict(tables))
        init, step = ps.make_step(model, looking_up, optim.partition(groups), accumulate=accumulate)
        return step, init(), {}

    return build


def population():
    cut = schedules.plateau(1.0, monitor="val/loss", factor=0.5, patience=0, threshold=0.02)
    optimizer = optim.chain(optim.adam(), optim.scale(cut))
    init, step = ps.make_step(mlp(), cross_entropy, optimizer, accumulate=2, ema=ps.EMA(0.5))
    members = [optim.with_hyperparams(init(seed), lr=lr) for seed, lr in enumerate((0.01, 0.1))]
    return ps.vmap(step), ps.stack(members), {"val_data": batches(3)[:2]}


def noisy():
    """Dropout, K-FAC's sampled labels and shuffled data, which must draw what they drew then."""
    model, method = mlp(nn.Dropout(0.25)), curvature.kfac(0.1, every=2)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.05), grads=method)
    return step, init(seed=5), {"data": ps.data.batches(examples(), 4, seed=3)}


RUNS = {
    "observed": observed,
    "phases": phases,
    "optimizers": optimizers,
    "kfac": curved(lambda: curvature.kfac(0.1, 2, "empirical", decay=0.5, statistics_every=1)),
    "shampoo": curved(lambda: curvature.shampoo(0.01, every=2, graft=True)),
    "psgd": curved(lambda: curvature.psgd(0.1, every=2)),
    "seng": curved(lambda: curvature.seng(0.5, every=2, examples=6)),
    "kbfgs": curved(lambda: curvature.kbfgs(every=2)),
    "sparse": sparse(accumulate=1),
    "sparse-accumulated": sparse(accumulate=2),
    "population": population,
    "noisy": noisy,
}
DRAWING = ("psgd", "noisy")


def draws():
    """A sample of each kind of random number that the runs in `DRAWING` use."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2**40)
        like = torch.ones(6, dtype=torch.float64)
        found = torch.randn_like(like), torch.rand_like(like), F.dropout(like), torch.randperm(19)
    return torch.cat(found)


def untimed(row):
    return {name: value for name, value in row.items() if not name.endswith(TIMED)}


def train(name, run_dir, steps):
    """Starts or resumes a run, and gives all that it has computed, apart from times."""
    step, first, options = RUNS[name]()
    options = {"data": batches(), "loggers": []} | options
    state, history = ps.fit(step, first, steps=steps, run_dir=run_dir, keep=1, **options)
    result = {"state": state, "history": [untimed(epoch) for epoch in history]}
    if name == "observed":
        rows = csv.DictReader((run_dir / "metrics.csv").read_text().splitlines())
        result["log"] = [untimed({k: float(v) for k, v in row.items() if v}) for row in rows]
        result["kept"] = options["hooks"][0].kept
        result["best"] = ps.load(run_dir / "best", like=first)
    return result


def values():
    """What a user's own pickle may hold beside a state."""
    init, step = ps.make_step(mlp(), with_meters, optim.adam(), precision=SCALED)
    seen = {}

    class Looking(ps.hooks.Hook):
        needs_last_batch = True

        def on_epoch_end(self, run):
            seen["run.meters"] = untimed(run.meters)
            seen["last batch"] = run.last_batch._replace(fetch_time=0.0)

    class Keeping(ps.GradientMaker):
        def gradients(self, objective, state):
            seen["gradients"] = objective()
            return seen["gradients"]

    ps.fit(step, init(), batches(), hooks=[Looking()], loggers=[])
    table = weighted(nn.Embedding(7, 2, sparse=True))
    first, looks_up = ps.make_step(table, lambda m, x: m(x).sum(), optim.sgd(), grads=Keeping())
    looks_up(first(), torch.tensor([1, 4]))
    return seen | {
        "metrics": step(init(), batches()[0])[1],
        "context": ps.Context(torch.tensor(3), torch.tensor(1), "first", loss=torch.tensor(0.5)),
    }


def settings():
    """Values without tensors, as in a pickled configuration."""
    return [
        ps.Precision(torch.float16, growth_interval=7),
        ps.EMA(0.9, every=2),
        ps.Window(start_step=1, end_epoch=4, every=2),
        Every(samples=100),
        ps.parallel.data_parallel(shard_optimizer=True, exchange=torch.bfloat16),
    ]


def tools():
    """Objects that have not been used yet, as a configuration may hold them too."""
    stopping = ps.hooks.EarlyStopping("loss", patience=1, min_delta=10)
    return {
        "loggers": [ps.loggers.CSV(every=3), ps.loggers.TensorBoard(every=3)],
        "hooks": [stopping, ps.hooks.KeepBest("loss")],
    }


def write(folder):
    ends, stopped = {"draws": draws()}, {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            stopped[name] = train(name, Path(scratch, "broken"), STOP)["state"]
            unlocked = shutil.ignore_patterns(".lock")
            shutil.copytree(Path(scratch, "broken"), folder / name, ignore=unlocked)
            ends[name] = train(name, Path(scratch, "unbroken"), END)
            ps.testing.assert_trees_equal(train(name, Path(scratch, "broken"), END), ends[name])
    pickled = {"states": stopped, "values": values(), "settings": settings(), "tools": tools()}
    torch.save(pickled, saved := io.BytesIO())
    files = {"ends.pickle": pickle.dumps(ends), "values.pickle": pickle.dumps(pickled)}
    for name, content in (files | {"values.pt": saved.getvalue()}).items():
        (folder / f"{name}.xz").write_bytes(lzma.compress(content))


if __name__ == "__main__":
    import released_runs  # so that the meter's module is not __main__

    released_runs.write(Path(sys.argv[1]))
