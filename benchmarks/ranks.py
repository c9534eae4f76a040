"""Two ranks of one thread each, against DistributedDataParallel with fused AdamW."""

import os
import subprocess
import sys

import torch
from torch.nn.parallel import DistributedDataParallel

import purestep as ps
from benchmarks import contenders, timing, workloads


def main() -> None:
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "--nproc-per-node=2", "-m", "benchmarks.ranks"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def on_each_rank() -> None:
    parallel = ps.parallel.data_parallel()
    for name in ("mlp", "gpt"):
        workload = workloads.CPU[name]
        model, batches = workload.build(seed=parallel.rank)
        init, step = contenders.pure(model, parallel=parallel)
        peer = contenders.hand_written(model, fused=True, wrap_model=DistributedDataParallel)
        ours = timing.carrying(contenders.jitted(step), init())
        some = timing.learnable(batches)
        losses = torch.tensor(peer(some)) / parallel.size
        torch.distributed.all_reduce(losses)
        timing.require_same({"DDP": losses.tolist(), "purestep": ours(some)})
        both = {"DDP, fused AdamW": peer, "purestep": ours}
        times = timing.interleaved(both, batches, workload.steps)
        if parallel.rank == 0:
            timing.report(f"{workload.title}, on each of two ranks", times, ["DDP, fused AdamW"])


if __name__ == "__main__":
    on_each_rank()
