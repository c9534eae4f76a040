"""A call's arguments as flat tensors, and the key that says which graphs can take them."""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._jit.donation import DonatedTensor
from purestep._jit.shapes import size_pattern
from purestep._values import tree
from purestep._values.roles import frozen_names
from purestep._values.state import (
    DONATED,
    HOST_FIELDS,
    TrainState,
    frozen_tensors,
    is_repeated,
    packed_leaves,
)

_BY_VALUE = (int, float, bool, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_BY_IDENTITY = (types.FunctionType, type, nn.Module, functools.partial)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NONE_TAKEN: dict[int, Tensor] = {}
_HAS_CUDA = torch.backends.cuda.is_built()


class TensorType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    memory_format: torch.memory_format
    is_repeated: bool = False
    """Whether it is a frozen weight of a population. The format is then that of one member."""

    def __str__(self) -> str:
        form = "" if self.memory_format is torch.contiguous_format else " channels-last"
        place = "" if self.device.type == "cpu" else f" on {self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{form}{place}"


class Constant(NamedTuple):
    """A leaf that is not a tensor, and so is part of the graph."""

    kind: type
    value: Any

    def __str__(self) -> str:
        return tree.describe(self.value)


class Unsupported(NamedTuple):
    """A leaf that no graph can take."""

    what: str

    def __str__(self) -> str:
        return self.what


def tensor_positions(types: Sequence[Any]) -> list[int]:
    return [at for at, kind in enumerate(types) if type(kind) is TensorType]


def is_string(kind: object) -> bool:
    return type(kind) is Constant and kind.kind is str


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


def memory_format(tensor: Tensor) -> torch.memory_format:
    form = _CHANNELS_LAST.get(tensor.ndim)
    if form is None or tensor.is_contiguous() or not tensor.is_contiguous(memory_format=form):
        return torch.contiguous_format
    return form


def repeated_type(tensor: Tensor) -> TensorType | None:
    """The type of a population's frozen weight that the members share; None for any other."""
    if not is_repeated(tensor):
        return None
    with _torch.without_modes():  # or a trace would record the look
        member = torch.empty_strided(tensor.shape[1:], tensor.stride()[1:], device="meta")
    if not member.is_contiguous(memory_format=(form := memory_format(member))):
        return None
    return TensorType(tensor.shape, tensor.dtype, tensor.device, form, True)


def leaf_types(leaves: list[Any], state: TrainState | None = None) -> tuple[Hashable, ...]:
    """What a graph must know of each leaf. Tensors with odd strides are replaced by copies."""
    frozen = set(map(id, frozen_tensors(state))) if state and frozen_names(state) else ()
    found: list[Hashable] = []
    for position, leaf in enumerate(leaves):
        if type(leaf) is Tensor or type(leaf) is nn.Parameter:
            if leaf.layout is not torch.strided or leaf.is_nested:
                found.append(Unsupported("a sparse or nested tensor"))
                continue
            form = torch.contiguous_format
            if not leaf.is_contiguous():
                if id(leaf) in frozen and (repeated := repeated_type(leaf)):
                    found.append(repeated)
                    continue
                form = memory_format(leaf)
                leaves[position] = leaf.contiguous(memory_format=form)
            # On every call, and a named tuple's own constructor is Python code.
            fields = leaf.shape, leaf.dtype, leaf.device, form, False
            found.append(tuple.__new__(TensorType, fields))
        elif isinstance(leaf, _BY_VALUE + _BY_IDENTITY):
            found.append(Constant(type(leaf), leaf))
        elif type(leaf) is DonatedTensor:
            raise RuntimeError(f"A tensor of this state {DONATED}")
        else:
            found.append(Unsupported(f"a {type(leaf).__name__}"))
    return tuple(found)


class StateLayout:
    """The structure and tensor types of a state. Equal layouts are one object."""

    def __init__(self, structure: optree.PyTreeSpec, leaves: tuple[Hashable, ...]) -> None:
        self.structure, self.leaves = structure, leaves
        paths = structure.paths()
        self.host = [at for at, path in enumerate(paths) if path[0] in HOST_FIELDS]
        self.counter_positions = {paths[at][0]: at for at in self.host if len(paths[at]) == 1}
        self.all_tensors = all(type(leaf) is TensorType for leaf in leaves)


state_layout = functools.lru_cache(maxsize=256)(StateLayout)


WAITING, RUNNING, WRITTEN = range(3)
"""How far a call's graph has come, and so what a donated state holds. An enum is slower to read."""


class Call:
    """The leaves of one call: a leading state's first, and then those of the other arguments."""

    __slots__ = (
        *("ambient", "args", "exposed", "key", "layout"),
        *("leaves", "rest", "rest_types", "stage", "taken"),
    )

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.stage = args, WAITING
        self.taken: Mapping[int, Tensor] = _NONE_TAKEN
        """The caller's tensors whose memory the call has taken over."""
        self.layout: StateLayout | None = None
        self.exposed = True
        """Whether the caller may hold the first argument's tensors."""
        own: Sequence[Any] = ()
        has_state = bool(args) and type(args[0]) is TrainState
        # These first: if the state is among them too, that unpacks it.
        others, self.rest = tree.flatten_with_attributes((args[1:] if has_state else args, kwargs))
        if has_state and (packed := packed_leaves(args[0])):
            self.layout, own = packed
            self.exposed = False
        elif has_state:
            own, structure = tree.flatten_with_attributes(args[0])
            self.layout = state_layout(structure, leaf_types(own, args[0]))  # type: ignore[arg-type]
        self.rest_types = leaf_types(others)
        self.leaves = [*own, *others]
        self.ambient = ambient()
        self.key = (self.layout, self.rest, self.ambient)  # a plain tuple, as each call builds one

    def wants_gradients(self) -> bool:
        """Whether the caller is differentiating through this call with plain autograd."""
        if not torch.is_grad_enabled():
            return False
        own = self.leaves[: len(self.layout.leaves)] if self.layout else self.leaves
        return any(getattr(leaf, "requires_grad", False) for leaf in own)

    @property
    def types(self) -> tuple[Any, ...]:
        return (self.layout.leaves if self.layout else ()) + self.rest_types

    def names(self) -> list[str]:
        """A name for each leaf, for messages."""
        own = tree.path_names(self.layout.structure) if self.layout else []
        names = [f"state/{name}" for name in own]
        for kind, key, *path in self.rest.paths():
            position = key + bool(self.layout) if kind == 0 else None
            argument = "batch" if self.layout and position == 1 else f"argument {position}"
            names.append("/".join(map(str, [key if kind else argument, *path])))
        return names

    def rebuild(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with other leaves."""
        count = len(self.layout.leaves) if self.layout else 0
        args, kwargs = self.rest.unflatten(leaves[count:])  # type: ignore[misc]
        first = [self.layout.structure.unflatten(leaves[:count])] if self.layout else []
        return (*first, *args), kwargs  # type: ignore[return-value]

    def state_positions(self) -> tuple[set[int], set[int]]:
        """Where the leaves of states are, in any argument, and where their host counters are."""
        marked = self.rebuild(range(len(self.leaves)))
        parts = tree.flatten(marked, lambda part: type(part) is TrainState)[0]
        states = [part for part in parts if type(part) is TrainState]
        counters = [getattr(state, field) for state in states for field in HOST_FIELDS]
        return set(tree.leaves(states)), set(tree.leaves(counters))

    def frozen_positions(self) -> set[int]:
        """Where the frozen weights of states are, in any argument."""
        return set(frozen_tensors(self.rebuild(range(len(self.leaves)))))

    def patterns(self, dynamic: bool | None) -> tuple[Any, ...]:
        """`types`, with the sizes that stay free blanked. A state's sizes are always fixed."""
        patterns, (fixed, _) = list(self.types), self.state_positions()
        for at in set(tensor_positions(patterns)) - fixed:
            patterns[at] = patterns[at]._replace(shape=size_pattern(self.leaves[at], dynamic))
        return tuple(patterns)


def ambient() -> Hashable:
    """The settings around a call that change what a trace records, or which kernels run it."""
    autocast = _torch.any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    switches = _HAS_CUDA and _torch.kernel_switches()
    deterministic = torch.are_deterministic_algorithms_enabled()
    return autocast, torch.get_default_dtype(), deterministic, switches
