"""The loss and its gradient, as a pure function of the state and a batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import lookups
from purestep._module.functional_call import FunctionalCall, PureModule, is_differentiated
from purestep._module.gathering import placement_of, slices, with_writes
from purestep._module.generators import randomness
from purestep._module.lock import leaves_no_trace
from purestep._module.plain_layers import layers_for
from purestep._step import autodiff
from purestep._step.external_leaves import ExternalLeaves
from purestep._step.loss import Evaluated, Loss, LossFn, private_batch, recorded_outputs
from purestep._step.precision import LossScale, Precision, as_precision
from purestep._step.unused import UnusedParameters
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


class Request(NamedTuple):
    """What to differentiate. ``observe`` keeps the model's output. ``by_examples`` is `Loss`'s."""

    state: TrainState
    batch: Tree
    context: Context
    scale: Tensor | None
    observe: bool = False
    tap: Tap | None = None
    by_examples: bool = False


class _Run(NamedTuple):
    """What one forward and backward pass works with.

    Attributes:
        params: As the state has them, or on a mesh as they are gathered.
        trained: Those that get a gradient, as the module's code sees them.
        tables: Notes the lookups in embeddings with ``sparse=True``.
        anchor: A zero that those lookups add, so that autograd reaches their rows.
        keep_graph: Whether the caller differentiates through the pass.
    """

    call: Request
    functional: FunctionalCall
    params: Mapping[str, Tensor]
    trained: dict[str, Tensor]
    tables: lookups.Lookups
    anchor: Tensor | None
    keep_graph: bool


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
        self.unused = UnusedParameters(module, trained, patience)
        self._external = ExternalLeaves(module, loss_fn)
        self._reentrant = False
        if not trained:
            raise ValueError("The model has no parameter with requires_grad=True to train.")

    @leaves_no_trace
    def __call__(self, call: Request) -> Gradients:
        try:
            return self._prepared(call)
        except ValueError as error:
            if "Cannot assign non-leaf Tensor to parameter" in str(error):
                error.add_note(_NOT_LEAVES)
            raise
        except RuntimeError as error:
            if "through the graph a second time" in str(error):
                error.add_note("If loss_fn calls backward() on its result, return that detached.")
            # Reentrant activation checkpointing refuses autograd.grad, and needs backward().
            if self._reentrant or "compatible with .grad()" not in str(error):
                raise
        self._reentrant = True  # a pass is pure, so it can simply be done again
        return self._prepared(call)

    def _prepared(self, call: Request) -> Gradients:
        state = call.state
        phase = call.context.phase
        keep_graph = is_differentiated(state.params)
        tracer().begin(Section.FORWARD)
        with randomness(state, f"train/{phase or ''}"), torch.enable_grad():  # holds the lock
            names = self.trained
            frozen = self.module.follow(state)
            if frozen:
                names = {name: None for name in names if name not in frozen}
            params = slices(placement_of(state), state.params)
            anchor = torch.zeros((), device=state.device) if self.tables else None

            run = functools.partial(self._run, call, names, keep_graph)
            if _torch.under_func_transform():
                return autodiff.in_func_grad(run, params, names, anchor)
            if anchor is not None:
                anchor.requires_grad_()
            run = functools.partial(run, params, anchor)
            return tracer().probed(run, self.module.layout.modules, state, phase)

    def _run(
        self,
        call: Request,
        names: Collection[str],
        keep_graph: bool,
        params: Mapping[str, Tensor],
        anchor: Tensor | None,
    ) -> Gradients:
        state = call.state
        placement = placement_of(state)
        batch = private_batch(call.batch, state.device)
        functional = FunctionalCall(
            self.module, params, state.buffers, names, keep_graph, placement
        )
        trained = {name: functional.params[name] for name in names}
        tables = lookups.Lookups({n: trained[n] for n in self.tables if n in trained}, anchor)
        run = _Run(call, functional, params, trained, tables, anchor, keep_graph)
        modules = self.module.layout.modules
        hooks = self.module.layout.hooked_after_accumulation()

        # The backward pass runs inside too: activation checkpointing reads the weights again.
        with self._external.watching(keep_graph), self.unused.watching(), functional as model:
            refusal = autodiff.refusing_backward(trained) if keep_graph else _NOTHING
            with refusal, sliced_layers(placement, modules), layers_for(keep_graph):
                result, output = self._forward(run, model, batch)
                loss, scale = self.parallel.weighed(state, result.mean, call.scale)
                grads, row_grads, statistics = self._backward(run, result, scale)
                if hooks:
                    self._run_accumulation_hooks(grads, trained, hooks, keep_graph)
            new_params, new_buffers, attributes = functional.written(
                lambda: is_finite(known(loss.total))
            )

        tracer().begin(Section.UPDATE)
        if tables.seen:
            masters = {name: params[name] for name in trained}
            grads = lookups.with_row_gradients(grads, masters, tables.seen, row_grads)
        self.unused.note(grads, state.step, frozen=self.trained.keys() - names)
        if scale is not None:
            grads = times_each(grads, scale.reciprocal())
        new_params = with_writes(placement, state.params, params, new_params)
        buffers = carried.with_attributes(state.buffers | new_buffers, attributes)
        return Gradients(
            loss, result.meters, grads, state.params | new_params, buffers, output, statistics
        )

    def _forward(self, run: _Run, model: nn.Module, batch: Tree) -> tuple[Evaluated, Tree]:
        """Calls the loss. Returns what it gave, and the model's output if that is observed."""
        call = run.call
        outputs: dict[str, Tree] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.precision.autocast(call.state.device))
            if self.tables:
                stack.enter_context(run.tables)
            if call.observe:
                stack.enter_context(recorded_outputs(model, outputs))
            if call.tap is not None:
                stack.enter_context(call.tap.recording(self.module.layout.modules))
            stack.enter_context(self.parallel.forward(call.state))
            result = self.loss(model, batch, call.context, run.keep_graph, call.by_examples)
        self.parallel.check_loss(result.objective, run.trained)
        if len(outputs) == 1:
            return result, next(iter(outputs.values()))
        return result, outputs or None

    def _backward(
        self, run: _Run, result: Evaluated, scale: Tensor | None
    ) -> tuple[dict[str, Gradient], Sequence[Tensor | None], Tree]:
        """The scaled gradients of the parameters and of the rows looked up, and the statistics."""
        call, functional, params, trained, tables, anchor, keep_graph = run
        tracer().begin(Section.BACKWARD)
        strays, others = self._other_ends(result.objective, functional, anchor)
        early = autodiff.deposits(trained, keep_graph)  # from a backward() in the loss

        statistics = None
        if call.tap is not None and result.objective.requires_grad:
            cases = self._cases(call.state, result.cases)
            statistics = call.tap.statistics(result.objective, cases, trained, call.scale)
            autodiff.deposits(trained, keep_graph)  # dropped, as those hooks will run again

        inputs = [*trained.values(), *(lookup.rows for lookup in tables.seen)]
        found = autodiff.backward(
            result.objective, scale, inputs, strays, others, keep_graph, self._reentrant
        )
        row_grads = found[len(trained) :]
        grads: dict[str, Gradient] = {
            name: like_parameter(grad, params[name])
            for name, grad in zip(trained, found, strict=False)
            if grad is not None
        }

        late = autodiff.deposits(trained, keep_graph)  # from a backward() in a hook
        if late or early:
            grads = _with_deposits(grads, {n: params[n] for n in trained}, early, late, scale)
        if anchor is not None and anchor.is_leaf and anchor.grad is not None:
            raise ValueError(_SPARSE_BACKWARD)
        autodiff.require_some(grads, row_grads)
        return grads, row_grads, statistics

    def _cases(self, state: TrainState, cases: Any) -> Tensor:
        """None count on a rank that has run out of data."""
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
        self, objective: Tensor, functional: FunctionalCall, anchor: Tensor | None
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Where else a backward pass may end: the module's own tensors, and other leaves."""
        if self._external.is_familiar() and not self._reentrant:
            return {}, functional.attached
        own = {name: functional.original(name) for name in self.module.trainable}
        expected = [*functional.params.values(), *functional.attached, anchor]
        others = [*self._external.leaves(objective, expected, own.values()), *functional.attached]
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
    if grad.dtype is not param.dtype:  # an idle .to() takes time
        grad = grad.to(param.dtype)
    if grad.ndim < 2 or _torch.under_func_transform() or grad.stride() == param.stride():
        return grad
    if param.is_contiguous():
        return grad.contiguous()
    if param.is_contiguous(memory_format=torch.channels_last):
        return grad.contiguous(memory_format=torch.channels_last)
    return grad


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
        scale = state.scaler.scale if isinstance(state.scaler, LossScale) else None
        return run(Request(state, batch, Context(state.step, state.epoch), scale))

    return gradients
