"""Calling a model's own ``train()``, which may do more than set modes, without changing it.

A state holds the weights as they are in training mode. An adapter that ``eval()`` merges into its
weight is not merged there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._module.attributes import Carrier, Places
from purestep._module.lock import UNDO_STACK, Borrowed, leaves_no_trace
from purestep._values import tree

_TENSOR: Any = Tensor
_SETS_REQUIRES_GRAD = (_TENSOR.requires_grad.__set__, Tensor.requires_grad_)
_DESCRIBES = (_TENSOR.device.__get__, _TENSOR.dtype.__get__, _TENSOR.shape.__get__)  # with no copy


class _Sandbox(TorchFunctionMode):
    """Gives code copies in the place of ``spared`` tensors, and only notes what it freezes."""

    def __init__(self, spared: Collection[Tensor] = ()) -> None:
        super().__init__()
        self._spared = {id(tensor): tensor for tensor in spared}
        self.copies: dict[int, Tensor] = {}
        self.requires_grad: dict[int, bool] = {}

    def _spare(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._spared and id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor.detach().clone()
        return self.copies.get(id(tensor), tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SETS_REQUIRES_GRAD:
            self.requires_grad[id(args[0])] = all([*args[1:], *(kwargs or {}).values()])
            return args[0]
        if func == _TENSOR.requires_grad.__get__:
            return self.requires_grad.get(id(args[0]), func(*args))
        if func in _DESCRIBES:
            return func(*args)
        args, kwargs = tree.map_tensors(self._spare, (args, kwargs or {}))
        # Neither a trace, vmap nor a tensor's version sees what is done through .data.
        if func == _TENSOR.data.__get__:
            return args[0].detach()
        if func == _TENSOR.data.__set__ and tree.describe(args[0]) == tree.describe(args[1]):
            return args[0].detach().copy_(args[1].detach())
        return func(*args, **kwargs)


class Effects(NamedTuple):
    """What ``train()`` or ``eval()`` would do, with tensors by name."""

    modes: list[bool]
    requires_grad: dict[str, bool]
    rewritten: dict[str, Tensor]


class OwnTrain:
    """The ``train()`` of a model. ``places`` are those of its parameters and buffers."""

    def __init__(self, modules: Mapping[str, nn.Module], places: Sequence[Any]) -> None:
        self._named = modules
        self._places = places
        self._model = modules[""]
        self._modules = list(modules.values())
        self.is_plain = all(map(_torch.has_plain_train, self._modules))
        """Whether it does nothing but set every module's mode."""

    def _tensors(self) -> list[Tensor]:
        return [place.store[place.key] for place in self._places]

    @leaves_no_trace
    def effects(self, training: bool) -> Effects:
        if self.is_plain:
            return Effects([training] * len(self._modules), {}, {})
        with Borrowed():
            own = self._tensors()
            self.push_undo([])
            with _Sandbox(own) as sandbox:
                if training:
                    self._model.train()
                else:
                    self._model.eval()

            effects = Effects([module.training for module in self._modules], {}, {})
            for (name, _, store, key), old in zip(self._places, own, strict=True):
                if id(old) in sandbox.requires_grad:
                    effects.requires_grad[name] = sandbox.requires_grad[id(old)]
                new = dict(store.items()).get(key)
                if new is old and id(old) in sandbox.copies:
                    new = sandbox.copies[id(old)]
                    if not _torch.version(new):
                        new = old
                if new is not old and new is not None and new.shape == old.shape:
                    effects.rewritten[name] = new.detach()
            return effects

    def push_undo(self, undone: list[object]) -> None:
        """Makes `unwind` put back the model's attributes, modes, tensors and layers."""
        modes = [module.training for module in self._modules]
        # Apart from the attributes, as a scripted module's mode is in C++.
        UNDO_STACK.append(functools.partial(self._set_modes, modes))
        UNDO_STACK.append(functools.partial(Carrier(self._attribute_places, {}).undo, undone))

    @functools.cached_property
    def _attribute_places(self) -> Places:
        return Places(self._named)

    def _set_modes(self, modes: Sequence[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            if module.training != mode:
                module.training = mode

    def begin(self) -> None:
        """Calls ``train()`` for all but its effect on tensors, which a state has had already."""
        tensors = self._tensors()
        with _Sandbox(tensors):
            self._model.train()
        for place, tensor in zip(self._places, tensors, strict=True):
            place.store[place.key] = tensor

    def evaluate(self) -> None:
        """After `begin`, calls ``eval()``, which may write to the tensors."""
        with _Sandbox():
            self._model.eval()

    def switch(self, wishes: Sequence[bool | None], calls: bool = True) -> bool:
        """After `begin`, gives each module its wished mode, if any. Says if one had another."""
        pairs = zip(self._modules, wishes, strict=True)
        modes = [module.training if wish is None else wish for module, wish in pairs]
        differs = modes != [module.training for module in self._modules]
        with _Sandbox():
            for module, mode in zip(self._modules, modes, strict=True):  # parents come first
                if calls and module.training != mode:
                    module.train(mode)
        self._set_modes(modes)
        return differs
