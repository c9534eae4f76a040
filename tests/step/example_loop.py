"""What the tests of per_example share: its oracle, and a script for two ranks."""

import copy
import sys
from pathlib import Path

import torch

import kit
import purestep as ps

CLIP, LR = 0.7, 0.5


def by_loop(model, loss_fn, data, clip=CLIP, divisor=None):
    """A trained copy of the model, from a backward pass for each example."""
    model = copy.deepcopy(model)
    params = [param for param in model.parameters() if param.requires_grad]
    for batch in data:
        count, steps = len(batch[0]), [torch.zeros_like(param) for param in params]
        for at in range(count):
            loss = loss_fn(model, tuple(column[at : at + 1] for column in batch))
            model.zero_grad()
            loss.backward()
            grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
            norm = float(torch.cat([grad.flatten() for grad in grads]).norm())
            for step, grad in zip(steps, grads, strict=True):
                step += grad * clip / max(norm, clip)
        with torch.no_grad():
            for param, step in zip(params, steps, strict=True):
                param -= LR * step / (divisor or count)
    return model


def private_step(model, loss_fn=kit.cross_entropy, *, grads=None, **options):
    grads = ps.per_example(**{"clip": CLIP} | (grads or {}))
    return ps.make_step(model, loss_fn, ps.optim.sgd(LR), grads=grads, **options)


def on_ranks(parallel=None):
    """Two noisy updates of 12 examples. Ranks get them in uneven pieces, of which one is empty."""
    torch.manual_seed(0)
    init, step = private_step(kit.mlp(), grads={"noise": 1.0}, accumulate=2, parallel=parallel)
    cuts = [[(0, 5), (5, 12)], [(0, 4), (5, 5)], [(4, 5), (5, 12)]]
    own = cuts[0 if parallel is None else 1 + parallel.rank]
    data = [(x[start:stop], y[start:stop]) for x, y in kit.batches(2, 12) for start, stop in own]
    return [dict(kit.run(one, init(), data).params) for one in (step, kit.traced(step))]


if __name__ == "__main__":
    parallel = ps.parallel.data_parallel()
    torch.save(on_ranks(parallel), Path(sys.argv[1]) / f"rank-{parallel.rank}.pt")
