"""A whole step with Muon and with SOAP on the small GPT, beside hand-written loops."""

import copy
from collections.abc import Callable
from typing import Any

import pytorch_optimizer
import torch
from torch import Tensor, nn

import purestep as ps
from benchmarks import models, timing
from benchmarks.contenders import JITTED, LR, MAX_NORM
from benchmarks.workloads import CPU
from purestep import optim

STEPS, ROUNDS = 10, 15  # a round has one of SOAP's refreshes
Peers = Callable[[nn.Module], list[torch.optim.Optimizer]]


def torch_muon(model: nn.Module) -> list[torch.optim.Optimizer]:
    hidden = optim.hidden_matrices(model)
    named = list(model.named_parameters())
    return [
        torch.optim.Muon([param for name, param in named if hidden(name, param)], LR),
        torch.optim.AdamW([p for name, p in named if not hidden(name, p)], LR, fused=True),
    ]


def our_muon(model: nn.Module) -> optim.Transform:
    return optim.partition({optim.hidden_matrices(model): optim.muon(LR), "*": optim.adamw(LR)})


# name: (the peer's name, the peer, ours). Both sides have their defaults, which are the same.
METHODS: dict[str, tuple[str, Peers, Callable[[nn.Module], optim.Transform]]] = {
    "Muon": ("torch.optim.Muon", torch_muon, our_muon),
    "SOAP": (
        "pytorch_optimizer.SOAP",
        lambda model: [pytorch_optimizer.SOAP(model.parameters(), LR)],
        lambda model: optim.soap(LR),
    ),
}


def hand_written(model: nn.Module, peers: Peers, compiled: bool) -> timing.Contender:
    model = copy.deepcopy(model)
    forward = torch.compile(model) if compiled else model
    optimizers = peers(model)

    def train(batch: Any) -> Tensor:
        model.zero_grad()
        loss = models.cross_entropy(forward, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return timing.in_turn(train)


def main() -> None:
    model, batches = CPU["gpt"].build()
    for title, (peer, peers, ours) in METHODS.items():
        contenders = {
            peer: hand_written(model, peers, compiled=False),
            f"{peer}, compiled model": hand_written(model, peers, compiled=True),
        }
        names = list(contenders)
        optimizer = optim.chain(optim.clip_by_global_norm(MAX_NORM), ours(model))
        init, step = ps.make_step(model, models.cross_entropy, optimizer)
        contenders[JITTED] = timing.carrying(ps.jit(step, donate=True, strict=True), init())
        # Loosely, as SOAP's first bases are arbitrary where a gradient has no extent.
        timing.check_losses(contenders, timing.learnable(batches), tolerance=1e-2)
        timing.interleaved(contenders, batches, STEPS, rounds=1)
        timing.report(title, timing.interleaved(contenders, batches, STEPS, ROUNDS), names)
