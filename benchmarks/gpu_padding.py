"""LoRA on a Llama of 1.2B, on the `instruct` example's chats, padded to multiples of 64."""

import itertools
import statistics
import time
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import purestep as ps
from benchmarks import padding, processes, real_models, timing
from benchmarks.padding import COMPILED, DYNAMIC, GRAPHED, IGNORED, Batch
from purestep.examples import _chats, instruct

PEERS = [COMPILED, GRAPHED]
LAYERS = 16
# Chats in a batch, and batches before the timing. The first is bound by launches, the second not.
SIZES = {4: 500, 32: 60}
TIMED = 16
ROUNDS = 7


def _batches(size: int, count: int) -> list[Batch]:
    args = instruct.parsed([f"--batch-size={size}", "--val-batches=1"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    loader, _ = instruct.loaders(args, _chats.docstring_chats(), tokenizer)
    torch.manual_seed(0)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return [_padded_further(batch) for batch in itertools.islice(epochs, count)]


def _padded_further(batch: Batch) -> Batch:
    more = 0, -batch["labels"].shape[1] % 64
    return {name: F.pad(x, more, value=IGNORED * (name == "labels")) for name, x in batch.items()}


def _run(label: str, size: int) -> dict[str, Any]:
    batches = _batches(size, SIZES[size])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = real_models.llama_with_lora(LAYERS).model
    train = timing.in_turn(padding.contender(label, model, torch.bfloat16))
    replays = mock.Mock(wraps=torch.cuda.CUDAGraph.replay)
    started = time.perf_counter()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays(graph)):
        losses = [float(loss) for loss in train(ps.data.prefetch(batches, "cuda"))]
    seconds = time.perf_counter() - started
    times = timing.interleaved({label: train}, ps.data.prefetch(batches, "cuda"), TIMED, ROUNDS)
    masks = torch.cat([batch["attention_mask"].flatten() for batch in batches])
    return {
        "losses": losses[:20],
        "seconds": seconds,
        "replays": replays.call_count,
        "times": times[label],
        "peak": torch.cuda.max_memory_reserved() / 2**20,
        "real": float(masks.float().mean()),
    }


def _report(size: int, runs: dict[str, dict[str, Any]]) -> None:
    timing.require_same({label: run["losses"] for label, run in runs.items()}, 2e-2)
    count = SIZES[size]
    columns = {
        "Mean ms": {x: f"{statistics.mean(run['times']):.1f}" for x, run in runs.items()},
        f"Seconds, first {count}": {x: f"{run['seconds']:.0f}" for x, run in runs.items()},
        "Replays in those": {x: str(run["replays"]) for x, run in runs.items()},
        "Peak MiB reserved": {x: f"{run['peak']:.0f}" for x, run in runs.items()},
    }
    title = f"{size} chats, {runs[DYNAMIC]['real']:.0%} real"
    timing.report(title, {label: run["times"] for label, run in runs.items()}, PEERS, **columns)


def main() -> None:
    for size in SIZES:
        _report(size, {x: processes.in_new_process(_run, x, size) for x in (*PEERS, DYNAMIC)})
