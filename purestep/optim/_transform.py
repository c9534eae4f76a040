"""The optimizer contract, and the transforms that join other transforms."""

from __future__ import annotations

import contextvars
import itertools
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from purestep._values import bundles, checks, globs, tree
from purestep._values.context import Context
from purestep._values.pickling import by_value
from purestep._values.placement import in_force
from purestep._values.rows import Gradient, Rows, is_rows
from purestep._values.transform_state import evaluated_params
from purestep._values.tree import FrozenMap, Tree

T = TypeVar("T")
Named = Mapping[str, Any]


class Update(Protocol):
    def __call__(
        self, grads: Tree, state: Tree, params: Tree, context: Context | None = None, /
    ) -> tuple[Tree, Tree]: ...


class Transform(NamedTuple):
    """An optimizer, or a part of one, as two pure functions.

    ``init(params) -> state`` and ``update(grads, state, params, context) -> (updates, state)``.
    Updates are added to the parameters. In a step, ``params`` and ``grads`` are dicts by name, and
    a parameter that the loss did not use has no entry in ``grads``.

    >>> def update(grads, state, params, context=None):
    ...     return {name: -0.1 * grad.sign() for name, grad in grads.items()}, state
    >>> sign_descent = optim.Transform(lambda params: (), update)
    """

    init: Callable[[Tree], Tree]
    update: Update

    def __reduce__(self) -> tuple[Any, ...]:
        rising = None
        if isinstance(self.update, FunctionType):
            rising = _UPHILL.get(self.update)
        functions = by_value((self.init, self.update, rising))
        return _unpickled, (functions, may_draw(self), takes_shards(self))


def _unpickled(functions: Any, draws: bool, shards: bool) -> Transform:
    init, update, rising = functions
    transform = _declared(Transform(init, update), draws, shards)
    if rising is None:
        return transform
    return keeping_sign(transform, rising)


# By identity, as functools.wraps would copy an attribute to a user's wrapper.
_DRAW_NOTHING: weakref.WeakValueDictionary[int, Update] = weakref.WeakValueDictionary()
_TAKE_SHARDS: weakref.WeakValueDictionary[int, Update] = weakref.WeakValueDictionary()


def may_draw(transform: Transform) -> bool:
    """Whether its update may draw from the global generators, as any user's code may."""
    return id(transform.update) not in _DRAW_NOTHING


def takes_shards(transform: Transform) -> bool:
    """Whether it gives the same updates when a rank has only shards of the parameters."""
    return id(transform.update) in _TAKE_SHARDS


def _declared(transform: Transform, draws: bool, shards: bool) -> Transform:
    if not draws:
        _DRAW_NOTHING[id(transform.update)] = transform.update
    if shards:
        _TAKE_SHARDS[id(transform.update)] = transform.update
    return transform


def inherited(*parts: Transform) -> dict[str, bool]:
    """What to declare of a transform that only calls others."""
    return {"draws": any(map(may_draw, parts)), "shards": all(map(takes_shards, parts))}


_UPHILL: weakref.WeakKeyDictionary[Any, Callable[[Named], set[str]]] = weakref.WeakKeyDictionary()


def uphill(transform: Transform, params: Named) -> set[str]:
    """The parameters whose update surely has the gradient's sign, and so would raise the loss."""
    is_known = isinstance(transform.update, FunctionType) and transform.update in _UPHILL
    if not is_known:
        return set()
    return _UPHILL[transform.update](params)


def keeping_sign(transform: Transform, where: Callable[[Named], set[str]] = set) -> Transform:
    """Tells `uphill` of a transform: by default, it holds for all of its parameters."""
    _UPHILL[transform.update] = where
    return transform


def require_transform(value: object, name: str) -> None:
    if isinstance(value, torch.optim.Optimizer):
        raise TypeError(
            f"{name} is a torch.optim.{type(value).__name__}, which changes tensors in place. Use "
            "a purestep.optim transform such as optim.adamw(1e-3), or optim.from_torch(cls, ...)."
        )
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        raise TypeError(
            f"{name} must have init and update functions, as optim.adamw(1e-3) has, "
            f"but is {value!r:.80}."
        )


def _is_named(values: Tree) -> bool:
    return (
        type(values) in (dict, FrozenMap)
        and {str}.issuperset(map(type, values))
        and (
            {Tensor}.issuperset(map(type, values.values()))  # much quicker than isinstance
            or all(map(isinstance, values.values(), itertools.repeat((Tensor, Rows))))
        )
    )


def by_name(values: Tree) -> Named:
    """Any tree of tensors as a flat mapping. A None has no entry."""
    if _is_named(values):
        return values
    return tree.named_leaves(values, is_rows)


def shaped_like(template: Tree, named: Named) -> Tree:
    """Undo `by_name`, for a tree that it had to flatten. A name that is gone becomes None."""
    _, structure = tree.flatten(template, is_rows)
    return structure.unflatten(named.get(name) for name in tree.path_names(structure))


def named_transform(
    init: Callable[[Named], Tree],
    update: Callable[[Named, Any, Named, Context | None], tuple[Named, Tree]],
    *,
    draws: bool = True,
    shards: bool = True,
) -> Transform:
    """A transform of any tree, from functions of flat mappings.

    ``draws`` is for `may_draw`, and ``shards`` for `takes_shards`.
    """

    def update_tree(
        grads: Tree, state: Tree, params: Tree, context: Context | None = None
    ) -> tuple[Tree, Tree]:
        named = by_name(grads)
        updates, state = update(named, state, by_name(params), context)
        if named is not grads:
            return shaped_like(grads, updates), state
        return updates, state

    return _declared(Transform(lambda params: init(by_name(params)), update_tree), draws, shards)


def apply_updates(params: T, updates: Tree) -> T:
    """The parameters plus their updates. A parameter without an update stays as it is.

    >>> optim.apply_updates({"a": torch.ones(1), "b": torch.ones(1)}, {"a": torch.ones(1)})
    {'a': tensor([2.]), 'b': tensor([1.])}
    """
    named = by_name(params)
    rows = {name: (named[name], update) for name, update in by_name(updates).items()}
    moved = bundles.map_rows(_add, rows)
    result: Any = named | moved  # type: ignore[operator]
    if named is params:
        return result
    return shaped_like(params, result)


def _add(param: Tensor, update: Gradient) -> Tensor:
    if isinstance(update, Rows):
        return param.index_put((update.index,), _add(param[update.index], update.values))
    moved = param + update
    if moved.dtype is param.dtype:
        return moved
    return moved.to(param.dtype)


def chain(*transforms: Transform) -> Transform:
    """Transforms in turn, each taking the updates of the one before.

    >>> optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
    """
    for position, transform in enumerate(transforms):
        require_transform(transform, f"Argument {position + 1} of chain")

    def update(
        grads: Tree, state: Tree, params: Tree, context: Context | None = None
    ) -> tuple[Tree, Tree]:
        states = []
        for transform, part in zip(transforms, state, strict=True):
            grads, part = transform.update(grads, part, params, context)
            states.append(part)
        return grads, tuple(states)

    def init(params: Tree) -> Tree:
        states = tuple(transform.init(params) for transform in transforms)
        if evaluated_params(states[:-1]):
            raise ValueError(
                "A schedule-free optimizer must come last in its chain, or its average would miss "
                "what follows. Change its lr instead, or give groups their own with partition."
            )
        return states

    def all_keep_sign(params: Named) -> set[str]:
        return set(params).intersection(*(uphill(transform, params) for transform in transforms))

    joined = _declared(Transform(init, update), **inherited(*transforms))
    return keeping_sign(joined, all_keep_sign)


def partition(groups: Mapping[Any, Transform]) -> Transform:
    """A transform for each group of parameters. The first key that matches a name takes it.

    A key is a glob, a tuple of globs, or a function ``(name, param) -> bool`` of the module's own
    parameter. Every trainable parameter needs a group, and every glob a parameter.

    >>> optimizer = optim.partition({"head.*": optim.adamw(1e-3), "*": optim.sgd(1e-4)})
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f"partition takes a dict of globs and transforms, not {groups!r:.80}.")
    groups = dict(groups)
    labels = [label_of(key) for key in groups]
    labels = [f"{x}#{i}" if labels.count(x) > 1 else x for i, x in enumerate(labels)]
    transforms = dict(zip(labels, groups.values(), strict=True))
    for label, transform in transforms.items():
        require_transform(transform, f"The group {label!r} of partition")
    takers = {label: taker_of(key) for label, key in zip(labels, groups, strict=True)}

    def split(params: Named) -> dict[str, dict[str, Tensor]]:
        parts: dict[str, dict[str, Tensor]] = {label: {} for label in labels}
        for name, param in params.items():
            label = next((label for label, takes in takers.items() if takes(name, param)), None)
            if label is not None:
                parts[label][name] = param
        return parts

    def init(params: Named) -> Tree:
        parts = split(params)
        for label, key in zip(labels, groups, strict=True):
            if callable(key) and not parts[label]:
                _warn_of_empty(label, key, params)
            if callable(key) or key == "*":
                continue
            globs.matching(key, params, "partition")
            if not parts[label]:
                raise ValueError(
                    f"Earlier groups of partition take every parameter that {label!r} matches. "
                    "The first match wins, so put this group before them."
                )
        left = [name for name in params if not any(name in part for part in parts.values())]
        if left:
            raise ValueError(
                f"No group of partition covers {tree.listing(left)}. Add a last group '*', "
                "or freeze them with requires_grad_(False)."
            )
        return {label: transforms[label].init(part) for label, part in parts.items()}

    def update(
        grads: Named, state: Tree, params: Named, context: Context | None
    ) -> tuple[Named, Tree]:
        updates: dict[str, Gradient] = {}
        states = {}
        for label, part in split(params).items():
            own = {name: grads[name] for name in part if name in grads}
            own, states[label] = transforms[label].update(own, state[label], part, context)
            updates |= own
        return updates, states

    def own_keeps_sign(params: Named) -> set[str]:
        parts = split(params).items()
        return {name for label, part in parts for name in uphill(transforms[label], part)}

    joined = named_transform(init, update, **inherited(*transforms.values()))
    return keeping_sign(joined, own_keeps_sign)


def _warn_of_empty(label: str, key: Any, params: Named) -> None:
    """A rule such as `norms_and_biases` may well match nothing, but one model's names must."""
    if any(itertools.starmap(taker_of(key), params.items())):
        cause = "Earlier groups take all that it matches, so put it before them."
    elif getattr(key, "_names_parameters", False):
        cause = "Make it from the very model that you train, after any wrapping."
    else:
        return
    checks.warn(f"The group {label!r} of partition gets no parameter. {cause}")


def label_of(key: Any) -> str:
    """The name of a key's group, in the state and in metrics."""
    if callable(key):
        return getattr(key, "__name__", "group")
    return ",".join(globs.as_globs(key))


class _Own:
    """The module's own parameters, which are looked for only if a rule asks."""

    def __init__(self, find: Callable[[], Named]) -> None:
        self._find = find
        self._found: Named | None = None

    def get(self, name: str) -> Tensor | None:
        self._found = self._found or self._find()
        return self._found.get(name)


_OWN: contextvars.ContextVar[_Own | None] = contextvars.ContextVar("own", default=None)


def with_own_parameters(find: Callable[[], Named], function: Callable[..., T], *args: Any) -> T:
    """Calls a function, in which rules such as a `partition`'s get the module's own parameters.

    A state's tensors have neither their class, their attributes nor their identity.
    """
    context = contextvars.copy_context()  # Ctrl-C could keep a reset from running
    context.run(_OWN.set, _Own(find))
    return context.run(function, *args)


def taker_of(key: Any) -> Callable[[str, Tensor], bool]:
    """Whether a key of `partition` takes a parameter, as a function that remembers its answers."""
    taken: dict[str, bool] = {}

    def matches(name: str, param: Tensor) -> bool:
        if name not in taken:
            taken[name] = globs.matches(name, key)
        return taken[name]

    def by_rule(name: str, param: Tensor) -> bool:
        owner = _owner()
        own = None if owner is None else owner.get(name)
        if own is not None:
            taken[name] = bool(key(name, own))
        # A hand-written step calls update by itself, and gets the answer from its init_state.
        if name in taken:
            return taken[name]
        return key(name, _full_shaped(name, param))

    return by_rule if callable(key) else matches


def _owner() -> _Own | None:
    return _OWN.get()  # in a function of its own, as a closure that is pickled must not hold it


def _full_shaped(name: str, param: Tensor) -> Tensor:
    """A rule that goes by shape must not see that of a shard. It can read no values then."""
    placement = in_force()
    if placement is None or name not in placement.specs:
        return param
    return torch.empty(placement.specs[name].shape, dtype=param.dtype, device="meta")
