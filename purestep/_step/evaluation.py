"""The evaluation step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from purestep import _torch
from purestep._module.export import weights
from purestep._module.generators import randomness
from purestep._module.lending import Loan, PureModule, is_differentiated, private_batch
from purestep._module.lock import leaves_no_trace
from purestep._module.plain_layers import layers_for
from purestep._step.loss import Loss, LossFn
from purestep._step.phases import Phase, checked_phases, prefixed
from purestep._step.precision import Precision, as_precision
from purestep._values.context import Context
from purestep._values.state import TrainState, require_state
from purestep._values.tree import Tree
from purestep.parallel._strategy import Strategy


class EvalStep:
    """``eval_step(state, batch) -> metrics``"""

    def __init__(
        self,
        module: PureModule,
        losses: Mapping[str | None, Loss],
        precision: Precision,
        parallel: Strategy,
        ema: bool,
    ) -> None:
        self._module, self._losses, self._precision = module, losses, precision
        self._parallel, self._ema = parallel, ema

    @_torch.outside_dynamo
    @leaves_no_trace
    def __call__(self, state: TrainState, batch: Tree) -> dict[str, Any]:
        require_state(state, "eval_step(state, batch)")
        params, buffers = weights(state, self._ema)
        params = self._parallel.gather(params)
        keep_graph = is_differentiated(params)
        metrics: dict[str, Any] = {}
        timeless = state.replace(step=0)  # the same noise at any step, so that losses compare
        for name, loss in self._losses.items():
            context = Context(state.step, state.epoch, name, training=False)
            with (
                randomness(timeless, f"eval/{name}" if name else "eval"),  # holds the lock
                torch.set_grad_enabled(keep_graph),
                Loan(self._module, params, buffers, None, keep_graph) as model,
                self._precision.autocast(state.device),
                layers_for(keep_graph),
            ):
                _, mean, meters = loss(
                    model, private_batch(batch, state.device), context, keep_graph
                )
            metrics |= prefixed(name, {"loss": mean, **meters})
        return metrics


def make_eval(
    model: nn.Module,
    loss_fn: LossFn | None = None,
    *,
    phases: Mapping[str, Phase] | None = None,
    precision: Precision | None = None,
    ema: bool = False,
) -> Callable[[TrainState, Tree], dict[str, Any]]:
    """The pure function ``eval_step(state, batch) -> metrics``, in eval mode, without gradients.

    With ``phases``, every phase runs, whatever its window. ``ema=True`` uses the averaged weights.
    Random numbers follow from the state's seed, and not from its step.

    >>> model = nn.Identity()
    >>> eval_step = ps.make_eval(model, lambda model, x: model(x).mean())
    >>> float(eval_step(ps.TrainState({}), torch.tensor([1.0, 3.0]))["loss"])
    2.0
    """
    if (loss_fn is None) == (phases is None):
        raise TypeError("make_eval needs either loss_fn or phases=.")
    if not isinstance(ema, bool):
        raise TypeError(
            f"ema must be True or False here, but is {ema!r}. make_step takes the decay."
        )
    losses: dict[str | None, Loss]
    if loss_fn is not None:
        losses = {None: Loss(loss_fn)}
    else:
        losses = {name: Loss(phase.loss_fn) for name, phase in checked_phases(phases).items()}
    return EvalStep(PureModule(model), losses, as_precision(precision), Strategy(), ema)
