"""A module that has given its trained weights to a state, so that there is only one copy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from purestep import _torch
from purestep._module.layout import ModuleLayout
from purestep._module.lock import is_borrowing

GIVEN_AWAY = (
    "The model gave its weights to a state, in init(donate=True). For a module with weights, use "
    "ps.to_module(model, state), and to run it with no copy, ps.make_apply. For a second state, "
    "use state.clone() or step.adopt(state)."
)


def give_away(layout: ModuleLayout) -> None:
    """Each trained parameter keeps its class, attributes and identity, on the meta device."""
    # A train() or an eval() that merges an adapter needs the values that it rewrites.
    switched = [layout.own_train.effects(training).rewritten for training in (True, False)]
    given = set(layout.trainable()).difference(*switched)
    for name, param in layout.parameters().items():
        if name in given:
            empty = torch.empty_like(param, device="meta").requires_grad_(param.requires_grad)
            _torch.swap(param, empty)
    # Some operators would take such a weight, and silently give no values.
    for module in {place.module for place in layout.params if place.name in given}:
        module.register_forward_pre_hook(_refuse)
        module.register_state_dict_pre_hook(_refuse)
    layout.edits.accept()


def _refuse(module: nn.Module, *_: Any) -> None:
    if not is_borrowing() and any(x.is_meta for x in module.parameters(recurse=False)):
        raise RuntimeError(GIVEN_AWAY)


def has_donated(modules: Iterable[nn.Module]) -> bool:
    return any(_refuse in _torch.own_hooks(module)[0].values() for module in modules)


def drop_guards(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for hooks in (_torch.own_hooks(module)[0], _torch.state_dict_pre_hooks(module)):
            for key in [key for key, hook in hooks.items() if hook is _refuse]:
                del hooks[key]
