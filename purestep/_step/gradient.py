"""The loss and its gradient, as a pure function of the state and a batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import lookups
from purestep._module.gathering import placement_of, slices, with_writes
from purestep._module.generators import randomness
from purestep._module.lending import Loan, PureModule, is_differentiated
from purestep._module.lock import leaves_no_trace
from purestep._module.plain_layers import layers_for
from purestep._step import autodiff
from purestep._step.batches import private_batch
from purestep._step.loss import Loss, LossFn, recorded_outputs
from purestep._step.outside import Outside
from purestep._step.precision import LossScale, Precision, as_precision
from purestep._step.reach import Reach
from purestep._tracing.context import Section, tracer
from purestep._values import carried, tree
from purestep._values.context import Context
from purestep._values.meters import Mean, Meter
from purestep._values.rows import Gradient, times, times_each
from purestep._values.scalars import as_scalar
from purestep._values.selection import is_finite, known
from purestep._values.state import TrainState, require_state
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._strategy import Strategy
from purestep.parallel._tensor import sliced_layers

_NOTHING = contextlib.nullcontext()
_SPARSE_BACKWARD = (
    "The loss calls backward() itself, through an embedding with sparse=True, whose rows would "
    "miss that gradient. Use sparse=False, or return the whole loss."
)
_NOT_LEAVES = (
    "Under vmap, or in a step that is differentiated, a parameter cannot be registered again, as a "
    "slice of a ParameterList does. Slice list(parameters) instead."
)


@tree.node
class Gradients:
    """What one forward and backward pass gives.

    Attributes:
        loss: The loss, with the weight of its batch.
        metrics: The loss function's metrics, as meters.
        grads: The gradient of the mean loss, unscaled, for each parameter that it used.
        params: The parameters after the pass. Few models change them, but ``max_norm`` does.
        buffers: The buffers after the pass, with the attributes that the model carries.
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


class Pass(NamedTuple):
    """What to differentiate. ``observe`` keeps the model's output. ``by_examples`` is `Loss`'s."""

    state: TrainState
    batch: Tree
    context: Context
    scale: Tensor | None
    observe: bool = False
    tap: Tap | None = None
    by_examples: bool = False


class Differentiator:
    """Differentiates a loss with respect to some of a module's parameters."""

    accumulates = False

    def __init__(
        self,
        module: PureModule,
        loss_fn: LossFn,
        precision: Precision,
        trained: Collection[str],
        parallel: Strategy,
        patience: int | None = None,
    ) -> None:
        self.module = module
        self.loss = Loss(loss_fn)
        self.precision = precision
        self.trained = dict.fromkeys(trained)
        self.parallel = parallel
        self.tables = lookups.sparse_tables(module.layout) & set(trained)
        self.reach = Reach(module, trained, patience)
        self._outside = Outside(module, loss_fn)
        self._reentrant = False
        if not trained:
            raise ValueError("The model has no parameter with requires_grad=True to train.")

    @leaves_no_trace
    def __call__(self, call: Pass) -> Gradients:
        try:
            return self._prepared(call)
        except ValueError as error:
            if "Cannot assign non-leaf Tensor to parameter" in str(error):
                error.add_note(_NOT_LEAVES)
            raise
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                error.add_note("If loss_fn calls backward() on its result, return that detached.")
            if self._reentrant or "compatible with .grad()" not in str(error):
                raise
        self._reentrant = True  # a pass is pure, so it can simply be done again
        return self._prepared(call)

    def _prepared(self, call: Pass) -> Gradients:
        state = call.state
        phase = call.context.phase
        keep_graph = is_differentiated(state.params)
        tracer().begin(Section.FORWARD)
        with randomness(state, f"train/{phase or ''}"), torch.enable_grad():  # holds the lock
            frozen = self.module.follow(state)
            if frozen:
                names = {n: None for n in self.trained if n not in frozen}
            else:
                names = self.trained
            run = functools.partial(self._run, call, names, keep_graph)
            params = slices(placement_of(state), state.params)
            anchor = torch.zeros((), device=state.device) if self.tables else None
            if _torch.under_func_transform():
                return autodiff.in_func_grad(run, params, names, anchor)
            run = functools.partial(
                run, params, anchor if anchor is None else anchor.requires_grad_()
            )
            return tracer().probed(run, self.module.layout.modules, state, phase)

    def _run(
        self,
        call: Pass,
        names: Collection[str],
        keep_graph: bool,
        params: Mapping[str, Tensor],
        anchor: Tensor | None,
    ) -> Gradients:
        state = call.state
        batch = private_batch(call.batch, call.state.device)
        placement = placement_of(state)
        loan = Loan(self.module, params, state.buffers, names, keep_graph, placement)
        trained = {name: loan.params[name] for name in names}
        tables = lookups.Lookups({n: trained[n] for n in self.tables if n in trained}, anchor)
        hooks = self.module.layout.hooked_after_accumulation()
        outputs: dict[str, Tree] = {}
        # The backward pass runs inside too: activation checkpointing reads the weights again.
        with self._outside.watching(keep_graph), self.reach.watching(), loan as model:
            with (
                autodiff.refusing_backward(trained) if keep_graph else _NOTHING,
                sliced_layers(placement, self.module.layout.modules),
                layers_for(keep_graph),
            ):
                with self._forward_pass(call, model, tables, outputs):
                    result = self.loss(model, batch, call.context, keep_graph, call.by_examples)
                self.parallel.check_loss(result.objective, trained)
                loss, scale = self.parallel.weighed(state, result.mean, call.scale)
                tracer().begin(Section.BACKWARD)
                strays, others = self._other_ends(result.objective, loan, anchor)
                early = autodiff.deposits(trained, keep_graph)
                statistics = None
                if call.tap is not None and result.objective.requires_grad:
                    cases = self._cases(state, result.cases)
                    statistics = call.tap.statistics(result.objective, cases, trained, call.scale)
                    autodiff.deposits(trained, keep_graph)  # the hooks that it set off run again
                inputs = [*trained.values(), *(lookup.rows for lookup in tables.seen)]
                found = autodiff.backward(
                    result.objective, scale, inputs, strays, others, keep_graph, self._reentrant
                )
                grads: dict[str, Gradient] = {
                    name: like_parameter(grad, params[name])
                    for name, grad in zip(trained, found, strict=False)
                    if grad is not None
                }
                late = autodiff.deposits(trained, keep_graph)
                if late or early:
                    grads = _with_deposits(grads, {n: params[n] for n in names}, early, late, scale)
                if anchor is not None and anchor.is_leaf and anchor.grad is not None:
                    raise ValueError(_SPARSE_BACKWARD)
                autodiff.require_some(grads, found[len(trained) :])
                if hooks:
                    self._run_accumulation_hooks(grads, trained, hooks, keep_graph)
            new_params, new_buffers, attributes = loan.written(lambda: is_finite(known(loss.total)))

        tracer().begin(Section.UPDATE)
        if tables.seen:
            masters = {name: params[name] for name in trained}
            grads = lookups.with_row_gradients(grads, masters, tables.seen, found[len(trained) :])
        self.reach.note(grads, state.step, frozen=self.trained.keys() - names)
        if scale is not None:
            grads = times_each(grads, scale.reciprocal())
        if len(outputs) == 1:
            output = next(iter(outputs.values()))
        else:
            output = outputs or None
        new_params = with_writes(placement, state.params, params, new_params)
        buffers = carried.with_attributes(state.buffers | new_buffers, attributes)
        return Gradients(
            loss, result.meters, grads, state.params | new_params, buffers, output, statistics
        )

    def _forward_pass(
        self, call: Pass, model: nn.Module, tables: lookups.Lookups, outputs: dict[str, Tree]
    ) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.precision.autocast(call.state.device))
            if self.tables:
                stack.enter_context(tables)
            if call.observe:
                stack.enter_context(recorded_outputs(model, outputs))
            if call.tap is not None:
                stack.enter_context(call.tap.recording(self.module.layout.modules))
            stack.enter_context(self.parallel.forward(call.state))
            return stack.pop_all()

    def _cases(self, state: TrainState, cases: Any) -> Tensor:
        cases = as_scalar(cases, state.device)
        if state.ranks is None:
            return cases
        return cases * state.ranks.active

    def _run_accumulation_hooks(
        self,
        grads: dict[str, Any],
        trained: Mapping[str, Tensor],
        own: Mapping[str, Any],
        keep_graph: bool,
    ) -> None:
        """Shows each of those hooks its ``.grad``, and takes what it leaves there."""
        for name in [name for name in own if name in grads]:
            if self.accumulates or keep_graph or _torch.under_func_transform():
                raise ValueError(
                    f"{name} has a post-accumulate hook, but with accumulate=, vmap or a gradient "
                    "of the step there is no .grad for it. Use register_hook, or a transform in "
                    "optim.chain."
                )
            param = trained[name]
            grad = grads[name]
            param.grad = grad.to(param.dtype, copy=True)
            with torch.no_grad():
                for hook in own[name]:
                    hook(param)
            if param.grad is None:
                del grads[name]
            else:
                grads[name] = like_parameter(param.grad, grad)
                param.grad = None

    def _other_ends(
        self, objective: Tensor, loan: Loan, anchor: Tensor | None
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Where else a backward pass may end: the module's own tensors, and other leaves."""
        if self._outside.is_familiar() and not self._reentrant:
            return {}, loan.attached
        own = {name: loan.original(name) for name in self.module.trainable}
        expected = [*loan.params.values(), *loan.attached, anchor]
        others = [*self._outside.leaves(objective, expected, own.values()), *loan.attached]
        if self._reentrant and anchor is not None:
            others.append(anchor)  # so that its .grad shows only the user's own passes
        with _torch.without_function_modes():
            return {name: param for name, param in own.items() if param.requires_grad}, others


def _with_deposits(
    grads: dict[str, Gradient],
    params: Mapping[str, Tensor],
    early: dict[str, Tensor],
    late: dict[str, Tensor],
    scale: Tensor | None,
) -> dict[str, Gradient]:
    """Adds what ``backward`` gave in the loss, which is not scaled yet, and in hooks, which is."""
    sums: dict[str, Any] = dict(grads)
    for deposits, factor in ((early, scale), (late, None)):
        for name, grad in deposits.items():
            grad = like_parameter(grad.detach(), params[name])
            if factor is not None:
                grad = times(grad, factor)
            sums[name] = sums[name] + grad if name in sums else grad
    return {name: sums[name] for name in params if name in sums}


def like_parameter(grad: Tensor, param: Tensor) -> Tensor:
    """In its dtype and, as ``.grad`` would be, its layout, so that one kernel takes many."""
    # F.embedding(sparse=True) on a weight that is no embedding module's own is sparse.
    if grad.is_sparse:
        grad = grad.to_dense()
    grad = grad if grad.dtype is param.dtype else grad.to(param.dtype)  # an idle .to() takes time
    if grad.ndim < 2 or _torch.under_func_transform() or grad.stride() == param.stride():
        return grad
    if param.is_contiguous():
        return grad.contiguous()
    is_last = param.is_contiguous(memory_format=torch.channels_last)
    if not is_last:
        return grad
    return grad.contiguous(memory_format=torch.channels_last)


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
    module = PureModule(model)
    run = Differentiator(module, loss_fn, as_precision(precision), module.trainable, Strategy())

    @_torch.outside_dynamo
    def gradients(state: TrainState, batch: Tree) -> Gradients:
        require_state(state, "The function from value_and_grad")
        scale = None
        if isinstance(state.scaler, LossScale):
            scale = state.scaler.scale
        return run(Pass(state, batch, Context(state.step, state.epoch), scale))

    return gradients
