"""A GPT cut over some ranks, against torch's ``fully_shard``: speed, memory, overlap, estimates."""

import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import purestep as ps
from benchmarks import contenders, models, processes, timing
from benchmarks.contenders import JITTED, LR, MAX_NORM
from purestep import optim

WORDS = 512
# layers, width, tokens in a row, rows on each rank
FOR_SPEED = (8, 256, 64, 4)
FOR_MEMORY = {
    "203M, 4×64 tokens": (16, 1024, 64, 4),
    "58M, 4×64 tokens": (8, 768, 64, 4),
    "58M, 8×256 tokens": (8, 768, 256, 8),
}
PEER = "`fully_shard`"
COMPILED_PEER = "`fully_shard`, compiled blocks"


def gpt(layers: int, width: int, length: int, rows: int) -> tuple[nn.Module, list[Any]]:
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    tokens = torch.randint(WORDS, (4, 2, rows, length), generator=generator)
    torch.manual_seed(0)
    return models.GPT(layers, width, length, WORDS), [(x.clone(), y.clone()) for x, y in tokens]


def optimizer() -> optim.Transform:
    return optim.chain(optim.clip_by_global_norm(MAX_NORM), optim.adamw(LR))


def with_fully_shard(model: nn.Module, compiled: bool = False) -> timing.Contender:
    """As torchtitan has it: each block is a unit, and is compiled before it is sharded."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in (part for part in list(model.modules()) if isinstance(part, models.Block)):
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    adamw = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def train(batch: Any) -> torch.Tensor:
        loss = models.cross_entropy(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        adamw.step()
        adamw.zero_grad()
        return loss.detach()

    return timing.in_turn(train)


def with_a_mesh(model: nn.Module) -> timing.Contender:
    init, step = ps.make_step(
        model, models.cross_entropy, optimizer(), parallel=ps.parallel.mesh(timeout=1800)
    )
    state = init()
    model.to("meta")
    return timing.carrying(contenders.jitted(step), state)


def _mean(losses: Any) -> list[float]:
    total = torch.tensor(list(map(float, losses))) / dist.get_world_size()
    dist.all_reduce(total)
    return total.tolist()


class _Overlap(TorchDispatchMode):
    """Sees a compiled step's collectives as they run, and the products that Inductor calls."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden: list[bool] = []
        self._products = 0
        self._started: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name == "wait_tensor":
            self.hidden.append(self._products > self._started.pop(args[0].data_ptr()))
        elif op.namespace == "_c10d_functional":
            self._started[result.data_ptr()] = self._products
        self._products += name in ("mm", "addmm", "bmm")
        return result


def speed() -> None:
    batches = gpt(*FOR_SPEED)[1]
    everyone = {
        PEER: with_fully_shard(gpt(*FOR_SPEED)[0]),
        COMPILED_PEER: with_fully_shard(gpt(*FOR_SPEED)[0], compiled=True),
        JITTED: with_a_mesh(gpt(*FOR_SPEED)[0]),
    }
    some = timing.learnable(batches)
    timing.require_same({name: _mean(train(some)) for name, train in everyone.items()})
    times = timing.interleaved(everyone, batches, steps=2)
    with _Overlap() as seen:
        everyone[JITTED](batches[:1])
    if dist.get_rank() == 0:
        timing.report("A GPT of 6.6M parameters on two ranks", times, [PEER, COMPILED_PEER])
        print(
            f"\nA matrix product runs during {sum(seen.hidden)} of {len(seen.hidden)} collectives."
        )


def _resident() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def memory(label: str, size: str) -> None:
    """The whole process's peak over two steps, and how much of it goes with the training."""
    model, batches = gpt(*FOR_MEMORY[size])
    is_ours = label == JITTED
    if is_ours:
        train = with_a_mesh(model)
    else:
        train = with_fully_shard(model, label == COMPILED_PEER)
    losses = _mean(train(batches[:1]))
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of building and compiling
    losses += _mean(train(batches[:1] * 2))
    peak = processes.peak_mebibytes("cpu")
    del model, train
    peaks = torch.tensor([peak, peak - _resident()])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps([*peaks.tolist(), losses]))


def _on_ranks(size: int, *arguments: str, **environment: str) -> str:
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def mesh_speed() -> None:
    print(_on_ranks(2, "speed"))


def _measured(label: str, size: str) -> list[Any]:
    # An empty cache, as a process that has compiled stays larger than one that has only loaded.
    with tempfile.TemporaryDirectory() as cache:
        # With this, malloc gives a freed tensor's pages back, so that the peak is that of tensors.
        environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "TORCHINDUCTOR_CACHE_DIR": cache}
        return json.loads(_on_ranks(4, "memory", label, size, **environment))


def mesh_memory() -> None:
    rows = []
    for size, shape in FOR_MEMORY.items():
        found = {label: _measured(label, size) for label in (PEER, COMPILED_PEER, JITTED)}
        timing.require_same({label: losses for label, (*_, losses) in found.items()})
        model, (batch, *_) = gpt(*shape)
        guess = ps.parallel.estimate(
            model, models.cross_entropy, optimizer(), batch, shards=4, backend="gloo"
        )
        for label, (process, training, _) in found.items():
            estimate = f"{guess.memory / 2**20:.0f}" if label == JITTED else ""
            rows.append([size, label, f"{process:.0f}", f"{training:.0f}", estimate])
    timing.table(["GPT and batch", "Step", "Process, MiB", "Training, MiB", "Estimate"], rows)


def llama_estimates() -> None:
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False)).train()
    model.gradient_checkpointing_enable()
    tokens = torch.zeros(1, 2048, dtype=torch.int64)
    rows = []
    half = {"gather": torch.bfloat16, "precision": ps.Precision(torch.bfloat16)}
    for sizes in ({"shards": 64}, {"replicas": 8, "shards": 8}, {"shards": 16, "tensor": 4}):
        started = time.perf_counter()
        found = ps.parallel.estimate(
            model, lambda m, x: m(input_ids=x, labels=x), optimizer(), tokens, **sizes, **half
        )
        amounts = (
            f"{x / 2**30:.1f}" for x in (found.state, found.working, found.memory, found.sent)
        )
        mesh = ", ".join(f"{name}={size}" for name, size in sizes.items())
        rows.append([f"`{mesh}`", *amounts, f"{time.perf_counter() - started:.0f}"])
    timing.table(["Llama 7B", "State, GiB", "Working", "Memory", "Sent", "Seconds"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # nothing writes to the logits
    ps.parallel.mesh(timeout=1800)
    globals()[sys.argv[1]](*sys.argv[2:])
