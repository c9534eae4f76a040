"""The training state.

To its users a state is only data. So that a compiled call need not build or check its fields, the
object may stand in for them, and `TrainState.__getattr__` then makes good the difference:

- Packed: it has a call's flat results, and builds its fields when one is first read.
- Parked: its large fields are elsewhere, and are fetched when one is read.
- Donated: a call has reused its memory, and reading it raises. It is `IN_USE` during that call.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from purestep import pickled
from purestep._values import carried, checks, globs, tree
from purestep._values.ranks import Ranks
from purestep._values.tree import FrozenMap, Tree

HOST_FIELDS = ("step", "epoch", "seed", "counters")
CURSOR = "cursor"
"""The counter of the batches that `fit` has taken from the current epoch."""
IN_USE = "_in_use"
"""The mark on a state whose memory a running call is overwriting."""
_MAPPINGS = ("params", "buffers", "ema", "counters")
DONATED = (
    "was donated to a function made with ps.jit(..., donate=True), which reused its memory. "
    "Use the state that the call returned, or pass state.clone() to keep the old one."
)


@pickled.by_name
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class TrainState:
    """All that training changes, as one immutable pytree of tensors.

    Attributes:
        params: Parameters by the module's names. Tied parameters appear once, and frozen ones
            share the module's memory.
        buffers: Buffers, likewise. The attributes that the model has changed travel with them.
        ema: The moving average of both; empty without one.
        opt_state: The optimizer's state; with named phases, a dict of them.
        scaler: The loss scale, or None; with named phases, a dict of them.
        pending: Gradients that wait for the end of an accumulation, or None.
        grads_state: The state of the gradient maker, such as curvature, or None.
        extras: A dict for anything else that a step carries.
        ranks: This process's place among several, or None.
        samples: The number of examples seen.
        step: The number of calls of the step so far.
        epoch: The number of epochs that `fit` has finished.
        seed: With ``step``, the source of all randomness in a step.
        counters: Other counts that the host decides by, such as the position in the epoch.

    The last four always stay on the host, so ``int(state.step)`` never waits for a device.

    >>> state = ps.init_state(nn.Linear(3, 2), optim.sgd(0.1), seed=7)
    >>> state.replace(epoch=2)
    TrainState(step=0, epoch=2, seed=7, params=8 in 2 tensors, buffers=0, device=cpu)
    """

    params: FrozenMap
    buffers: FrozenMap
    ema: FrozenMap
    opt_state: Tree
    scaler: Tree
    pending: Tree
    grads_state: Tree
    extras: dict[str, Tree]
    ranks: Ranks | None
    samples: Tensor
    step: Tensor
    epoch: Tensor
    seed: Tensor
    counters: FrozenMap
    _non_persistent = _frozen = None  # `Names`, if the state knows them

    def __init__(self, params: Mapping[str, Tensor], **fields: Any) -> None:
        device = next(iter(params.values())).device if params else None
        defaults: dict[str, Any] = {
            **dict.fromkeys(("buffers", "ema"), FrozenMap()),
            **dict.fromkeys(("opt_state", "scaler", "pending", "grads_state", "ranks"), None),
            **dict.fromkeys(("step", "epoch", "seed"), 0),
            "extras": {},
            "samples": torch.zeros((), dtype=torch.int64, device=device),
            "counters": {CURSOR: counter()},
        }
        vars(self).update(_normalized({"params": params, **defaults, **fields}))

    def replace(self, **changes: Any) -> TrainState:
        """A state with other values in some fields. It shares the rest with this one."""
        for name, given in changes.items():
            if type(given) is dict and name in ("params", "buffers", "ema"):
                old = getattr(self, name)
                # The order is part of the structure, and should not follow that of a caller's dict.
                if given.keys() == old.keys():
                    given = {key: given[key] for key in old}
                if name == "buffers":  # a dict has no place for the attributes, so they stay
                    given = carried.with_attributes(given, carried.attributes_of(old))
                changes[name] = given
            elif name == "samples" and isinstance(given, int):
                changes[name] = torch.full_like(self.samples, given)
        _ = self.params  # unpacks the state, or raises if it was donated
        state = object.__new__(TrainState)
        vars(state).update(vars(self), **_normalized(changes))
        vars(state).pop("_packed", None)  # another thread may be half way through unpacking
        return state

    def reset_attributes(self, *names: str) -> TrainState:
        """The state without some attributes that the model has changed, or by default without all.

        The next call then finds the module's own values. ``names`` are globs.

        >>> def loss_fn(model, x):
        ...     model.calls = getattr(model, "calls", 0) + 1
        ...     return model(x).mean()
        >>> init, step = ps.make_step(model := nn.Linear(1, 1), loss_fn, optim.sgd())
        >>> state, _ = step(init(), torch.ones(1, 1))
        >>> ps.to_module(model, state).calls
        1
        >>> hasattr(ps.to_module(model, state.reset_attributes("calls")), "calls")
        False
        """
        own = {name.removesuffix("[:]") for name in carried.attributes_of(self.buffers)}
        for name in names:  # one that the model has not set yet is no mistake
            near = [x for x in own if x.endswith(f".{name}")]
            if near and name not in own:
                raise ValueError(f"The state carries no {name!r}. Did you mean {min(near)!r}?")
        kept = {
            name: packed
            for name, packed in carried.attributes_of(self.buffers).items()
            if names and not globs.matches(name.removesuffix("[:]"), names)
        }
        return self.replace(buffers=carried.with_attributes(self.buffers, kept))

    @property
    def device(self) -> torch.device:
        """The device of everything but the host's counters."""
        return self.samples.device

    def to(self, device: torch.device | str | int) -> TrainState:
        """The same state on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError("state.to() takes a device. For a dtype, use precision=ps.Precision().")
        moving = {name: getattr(self, name) for name in FIELDS if name not in HOST_FIELDS}
        frozen = {id(leaf): _moved_once(leaf, device) for leaf in frozen_tensors(self)}
        moved = tree.map_tensors(
            lambda leaf: frozen[id(leaf)] if id(leaf) in frozen else leaf.to(device), moving
        )
        return self.replace(**moved)

    def clone(self) -> TrainState:
        """A copy that outlives this state's donation. Only the frozen weights are shared."""
        frozen = set(map(id, frozen_tensors(self)))
        return tree.map_tensors(lambda leaf: leaf if id(leaf) in frozen else leaf.clone(), self)

    def __getattr__(self, name: str) -> Any:
        # Reached only when a field is absent: the state is packed or parked, or it was donated.
        values = vars(self)
        if name not in FIELDS:
            raise AttributeError(f"TrainState has no attribute {name!r}.")
        if "_donated" in values:
            raise RuntimeError(f"This state {DONATED}")
        fetch = values.get("_parked")
        if fetch is not None:
            for field, value in vars(fetch()).items():
                values.setdefault(field, value)
            values.pop("_parked", None)
        packed = values.get("_packed")
        if packed is not None and name in packed[0].counter_positions:
            return packed[1][packed[0].counter_positions[name]]
        unpack(self)
        return values[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # A queue pickles in a thread of its own. These aliases keep a later call from taking the
        # memory, and a call that has begun to has marked the state.
        aliases: dict[int, Tensor] = {}

        def alias(leaf: Tensor) -> Tensor:
            if leaf.requires_grad:
                return leaf
            return aliases.setdefault(id(leaf), leaf.detach())

        fields = vars(tree.map_tensors(alias, self))
        if IN_USE in vars(self) or is_donated(self):
            raise RuntimeError(f"This state {DONATED}")
        return pickled.new, ("TrainState",), fields

    def __repr__(self) -> str:
        if is_donated(self):
            return "TrainState(donated)"
        try:
            size = sum(param.numel() for param in self.params.values())
            step, epoch, seed = (c.tolist() for c in (self.step, self.epoch, self.seed))
            device = self.device
        except (AttributeError, RuntimeError):  # mapped to other leaves, or inside a trace
            return f"TrainState(params={len(self.params)} leaves)"
        parts = "".join(f", with {name}" for name in ("ema", "scaler") if getattr(self, name))
        return (
            f"TrainState(step={step}, epoch={epoch}, seed={seed}, params={size:,} in "
            f"{len(self.params)} tensors, buffers={len(self.buffers)}, device={device}{parts})"
        )


FIELDS = tuple(field.name for field in dataclasses.fields(TrainState))
_all_fields = operator.attrgetter(*FIELDS)


def counter(value: int = 0) -> Tensor:
    """A count that stays on the host."""
    return torch.full((), value, dtype=torch.int64, device="cpu")


def frozen_tensors(values: Tree) -> list[Any]:
    """The frozen weights of each state in a tree, in ``params`` and in ``ema``, each once."""
    parts = tree.flatten(values, lambda part: type(part) is TrainState)[0]
    found = {}
    for state in (part for part in parts if type(part) is TrainState):
        names: Iterable[str] = state._frozen or ()
        for weights in (state.params, state.ema):
            found.update({id(weights[name]): weights[name] for name in names if name in weights})
    return list(found.values())


def plain_parts(name: str, weight: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a state holds of a frozen weight: itself, or those that it wraps."""
    if not hasattr(weight, "__tensor_flatten__"):
        yield name, weight
        return
    for key in weight.__tensor_flatten__()[0]:
        yield from plain_parts(f"{name}.{key}", getattr(weight, key))


def is_repeated(tensor: Tensor) -> bool:
    """Whether all members of a population have this weight from the same memory."""
    return tensor.layout is torch.strided and tensor.stride()[:1] == (0,)


def _moved_once(tensor: Tensor, device: Any) -> Tensor:
    if not is_repeated(tensor):
        return tensor.to(device)
    return tensor[0].to(device).expand_as(tensor)


def _normalized(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if name not in FIELDS:
            raise TypeError(
                f"TrainState has no field {name!r}. Its fields are {', '.join(FIELDS)}; "
                "keep values of your own in extras."
            )
        if name in _MAPPINGS and type(value) not in (FrozenMap, carried.Buffers):
            fields[name] = FrozenMap(value or {})
        elif name in ("step", "epoch", "seed") and not isinstance(value, Tensor):
            fields[name] = counter(checks.whole_number(name, value, least=0) % 2**63)
    return fields


def _take_apart(state: TrainState) -> tuple[Any, ...]:
    return _all_fields(state), (state._non_persistent, state._frozen), FIELDS


def _put_together(roles: Any, values: Iterable[Any]) -> TrainState:
    state = object.__new__(TrainState)
    vars(state).update(zip(FIELDS, values, strict=True))
    vars(state).update(_non_persistent=roles[0], _frozen=roles[1])
    return state


tree.register(TrainState, _take_apart, _put_together)


def with_attributes(state: TrainState, attributes: Mapping[str, Any]) -> TrainState:
    """The state, with these in the place of the attributes that it carries."""
    buffers = carried.with_attributes(state.buffers, attributes)
    if buffers is state.buffers:
        return state
    return state.replace(buffers=buffers)


def packed_state(layout: Any, leaves: Sequence[Tensor], attributes: Any) -> TrainState:
    """A state that builds its fields when one is first read.

    Until then nobody else holds its tensors, so a compiled step can take them back unchecked.
    """
    state = object.__new__(TrainState)
    state.__dict__["_packed"] = (layout, leaves, attributes)
    return state


def packed_leaves(state: TrainState) -> tuple[Any, Sequence[Tensor], Any] | None:
    return state.__dict__.get("_packed")


def unpack(state: TrainState) -> None:
    packed = packed_leaves(state)
    if packed:
        layout, leaves, attributes = packed
        vars(state).update(vars(with_attributes(layout.structure.unflatten(leaves), attributes)))
        vars(state).pop("_packed", None)


def park(state: TrainState, fetch: Callable[[], TrainState]) -> None:
    """Let go of an unpacked state's large fields. They come from ``fetch`` when one is read."""
    vars(state)["_parked"] = fetch
    for name in FIELDS:
        if name not in (*HOST_FIELDS, "samples"):
            vars(state).pop(name, None)


def is_donated(state: TrainState) -> bool:
    return "_donated" in vars(state)


def mark_donated(state: TrainState) -> None:
    state.__dict__.clear()  # on every compiled call, and quicker than vars()
    state.__dict__["_donated"] = True


def stand_for(state: TrainState, fields: dict[str, Any]) -> None:
    """Make a donated state the one whose ``vars`` are ``fields``."""
    object.__setattr__(state, "__dict__", fields)


def is_accumulating(state: TrainState) -> bool:
    """Whether gradients are pending."""
    return any(
        name.startswith("accumulated") and count > 0 for name, count in state.counters.items()
    )


def population_size(state: TrainState) -> int | None:
    """The number of runs that `stack` put in a state; None for a single run."""
    return len(state.seed) if state.seed.ndim else None


def first_seed(state: TrainState) -> int:
    """The state's seed; of a population, the first member's."""
    return int(state.seed.flatten()[0])


WITHOUT_VALUES = (
    "A state on the meta device has no values. For a model on that device, pass make_step "
    "parallel=ps.parallel.mesh(), or call init(weights=folder)."
)


def require_state(value: object, caller: str) -> None:
    if not isinstance(value, TrainState):
        raise TypeError(
            f"{caller} needs a TrainState, but got a {type(value).__name__}. "
            "Make one with state = init(seed=0), and unpack results: state, metrics = step(...)."
        )


@pickled.by_name
class Names(tuple[str, ...]):
    """Names of parameters or buffers, as part of a state's structure.

    A state that was built by hand, or that an earlier release pickled, has None in their place.
    That matches any, so that such a state still goes with one from ``init``.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return other is None or tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(None)


def with_roles(
    state: TrainState, *, non_persistent: Iterable[str], frozen: Iterable[str]
) -> TrainState:
    state = state.replace()  # a new object, as the one given is immutable
    vars(state).update(_non_persistent=Names(sorted(non_persistent)), _frozen=Names(sorted(frozen)))
    return state


def non_persistent(state: object) -> Names | None:
    """The buffers that ``state_dict`` leaves out. None if the state does not know."""
    if not isinstance(state, TrainState):
        return None
    return state.replace()._non_persistent  # replace() unpacks it


def frozen_names(state: object) -> tuple[str, ...]:
    """The parameters that need no gradient. Their memory may be the module's: never write to it."""
    if not isinstance(state, TrainState):
        return ()
    return state.replace()._frozen or ()
