"""How long a checkpoint of a 1 GB state holds training up."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import purestep as ps
from purestep._checkpoint import background

LAYERS = 20
WIDTH = 2048
CHECKPOINTS = 4
FIRST_STEPS = 10.0
"""Seconds of training before the first checkpoint, in which its memory is got ready."""


def main() -> None:
    """``ps.save`` writes as ``fit`` would if it waited. The two take turns on the same disk."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    state = ps.init_state(model, ps.optim.adamw())
    size = 3 * sum(param.nbytes for param in state.params.values())
    del model
    Path("runs").mkdir(exist_ok=True)  # /tmp may be in memory
    with tempfile.TemporaryDirectory(dir="runs") as name:
        folder = Path(name)
        waited = []
        held = []
        left = [0.0]

        def step(state: ps.TrainState, batch: Any) -> tuple[ps.TrainState, dict[str, Any]]:
            """All the time between two of these is the loop's, and so the checkpoint's."""
            if int(state.step):
                held.append(time.perf_counter() - left[0])
                background.wait_for(folder)  # as the steps until the next checkpoint would
                started = time.perf_counter()
                ps.save(folder / "saved", state)
                waited.append(time.perf_counter() - started)
            else:
                time.sleep(FIRST_STEPS)
            left[0] = time.perf_counter()
            return state.replace(step=state.step + 1), {}

        options: dict[str, Any] = {"run_dir": folder / "run", "checkpoint_every": 1, "keep": 1}
        ps.fit(step, state, [torch.ones(1)] * (CHECKPOINTS + 1), loggers=[], **options)

    whole = statistics.median(waited)
    print(f"\nA checkpoint of {size / 1e9:.2f} GB holds training up for\n")
    print("| | Seconds | Of the wait for a write |\n|---|---|---|")
    rows = {
        "A write that is waited for": whole,
        "The first snapshot": held[0],
        "A later snapshot": statistics.median(held[1:]),
    }
    for title, seconds in rows.items():
        print(f"| {title} | {seconds:.3f} | {seconds / whole:.0%} |")
