"""What only a new process shows: the time to the first step, and the peak memory."""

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
WITHOUT_MODULE = f'{JITTED}, after `model.to("meta")`'


def in_new_process(function: Any, *arguments: Any, **environment: str) -> Any:
    call = json.dumps([function.__name__, *arguments])
    command = [sys.executable, "-m", "benchmarks.processes", call]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def _first_step(label: str, name: str) -> tuple[float, float]:
    workload = workloads.AVAILABLE[name]
    model, batches = workload.build()
    started = time.perf_counter()
    loss = float(steps.contender(label, workload, model, batches[:1])(batches[:1])[0])
    return time.perf_counter() - started, loss


def first_steps(name: str) -> None:
    workload = workloads.AVAILABLE[name]
    labels = [COMPILED_MODEL, COMPILED_BOTH, *[JAX] * (workload.device == "cpu"), JITTED]
    seconds: dict[str, list[list[float]]] = {label: [[], []] for label in labels}
    losses = {}
    for label in labels * REPEATS:
        with tempfile.TemporaryDirectory() as folder:
            caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
            empty = dict.fromkeys(caches, folder)
            for column in seconds[label]:  # cold, then warm
                taken, loss = in_new_process(_first_step, label, name, **empty)
                column.append(taken)
                losses[label] = [loss]
    timing.require_same(losses, workload.tolerance)
    timing.table(
        [f"{workload.title}: to the first step", "Seconds, cold", "Seconds, warm"],
        ([label, *map(timing.spread, columns)] for label, columns in seconds.items()),
    )


def _peak_mebibytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    # Not getrusage, which starts from the peak of the process that started this one.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _training_memory(label: str) -> tuple[float, list[float]]:
    workload = workloads.LARGE_GPT
    model, batches = workload.build()
    if label in contenders.HAND_WRITTEN:  # on the model itself, and not on a copy
        train = timing.in_turn(contenders.hand_step(model, **contenders.HAND_WRITTEN[label]))
    else:
        train = steps.contender(EAGER if label == EAGER else JITTED, workload, model, batches)
    if label == WITHOUT_MODULE:
        model.to("meta")
    losses = [float(loss) for loss in train(batches[:1] * workload.steps)]
    return _peak_mebibytes(workload.device), losses


def memory() -> None:
    labels = [FUSED, EAGER, JITTED, WITHOUT_MODULE]
    in_new_process(_training_memory, JITTED)  # fills the cache
    runs = [{x: in_new_process(_training_memory, x) for x in labels} for _ in range(REPEATS)]
    timing.require_same({label: losses for label, (_, losses) in runs[0].items()})
    peaks = {label: sorted(run[label][0] for run in runs) for label in labels}
    median = REPEATS // 2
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
    fast, loggers = contenders.jitted(step), [ps.loggers.TensorBoard()]
    fast(init(), batches[0])
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        ps.fit(fast, init(), batches, steps=count, run_dir=folder, loggers=loggers)
        return (time.perf_counter() - started) / count * 1000, _peak_mebibytes("cpu")


def long_runs() -> None:
    counts = (5_000, 50_000)
    in_new_process(_long_run, 1)  # fills the cache
    runs = [{count: in_new_process(_long_run, count) for count in counts} for _ in range(REPEATS)]
    timing.table(
        ["Steps of the small MLP through `ps.fit`", "ms a step", "Peak MiB"],
        (
            [f"{count:,}", *map(timing.spread, zip(*(run[count] for run in runs), strict=True))]
            for count in counts
        ),
    )


if __name__ == "__main__":
    function_name, *given = json.loads(sys.argv[1])
    print(json.dumps(globals()[function_name](*given)))
