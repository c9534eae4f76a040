"""Lending the state's tensors to the user's own module for one call."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import attributes
from purestep._module.layout import ModuleLayout, Place, held, joined
from purestep._module.lock import LOCK
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.checks import WarnOnce
from purestep._values.tree import Tree


class PureModule:
    """A module, with the modes and the trainable parameters that it had when the step was made."""

    def __init__(self, model: nn.Module) -> None:
        with LOCK:
            self.layout = layout = ModuleLayout(model)
            self.trainable, self.began_on_meta = layout.trainable(), layout.is_on_meta()
            self.modes = {training: self._modes_in(training) for training in (True, False)}
            self.attributes = attributes.Attributes(layout.modules)
            _refuse_shared_memory(layout)
        self.empty_buffers = [
            Place(joined(prefix, key), module, _torch.own_buffers(module), key)
            for prefix, module in layout.modules.items()
            for key, value in _torch.own_buffers(module).items()
            if value is None
        ]
        self.warn_once = WarnOnce()

    def _modes_in(self, training: bool) -> list[tuple[nn.Module, bool]]:
        """A model in training mode keeps the parts that its owner put in eval mode."""
        before = [(module, module.training) for module in self.layout.modules.values()]
        if training and self.layout.model.training:
            return before
        self.layout.model.train(training)
        modes = [(module, module.training) for module, _ in before]
        for module, mode in before:
            module.training = mode
        return modes

    def was_refrozen(self) -> bool:
        with LOCK:
            return self.layout.trainable() != self.trainable

    def warn_of_lost(self, names: list[str]) -> None:
        self.warn_once(
            f"The model sets {tree.listing(names)} during a step. A pure step undoes that, so the "
            "next step will not see it. To carry a value from step to step, register it as a "
            "buffer when the model is built; for a cache or a record, ignore this."
        )


class Loan:
    """A context in which a module holds copies of a state's tensors. Afterwards it is as before.

    The caller holds `LOCK`. ``trained`` names the parameters that get gradients, and is None in
    evaluation. ``keep_graph`` says that the caller's caller is differentiating.

    Attributes:
        own: The module's own parameters.
        params: The copies in their place.
    """

    def __init__(
        self,
        module: PureModule,
        params: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor],
        trained: Collection[str] | None,
        keep_graph: bool,
    ) -> None:
        self._module, self._training, self._keep_graph = module, trained is not None, keep_graph
        self._given, self._tracer = (params, buffers), tracer()
        self.own = module.layout.check_state(params, buffers)
        self.params = {
            name: self._stand_in(param, self.own[name], name in (trained or ()))
            for name, param in params.items()
        }
        self._buffers = {name: self._copy(buffer, keep_graph) for name, buffer in buffers.items()}

    def _copy(self, tensor: Tensor, attached: bool) -> Tensor:
        return self._tracer.clone(
            tensor if attached or not tensor.requires_grad else tensor.detach()
        )

    def _stand_in(self, param: Tensor, own: Tensor, is_trained: bool) -> Tensor:
        param = param if param.dtype is own.dtype else param.to(own.dtype)
        lent = self._copy(param, self._keep_graph or (is_trained and _torch.under_func_transform()))
        if is_trained:
            if not lent.requires_grad:
                lent.requires_grad_()
            for hook in _torch.tensor_hooks(own):
                lent.register_hook(hook)
        return lent

    def __enter__(self) -> nn.Module:
        module, layout = self._module, self._module.layout
        self._tracer.watch_modules(layout.modules)
        lent: list[tuple[Any, str, Any]] = [
            *[(store, key, self.params[name]) for name, _, store, key in layout.params],
            *[(store, key, self._buffers[name]) for name, _, store, key in layout.buffers],
            *[(store, key, None) for _, _, store, key in module.empty_buffers],
            *layout.compiled_children,
        ]
        for part, mode in module.modes[self._training]:
            if part.training is not mode:
                store = vars(part) if "training" in vars(part) else _Attributes(part)
                lent.append((store, "training", mode))
            if vars(part).get(_torch.COMPILED_CALL) is not None:
                lent.append((vars(part), _torch.COMPILED_CALL, None))
        # Validation reads values on the host, and raises on the NaN that a step should skip.
        lent.append((_Attributes(torch.distributions.Distribution), _torch.VALIDATES, False))
        self._originals = [(store, key, store[key]) for store, key, _ in lent]
        for store, key, value in lent:
            store[key] = value
        module.attributes.remember()
        return layout.model

    def __exit__(self, error_type: object, *error: object) -> None:
        module = self._module
        lost, kept = module.attributes.restore()
        lost += [name for name, _, store, key in module.empty_buffers if store[key] is not None]
        for store, key, value in self._originals:
            store[key] = value
        if error_type is not None or not self._training:
            return
        if lost:
            module.warn_of_lost(lost)
        if kept:
            module.warn_once(
                f"The model moves {tree.listing(kept)} on during a step. That is outside the "
                "state, so the step is not pure and will not resume exactly. Use a buffer, or for "
                "random numbers the global generators."
            )

    def written(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Before the loan ends: the parameters and the buffers that the module has changed."""
        layout, (params, buffers) = self._module.layout, self._given
        return (
            self._written(layout.params, self.params, params, False),
            self._written(layout.buffers, self._buffers, buffers, self._keep_graph),
        )

    def _written(
        self, places: list[Place], lent: dict[str, Tensor], old: Mapping[str, Tensor], graph: bool
    ) -> dict[str, Tensor]:
        written: dict[str, Tensor] = {}
        for name, module, store, key in places:
            now = store[key]
            if now is lent[name] and (name in written or not self._tracer.was_written(now)):
                continue
            if now is not None and now.shape == old[name].shape:
                written[name] = _rewritten(old[name], now if graph else now.detach())
            elif _torch.is_persistent(module, key):
                raise ValueError(
                    f"The model changes {name} from {tree.describe(old[name])} to "
                    f"{tree.describe(now)}, but a state's shapes are fixed. Allocate it at its "
                    "largest size, or register it with persistent=False if it is a cache."
                )
            else:
                self._module.warn_of_lost([name])
        return written


class _Attributes:
    """An object's attributes as items: for a class, or a scripted module's mode."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> object:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._owner, key, value)


def _rewritten(old: Tensor, now: Tensor) -> Tensor:
    if now.dtype is old.dtype and not (old.requires_grad or _torch.under_func_grad()):
        return now
    # Where nothing changed, keep the float32 master weight, and its history.
    return torch.where(now == old.to(now.dtype), old, now.to(old.dtype))


def _refuse_shared_memory(layout: ModuleLayout) -> None:
    """Tensors that share memory move together in torch, but would be separate leaves of a state."""
    tensors = held(layout.params) | held(layout.buffers)
    for prefix, module in layout.modules.items():
        for key, value in vars(module).items():
            is_constant = isinstance(value, Tensor) and not value.requires_grad
            if is_constant and not attributes.is_derived(module, key):
                tensors[joined(prefix, key)] = value
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.numel() * t.itemsize, name)
        for name, t in tensors.items()
        if type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided
        if t.numel() and not t.is_meta
    )
    for (_, end, one), (start, _, other) in itertools.pairwise(spans):
        if start < end and (tensors[one].requires_grad or tensors[other].requires_grad):
            raise ValueError(
                f"{one} and {other} share memory, but a state would keep them apart. Tie weights "
                "by assigning the parameter itself, as in b.weight = a.weight; or clone one."
            )


def is_differentiated(params: Mapping[str, Tensor]) -> bool:
    """Whether the caller is differentiating through this call."""
    if _torch.under_func_transform():
        return _torch.under_func_grad()
    return torch.is_grad_enabled() and any(param.requires_grad for param in params.values())


def private_batch(batch: Tree, device: torch.device) -> Tree:
    """A copy of the batch for the loss to write to, if it likes."""
    values, structure = tree.flatten(batch)
    for at, value in enumerate(values):
        if not isinstance(value, Tensor):
            continue
        # Lengths and other integers often stay on the host on purpose.
        if (
            value.device != device
            and value.ndim
            and (value.is_floating_point() or not value.is_cpu)
        ):
            name = "/".join(filter(None, ["batch", tree.path_names(structure)[at]]))
            raise ValueError(
                f"{name} is on {value.device}, but the state is on {device}. "
                "Move the batch, as fit and evaluate do, or the state with state.to(device)."
            )
        tracked = value.requires_grad and not _torch.under_func_transform()
        values[at] = tracer().clone(value.detach() if tracked else value)
    return structure.unflatten(values)
