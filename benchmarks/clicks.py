"""The click model's step, against a hand-written loop with SparseAdam and Adam."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from benchmarks import timing
from purestep import optim
from purestep.examples.clicks import ClickModel


def loss_fn(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(batch[0], batch[1]), batch[2])


def hand_written(model: Any) -> timing.Contender:
    model = copy.deepcopy(model)
    sparse = torch.optim.SparseAdam(model.tables.parameters())
    dense = torch.optim.Adam(model.head.parameters(), fused=True)

    def train(batch: tuple[Tensor, ...]) -> Tensor:
        model.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        sparse.step()
        dense.step()
        return loss.detach()

    return timing.in_turn(train)


def compiled(model: nn.Module) -> timing.Contender:
    optimizer = optim.partition({"tables.*": optim.sparse_adam(), "*": optim.adam()})
    init, step = ps.make_step(model, loss_fn, optimizer)
    return timing.carrying(ps.jit(step, donate=True, strict=True), init())


def main() -> None:
    torch.manual_seed(0)
    model = ClickModel(100_000)
    # Rows are drawn from the whole of each table, large or small.
    draws = [
        (torch.rand(512, 13), torch.randint(10**6, (512, 26)), torch.rand(512).round())
        for _ in range(300)
    ]
    batches = [
        ((counts, rows // 10, labels), (counts, rows, labels)) for counts, rows, labels in draws
    ]
    by_hand = hand_written(model)
    small = compiled(model)
    large = compiled(ClickModel(1_000_000))
    contenders = {
        "SparseAdam and fused Adam": lambda pairs: by_hand([pair[0] for pair in pairs]),
        "`ps.jit(step, donate=True)`": lambda pairs: small([pair[0] for pair in pairs]),
    }
    timing.check_losses(contenders, batches[:4] * 5, tolerance=1e-4)
    large([batches[0][1]])
    contenders["The same, with tables of 1,000,000×16"] = lambda pairs: large(
        [pair[1] for pair in pairs]
    )
    times = timing.interleaved(contenders, batches, steps=20)
    timing.report("26 tables of 100,000×16, batch 512", times, ["SparseAdam and fused Adam"])
