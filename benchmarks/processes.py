"""What only a new process shows: the time to the first step, and the peak memory."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

import purestep as ps
from benchmarks import contenders, steps, timing, workloads
from benchmarks.contenders import COMPILED_BOTH, COMPILED_MODEL, EAGER, FUSED, JAX, JITTED

REPEATS = 3
ONE_COPY = f"{JITTED}, with `init(donate=True)`"


def in_new_process(function: Any, *arguments: Any, **environment: str) -> Any:
    call = json.dumps([function.__module__, function.__name__, *arguments])
    command = [sys.executable, "-m", "benchmarks.processes", call]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def caches_in(folder: str) -> dict[str, str]:
    """The environment of a process that keeps all that it compiles in one folder."""
    caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
    return dict.fromkeys(caches, folder)


def _first_step(label: str, name: str) -> tuple[float, float]:
    workload = workloads.CPU[name]
    model, batches = workload.build()
    started = time.perf_counter()
    loss = float(steps.contender(label, workload, model, batches[:1])(batches[:1])[0])
    return time.perf_counter() - started, loss


def first_steps(name: str, repeats: int = REPEATS) -> None:
    workload = workloads.CPU[name]
    labels = [COMPILED_MODEL, COMPILED_BOTH, JAX, JITTED]
    seconds: dict[str, list[list[float]]] = {label: [[], []] for label in labels}
    losses = {}
    for label in labels * repeats:
        with tempfile.TemporaryDirectory() as folder:
            for column in seconds[label]:  # cold, then warm
                taken, loss = in_new_process(_first_step, label, name, **caches_in(folder))
                column.append(taken)
                losses[label] = [loss]
    timing.require_same(losses, workload.tolerance)
    timing.table(
        [f"{workload.title}: to the first step", "Seconds, cold", "Seconds, warm"],
        ([label, *map(timing.spread, columns)] for label, columns in seconds.items()),
    )


def peak_mebibytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    # Not getrusage, which starts from the peak of the process that started this one.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _training_memory(label: str) -> tuple[float, list[float]]:
    workload = workloads.LARGE_GPT
    model, batches = workload.build()
    if label == ONE_COPY:
        init, step = contenders.pure(model)
        train = timing.carrying(contenders.jitted(step), init(donate=True))
    else:
        train = steps.contender(label, workload, model, batches, in_place=True)
    losses = [float(loss) for loss in train(batches[:1] * workload.steps)]
    return peak_mebibytes(workload.device), losses


def memory(repeats: int = REPEATS) -> None:
    labels = [FUSED, EAGER, JITTED, ONE_COPY]
    in_new_process(_training_memory, JITTED)  # fills the cache
    runs = [{x: in_new_process(_training_memory, x) for x in labels} for _ in range(repeats)]
    timing.require_same({label: losses for label, (_, losses) in runs[0].items()})
    peaks = {label: sorted(run[label][0] for run in runs) for label in labels}
    median = repeats // 2
    timing.table(
        [workloads.LARGE_GPT.title, "Peak MiB", "Ratio"],
        (
            [label, timing.spread(own), f"{own[median] / peaks[FUSED][median]:.2f}"]
            for label, own in peaks.items()
        ),
    )


def _long_run(count: int) -> tuple[float, float]:
    model, batches = workloads.CPU["mlp"].build()
    init, step = contenders.pure(model)
    fast = contenders.jitted(step)
    loggers = [ps.loggers.TensorBoard()]
    fast(init(), batches[0])
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        ps.fit(fast, init(), batches, steps=count, run_dir=folder, loggers=loggers)
        return (time.perf_counter() - started) / count * 1000, peak_mebibytes("cpu")


def long_runs(repeats: int = REPEATS) -> None:
    counts = (5_000, 50_000)
    in_new_process(_long_run, 1)  # fills the cache
    runs = [{count: in_new_process(_long_run, count) for count in counts} for _ in range(repeats)]
    timing.table(
        ["Steps of the small MLP through `ps.fit`", "ms a step", "Peak MiB"],
        (
            [f"{count:,}", *map(timing.spread, zip(*(run[count] for run in runs), strict=True))]
            for count in counts
        ),
    )


if __name__ == "__main__":
    module, function_name, *given = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), function_name)(*given)))
