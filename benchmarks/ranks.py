"""Two ranks of one thread each, against DistributedDataParallel with fused AdamW."""

import os
import subprocess
import sys

import torch
from torch.nn.parallel import DistributedDataParallel

import purestep as ps
from benchmarks import steps, timing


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
        title, make_model, make_batches, count = steps.WORKLOADS[name]
        torch.manual_seed(parallel.rank)
        model, batches = make_model(), make_batches()
        init, step = steps.pure(model, parallel=parallel)
        peer = steps.hand_written(model, fused=True, wrap=DistributedDataParallel)

        def global_loss(batch: object, peer: timing.Contender = peer) -> float:
            loss = torch.as_tensor(peer(batch)) / parallel.size
            torch.distributed.all_reduce(loss)
            return float(loss)

        ours = timing.carrying(ps.jit(step, donate=True, strict=True), init())
        timing.check_losses({"DDP": global_loss, "purestep": ours}, batches[:8])
        times = timing.interleaved({"DDP, fused AdamW": peer, "purestep": ours}, batches, count)
        if parallel.rank == 0:
            timing.report(f"{title}, on each of two ranks", times, ["DDP, fused AdamW"])


if __name__ == "__main__":
    on_each_rank()
