"""Models, data and hand-written loops that the tests share."""

import copy
import fnmatch
import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import purestep as ps
from purestep._jit.rows import call as rows
from purestep._values import tree

TESTS = Path(__file__).parent
NAN = float("nan")


def assert_trees_close(actual, expected, *, nan_at=(), **tolerance):
    """The public function, but a NaN fails unless a glob in ``nan_at`` matches its leaf's path.

    To the public one NaN equals NaN, so two runs that had both diverged would agree.
    """
    ps.testing.assert_trees_close(actual, expected, **tolerance)
    _refuse_nan(actual, nan_at)  # they agree, so the other has its NaN in the same places


def assert_trees_equal(actual, expected, *, nan_at=()):
    """The same bits, and no NaN outside ``nan_at``."""
    ps.testing.assert_trees_equal(actual, expected)
    _refuse_nan(actual, nan_at)


def _refuse_nan(values, globs):
    globs = [globs] if isinstance(globs, str) else globs
    for path, leaf in tree.named_leaves(values).items():
        if _has_nan(leaf) and not any(fnmatch.fnmatchcase(path, glob) for glob in globs):
            raise AssertionError(f"{path or 'The value'} has a NaN. If it should, pass nan_at=.")


def _has_nan(leaf):
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_meta and bool(leaf.isnan().any())
    return isinstance(leaf, float | complex | np.ndarray | np.generic) and np.any(leaf != leaf)


def torchrun(size, script, *arguments, restarts=0, check=True):
    """Runs a script on some ranks, which talk over loopback."""
    options = "--standalone", "--local-addr=127.0.0.1", f"--max-restarts={restarts}"
    command = "-m", "torch.distributed.run", *options, f"--nproc-per-node={size}", script
    return python(*command, *arguments, check=check, GLOO_SOCKET_IFNAME="lo")


def traced(function, **options):
    return ps.jit(function, **{"backend": "eager", "strict": True, **options})


def mlp(dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(dtype)


def noisy_mlp(dtype=torch.float32):
    layers = [
        nn.Linear(4, 6, bias=False),
        nn.BatchNorm1d(6),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.Linear(6, 3),
    ]
    return nn.Sequential(*layers).to(dtype)


class Block(nn.Module):
    """A transformer's, of width 16."""

    def __init__(self, dropout, checkpointed):
        super().__init__()
        self.dropout, self.checkpointed = dropout, checkpointed
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48, bias=False)
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def work(self, x):
        rate = self.dropout * self.training
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts, dropout_p=rate, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(self.up(x).tanh().square()), rate)

    def forward(self, x):
        return checkpoint(self.work, x, use_reentrant=False) if self.checkpointed else self.work(x)


def transformer(layers=3, dropout=0.0, checkpointed=False):
    torch.manual_seed(0)
    blocks = (Block(dropout, checkpointed) for _ in range(layers))
    return nn.Sequential(nn.Linear(4, 16), *blocks, nn.Linear(16, 4))


def sequences(*lengths, size=8):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, length, 4, generator=generator) for length in lengths]


def reconstruction(model, sequence):
    return (model(sequence) - sequence).square().mean()


def peak_of(work):
    """Bytes on the GPU beyond those in use before, which include the module's weights."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def batch(size=8, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 4, generator=generator, dtype=torch.float64).to(dtype)
    return inputs, torch.randint(3, (size,), generator=generator)


def batches(count, size=8, dtype=torch.float64):
    return [batch(size, seed, dtype) for seed in range(count)]


def poisoned(good, value=NAN):
    inputs = good[0].clone()
    inputs[0, 0] = value
    return inputs, *good[1:]


def joined(parts):
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def with_accuracy(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]), {"accuracy": ps.metrics.accuracy(logits, batch[1])}


def run(step, state, data):
    for one in data:
        state, _ = step(state, one)
    return state


def by_hand(model, loss_fn, make_optimizer, data, clip=None):
    """A trained copy of the model, from the loop that everyone writes."""
    model = copy.deepcopy(model)
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    for one in data:
        optimizer.zero_grad()
        loss_fn(model, one).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def assert_matches(state, model, **tolerance):
    ours = {**state.params, **state.buffers}
    assert_trees_close(
        ours, dict(model.named_parameters()) | dict(model.named_buffers()), **tolerance
    )


def learned(state):
    return {
        name: getattr(state, name)
        for name in ("params", "buffers", "opt_state", "ema", "grads_state")
    }


def untimed(history):
    timed = ("data_time", "step_time", "total_time", "peak_memory", "_per_second", "mfu")
    return [{k: v for k, v in epoch.items() if not k.endswith(timed)} for epoch in history]


def environment(**variables):
    return os.environ | {"PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}"} | variables


def python(*arguments, check=True, cwd=None, **variables):
    """Run Python in a new process that can import these tests' modules."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, cwd=cwd, timeout=900
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    guidance = dict.fromkeys(("scalars", "images", "histograms", "tensors"), 0)
    return EventAccumulator(str(folder), guidance).Reload()


def momentum_step(loss_fn=cross_entropy, model=None, **options):
    return ps.make_step(model or mlp(), loss_fn, ps.optim.sgd(0.1, 0.9), **options)


def with_and_without_dead_rows(step, state, data, **options):
    """Both results, and the share of the products' operations that the last step has saved."""
    results, operations = [], []
    for fewest in (0, float("inf")):
        with (
            mock.patch.dict(rows.FEWEST_MULTIPLICATIONS, cpu=fewest, cuda=fewest),
            mock.patch.object(rows, "CannotPack", RuntimeError),  # which no fallback hides
        ):
            fast, end = traced(step, donate=True, **options), state.clone()
            for one in data:
                start = end.clone()
                end, metrics = fast(end, one)
            results.append((end, metrics))
            with FlopCounterMode(display=False) as counter:
                fast(start, data[-1])
            operations.append(counter.get_total_flops())
    return *results, 1 - operations[0] / max(operations[1], 1)
