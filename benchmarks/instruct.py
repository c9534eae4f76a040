"""The `instruct` example on batches of real lengths: its graphs, its compiling and its memory."""

import functools
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

import purestep as ps
from benchmarks import processes, timing
from purestep._jit.jit import Jitted
from purestep.examples import _chats, instruct
from purestep.examples._shared import pretrained

BATCHES = 200
BATCHES_ON_A_GPU = 600
EXAMPLE = "The example"
BY_HAND = "Fused AdamW, `torch.compile(model, dynamic=True)`"


class _Clock:
    """Times calls. One that compiles counts as compiling from its start to its end."""

    def __init__(self) -> None:
        self.compiling = 0.0
        self.graphs = {"train": 0, "validate": 0}
        self.steps: list[float] = []

    def timed(self, kind: str, count_graphs: Callable[[], int], call: Callable[[], Any]) -> Any:
        before = count_graphs()
        started = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - started
        new_graphs = count_graphs() - before
        self.graphs[kind] += new_graphs
        if new_graphs:
            self.compiling += seconds
        elif kind == "train":
            self.steps.append(seconds)
        return result

    def row(self, before: float, after: float) -> list[str]:
        times = f"{self.compiling:.0f}", f"{statistics.mean(self.steps):.2f}"
        return [*map(str, self.graphs.values()), *times, f"{before:.3f}", f"{after:.3f}"]


def _example(folder: str) -> list[str]:
    """Runs it as a user would, and saves its batches for the peer."""
    clock = _Clock()
    call = Jitted.__call__
    batches: list[Any] = []

    def timed_call(self: Jitted, state: ps.TrainState, *batch: Any, **options: Any) -> Any:
        kind = "train" if self.donates else "validate"
        batches.extend(batch if self.donates else ())
        work = functools.partial(call, self, state, *batch, **options)
        return clock.timed(kind, lambda: self.compilations, work)

    with (
        mock.patch.object(Jitted, "__call__", timed_call),
        mock.patch.object(instruct, "held_out_loss", _noting(instruct.held_out_loss)) as losses,
    ):
        instruct.main([f"--steps={BATCHES}", f"--run-dir={folder}/run", "--device=cpu"])
    torch.save(batches, Path(folder, "batches.pt"))
    return clock.row(*losses.results)


def _noting(function: Callable[..., float]) -> Any:
    def noted(*arguments: Any) -> float:
        noted.results.append(function(*arguments))
        return noted.results[-1]

    noted.results = []
    return noted


def _by_hand(folder: str) -> list[str]:
    args = instruct.parsed([])
    clock = _Clock()
    model, tokenizer = pretrained(args.model)
    _, held_out = instruct.loaders(args, _chats.docstring_chats(), tokenizer)
    compiled = torch.compile(model.float(), dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t / instruct.WARMUP, 1))

    def count_graphs() -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def labels_in(batch: Any) -> int:
        return int((batch["labels"][:, 1:] != _chats.IGNORED).sum())

    def total_loss(batch: Any) -> torch.Tensor:
        return instruct.loss_fn(compiled, batch).loss * labels_in(batch)

    def validate() -> float:
        model.eval()
        with torch.no_grad():
            calls = (functools.partial(total_loss, batch) for batch in held_out)
            totals = [clock.timed("validate", count_graphs, call) for call in calls]
        model.train()
        return float(sum(totals)) / sum(map(labels_in, held_out))

    def train(batch: Any, labels: int, updates: bool) -> None:
        (total_loss(batch) / labels).backward()
        if updates:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    before = validate()
    batches = torch.load(Path(folder, "batches.pt"))
    for at in range(0, len(batches), args.accumulate):
        window = batches[at : at + args.accumulate]
        labels = sum(map(labels_in, window))
        for batch in window:
            call = functools.partial(train, batch, labels, batch is window[-1])
            clock.timed("train", count_graphs, call)
    return clock.row(before, validate())


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for label, run in ((EXAMPLE, _example), (BY_HAND, _by_hand)):
            with tempfile.TemporaryDirectory() as cache:
                row = processes.in_new_process(run, folder, **processes.caches_in(cache))
            rows.append([label, *row])
    graphs = "Graphs to train", "To validate"
    times = "Seconds compiling", "Seconds a batch"
    timing.table([f"{BATCHES} batches", *graphs, *times, "Held-out loss before", "After"], rows)
    timing.require_same({row[0]: [float(row[-1])] for row in rows}, tolerance=0.01)


def _memory_on_a_gpu(cuda_graphs: bool) -> list[float]:
    """Of a Llama with 4 layers of SmolLM2's width."""
    args = instruct.parsed([])
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    config = transformers.AutoConfig.from_pretrained(args.model, num_hidden_layers=4)
    model = transformers.LlamaForCausalLM(config).cuda()
    loader, _ = instruct.loaders(args, _chats.docstring_chats(), tokenizer)
    torch.manual_seed(0)
    batches = list(itertools.islice(itertools.chain(loader, loader), BATCHES_ON_A_GPU))
    init, step = instruct.build(model, args.lr, args.accumulate)
    fast = ps.jit(step, donate=True, dynamic=True, strict=True, cuda_graphs=cuda_graphs)
    state = init()
    replays = mock.Mock(wraps=torch.cuda.CUDAGraph.replay)
    gc.collect()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays(graph)):
        for batch in batches:
            state, _ = fast(state, {name: x.cuda() for name, x in batch.items()})
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return [fast.compilations, replays.call_count, *(round(peak / 2**20) for peak in peaks)]


def memory_on_a_gpu() -> None:
    header = f"{BATCHES_ON_A_GPU} batches", "Graphs", "Replays", "MiB allocated", "MiB reserved"
    rows = [
        [f"`cuda_graphs={choice}`", *map(str, processes.in_new_process(_memory_on_a_gpu, choice))]
        for choice in (False, True)
    ]
    timing.table(header, rows)
