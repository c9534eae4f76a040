"""The loss and its gradient, as a pure function of the state and a batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._math.precision import LossScale, Precision, as_precision
from purestep._step import lookups
from purestep._step.binding import Binding, scratch
from purestep._step.loss import Loss, LossFn, recorded_outputs
from purestep._step.probes import current_probe
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.meters import Mean, Meter
from purestep._values.randomness import randomness
from purestep._values.rows import Gradient
from purestep._values.state import TrainState, require_state
from purestep._values.tracing import PROCESS_LOCK
from purestep._values.tree import FrozenMap, Tree
from purestep.optim._scaling import times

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
    """

    loss: Mean
    metrics: dict[str, Meter]
    grads: dict[str, Gradient]
    params: FrozenMap
    buffers: FrozenMap
    output: Tree = None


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
        values[position] = scratch(value if _torch.under_func_transform() else value.detach())
    return structure.unflatten(values)


class Differentiator:
    """Differentiates a loss with respect to some of a module's parameters."""

    def __init__(
        self, binding: Binding, loss_fn: LossFn, precision: Precision, trained: Collection[str]
    ) -> None:
        self.binding, self.loss, self.precision = binding, Loss(loss_fn), precision
        self.trained = list(trained)
        self._reentrant = False
        self.tables = lookups.sparse_tables(binding.layout) & set(trained)
        if not self.trained:
            raise ValueError("The model has no parameter with requires_grad=True to train.")

    def __call__(
        self,
        state: TrainState,
        batch: Tree,
        context: Context,
        scale: Tensor | None = None,
        observe: bool = False,
    ) -> Gradients:
        try:
            return self._pass(state, batch, context, scale, observe)
        except RuntimeError as error:
            if self._reentrant or "use_reentrant=True" not in str(error):
                raise
        self._reentrant = True  # a pass is pure, so it can simply be done again
        return self._pass(state, batch, context, scale, observe)

    def _pass(
        self, state: TrainState, batch: Tree, context: Context, scale: Tensor | None, observe: bool
    ) -> Gradients:
        stream = f"train/{context.phase or ''}"
        keep_graph = is_differentiated(state.params)

        def run(sources: Mapping[str, Tensor], anchor: Tensor | None) -> Gradients:
            return self._run(state, batch, context, scale, sources, anchor, keep_graph, observe)

        with PROCESS_LOCK, randomness(state, stream), torch.enable_grad():
            self.binding.layout.check_state(state.params, state.buffers)
            sources = {name: state.params[name] for name in self.trained}
            anchor = torch.zeros((), device=state.device) if self.tables else None
            if _torch.under_func_transform():
                return _in_func_grad(run, sources, anchor)
            anchor = anchor if anchor is None else anchor.requires_grad_()
            if (probe := current_probe()) is None:
                return run(sources, anchor)
            with contextlib.ExitStack() as stack:
                probe.begin(self.binding.layout.modules, context.phase, stack)
                result = run(sources, anchor)
            probe.end(state, result)
            return result

    def _run(
        self,
        state: TrainState,
        batch: Tree,
        context: Context,
        scale: Tensor | None,
        sources: Mapping[str, Tensor],
        anchor: Tensor | None,
        keep_graph: bool,
        observe: bool,
    ) -> Gradients:
        binding, layout = self.binding, self.binding.layout
        own = binding.own_params()
        params = {
            name: lendable(sources.get(name, param), own[name], name in sources, keep_graph)
            for name, param in state.params.items()
        }
        buffers = {name: scratch(buffer) for name, buffer in state.buffers.items()}
        batch = private_batch(batch, state.device)
        recorder: Any = contextlib.nullcontext()
        if anchor is not None:
            recorder = lookups.Lookups({name: params[name] for name in self.tables}, anchor)
        # The backward pass runs inside too: activation checkpointing reads the weights again.
        with binding.holding(params, buffers, training=True) as model:
            watching: Any = recorded_outputs(model) if observe else contextlib.nullcontext({})
            with self.precision.autocast(state.device), recorder, watching as outputs:
                objective, loss, metrics = self.loss(model, batch, context, keep_graph)
            seen = getattr(recorder, "seen", [])
            strays = {name: p for name, p in own.items() if p.requires_grad and name in sources}
            inputs = [params[name] for name in sources] + [lookup.rows for lookup in seen]
            differentiate = _grad_by_backward if self._reentrant else _grad
            found = _backward(differentiate, objective, scale, inputs, strays, keep_graph)
            new_params = binding.written(layout.params, params, state.params)
            new_buffers = binding.written(layout.buffers, buffers, state.buffers)

        grads: dict[str, Gradient] = {
            name: _dense(grad).to(sources[name].dtype)
            for name, grad in zip(sources, found, strict=False)
            if grad is not None
        }
        if seen:
            grads = lookups.with_row_gradients(grads, sources, seen, found[len(sources) :])
        if scale is not None:
            inverse = scale.reciprocal()
            grads = {name: times(grad, inverse) for name, grad in grads.items()}
        output = next(iter(outputs.values())) if len(outputs) == 1 else outputs or None
        return Gradients(
            loss, metrics, grads, state.params | new_params, state.buffers | new_buffers, output
        )


def lendable(param: Tensor, own: Tensor, trained: bool, keep_graph: bool) -> Tensor:
    """A copy of a state's parameter that stands in for the module's own."""
    tracked = trained and _torch.under_func_transform()
    if param.requires_grad and not (keep_graph or tracked):
        param = param.detach()
    lent = scratch(param.to(own.dtype))
    if not trained:
        return lent
    if not lent.requires_grad:
        lent.requires_grad_()
    for hook in _torch.tensor_hooks(own):
        lent.register_hook(hook)
    return lent


def _dense(grad: Tensor) -> Tensor:
    # F.embedding(sparse=True) on a weight that is no embedding module's own.
    return grad.to_dense() if grad.is_sparse else grad


_grad = functools.partial(torch.autograd.grad, allow_unused=True)


def _grad_by_backward(
    objective: Tensor, inputs: list[Tensor], seed: Tensor | None, *, create_graph: bool
) -> tuple[Tensor | None, ...]:
    """`_grad` for reentrant activation checkpointing, which works only with ``backward``."""
    before = []
    for tensor in inputs:
        tensor.retain_grad()
        before.append(tensor.grad)
        tensor.grad = None
    try:
        objective.backward(seed, create_graph=create_graph)
        return tuple(tensor.grad for tensor in inputs)
    finally:
        for tensor, grad in zip(inputs, before, strict=True):
            tensor.grad = grad


def _backward(
    differentiate: Callable[..., tuple[Tensor | None, ...]],
    objective: Tensor,
    scale: Tensor | None,
    inputs: list[Tensor],
    strays: dict[str, Tensor],
    keep_graph: bool,
) -> tuple[Tensor | None, ...]:
    """Gradients for ``inputs``. ``strays`` are the module's own tensors, which must get none."""
    if _torch.under_func_transform():
        strays = {}
    found: tuple[Tensor | None, ...] = ()
    if objective.requires_grad:
        found = differentiate(
            objective,
            [*inputs, *strays.values()],
            None if scale is None else scale.to(objective.dtype),
            create_graph=keep_graph,
        )
    if used := [
        n for n, grad in zip(strays, found[len(inputs) :], strict=False) if grad is not None
    ]:
        raise ValueError(
            f"The loss uses the module's own {tree.listing(used)} through a reference taken before "
            "the step, such as a saved list of parameters, so it would miss the trained values. "
            "Reach them through the model argument, inside loss_fn or forward."
        )
    if all(grad is None for grad in found):
        raise ValueError(
            "The loss does not depend on any parameter being trained. Look for .detach(), .item(), "
            "argmax or no_grad on its path, and use loss_fn's own model argument."
        )
    return found[: len(inputs)]


def _in_func_grad(
    run: Callable[[Mapping[str, Tensor], Tensor | None], T],
    sources: dict[str, Tensor],
    anchor: Tensor | None,
) -> T:
    """Under torch.func, only its own ``vjp`` can make a tensor require a gradient."""
    structures = []

    def opened(sources: dict[str, Tensor], anchors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        values, structure = tree.flatten(run(sources, anchors[0] if anchors else None))
        structures.append(structure)
        return torch.zeros(()), values

    anchors = [] if anchor is None else [anchor]
    values = torch.func.vjp(opened, sources, anchors, has_aux=True)[2]  # type: ignore[misc]
    return structures[0].unflatten(values)  # type: ignore[return-value]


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
