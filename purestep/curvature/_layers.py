"""Layers as matrices, and capturing what flows through them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep._module.layout import ModuleLayout
from purestep._step.gradient import Gradients
from purestep._step.makers import Objective
from purestep._values import tree
from purestep.curvature._linalg import working

Statistics = Callable[..., tree.Tree]


def _batch_normalised(module: Any, x: Tensor) -> Tensor:
    if module.training or module.running_mean is None:
        return F.batch_norm(x, None, None, training=True, eps=module.eps)
    return F.batch_norm(x, module.running_mean, module.running_var, eps=module.eps)


# Each normalises its input x, and then has a unit for each feature: weight·x + bias.
_NORMALISED: dict[type, Callable[[Any, Tensor], Tensor]] = {
    nn.LayerNorm: lambda m, x: F.layer_norm(x, m.normalized_shape, eps=m.eps),
    nn.RMSNorm: lambda m, x: F.rms_norm(x, m.normalized_shape, eps=m.eps),
    nn.GroupNorm: lambda m, x: F.group_norm(x, m.num_groups, eps=m.eps),
    nn.BatchNorm1d: _batch_normalised,
    nn.BatchNorm2d: _batch_normalised,
    nn.BatchNorm3d: _batch_normalised,
}


@tree.node
class Layer:
    """A layer as one matrix: a row for each output, with the bias as a last column."""

    module: str = tree.static()
    weight: str = tree.static()
    bias: str | None = tree.static()
    convolves: bool = tree.static()

    @property
    def names(self) -> tuple[str, ...]:
        if self.bias is None:
            return (self.weight,)
        return (self.weight, self.bias)

    def matrix(self, values: Mapping[str, Tensor]) -> Tensor:
        weight = values[self.weight]
        weight = weight.flatten(1) if weight.ndim > 1 else weight[:, None]
        if self.bias is None:
            return weight
        return torch.cat([weight, values[self.bias][:, None]], 1)

    def between(self, left: Tensor, grads: dict[str, Tensor], right: Tensor) -> dict[str, Tensor]:
        """The `parts` of left·`matrix`·right. Grouped so that `jit` can use the low rank."""
        weight = grads[self.weight].flatten(1)
        if self.bias is None:
            return {self.weight: (left @ (weight @ right)).view(grads[self.weight].shape)}
        bias = left @ grads[self.bias]
        if len(right) == weight.shape[1]:  # the bias has no part in it
            own = left @ (weight @ right)
        else:
            own = left @ (weight @ right[:-1, :-1]) + torch.outer(bias, right[-1, :-1])
            bias = left @ (weight @ right[:-1, -1]) + bias * right[-1, -1]
        return {self.weight: own.view(grads[self.weight].shape), self.bias: bias}

    def parts(self, matrix: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo `matrix`."""
        shape = like[self.weight].shape
        if self.bias is None:
            return {self.weight: matrix.reshape(shape)}
        return {self.weight: matrix[:, :-1].reshape(shape), self.bias: matrix[:, -1]}


def _is_layer(module: Any, norms: bool) -> bool:
    if type(module) in _NORMALISED:  # and no subclass, which may have its features elsewhere
        return norms and len(getattr(module, "normalized_shape", ())) < 2
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)


def find_layers(model: nn.Module, params: Mapping[str, Tensor], norms: bool = False) -> list[Layer]:
    """The layers whose weight is trained, real, and not tied to another module's."""
    layout = ModuleLayout(model)
    owners = [place.name for place in layout.params]
    untied = [p for p in layout.params if p.name in params and owners.count(p.name) == 1]
    own = {(id(place.module), place.key): place.name for place in untied}
    layers = []
    for name, module in layout.modules.items():
        weight = own.get((id(module), "weight"))
        if weight and _is_layer(module, norms) and not params[weight].is_complex():
            bias = own.get((id(module), "bias"))
            layers.append(Layer(name, weight, bias, isinstance(module, nn.Conv2d)))
    return layers


def _patches(module: Any, images: Tensor) -> Tensor:
    """What a convolution sees at each position, as [examples, positions, features]."""
    reach = [d * (k - 1) for d, k in zip(module.dilation, module.kernel_size, strict=True)]
    if isinstance(module.padding, str):
        sides = [(r // 2, r - r // 2) if module.padding == "same" else (0, 0) for r in reach]
    else:
        sides = [(pad, pad) for pad in module.padding]
    mode = "constant"
    if module.padding_mode != "zeros":
        mode = module.padding_mode
    padded = F.pad(images if images.ndim == 4 else images[None], (*sides[1], *sides[0]), mode)
    return F.unfold(padded, module.kernel_size, module.dilation, 0, module.stride).mT


def _by_position(module: nn.Module, values: Tensor) -> Tensor:
    """A layer's outputs, or inputs of their form, as [examples, positions, features]."""
    if isinstance(module, nn.Conv2d):
        return (values if values.ndim == 4 else values[None]).flatten(2).mT
    if type(module) in _NORMALISED and not hasattr(module, "normalized_shape"):
        return values.unsqueeze(-1).flatten(2).mT
    if values.ndim > 2:
        return values.flatten(1, -2)
    return values.reshape(-1, 1, values.shape[-1])


def _side_by_side(calls: list[Tensor]) -> Tensor:
    """Several calls of a layer count as more positions; or, on other rows, as more examples."""
    if len(calls) == 1:
        return calls[0]
    if all(call.shape[0] == calls[0].shape[0] for call in calls):
        return torch.cat(calls, 1)
    return torch.cat([call.flatten(0, 1) for call in calls])[:, None]


def _joined(module: nn.Module, calls: Iterable[Tensor]) -> Tensor:
    """The outputs of a layer's calls, or their gradients, as [examples, positions, features]."""
    return working(_side_by_side([_by_position(module, call.detach()) for call in calls]))


class Tapping(NamedTuple):
    """A `Tap` from its two halves."""

    recording: Callable[[Mapping[str, nn.Module]], contextlib.AbstractContextManager[object]]
    statistics: Statistics


@dataclasses.dataclass
class Capture:
    """The inputs and outputs of layers in one forward pass, and the model's prediction."""

    layers: Sequence[Layer]
    predictor: str | None = None
    """The module whose output is the prediction. By default, the last to return."""

    def run(self, objective: Objective, statistics: Statistics, params: Any = None) -> Gradients:
        """One pass, with ``statistics(loss, weight, params, scale)`` of what the layers saw."""
        return objective(params, _tap=Tapping(self.recording, statistics))

    @contextlib.contextmanager
    def recording(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        self._modules = modules
        # Under each layer's weight, a tensor for each call.
        self._inputs: dict[str, list[Tensor]] = {}
        self._outputs: dict[str, list[Tensor]] = {}
        self.prediction: Tensor | None = None
        self.predicted_by: nn.Module | None = None
        self.unreached: list[str] = []
        self.ends_in_convolution = False
        if self.predictor is not None and self.predictor not in modules:
            known = tree.listing(filter(None, modules))
            raise ValueError(f"output={self.predictor!r} is no module. See {known}.")
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                module = modules[layer.module]
                hook = functools.partial(self._record, layer.weight)
                handle = module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                stack.enter_context(handle)
            for name, module in modules.items():
                takes_hooks = not isinstance(module, torch.jit.ScriptModule)
                if takes_hooks and self.predictor in (None, name):
                    stack.enter_context(module.register_forward_hook(self._predicted))
            yield

    def _record(self, name: str, module: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        given = (args[0] if args else kwargs.get("input", kwargs.get("x"))).detach()
        normalised = _NORMALISED.get(type(module))
        if normalised:  # here, where ranks may share BatchNorm
            given = normalised(module, given)
        else:
            self.ends_in_convolution = isinstance(module, nn.Conv2d)
        self._inputs.setdefault(name, []).append(given)
        self._outputs.setdefault(name, []).append(output)
        return output.clone()  # an activation may overwrite it

    def _predicted(self, module: nn.Module, args: Any, output: Any) -> None:
        output = getattr(output, "logits", output)
        # A criterion that is a module returns after the model, but gives a scalar.
        if isinstance(output, Tensor) and output.ndim and output.requires_grad:
            if output is not self.prediction:  # and not a container that hands it on
                self.predicted_by = module
            self.prediction = output

    @property
    def called(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.weight in self._outputs]

    def inputs(self, layer: Layer, *, ones: bool = True) -> Tensor:
        """[examples, positions, features], with a last feature of 1 for a bias."""
        module = self._modules[layer.module]
        calls = self._inputs[layer.weight]
        shaped = _patches if layer.convolves else _by_position
        inputs = working(_side_by_side([shaped(module, call) for call in calls]))
        if layer.bias and ones:
            return F.pad(inputs, (0, 1), value=1.0)
        return inputs

    def outputs(self, layer: Layer) -> Tensor:
        return _joined(self._modules[layer.module], self._outputs[layer.weight])

    def normalises(self, layer: Layer) -> bool:
        return type(self._modules[layer.module]) in _NORMALISED

    def precision(self, layer: Layer) -> float:
        """The relative rounding error of the layer's arithmetic."""
        return torch.finfo(self._outputs[layer.weight][0].dtype).eps

    def pulled_back(self, source: Tensor, seed: Tensor | None) -> dict[str, Tensor]:
        """The gradient of Σ seed·source at each layer's output, shaped like `outputs`."""
        outputs = [out for layer in self.called for out in self._outputs[layer.weight]]
        if not outputs:
            return {}
        if seed is not None:
            seed = seed.to(source.dtype)
        found = torch.autograd.grad(source, outputs, seed, retain_graph=True, allow_unused=True)
        grads = iter(found)
        pulled = {}
        self.unreached = []
        for layer in self.called:
            calls = [(out, next(grads)) for out in self._outputs[layer.weight]]
            if all(grad is None for _, grad in calls):
                self.unreached.append(layer.weight)
            filled = [torch.zeros_like(out) if grad is None else grad for out, grad in calls]
            pulled[layer.weight] = _joined(self._modules[layer.module], filled)
        return pulled

    def deltas(self, loss: Tensor, weight: Tensor, scale: Tensor | None) -> dict[str, Tensor]:
        """`pulled_back` of each example's own loss: that of the mean, times the batch's weight."""
        factor = weight if scale is None else weight / scale
        return {name: grad * factor for name, grad in self.pulled_back(loss, scale).items()}
