"""Whether Muon and SOAP pay: the seconds to tuned AdamW's held-out loss, for a GPT on real text.

All get the same clipping, weight decay and shape of schedule, and the same tuning: five runs of
the full length on seed 0, each at another learning rate. On each of three other seeds, the target
is AdamW's loss after the full length. A run ends with its rate at 0, so it cannot be judged half
way. Each method, AdamW too, is therefore given the shortest schedule that reaches the target.
"""

import bisect
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import purestep as ps
from benchmarks import models, prose, timing
from purestep import optim

LAYERS = 2
WIDTH = 64
LENGTH = 64
BATCH = 32
STEPS = 400
WARMUP = 0.1
DECAY = 0.01
LENGTHS = range(STEPS // 16, STEPS + 1, STEPS // 16)
TRIALS = 5
SEEDS = (1, 2, 3)
HELD_OUT = 2**16


def adamw(moment_dtype: torch.dtype | None = None) -> optim.Transform:
    return optim.adamw(betas=(0.9, 0.95), weight_decay=DECAY, moment_dtype=moment_dtype)


def muon(model: nn.Module) -> optim.Transform:
    """Scaled like AdamW, so that both parts share the one rate that is tuned."""
    hidden = optim.muon(weight_decay=DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    return optim.partition({optim.hidden_matrices(model): hidden, "*": adamw()})


# name: (the optimizer, the rate at which its search begins)
METHODS: dict[str, tuple[Callable[[nn.Module], optim.Transform], float]] = {
    "AdamW": (lambda _: adamw(), 0.02),
    "Muon": (muon, 0.02),
    "SOAP": (lambda _: optim.soap(betas=(0.9, 0.95), weight_decay=DECAY), 0.02),
}


class Result(NamedTuple):
    steps: int
    seconds: float
    loss: float


Trainer = Callable[[float, int, int], Result]
"""(rate, seed, steps) -> the result of that run"""


def gpt(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    # With torch's own initial weights. GPT-2's smaller embeddings would handicap AdamW here.
    return models.GPT(LAYERS, WIDTH, LENGTH, prose.ALPHABET)


def batch_at(text: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    places = starts.unsqueeze(1) + torch.arange(LENGTH)
    return text[places], text[places + 1]


def rates(peak: float, steps: int) -> list[Tensor]:
    """Up in a line, and then down in a line to 0."""
    done = torch.arange(steps, dtype=torch.float64)
    shape = torch.minimum((done + 1) / (WARMUP * steps), (steps - done) / ((1 - WARMUP) * steps))
    return [peak * factor for factor in shape]


def trainer(
    method: Callable[[nn.Module], optim.Transform], train: Tensor, held_out: Tensor
) -> Trainer:
    model = gpt(0)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), method(model))
    init, step = ps.make_step(model, models.cross_entropy, optimizer)
    starts = torch.arange(0, len(held_out) - LENGTH, LENGTH)
    exam = [batch_at(held_out, some) for some in starts.split(4 * BATCH)]

    def step_at(state: ps.TrainState, batch: Any, lr: Tensor) -> Any:
        return step(optim.with_hyperparams(state, lr=lr), batch)

    fast = ps.jit(step_at, donate=True, strict=True)  # one for all rates and lengths

    @functools.cache
    def run(lr: float, seed: int, steps: int) -> Result:
        model.load_state_dict(gpt(seed).state_dict())
        draws = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(train) - LENGTH, (steps, BATCH), generator=draws)
        work = list(zip((batch_at(train, some) for some in starts), rates(lr, steps), strict=True))
        state = init(seed)
        started = time.perf_counter()
        for batch, rate in work:
            state, _ = fast(state, batch, rate)
        seconds = time.perf_counter() - started
        loss = float(ps.evaluate(step.evaluate, state, exam)["loss"])
        return Result(steps, seconds, loss if math.isfinite(loss) else math.inf)

    run(1e-3, 0, 12)  # compiles, also the step with a refresh
    return run


def tuned(name: str, run: Trainer) -> float:
    """The best of a grid of doublings, which grows from its first rate towards the best so far."""
    losses: dict[float, float] = {}
    lr = best = METHODS[name][1]
    for _ in range(TRIALS):
        losses[lr] = run(lr, 0, STEPS).loss
        print(f"{name}, lr {lr:g}: {losses[lr]:.4f}", flush=True)
        best = min(losses, key=losses.__getitem__)
        low = min(losses)
        high = max(losses)
        lr = low / 2 if best / low <= high / best else high * 2
    place = "inside" if low < best < high else "AT THE EDGE OF"
    print(f"{name}: the best rate, {best:g}, is {place} its grid of {low:g} to {high:g}.")
    return best


def shortest(run: Callable[[int], Result], target: float) -> Result | None:
    """The run of the least length that reaches a loss, by bisection."""
    at = bisect.bisect_left(LENGTHS, True, key=lambda steps: run(steps).loss <= target)
    return run(LENGTHS[at]) if at < len(LENGTHS) else None


def row(results: list[Result | None], baseline: list[Result | None]) -> list[str]:
    pairs = [(own, base) for own, base in zip(results, baseline, strict=True) if own and base]
    if len(pairs) < len(results):
        return [f"reached on {len(pairs)} of {len(results)} seeds", "", ""]
    columns = zip(*((a.steps, a.seconds, a.seconds / b.seconds) for a, b in pairs), strict=True)
    return [timing.spread(column) for column in columns]


def main() -> None:
    train, held_out = prose.texts(HELD_OUT)
    print(f"\n{len(train):,} characters to train on, and {len(held_out):,} held out.")
    print(f"A full run is {STEPS} steps of {BATCH}×{LENGTH} characters.", flush=True)
    targets: dict[int, float] = {}
    results: dict[str, list[Result | None]] = {}
    rows = []
    for name in METHODS:
        run = trainer(METHODS[name][0], train, held_out)
        lr = tuned(name, run)
        results[name] = []
        for seed in SEEDS:
            if name == "AdamW":
                targets[seed] = run(lr, seed, STEPS).loss
            results[name].append(shortest(functools.partial(run, lr, seed), targets[seed]))
            print(f"{name}, seed {seed}, to {targets[seed]:.4f}: {results[name][-1]}", flush=True)
        full = f"{run(lr, 0, STEPS).loss:.3f}"
        rows.append([name, f"{lr:g}", full, *row(results[name], results["AdamW"])])
    header = ["Method", "lr", f"Loss after {STEPS} steps", "Steps to AdamW's loss", "Seconds"]
    timing.table([*header, "Share of AdamW's seconds"], rows)
