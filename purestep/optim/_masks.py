"""Transforms that give another transform only some of the gradients."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from purestep._values import checks, globs
from purestep._values.context import Context, Window
from purestep._values.tree import Tree
from purestep.optim._transform import (
    Named,
    Transform,
    inherited,
    keeping_sign,
    label_of,
    named_transform,
    require_transform,
    taker_of,
    uphill,
)

_LEAVE_TRAINABLE = "Leave requires_grad on for layers that are to start later."


def masked(transform: Transform, mask: Any) -> Transform:
    """A transform for some parameters only. The updates of the others pass through unchanged.

    ``mask`` is a glob, a tuple of globs, or a function ``(name, param) -> bool``.

    >>> decay = optim.masked(optim.add_decayed_weights(0.1), lambda name, param: param.ndim > 1)
    >>> adamw = optim.chain(optim.scale_by_adam(), decay, optim.scale_by_learning_rate(1e-3))
    """
    require_transform(transform, "The first argument of masked")
    label = label_of(mask)
    takes = taker_of(mask)

    def chosen(params: Named) -> dict[str, Tensor]:
        return {name: param for name, param in params.items() if takes(name, param)}

    def init(params: Named) -> Tree:
        _require_match(mask, params, "masked")
        return {label: transform.init(chosen(params))}

    def update(
        grads: Named, state: Tree, params: Named, context: Context | None
    ) -> tuple[Named, Tree]:
        part = chosen(params)
        own = {name: grad for name, grad in grads.items() if name in part}
        own, inner = transform.update(own, state[label], part, context)
        others = {name: grad for name, grad in grads.items() if name not in part}
        return others | own, {label: inner}

    def keeps_sign(params: Named) -> set[str]:
        part = chosen(params)
        return (params.keys() - part.keys()) | uphill(transform, part)

    return keeping_sign(named_transform(init, update, **inherited(transform)), keeps_sign)


def unfreeze(transform: Transform, starts: Mapping[Any, int | Window]) -> Transform:
    """An optimizer that leaves some parameters alone until a later step.

    ``starts`` has keys as `partition` has, and the first that matches a parameter decides. A value
    is the first step at which to train, or a `Window`. Until then the optimizer does not see the
    gradient, so the parameter neither moves, decays, counts updates nor adds to a clipped norm.
    Parameters that no key matches train throughout. The state is that of ``transform``.

    >>> starts = {"body.*": 100, "stem.*": ps.Window(start_epoch=2)}
    >>> optimizer = optim.unfreeze(optim.adamw(1e-3), starts)
    """
    require_transform(transform, "The first argument of unfreeze")
    if not isinstance(starts, Mapping):
        raise TypeError(f"unfreeze takes a dict such as {{'body.*': 100}}, not {starts!r:.80}.")
    rules = [(key, taker_of(key), _as_window(key, start)) for key, start in starts.items()]

    def rule_for(name: str, param: Tensor) -> int | None:
        return next((at for at, (_, takes, _) in enumerate(rules) if takes(name, param)), None)

    def init(params: Named) -> Tree:
        used = {rule_for(name, param) for name, param in params.items()}
        for at, (key, _, _) in enumerate(rules):
            _require_match(key, params, "unfreeze", _LEAVE_TRAINABLE)
            if at not in used and not callable(key) and key != "*":
                raise ValueError(
                    f"Earlier keys of unfreeze take every parameter that {label_of(key)!r} "
                    "matches. The first match wins, so put this key before them."
                )
        return transform.init(params)

    def update(
        grads: Named, state: Tree, params: Named, context: Context | None
    ) -> tuple[Named, Tree]:
        if context is None:
            raise ValueError(
                "unfreeze needs a fourth argument to update(): ps.Context(state.step, state.epoch)."
            )
        # Decided on the host: jit keeps a graph for each outcome.
        closed = {at for at, (_, _, window) in enumerate(rules) if not window.contains(context)}
        if closed:
            grads = {n: grad for n, grad in grads.items() if rule_for(n, params[n]) not in closed}
        return transform.update(grads, state, params, context)

    gated = named_transform(init, update, **inherited(transform))
    return keeping_sign(gated, functools.partial(uphill, transform))


def _as_window(key: Any, start: int | Window) -> Window:
    if isinstance(start, Window):
        return start
    return Window(start_step=checks.whole_number(f"The start of {label_of(key)!r}", start, least=0))


def _require_match(key: Any, params: Named, owner: str, advice: str = "") -> None:
    if not callable(key) and key != "*":
        globs.matching(key, params, owner, advice)
