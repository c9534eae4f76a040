"""The loss and its gradient, as a pure function of the state and a batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._math import collectives
from purestep._math.precision import LossScale, Precision, as_precision
from purestep._step import autodiff, lookups
from purestep._step.binding import Binding, scratch
from purestep._step.loss import Loss, LossFn, recorded_outputs
from purestep._step.plain_layers import layers_for
from purestep._step.probes import current_probe
from purestep._step.replicas import SharedBatchNorm
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.meters import Mean, Meter
from purestep._values.randomness import randomness
from purestep._values.rows import Gradient
from purestep._values.state import TrainState, require_state
from purestep._values.tracing import PROCESS_LOCK, Stage, begin
from purestep._values.tree import FrozenMap, Tree
from purestep.optim._scaling import times_each

T = TypeVar("T")


@tree.node
class Gradients:
    """What one forward and backward pass gives.

    Attributes:
        loss: The loss, with the weight of its batch.
        metrics: The loss function's metrics, as meters.
        grads: The gradient of the mean loss, unscaled, for each parameter that it used.
        params: The parameters after the pass. Few models change them, but ``max_norm`` does.
        buffers: The buffers after the pass.
        output: The model's output, if a hook has asked for it.
        statistics: Means over the batch that a gradient maker wants averaged with the gradient.
    """

    loss: Mean
    metrics: dict[str, Meter]
    grads: dict[str, Gradient]
    params: FrozenMap
    buffers: FrozenMap
    output: Tree = None
    statistics: Tree = None


def is_differentiated(params: Mapping[str, Tensor]) -> bool:
    """Whether the caller is differentiating through this call."""
    if _torch.under_func_transform():
        return _torch.under_func_grad()
    return torch.is_grad_enabled() and any(param.requires_grad for param in params.values())


def private_batch(batch: Tree, device: torch.device) -> Tree:
    """A copy of the batch for the loss to write to, if it likes."""
    values, structure = tree.flatten(batch)
    for position, value in enumerate(values):
        if not isinstance(value, Tensor):
            continue
        # Lengths and other integers often stay on the host on purpose.
        if (
            value.device != device
            and (value.is_floating_point() or not value.is_cpu)
            and value.ndim
        ):
            name = "/".join(filter(None, ["batch", tree.path_names(structure)[position]]))
            raise ValueError(
                f"{name} is on {value.device}, but the state is on {device}. "
                "Move the batch, as fit and evaluate do, or the state with state.to(device)."
            )
        tracked = value.requires_grad and not _torch.under_func_transform()
        values[position] = scratch(value.detach() if tracked else value)
    return structure.unflatten(values)


class Tap(Protocol):
    """Looks into one pass, to gather a gradient maker's statistics."""

    def recording(
        self, modules: Mapping[str, nn.Module]
    ) -> contextlib.AbstractContextManager[object]:
        """The context of the forward pass."""

    def statistics(
        self, loss: Tensor, weight: Tensor, params: dict[str, Tensor], scale: Tensor | None
    ) -> Tree:
        """Before the backward pass, whose graph it must retain."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Pass:
    state: TrainState
    batch: Tree
    context: Context
    scale: Tensor | None
    observe: bool
    tap: Tap | None
    keep_graph: bool


class Differentiator:
    """Differentiates a loss with respect to some of a module's parameters."""

    def __init__(
        self,
        binding: Binding,
        loss_fn: LossFn,
        precision: Precision,
        trained: Collection[str],
        sync_batch_norm: bool = False,
    ) -> None:
        self.binding, self.loss, self.precision = binding, Loss(loss_fn), precision
        self.trained = list(trained)
        self.tables = lookups.sparse_tables(binding.layout) & set(trained)
        self._sync_batch_norm, self._reentrant = sync_batch_norm, False
        if not self.trained:
            raise ValueError("The model has no parameter with requires_grad=True to train.")

    def __call__(
        self,
        state: TrainState,
        batch: Tree,
        context: Context,
        scale: Tensor | None = None,
        observe: bool = False,
        tap: Tap | None = None,
    ) -> Gradients:
        call = _Pass(state, batch, context, scale, observe, tap, is_differentiated(state.params))
        try:
            return self._prepared(call)
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                error.add_note("If loss_fn calls backward(), remove that: the step differentiates.")
            if self._reentrant or "use_reentrant=True" not in str(error):
                raise
        self._reentrant = True  # a pass is pure, so it can simply be done again
        return self._prepared(call)

    def _prepared(self, call: _Pass) -> Gradients:
        state, phase = call.state, call.context.phase
        begin(Stage.FORWARD)
        with PROCESS_LOCK, randomness(state, f"train/{phase or ''}"), torch.enable_grad():
            self.binding.layout.check_state(state.params, state.buffers)
            sources = {name: state.params[name] for name in self.trained}
            anchor = torch.zeros((), device=state.device) if self.tables else None
            if _torch.under_func_transform():
                return autodiff.in_func_grad(functools.partial(self._run, call), sources, anchor)
            anchor = anchor if anchor is None else anchor.requires_grad_()
            if (probe := current_probe()) is None:
                return self._run(call, sources, anchor)
            with contextlib.ExitStack() as stack:
                probe.begin(self.binding.layout.modules, phase, stack)
                result = self._run(call, sources, anchor)
            probe.end(state, result)
            return result

    def _run(self, call: _Pass, sources: Mapping[str, Tensor], anchor: Tensor | None) -> Gradients:
        binding, layout, state, scale = self.binding, self.binding.layout, call.state, call.scale
        own = binding.own_params()
        params = {
            name: lendable(sources.get(name, param), own[name], name in sources, call.keep_graph)
            for name, param in state.params.items()
        }
        buffers = {
            name: scratch(
                buffer.detach() if buffer.requires_grad and not call.keep_graph else buffer
            )
            for name, buffer in state.buffers.items()
        }
        batch = private_batch(call.batch, state.device)
        trained = {name: params[name] for name in sources}
        seen: list[lookups.Lookup] = []
        outputs: dict[str, Tree] = {}
        # The backward pass runs inside too: activation checkpointing reads the weights again.
        with (
            binding.holding(params, buffers, training=True) as model,
            layers_for(call.keep_graph),
        ):
            with contextlib.ExitStack() as forward:
                forward.enter_context(self.precision.autocast(state.device))
                if anchor is not None:
                    seen = forward.enter_context(
                        lookups.Lookups({n: params[n] for n in self.tables}, anchor)
                    ).seen
                if call.observe:
                    outputs = forward.enter_context(recorded_outputs(model))
                if call.tap is not None:
                    forward.enter_context(call.tap.recording(layout.modules))
                if self._sync_batch_norm and state.ranks:
                    forward.enter_context(SharedBatchNorm(state.ranks))
                objective, loss, metrics = self.loss(model, batch, call.context, call.keep_graph)
            if state.ranks:
                loss = Mean(loss.total, loss.weight * state.ranks.active)
            if self._sync_batch_norm and state.ranks:
                scale = _as_share(loss.weight, scale)
            begin(Stage.BACKWARD)
            statistics = None
            if call.tap is not None and objective.requires_grad:
                statistics = call.tap.statistics(objective, loss.weight, trained, call.scale)
            strays = {name: p for name, p in own.items() if p.requires_grad and name in sources}
            inputs = [*trained.values(), *(lookup.rows for lookup in seen)]
            differentiate = (
                autodiff.grad_by_backward if self._reentrant else autodiff.grad_by_autograd
            )
            found = autodiff.backward(
                differentiate, objective, scale, inputs, strays, call.keep_graph
            )
            new_params = state.params | binding.written(layout.params, params, state.params)
            new_buffers = state.buffers | binding.written(
                layout.buffers, buffers, state.buffers, call.keep_graph
            )

        grads: dict[str, Gradient] = {
            name: _like_parameter(autodiff.dense(grad), sources[name])
            for name, grad in zip(sources, found, strict=False)
            if grad is not None
        }
        begin(Stage.UPDATE)
        if seen:
            grads = lookups.with_row_gradients(grads, sources, seen, found[len(sources) :])
        if scale is not None:
            grads = times_each(grads, scale.reciprocal())
        output = next(iter(outputs.values())) if len(outputs) == 1 else outputs or None
        return Gradients(loss, metrics, grads, new_params, new_buffers, output, statistics)


def _as_share(weight: Tensor, scale: Tensor | None) -> Tensor:
    """A loss scale in proportion to this rank's share of the batch.

    Shared statistics add the ranks' backward passes together, so those need one common unit.
    """
    share = weight / collectives.summed(weight.double()).clamp(min=1e-30)
    return share if scale is None else share * scale


def _in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # even an idle .to() takes time


def _like_parameter(grad: Tensor, param: Tensor) -> Tensor:
    """In its dtype and, as ``.grad`` would be, its layout, so that one kernel takes many."""
    grad = _in_dtype(grad, param.dtype)
    if grad.ndim < 2 or _torch.under_func_transform() or grad.stride() == param.stride():
        return grad
    if param.is_contiguous():
        return grad.contiguous()
    is_last = param.is_contiguous(memory_format=torch.channels_last)
    return grad.contiguous(memory_format=torch.channels_last) if is_last else grad


def lendable(param: Tensor, own: Tensor, trained: bool, keep_graph: bool) -> Tensor:
    """A copy of a state's parameter that stands in for the module's own."""
    tracked = trained and _torch.under_func_transform()
    if param.requires_grad and not (keep_graph or tracked):
        param = param.detach()
    lent = scratch(_in_dtype(param, own.dtype))
    if not trained:
        return lent
    if not lent.requires_grad:
        lent.requires_grad_()
    for hook in _torch.tensor_hooks(own):
        lent.register_hook(hook)
    return lent


def outside_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps plain ``torch.compile`` out of a function that lends a module tensors.

    Dynamo cannot follow that, nor the seeding of generators. `jit` traces both.
    """
    disabled = _torch.never_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        if torch.compiler.is_dynamo_compiling():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def value_and_grad(
    model: nn.Module, loss_fn: LossFn, *, precision: Precision | None = None
) -> Callable[[TrainState, Tree], Gradients]:
    """The pure function ``(state, batch) -> Gradients``: the heart of a hand-written step.

    It runs ``loss_fn`` in training mode with the state's tensors and randomness. If the state has
    a loss scale, the backward pass is scaled and the gradients come back unscaled.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> gradients = ps.value_and_grad(model, lambda model, x: model(x).sum())
    >>> gradients(ps.init_state(model, optim.sgd()), torch.tensor([[1.0, 2.0]])).grads
    {'weight': tensor([[1., 2.]])}
    """
    binding = Binding(model)
    trained = binding.layout.trainable()
    differentiate = Differentiator(binding, loss_fn, as_precision(precision), trained)

    @outside_dynamo
    def gradients(state: TrainState, batch: Tree) -> Gradients:
        require_state(state, "The function from value_and_grad")
        scale = state.scaler.scale if isinstance(state.scaler, LossScale) else None
        return differentiate(state, batch, Context(state.step, state.epoch), scale)

    return gradients
