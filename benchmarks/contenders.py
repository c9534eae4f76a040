"""One piece of work in each style: cross-entropy, clipping to a norm of 1, and AdamW."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import purestep as ps
from benchmarks import models, timing
from benchmarks.timing import Contender
from purestep import optim

LR = 1e-3
WEIGHT_DECAY = 1e-2
MAX_NORM = 1.0
FUSED = "Fused AdamW"
COMPILED_MODEL = "Fused AdamW, compiled model"
COMPILED_BOTH = "Compiled model and optimizer"
DEFAULT = "Default AdamW"
COMPILED_LOSS = "Fused AdamW, compiled model and loss"
CUDA_GRAPH = "Fused AdamW, compiled model and loss, one CUDA graph"
ACCELERATE = "Accelerate"
TORCHOPT = "torchopt"
JAX = "JAX and optax"
EAGER = "`step`"
JITTED = "`ps.jit(step, donate=True)`"


def loss_in(
    dtype: torch.dtype,
    model: Any,
    batch: tuple[Tensor, Tensor],
    loss_fn: Callable[..., Tensor] = models.cross_entropy,
) -> Tensor:
    if dtype is torch.float32:
        return loss_fn(model, batch)
    with torch.autocast(batch[0].device.type, dtype, cache_enabled=False):
        return loss_fn(model, batch)


def hand_step(
    model: nn.Module,
    dtype: torch.dtype = torch.float32,
    *,
    wrap_model: Callable[[Any], Any] = lambda model: model,
    wrap_loss: Callable[[Any], Any] = lambda loss_fn: loss_fn,
    wrap_update: Callable[[Any], Any] = lambda update: update,
    **adamw: Any,
) -> Callable[[Any], Tensor]:
    """The step that everyone writes. It trains ``model`` itself."""
    params = [param for param in model.parameters() if param.requires_grad]
    forward = wrap_model(model)
    loss_fn = wrap_loss(models.cross_entropy)
    optimizer = torch.optim.AdamW(params, LR, weight_decay=WEIGHT_DECAY, **adamw)

    @wrap_update
    def update() -> None:
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()

    def train(batch: Any) -> Tensor:
        optimizer.zero_grad()
        loss = loss_in(dtype, forward, batch, loss_fn)
        loss.backward()
        update()
        return loss.detach()

    return train


HAND_WRITTEN: dict[str, dict[str, Any]] = {
    FUSED: {"fused": True},
    COMPILED_MODEL: {"fused": True, "wrap_model": torch.compile},
    COMPILED_BOTH: {"wrap_model": torch.compile, "wrap_update": torch.compile},
    DEFAULT: {},
}
# Over a large vocabulary, a loss that is left uncompiled would slow the peer down.
WITH_COMPILED_LOSS: dict[str, Any] = {"fused": True, "wrap_loss": torch.compile}


def hand_written(model: nn.Module, dtype: torch.dtype = torch.float32, **options: Any) -> Contender:
    return timing.in_turn(hand_step(copy.deepcopy(model), dtype, **options))


def cuda_graphed(model: nn.Module, dtype: torch.dtype) -> Contender:
    """The whole step on ``model`` itself as one CUDA graph. The first run plainly, to warm up."""
    step = hand_step(model, dtype, capturable=True, **WITH_COMPILED_LOSS)
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    calls = 0
    inputs = []
    loss = torch.zeros(())

    def train(batch: Sequence[Tensor]) -> Tensor:
        nonlocal calls, inputs, loss
        calls += 1
        if calls <= 3:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                early = step(batch)
            torch.cuda.current_stream().wait_stream(side)
            return early
        if calls == 4:
            inputs = [part.clone() for part in batch]
            with torch.cuda.graph(graph, stream=side):
                loss = step(inputs)
        for fixed, part in zip(inputs, batch, strict=True):
            fixed.copy_(part)
        graph.replay()
        return loss.clone()

    return timing.in_turn(train)


def with_accelerate(model: nn.Module, dtype: torch.dtype) -> Contender:
    import accelerate

    model = copy.deepcopy(model)
    accelerator = accelerate.Accelerator(device_placement=False)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)

    def train(batch: Any) -> Tensor:
        optimizer.zero_grad()
        loss = loss_in(dtype, model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        return loss.detach()

    return timing.in_turn(train)


def with_torchopt(model: nn.Module, dtype: torch.dtype) -> Contender:
    import torchopt

    model = copy.deepcopy(model)
    params = tuple(model.parameters())
    optimizer = torchopt.chain(
        torchopt.clip_grad_norm(MAX_NORM), torchopt.adamw(LR, weight_decay=WEIGHT_DECAY)
    )
    state = optimizer.init(params)

    def train(batch: Any) -> Tensor:
        nonlocal state
        loss = loss_in(dtype, model, batch)
        grads = torch.autograd.grad(loss, params)
        with torch.no_grad():
            updates, state = optimizer.update(grads, state, params=params)
            torchopt.apply_updates(params, updates)
        return loss.detach()

    return timing.in_turn(train)


OTHERS = {ACCELERATE: with_accelerate, TORCHOPT: with_torchopt}


def pure(
    model: nn.Module, dtype: torch.dtype = torch.float32, **options: Any
) -> tuple[Callable[..., ps.TrainState], Any]:
    optimizer = optim.chain(
        optim.clip_by_global_norm(MAX_NORM), optim.adamw(LR, weight_decay=WEIGHT_DECAY)
    )
    precision = ps.Precision(dtype)
    return ps.make_step(model, models.cross_entropy, optimizer, precision=precision, **options)


def jitted(step: Callable[..., Any]) -> Callable[..., Any]:
    return ps.jit(step, donate=True, strict=True)


def scanning(step: Callable[..., Any], state: ps.TrainState, length: int) -> Contender:
    """Stacking the batches counts as part of the work."""
    fast = jitted(ps.scan(step))

    def train(batches: Sequence[Any]) -> Any:
        nonlocal state
        losses = []
        for at in range(0, len(batches), length):
            stacked = tuple(map(torch.stack, zip(*batches[at : at + length], strict=True)))
            state, metrics = fast(state, stacked)
            losses.append(metrics["loss"])
        return torch.cat([loss.compute() for loss in losses])

    return train
