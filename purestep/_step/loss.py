"""Calling a user's loss function, and checking what it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._step import weighing
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.meters import Mean, Meter, as_meter
from purestep._values.scalars import as_scalar, divisor, wide_float
from purestep._values.selection import known_float
from purestep._values.state import WITHOUT_VALUES
from purestep._values.tree import Tree

LossFn = Callable[..., Any]
RESERVED_METRICS = (
    "loss",
    "grad_norm",
    "lr",
    "skipped",
    "loss_scale",
    "nonfinite",
    "updated",
    "output",
    "last_batch",
)


def takes_context(function: Callable[..., Any], position: int) -> bool:
    """Whether a function declares a context at a position, and not an option like ``alpha=0.1``."""
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except ValueError:
        return False
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional = [p for p in signature.parameters.values() if p.kind in kinds]
    if len(positional) <= position:
        return False
    return positional[position].default is None or positional[position].default is signature.empty


class Evaluated(NamedTuple):
    """One call of a loss function.

    Attributes:
        objective: The scalar to differentiate.
        mean: The same, with its weight among other batches.
        cases: How many cases it is a mean over, for a curvature: its labels, or else its examples.
    """

    objective: Tensor
    mean: Mean
    meters: dict[str, Meter]
    cases: Any


class Loss:
    """A loss function in one form.

    Attributes:
        is_joined: Whether an update joins several batches, so that their weights decide it.
    """

    def __init__(self, function: LossFn) -> None:
        if not callable(function):
            raise TypeError(f"loss_fn must be a function of (model, batch), not {function!r:.60}.")
        if isinstance(function, nn.Module) and type(function).__module__.startswith("torch.nn."):
            raise TypeError(
                f"loss_fn gets (model, batch), not (output, target) as {type(function).__name__} "
                "does. Write: lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        self._function = function
        self._takes_context = takes_context(function, 2)
        self.is_joined = False

    def __call__(
        self,
        model: nn.Module,
        batch: Tree,
        context: Context,
        keep_graph: bool,
        by_examples: bool = False,
    ) -> Evaluated:
        """With ``by_examples``, a scalar loss is weighted by its batch's size in any case."""
        tracer().watch_function(self._function)
        examples = tree.count_examples(batch)
        with weighing.listening(self.is_joined, examples) as listener:
            if self._takes_context:
                result = self._function(model, batch, context)
            else:
                result = self._function(model, batch)
        output, metrics = _split(result)
        loss = getattr(output, "loss", output)  # Hugging Face returns it among other outputs
        objective = _objective(loss)

        cases: Any
        if isinstance(loss, Mean):
            total = _at_least_float32(loss.total)
            cases = loss.weight.detach().to(total.device)
            mean = Mean(total if keep_graph else total.detach(), cases)
        else:
            with tracer().bookkeeping():
                weight, is_of_labels = self._weight(loss, output, batch, listener)
                is_models_own = is_of_labels and loss is not output
                if weight is None or (by_examples and not is_models_own):
                    weight = examples
                mean = _weighted(objective if keep_graph else objective.detach(), weight)
            cases = mean.weight if is_models_own else examples

        meters = {
            name: as_meter(name, value, examples, objective.device)
            for name, value in metrics.items()
        }
        if meters and not keep_graph:
            meters = tree.map_tensors(Tensor.detach, meters)
        return Evaluated(objective, mean, meters, cases)

    def _weight(
        self, loss: Tensor, output: Any, batch: Tree, listener: weighing.Listener | None
    ) -> tuple[Any, bool]:
        """What the loss's mean has counted, if that is known; and whether those are labels."""
        # A listener does not hear TorchScript.
        terms = (listener and listener.terms(loss)) or weighing.GraphReader().terms(loss)
        is_opaque = loss is not output and all(term.is_sum for term in terms)
        labels = weighing.by_convention(output, batch) if is_opaque else None
        if labels is not None:
            return labels, True
        return weighing.weight_of(terms), any(term.is_of_labels for term in terms)


@contextlib.contextmanager
def recorded_outputs(model: nn.Module, outputs: dict[str, Tree]) -> Iterator[None]:
    """Collects the model's output; or, if the loss calls its parts instead, each part's."""

    def record(name: str, module: nn.Module, inputs: object, output: Tree) -> None:
        values, structure = tree.flatten(output)
        if module is model:
            outputs.clear()
        # A copy, as later code may change the output in place.
        outputs[name] = structure.unflatten(
            value.detach().clone() if isinstance(value, Tensor) else None for value in values
        )

    with contextlib.ExitStack() as stack:
        for name, module in (("", model), *model.named_children()):
            stack.enter_context(module.register_forward_hook(functools.partial(record, name)))
        yield


def refuse_reserved(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    taken = [name for name in metrics if name in RESERVED_METRICS]
    if taken:
        raise ValueError(f"The step reports {taken[0]!r} itself. Give your metric another name.")
    return metrics


def _split(result: Any) -> tuple[Any, Mapping[str, Any]]:
    is_pair = type(result) is tuple and len(result) == 2
    loss, metrics = result if is_pair else (result, {})
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"loss_fn returned a loss and {tree.describe(metrics)}. Return the loss alone, or "
            "with a dict of named metrics: loss, {'accuracy': ...}."
        )
    return loss, refuse_reserved(metrics)


def _weighted(mean: Tensor, weight: Any) -> Mean:
    """The mean of nothing is NaN, but such a batch is empty, and not one that went wrong."""
    if isinstance(weight, Tensor):
        weight = weight.to(mean.device)
        return Mean(torch.where(weight == 0, 0, mean.to(wide_float(mean.device)) * weight), weight)
    total = known_float(mean) * weight
    if type(weight) in (int, float) and weight == 0:
        total = torch.zeros_like(total) if isinstance(total, Tensor) else 0.0
    return Mean(as_scalar(total, mean.device), weight)


def _objective(loss: object) -> Tensor:
    if isinstance(loss, Mean):
        if loss.weight.requires_grad:
            raise ValueError(
                "The weight of a ps.Mean loss depends on the parameters, so Σtotal / Σweight "
                "cannot be differentiated one batch at a time. Pass weight.detach()."
            )
        total = _at_least_float32(loss.total)
        return total / divisor(loss.weight.to(total.device)).to(total.dtype)
    if not isinstance(loss, Tensor):
        hint = " Was .item() called on it?" if isinstance(loss, float) else ""
        if loss is None:
            hint = " A Hugging Face model needs labels= to give one."
        raise TypeError(
            "loss_fn must return a scalar tensor or ps.Mean(total, weight), alone or with a dict "
            f"of metrics, but its loss is {tree.describe(loss)}.{hint}"
        )
    if loss.ndim and loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but is {tree.describe(loss)}. "
            "Return loss.mean(), or ps.Mean(loss.sum(), weight)."
        )
    return _at_least_float32(loss.reshape(()) if loss.ndim else loss)


def _at_least_float32(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        raise ValueError("The loss must be real, but is complex. Return loss.abs() or loss.real.")
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float()


def private_batch(batch: Tree, device: torch.device) -> Tree:
    """With the same classes, attributes, order and aliasing. The loss may write to it."""
    if tree.are_columns(batch):
        values = batch
        structure = None
    else:
        values, structure = tree.flatten_with_attributes(batch)
    copies: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, Tensor) and id(value) not in copies:
            if value.device != device:
                _check_device(batch, value, device)
            copies[id(value)] = _copy_of(value)
    copied = [copies.get(id(value), value) for value in values]
    if structure is None:
        return type(batch)(copied)
    return structure.unflatten(copied)


def _copy_of(tensor: Tensor) -> Tensor:
    is_tracked = tensor.requires_grad and not _torch.under_func_transform()
    copy = tracer().clone(tensor.detach() if is_tracked else tensor)
    for name, value in vars(tensor).items():
        vars(copy).setdefault(name, value)
    return copy


def _check_device(batch: Tree, tensor: Any, device: torch.device) -> None:
    # Lengths and other integers often stay on the host on purpose, and so do objects' attributes.
    if not tensor.ndim or (tensor.is_cpu and not tensor.is_floating_point()):
        return
    for path, leaf in tree.named_leaves(batch).items():
        if leaf is tensor:
            name = "/".join(filter(None, ["batch", path]))
            repair = "Move the batch, as fit and evaluate do, or the state with state.to(device)."
            raise ValueError(
                f"{name} is on {tensor.device}, but the state is on {device}. "
                + (WITHOUT_VALUES if device.type == "meta" else repair)
            )
