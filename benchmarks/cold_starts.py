"""How the time to compile grows: with a model's depth, and with the kinds of call in a real job."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from benchmarks import contenders, models, processes, timing
from benchmarks.contenders import JITTED
from purestep.examples import finetune

DEPTHS = (4, 12)
BY_HAND = "Fused AdamW, `torch.compile(model, dynamic=True)`"
ACCUMULATE = 2
LR = 5e-5
# The words in each line of each batch: two updates, and then a short batch that is flushed.
WORDS = [(9, 21, 4, 14), (30, 12, 7, 25), (5, 11, 8, 3), (44, 16, 37, 20), (13, 27, 6)]
SENTENCE = "a pure step takes a state and a batch and gives the next state with its metrics"


def _cold(
    function: Callable[..., Any], cases: Sequence[Any], repeats: int
) -> tuple[dict[Any, list[float]], dict[Any, list[float]]]:
    """Each case's seconds, in new processes with empty caches, and its loss."""
    seconds: dict[Any, list[float]] = {case: [] for case in cases}
    losses = {}
    for case in [*cases] * repeats:
        with tempfile.TemporaryDirectory() as folder:
            taken, loss = processes.in_new_process(function, case, **processes.caches_in(folder))
        seconds[case].append(taken)
        losses[case] = [loss]
    return seconds, losses


def _report(title: str, seconds: Mapping[Any, list[float]]) -> None:
    first = statistics.median(next(iter(seconds.values())))
    timing.table(
        [title, "Seconds, cold", "Ratio"],
        (
            [str(case), timing.spread(own), f"{statistics.median(own) / first:.2f}"]
            for case, own in seconds.items()
        ),
    )


def _first_step_of_gpt(layers: int) -> tuple[float, float]:
    torch.manual_seed(0)
    model = models.GPT(layers)
    (batch,) = models.texts(count=1)
    started = time.perf_counter()
    init, step = contenders.pure(model)
    loss = float(contenders.jitted(step)(init(), batch)[1]["loss"])
    return time.perf_counter() - started, loss


def depth(repeats: int = processes.REPEATS) -> None:
    seconds, _ = _cold(_first_step_of_gpt, DEPTHS, repeats)
    _report("Layers of the small GPT: to the first step of `ps.jit`", seconds)


def _tune_by_hand(model: nn.Module, batches: Sequence[Any]) -> list[float]:
    compiled = torch.compile(model, dynamic=True)
    losses = []
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    for at in range(0, len(batches), ACCUMULATE):
        window = batches[at : at + ACCUMULATE]
        tokens = sum(batch["attention_mask"][:, 1:].sum() for batch in window)
        optimizer.zero_grad()
        for batch in window:
            loss, _ = finetune.loss_fn(compiled, batch)
            (loss.total / tokens).backward()
            losses.append(float(loss.total.detach() / loss.weight))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses


def _tune_purely(model: nn.Module, batches: Sequence[Any]) -> list[float]:
    init, step = finetune.build(model, LR, ACCUMULATE)
    fast = finetune.compiled(step, strict=True)
    state = init()
    losses = []
    for batch in batches:
        state, metrics = fast(state, batch)
        losses.append(float(metrics["loss"]))
    fast.flush(state)
    return losses


def _every_kind_of_call(label: str) -> tuple[float, float]:
    torch.manual_seed(0)
    model, tokenizer = finetune.pretrained(finetune.MODEL)
    words = itertools.cycle(SENTENCE.split())
    lines = [[" ".join(itertools.islice(words, count)) for count in some] for some in WORDS]
    batches = [finetune.collate(tokenizer, 128, some) for some in lines]
    started = time.perf_counter()
    losses = {BY_HAND: _tune_by_hand, JITTED: _tune_purely}[label](model, batches)
    return time.perf_counter() - started, statistics.mean(losses)


def finetune_start(repeats: int = processes.REPEATS) -> None:
    seconds, losses = _cold(_every_kind_of_call, [BY_HAND, JITTED], repeats)
    _report("distilgpt2 with accumulation: until every kind of call has run", seconds)
    timing.require_same(losses, tolerance=0.1)  # their dropout differs
