"""Each example's gradient of one parameter, in the form that is cheapest to measure and to sum.

The gradient of a linear layer's weight is Σₜ δₜ·xₜᵀ over an example's positions. Its norm follows
from the two factors, and so does a weighted sum over examples, so it need never be in memory.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._module.layout import ModuleLayout, held
from purestep._values import tree
from purestep._values.rows import Gradient, Rows

_LINEAR = ("input", "weight", "bias")
_CONVOLUTION = (*_LINEAR, "stride", "padding", "dilation", "groups")


class DifferentiatedTwiceError(Exception):
    """The loss takes a gradient itself, which would miss the weights that `Factoring` cut off."""


def _working(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _squares(values: Tensor) -> Tensor:
    flat = values.reshape(values.shape[0], -1)
    return torch.linalg.vector_norm(flat, dim=1).square()


def _each_times(values: Tensor, factors: Tensor) -> Tensor:
    return values * factors.view(-1, *[1] * (values.ndim - 1)).to(values.dtype)


@tree.node
class Call:
    """One call of a layer: its input, and the gradient at its output if there is one.

    The methods are for after ``vmap``, when both have a first axis of examples.

    Attributes:
        windows: A convolution's size, stride, padding and dilation on each axis; () if linear.
    """

    inputs: Tensor
    deltas: list[Tensor]
    windows: tuple[tuple[int, int, int, int], ...] = tree.static()

    @property
    def positions(self) -> int:
        channels = self.deltas[0].shape[-1 - len(self.windows)]
        return math.prod(self.deltas[0].shape[1:]) // channels

    def factors(self) -> tuple[Tensor, Tensor]:
        """δ and x, as [examples, positions, features]. A window's channels come last."""
        deltas = self.deltas[0]
        inputs = self.inputs
        axes = len(self.windows)
        if axes:
            deltas = deltas.movedim(2, -1)
            inputs = inputs.movedim(2, -1)
            sides = [pad for _, _, pad, _ in reversed(self.windows) for _ in range(2)]
            inputs = F.pad(inputs, [0, 0, *sides]).contiguous()
            for axis, (size, stride, _, dilation) in enumerate(self.windows, 2):
                inputs = inputs.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
            inputs = inputs.movedim(2 + axes, -1)
        shape = deltas.shape[0], self.positions, -1
        return _working(deltas.reshape(shape)), _working(inputs.reshape(shape))


class ExampleGradients:
    """One parameter's gradients for some examples, from ``vmap``: full, as rows, or as factors."""

    def __init__(self, like: Tensor, found: Gradient | None, calls: Sequence[Call]) -> None:
        self._like = like
        self._found = found
        self._factors = None
        if calls:
            parts = zip(*(call.factors() for call in calls), strict=True)
            deltas, inputs = (torch.cat(part, 1) if len(part) > 1 else part[0] for part in parts)
            positions = deltas.shape[1]
            outs = deltas.shape[2]
            ins = inputs.shape[2]
            if found is None and positions * (outs + ins) < outs * ins:
                self._factors = deltas, inputs
            elif found is None:  # small beside its factors, so cheaper to form
                self._found = deltas.mT @ inputs
            else:  # also used in some other way, as a tied weight is
                dense: Any = torch.func.vmap(Rows.to_dense)(found) if type(found) is Rows else found
                self._found = dense + self._as_parameter(deltas.mT @ inputs)
        self._is_matrix = bool(calls) and found is None

    def _as_parameter(self, matrices: Tensor) -> Tensor:
        _, channels, *window = self._like.shape
        return matrices.unflatten(-1, (*window, channels)).movedim(-1, -1 - len(window))

    def squared_norms(self) -> Tensor:
        if self._factors is not None:
            deltas, inputs = self._factors
            if deltas.shape[1] == 1:
                return _squares(deltas) * _squares(inputs)
            return ((deltas @ deltas.mT) * (inputs @ inputs.mT)).sum((1, 2)).clamp(min=0)
        if isinstance(self._found, Rows):
            return _squares(_working(self._found.distinct_values()))
        assert self._found is not None
        return _squares(_working(self._found))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if self._factors is not None:
            deltas, inputs = self._factors
            total = _each_times(deltas, weights).flatten(0, 1).T @ inputs.flatten(0, 1)
        elif isinstance(self._found, Rows):
            rows = _each_times(_working(self._found.distinct_values()), weights).flatten(0, 1)
            total = rows.new_zeros(self._like.shape).index_add(0, self._found.index.flatten(), rows)
        else:
            assert self._found is not None
            full = _working(self._found)
            total = weights.to(full.dtype) @ full.reshape(full.shape[0], -1)
            total = total.view(full.shape[1:])
        if not self._is_matrix:
            return total
        return self._as_parameter(total)


def embedding_tables(layout: ModuleLayout) -> frozenset[str]:
    """The weights whose gradient can be kept as the rows that were looked up."""
    own = held(layout.params)
    return frozenset(
        place.name
        for place in layout.params
        if isinstance(place.module, nn.Embedding) and place.key == "weight"
        if not _torch.tensor_hooks(own[place.name])
    )


class Factoring(TorchFunctionMode):
    """A `Tap` that cuts the weights of linear layers and convolutions off, and keeps their calls.

    Any other use of such a weight is differentiated as usual.
    """

    def __init__(self, layout: ModuleLayout, names: Collection[str]) -> None:
        super().__init__()
        self._layout = layout
        self._wanted = names
        self._calls: dict[str, list[Call]] = {}

    @contextlib.contextmanager
    def recording(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        params = held(self._layout.params)
        self._names = {
            id(params[name]): name
            for name in self._wanted
            if params[name].is_floating_point() and not _torch.tensor_hooks(params[name])
        }
        self._calls = {}
        self._level = _torch.func_level()
        self._in_forward = True
        with self:
            yield
        self._in_forward = False

    def statistics(self, *_: object) -> dict[str, list[Call]]:
        return self._calls  # the backward pass fills in their deltas

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and not kwargs["scale_grad_by_freq"]:
            kwargs = kwargs | {"sparse": True}  # which `Lookups` takes up, or else is undone
        elif func is F.linear or func in (F.conv1d, F.conv2d, F.conv3d):
            given = dict(zip(_CONVOLUTION, args, strict=False)) | kwargs
            windows = _windows(func, given) if self._can_factor(given) else None
            if windows is not None:
                return self._factored(func, given, windows)
        return func(*args, **kwargs)

    def _can_factor(self, given: dict[str, Any]) -> bool:
        inputs, weight, bias = (given.get(name) for name in _LINEAR)
        return (
            id(weight) in self._names
            and torch.is_grad_enabled()
            and _torch.func_level() == self._level
            and forward_ad.unpack_dual(inputs).tangent is None  # type: ignore[arg-type]
            # Or no backward pass would come by.
            and any(part is not None and part.requires_grad for part in (inputs, bias))
        )

    def _factored(self, func: Callable[..., Tensor], given: dict[str, Any], windows: Any) -> Tensor:
        output = func(**given | {"weight": given["weight"].detach()})
        # Later code may write to either. A hook is lost only if it writes to a view.
        if _torch.is_view(output):
            output = output.clone()
        call = Call(given["input"].detach().clone(), [], windows)
        output.register_hook(functools.partial(self._arrived, call.deltas))
        self._calls.setdefault(self._names[id(given["weight"])], []).append(call)
        return output

    def _arrived(self, deltas: list[Tensor], grad: Tensor | None) -> None:
        if self._in_forward or deltas:
            raise DifferentiatedTwiceError
        if grad is not None:
            deltas.append(grad)


def _windows(func: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`Call.windows`; None for a call that is left to autograd."""
    weight = given["weight"]
    if func is F.linear:
        return () if weight.ndim == 2 else None
    settings = [given.get("stride", 1), given.get("padding", 0), given.get("dilation", 1)]
    is_plain = given.get("groups", 1) == 1 and given["input"].ndim == weight.ndim
    if not is_plain or isinstance(settings[1], str):
        return None
    axes = weight.ndim - 2
    lists = [[one] if isinstance(one, int) else list(one) for one in settings]
    return tuple(zip(weight.shape[2:], *(one * (axes // len(one)) for one in lists), strict=True))
