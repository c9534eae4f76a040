"""What each rank runs in test_own_leaves.py: python own_leaves_process.py FOLDER"""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import kit
import purestep as ps
from purestep import optim


def caught(action):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            action()
        except Exception as error:
            return f"{type(error).__name__}: {error}"


class Remembering(nn.Linear):
    """Its output depends on the batch before, which is each rank's own."""

    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("before", torch.zeros(4).double(), persistent=False)

    def forward(self, x):
        shifted = x + self.before
        self.before.copy_(x.mean(0))
        return super().forward(shifted)


def remembering(parallel=None, **options):
    torch.manual_seed(0)
    model, optimizer = Remembering(), optim.adam(0.1)
    return ps.make_step(model, kit.cross_entropy, optimizer, ema=0.5, parallel=parallel, **options)


def resumed(parallel, folder, accumulate):
    init, step = remembering(parallel, accumulate=accumulate)

    def counting(state, batch):
        state, metrics = step(state, batch)
        return state.replace(extras={"sum": state.extras["sum"] + batch[0].sum()}), metrics

    counting.flush = step.flush
    first = init().replace(extras={"sum": torch.zeros((), dtype=torch.float64)})
    data = kit.batches(12)[parallel.rank :: 2]
    for steps in (2, 3, 6):
        state, _ = ps.fit(counting, first, data, steps=steps, run_dir=folder, loggers=[])
    return state, ps.fit(counting, first, data, loggers=[])[0]


def extras(rank):
    own = {
        "order": torch.tensor([1, 2]).roll(rank),
        "sign": torch.tensor(-0.0 if rank else 0.0),
        "memory": torch.ones(2 + rank),
        "name": f"rank {rank}",
        "array": np.arange(3) + rank,
        "same": torch.ones(2),
    }
    return own | {f"only {rank}": torch.tensor(rank), f"note {rank}": 0.5}


def buffers(rank, length):
    """Values that adding zeros, or a trip through float64, would change."""
    values = {
        "long": torch.tensor([2**53 + 1, -(2**63), 2**63 - 1, -1]),
        "short": torch.tensor([-(2**15), 7], dtype=torch.int16),
        "octets": torch.tensor([255, 128], dtype=torch.uint8),
        "flags": torch.tensor([True, False]),
        "waves": torch.complex(torch.tensor([1.0, -0.0]), torch.tensor([-0.0, 2.0])),
        "signalling": torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32),
        "running_mean": torch.tensor([2**53 + 1, 3]),
    }
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        specials = torch.tensor([-0.0, kit.NAN, -torch.inf, 0.1], dtype=dtype)
        values[f"specials{dtype.itemsize}"] = specials
    return {name: value.roll(rank).repeat(length) for name, value in values.items()}


class Totals(ps.metrics.Meter):
    long: torch.Tensor
    octet: torch.Tensor
    flag: torch.Tensor
    half: torch.Tensor
    wave: torch.Tensor

    def compute(self):
        return self.long


def totals(rank):
    return Totals(
        torch.tensor([2**53 + 1, -(2**62) + rank, 2**32 - 1]),
        torch.tensor(200, dtype=torch.uint8),
        torch.tensor(True),
        torch.tensor(60000.0, dtype=torch.float16),
        torch.tensor(rank + 2j),
    )


def exchanged(parallel, length, backend):
    model = nn.Linear(4, 3).double()
    for name, value in buffers(parallel.rank, length).items():
        model.register_buffer(name, value)

    def loss_fn(model, batch):
        return kit.cross_entropy(model, batch), {"totals": batch[2]}

    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1), parallel=parallel)
    first = init()
    apart = first.replace(buffers=buffers(parallel.rank, length))
    step = ps.jit(step, backend=backend, strict=True) if backend else step
    state, metrics = step(apart, (*kit.batch(8, parallel.rank), totals(parallel.rank)))
    return dict(first.buffers), dict(state.buffers), vars(metrics["totals"])


def complex_model():
    torch.manual_seed(0)
    return nn.Linear(4, 3, dtype=torch.complex64)


def magnitude(model, batch):
    return model(batch[0].to(torch.complex64)).abs().mean()


def complex_update(exchange):
    parallel = ps.parallel.data_parallel(exchange=exchange)
    init, step = ps.make_step(complex_model(), magnitude, optim.sgd(1.0), parallel=parallel)
    return step(init(), kit.batch(8, parallel.rank))[0]


def with_frozen_layer(rank):
    """The ranks' frozen biases are equal, and their frozen weights differ in one row's signs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 512).requires_grad_(False), nn.Linear(512, 3)).double()
    model[0].weight[1] *= (-1) ** rank
    return model


def frozen(parallel, folder):
    model = with_frozen_layer(parallel.rank)
    init, step = ps.make_step(model, kit.cross_entropy, optim.sgd(0.1), ema=0.5, parallel=parallel)
    with mock.patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as broadcast:
        state = init()
    sent = [call.args[0].nbytes for call in broadcast.call_args_list]
    ps.fit(step, state, kit.batches(4)[parallel.rank :: 2], run_dir=folder, loggers=[])
    state = ps.load(folder, like=init())
    shared = [n for n, p in model.named_parameters() if p.is_set_to(state.params[n])]
    return {"sent": sent, "shared": shared, "state": state, "module": dict(model.state_dict())}


EXCHANGES = [
    (1, None),
    (1, "eager"),
    (600, None),
    (20_000, None),
    (20_000, "eager"),
    (600, "inductor"),
]


def main(folder):
    parallel = ps.parallel.data_parallel(timeout=120)
    found = {("resumed", n): resumed(parallel, folder / f"run-{n}", n) for n in (1, 2)}
    found |= {case: exchanged(parallel, *case) for case in EXCHANGES}
    found |= {("complex", half): complex_update(half) for half in (None, torch.float16)}
    found["frozen"] = frozen(parallel, folder / "frozen run")

    init, step = remembering(parallel)
    stepped = step(init(), kit.batch(8, parallel.rank))[0]
    ps.save(folder / "buffers", stepped)
    ps.save(folder / "extras", stepped.replace(extras=extras(parallel.rank)))
    blank = {n: v + 5 if torch.is_tensor(v) else 0 for n, v in extras(parallel.rank).items()}
    found["extras"] = ps.load(folder / "extras", init().replace(extras=blank)).extras

    odd = init().replace(extras={"odd": object() if parallel.rank else 0})
    found["unstorable"] = caught(lambda: ps.save(folder / "never", odd))
    sharded = remembering(ps.parallel.data_parallel(shard_optimizer=True))[0]()
    found["shards"] = caught(lambda: ps.save(folder / "never", (sharded, [])))
    init, step = remembering(parallel, accumulate=2)
    waiting = step(init(), kit.batch())[0]
    found["pending"] = caught(lambda: ps.save(folder / "never", {"state": waiting}))
    return found


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    torch.save(main(Path(sys.argv[1])), f"{sys.argv[1]}/rank-{os.environ['RANK']}.pt")
