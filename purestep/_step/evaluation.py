"""The evaluation step, and `make_apply`: the model in eval mode, with a state's weights."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.export import weights
from purestep._module.functional_call import FunctionalCall, PureModule, is_differentiated
from purestep._module.gathering import placement_of, slices, with_writes
from purestep._module.generators import randomness
from purestep._module.lock import leaves_no_trace
from purestep._module.plain_layers import layers_for
from purestep._step.loss import Loss, LossFn, private_batch
from purestep._step.phases import Phase, checked_phases, prefixed
from purestep._step.precision import Precision, as_precision
from purestep._tracing.context import tracer
from purestep._values import carried
from purestep._values.context import Context
from purestep._values.state import TrainState, require_state
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._tensor import sliced_layers

ApplyFn = Callable[[Any, Tree], Any]
Forward = Callable[[nn.Module, Tree, bool], Any]
"""A function of the model, the batch, and whether the caller differentiates through it."""


class _Evaluating:
    """What `EvalStep` and `Apply` share: a state's weights in the module, in eval mode.

    A call with ``carry=True`` gives a pair: its result, and what the model wrote to itself. So a
    pass over some data can go on with that, as a hand-written loop does.
    """

    carries = True

    def __init__(self, module: PureModule, precision: Precision, ema: bool) -> None:
        if not isinstance(ema, bool):
            raise TypeError(
                f"ema must be True or False here, but is {ema!r}. make_step takes the decay."
            )
        self._module = module
        self._precision = precision
        self._ema = ema

    def _run(
        self, state: TrainState, batch: Tree, passes: Mapping[str, Forward], carry: bool
    ) -> tuple[list[Any], FrozenMap]:
        """Each pass's result, and with ``carry`` what they wrote. A key names a random stream."""
        shards, buffers = weights(state, self._ema)
        placement = placement_of(state)
        params = slices(placement, shards)
        keep_graph = is_differentiated(params)
        results = []
        written: dict[str, Tensor] = {}
        for stream, run in passes.items():
            with randomness(state, stream), torch.set_grad_enabled(keep_graph):  # holds the lock
                functional = FunctionalCall(
                    self._module, params, buffers, None, keep_graph, placement
                )
                with functional as model:
                    with (
                        sliced_layers(placement, self._module.layout.modules),
                        self._precision.autocast(state.device),
                        layers_for(keep_graph),
                    ):
                        result = run(model, private_batch(batch, state.device), keep_graph)
                    results.append(functional.released(result))
                    # What the last pass has written is of use only to a later batch.
                    if not carry and len(results) == len(passes):
                        break
                    new_params, new_buffers, attributes = functional.written()
            written |= with_writes(placement, shards, params, new_params) | new_buffers
            params = {**params, **new_params}
            buffers = carried.with_attributes({**buffers, **new_buffers}, attributes)
        return results, carried.with_attributes(written, carried.attributes_of(buffers))


def with_written(state: TrainState, written: FrozenMap) -> TrainState:
    """The state for the next batch of an evaluation, from what ``carry=True`` has given."""
    if not written and not carried.attributes_of(written):
        return state

    def onto(tensors: FrozenMap) -> FrozenMap:
        return tensors | {n: x.to(tensors[n].dtype) for n, x in written.items() if n in tensors}

    buffers = carried.with_attributes(onto(state.buffers), carried.attributes_of(written))
    return state.replace(params=onto(state.params), buffers=buffers, ema=onto(state.ema))


class EvalStep(_Evaluating):
    """``eval_step(state, batch) -> metrics``"""

    def __init__(
        self,
        module: PureModule,
        losses: Mapping[str | None, Loss],
        precision: Precision,
        ema: bool,
    ) -> None:
        super().__init__(module, precision, ema)
        self._losses = losses

    @_torch.outside_dynamo
    @leaves_no_trace
    def __call__(self, state: TrainState, batch: Tree, *, carry: bool = False) -> Any:
        require_state(state, "eval_step(state, batch)")

        def measure(name: str | None, model: nn.Module, own: Tree, keep_graph: bool) -> Any:
            context = Context(state.step, state.epoch, name, training=False)
            _, mean, meters, _ = self._losses[name](model, own, context, keep_graph)
            return prefixed(name, {"loss": mean, **meters})

        passes = {f"eval/{n}" if n else "eval": functools.partial(measure, n) for n in self._losses}
        timeless = state.replace(step=0)  # the same noise at any step, so that results compare
        each, written = self._run(timeless, batch, passes, carry)
        metrics = functools.reduce(operator.or_, each)
        return (metrics, written) if carry else metrics


class Apply(_Evaluating):
    """``apply(state, batch) -> outputs``"""

    def __init__(
        self, module: PureModule, function: ApplyFn | None, precision: Precision, ema: bool
    ) -> None:
        super().__init__(module, precision, ema)
        self._function = function

    @_torch.outside_dynamo
    @leaves_no_trace
    def __call__(self, state: TrainState, batch: Tree, *, carry: bool = False) -> Any:
        require_state(state, "apply(state, batch)")
        (outputs,), written = self._run(state, batch, {"apply": self._outputs}, carry)
        return (outputs, written) if carry else outputs

    def _outputs(self, model: nn.Module, batch: Tree, keep_graph: bool) -> Any:
        if self._function is None:
            return model(batch)
        tracer().watch_function(self._function)
        outputs = self._function(model, batch)
        if isinstance(outputs, Iterator):
            raise TypeError(
                "fn returned an iterator, which would run after the model has its own weights "
                "back. Return list(...) of it."
            )
        return outputs


def make_eval(
    model: nn.Module,
    loss_fn: LossFn | None = None,
    *,
    phases: Mapping[str, Phase] | None = None,
    precision: Precision | None = None,
    ema: bool = False,
) -> Callable[[TrainState, Tree], dict[str, Any]]:
    """The pure function ``eval_step(state, batch) -> metrics``, in eval mode, without gradients.

    With ``phases``, every phase runs, whatever its window. ``ema=True`` uses the weights' EMA.
    Random numbers follow from the state's seed, and not from its step.

    >>> model = nn.Identity()
    >>> eval_step = ps.make_eval(model, lambda model, x: model(x).mean())
    >>> float(eval_step(ps.TrainState({}), torch.tensor([1.0, 3.0]))["loss"])
    2.0
    """
    if (loss_fn is None) == (phases is None):
        raise TypeError("make_eval needs either loss_fn or phases=.")
    losses: dict[str | None, Loss]
    if loss_fn is not None:
        losses = {None: Loss(loss_fn)}
    else:
        losses = {name: Loss(phase.loss_fn) for name, phase in checked_phases(phases).items()}
    return EvalStep(PureModule(model), losses, as_precision(precision), ema)


def make_apply(
    model: nn.Module,
    fn: ApplyFn | None = None,
    *,
    precision: Precision | None = None,
    ema: bool = False,
) -> Callable[[TrainState, Tree], Any]:
    """The pure function ``apply(state, batch) -> outputs``, in eval mode, without gradients.

    The outputs are ``fn(model, batch)``, or ``model(batch)``, with the state's weights in the
    model; ``ema=True`` uses their EMA. Nothing is copied, so ``fn`` may be a long loop, such
    as text generation. Random numbers follow from the state's seed and step, so a policy explores.
    For the same noise at every step, pass ``state.replace(step=0)``.

    >>> model = nn.Linear(2, 3)
    >>> classify = ps.make_apply(model, lambda model, x: model(x).argmax(-1))
    >>> classify(ps.init_state(model, optim.sgd()), torch.ones(4, 2)).shape
    torch.Size([4])
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"fn must be a function of (model, batch), not {fn!r:.60}.")
    if getattr(fn, "__self__", None) is model:
        raise TypeError(
            "fn gets (model, batch), so it cannot be the model's own method. Write: "
            f"lambda model, batch: model.{getattr(fn, '__name__', 'method')}(batch)."
        )
    return Apply(PureModule(model), fn, as_precision(precision), ema)
