"""`check_parity`: a model through purestep, against the loop that everyone writes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import optim
from purestep._jit.jit import jit
from purestep._module.export import to_module
from purestep._module.generators import SeededBetweenSteps, randomness
from purestep._step.loss import LossFn, takes_context
from purestep._step.step import make_step
from purestep._tracing.context import TraceError, Tracer, tracing
from purestep._tracing.keyed_random import KeyedRandom, Replay
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.meters import Mean
from purestep._values.state import TrainState
from purestep._values.tree import Tree
from purestep.testing._laws import law

# Plain SGD shows a gradient that is off by a factor, where Adam would hide it.
_RATE = 0.02
_MOMENTUM = 0.5
_MOST_NORM = 1.0


class _Trained(NamedTuple):
    model: nn.Module
    losses: list[float]


class _Keyed(Replay):
    """It notes whether a step draws any numbers that only a graph's own run can give."""

    def __init__(self) -> None:
        super().__init__(keyed=True)
        self.modes: list[KeyedRandom] = []

    def randomness(self, *arguments: Any) -> Any:
        self.modes.append(super().randomness(*arguments))
        return self.modes[-1]


def check_parity(
    build_model: Callable[[], nn.Module],
    loss_fn: LossFn,
    batches: Iterable[Tree],
    *,
    backend: str | None = "inductor",
    rtol: float = 1e-3,
) -> list[str]:
    """Train with a plain ``torch.optim`` loop, with the step, and with the compiled step.

    Raises `LawViolation`, an AssertionError, with the first tensor that differs. All three use
    clipped SGD with momentum, and get the same random numbers.

    Args:
        build_model: Makes a new model. The global generators are seeded alike for each call.
        loss_fn: As for `make_step`.
        batches: A few batches, on the model's device.
        backend: For `jit`. None leaves the compiled step out.
        rtol: The difference to allow, as a share of how far training has moved a tensor.

    Returns:
        Why some batches had to run uncompiled. It is empty if none had.

    >>> batches = [torch.randn(4, 2) for _ in range(3)]
    >>> loss_fn = lambda model, x: model(x).square().mean()
    >>> ps.testing.check_parity(lambda: nn.Linear(2, 1), loss_fn, batches, backend="eager")
    []
    """
    if isinstance(build_model, nn.Module) or not callable(build_model):
        raise TypeError("build_model must make a new model on each call. Pass lambda: Model(...).")
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | Mapping | tuple):
        raise TypeError("batches must be a list of batches. For one, pass [batch].")
    batches = list(batches)
    if not batches:
        raise ValueError("batches is empty, so nothing would be checked.")

    def built() -> nn.Module:
        with SeededBetweenSteps(0, torch.device("cpu")):
            return build_model()

    first = built()
    if first is built():
        raise ValueError("build_model gave the same model twice. It must make a new one each time.")
    reasons: dict[str, None] = {}
    backends: dict[str, str | None] = {"step": None}
    if backend:
        backends["compiled step"] = backend
    for title, chosen in backends.items():
        ours, keyed = _with_steps(built(), loss_fn, batches, chosen, reasons)
        theirs = _by_hand(built(), loss_fn, batches, keyed)
        with law("parity", f"the {title} must train as a hand-written loop does"):
            _compare(first, ours, theirs, rtol)
    return list(reasons)


def _with_steps(
    model: nn.Module,
    loss_fn: LossFn,
    batches: list[Tree],
    backend: str | None,
    reasons: dict[str, None],
) -> tuple[_Trained, list[bool]]:
    """It also says which batches ran compiled, as those draw other random numbers."""
    optimizer = optim.chain(optim.clip_by_global_norm(_MOST_NORM), optim.sgd(_RATE, _MOMENTUM))
    init, step = make_step(model.train(), loss_fn, optimizer)
    fast = None if backend is None else jit(step, backend=backend, strict=True)
    state = init()
    losses = []
    keyed = []
    for batch in batches:
        result = None
        try:
            if fast is not None:
                result = fast(state, batch)
                _require_known_draws(step, state, batch)
        except TraceError as error:
            result = None
            reasons[str(error)] = None
        keyed.append(result is not None)
        state, metrics = result or step(state, batch)
        losses.append(float(metrics["loss"]))
    return _Trained(to_module(model, state), losses), keyed


def _require_known_draws(step: Callable[..., Any], state: TrainState, batch: Tree) -> None:
    replay = _Keyed()
    with tracing(replay):
        step(state, batch)
    if any(mode.needs_generator for mode in replay.modes):
        raise TraceError(
            "It compiles, but a plain loop cannot repeat its random numbers, so that is unchecked."
        )


def _by_hand(model: nn.Module, loss_fn: LossFn, batches: list[Tree], keyed: list[bool]) -> _Trained:
    params = [param for param in model.train().parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(params, _RATE, _MOMENTUM)
    losses = []
    clock = TrainState({"any": params[0].detach()})
    for number, batch in enumerate(batches):
        now = clock.replace(step=number)
        if takes_context(loss_fn, 2):
            context = [Context(now.step, now.epoch)]
        else:
            context = []
        optimizer.zero_grad()
        tracer = Replay(keyed=True) if keyed[number] else Tracer()
        with tracing(tracer), randomness(now, "train/"):
            loss = _scalar(loss_fn(model, copy.deepcopy(batch), *context))
            if loss.requires_grad:
                loss.backward()
        nn.utils.clip_grad_norm_(params, _MOST_NORM)
        optimizer.step()
        losses.append(float(loss.detach()))
    return _Trained(model, losses)


def _scalar(result: Any) -> Tensor:
    loss: Any = result[0] if type(result) is tuple else result
    loss = getattr(loss, "loss", loss)
    if not isinstance(loss, Mean):
        return loss
    return loss.total / loss.weight


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return {name: tensor.detach() for name, tensor in named.items()}


def _compare(first: nn.Module, ours: _Trained, theirs: _Trained, rtol: float) -> None:
    if not all(abs(loss) < torch.inf for loss in theirs.losses):
        raise ValueError(f"The hand-written loop's losses are {theirs.losses}. Make them finite.")
    start, found, wanted = map(_tensors, (first, ours.model, theirs.model))
    moves = {n: _largest(x, start[n]) for n, x in wanted.items() if _is_like(x, start.get(n))}
    # A gradient that should be zero is rounding error, which only the others give a scale to.
    floor = 0.01 * max((moves[name] for name, _ in first.named_parameters()), default=0.0)
    for name, tensor in wanted.items():
        if not _is_like(tensor, found.get(name)):
            described = tree.describe(found.get(name))
            raise AssertionError(f"{name} is {described}, and by hand {tree.describe(tensor)}.")
        gap = _largest(found[name], tensor)
        move = moves.get(name, 0.0)
        allowed = 0.0
        if tensor.is_floating_point() or tensor.is_complex():
            rounding = 8 * torch.finfo(tensor.dtype).eps * _largest(tensor, 0)
            allowed = rtol * (move + floor) + rounding
        if not gap <= allowed:
            raise AssertionError(
                f"{name} is {gap:.3g} from the loop's, where training has moved it by {move:.3g}."
            )
    for number, (one, other) in enumerate(zip(ours.losses, theirs.losses, strict=True)):
        if not abs(one - other) <= rtol * abs(other) + 1e-6:
            raise AssertionError(
                f"The loss of batch {number} is {one:.6g}, and by hand {other:.6g}."
            )


def _is_like(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and (one.shape, one.dtype) == (other.shape, other.dtype)


def _largest(one: Tensor, other: Tensor | int) -> float:
    """The largest difference. A mask's infinities equal each other, and have no size."""
    wide = one.to_dense().to(torch.promote_types(one.dtype, torch.float32))
    if isinstance(other, int):
        gaps = wide.abs().nan_to_num(0, 0)
    else:
        other = other.to_dense().to(wide.dtype)
        gaps = torch.where(wide == other, 0, (wide - other).abs())
    return float(gaps.max()) if gaps.numel() else 0.0
