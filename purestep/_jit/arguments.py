"""A call's arguments as flat tensors, and the key that says which graphs can take them."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, cast

import numpy as np
import optree
import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._jit.capture.shapes import size_pattern
from purestep._jit.capture.unread import ATTRIBUTED, CARRIED, Outline
from purestep._jit.donation import DonatedTensor
from purestep._values import carried, tree
from purestep._values.state import (
    DONATED,
    HOST_FIELDS,
    TrainState,
    frozen_names,
    frozen_tensors,
    is_repeated,
    packed_leaves,
    with_attributes,
)

_FEW_VALUES = (bool, enum.Enum, torch.dtype, torch.device)
_MANY_VALUES = (int, float, complex, str, bytes, range, np.number, np.bool_, PurePath)
_BY_IDENTITY = (types.FunctionType, type, nn.Module, functools.partial)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LARGEST_FLAG = 16  # elements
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
        is_contiguous = self.memory_format is torch.contiguous_format
        layout = "" if is_contiguous else " channels-last"
        place = "" if self.device.type == "cpu" else f" on {self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{layout}{place}"


class Constant(NamedTuple):
    """A leaf of which each value gets a graph, such as a flag or a function."""

    kind: type
    value: Any

    def __str__(self) -> str:
        return tree.describe(self.value)


@dataclasses.dataclass(frozen=True)
class Value:
    """A number or a string. Its value is in no key: a graph that has it built in checks it."""

    kind: type

    def __str__(self) -> str:
        return f"any {self.kind.__name__}"


@dataclasses.dataclass(frozen=True)
class Hidden:
    """A part that the function does not read. It may be a container, and hold tensors."""

    kind: type

    def __str__(self) -> str:
        return f"an unread {self.kind.__name__}"


class Alias(NamedTuple):
    """A tensor that the arguments have at an earlier place too, as labels often are the inputs."""

    first: int

    def __str__(self) -> str:
        return "another name for a tensor"


class Attributed(NamedTuple):
    """A tensor of a batch, and the attributes that have been set on it."""

    tensor: Tensor
    attributes: dict[str, Any]


class Unsupported(NamedTuple):
    """A leaf that no graph can take."""

    what: str

    def __str__(self) -> str:
        return self.what


def tensor_positions(types: Sequence[Any]) -> list[int]:
    return [at for at, kind in enumerate(types) if type(kind) is TensorType]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes the values at some positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


def memory_format(tensor: Tensor) -> torch.memory_format:
    layout = _CHANNELS_LAST.get(tensor.ndim)
    if layout is None or tensor.is_contiguous() or not tensor.is_contiguous(memory_format=layout):
        return torch.contiguous_format
    return layout


def repeated_type(tensor: Tensor) -> TensorType | None:
    """The type of a population's frozen weight that the members share; None for any other."""
    if not is_repeated(tensor):
        return None
    with _torch.without_modes():  # or a trace would record the look
        member = torch.empty_strided(tensor.shape[1:], tensor.stride()[1:], device="meta")
    layout = memory_format(member)
    if not member.is_contiguous(memory_format=layout):
        return None
    return TensorType(tensor.shape, tensor.dtype, tensor.device, layout, True)


def leaf_types(
    leaves: list[Any], state: TrainState | None = None, aliases: bool = False
) -> tuple[Hashable, ...]:
    """What a graph must know of each leaf. Tensors with odd strides are replaced by copies."""
    frozen = set(map(id, frozen_tensors(state))) if state and frozen_names(state) else ()
    found: list[Hashable] = []
    firsts: dict[int, int] = {}
    given = list(leaves) if aliases else leaves  # holds each, so that its id stays its own
    for position, leaf in enumerate(given):
        if type(leaf) is Tensor or type(leaf) is nn.Parameter:
            if aliases and firsts.setdefault(id(leaf), position) != position:
                found.append(Alias(firsts[id(leaf)]))
                continue
            if leaf.layout is not torch.strided or leaf.is_nested:
                found.append(Unsupported("a sparse or nested tensor"))
                continue
            layout = torch.contiguous_format
            if not leaf.is_contiguous():
                repeated = repeated_type(leaf) if id(leaf) in frozen else None
                if repeated:
                    found.append(repeated)
                    continue
                layout = memory_format(leaf)
                leaves[position] = leaf.contiguous(memory_format=layout)
            # On every call, and a named tuple's own constructor is Python code.
            fields = leaf.shape, leaf.dtype, leaf.device, layout, False
            found.append(tuple.__new__(TensorType, fields))
        elif type(leaf) is Hidden:
            found.append(leaf)
        elif isinstance(leaf, _FEW_VALUES + _BY_IDENTITY):
            found.append(Constant(type(leaf), leaf))
        elif isinstance(leaf, _MANY_VALUES):
            found.append(Value(type(leaf)) if state is None else Constant(type(leaf), leaf))
        elif type(leaf) is DonatedTensor:
            raise RuntimeError(f"A tensor of this state {DONATED}")
        else:
            found.append(Unsupported(f"a {type(leaf).__name__}"))
    return tuple(found)


class StateLayout:
    """The structure and tensor types of a state. Equal layouts are one object."""

    def __init__(self, structure: optree.PyTreeSpec, leaves: tuple[Hashable, ...]) -> None:
        self.structure = structure
        self.leaves = leaves
        paths = structure.paths()
        self.host = [at for at, path in enumerate(paths) if path[0] in HOST_FIELDS]
        self.counter_positions = {paths[at][0]: at for at in self.host if len(paths[at]) == 1}
        self.all_tensors = all(type(leaf) is TensorType for leaf in leaves)


state_layout = functools.lru_cache(maxsize=256)(StateLayout)


class Call:
    """The leaves of one call: a leading state's first, and then those of the other arguments.

    `select` must come first. It says which parts of the other arguments are the leaves.

    Attributes:
        given: The other arguments, as ``(args, kwargs)``. The attributes that the state carries
            are among them, as those may change their sizes, or go unread, like parts of a batch.
        all_leaves: Their leaves, with no part left out.
        structure: Their whole structure.
        layout: The leading state's; None if the first argument is no state.
        own: That state's leaves.
        rest, rest_types: The structure and the types of the other leaves, as selected.
        key: What calls must have in common to share a graph, beside their leaves' types.
        has_written: Whether the graph may have written to a donated state.
        outputs: The graph's, once it has run.
        taken: The caller's tensors whose memory the call has taken over.
        exposed: Whether the caller may hold the first argument's tensors.
    """

    __slots__ = (
        *("all_leaves", "ambient", "args", "examples", "exposed", "given", "key", "layout"),
        *("leaves", "outline", "own", "rest", "rest_types", "has_written", "structure", "taken"),
        *("has_aliases", "outputs", "_are_columns"),
    )

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.has_written = False
        self.taken: Mapping[int, Tensor] = _NONE_TAKEN
        self.layout: StateLayout | None = None
        self.exposed = True
        self.own: Sequence[Any] = ()
        self.outputs: Sequence[Any] | None = None
        self.has_aliases = self._are_columns = False
        self.given: Any
        if args and type(args[0]) is TrainState:
            self._take_state(args[0], args[1:], kwargs)
        else:
            self.given = args, kwargs
            self.all_leaves, self.structure = tree.flatten_with_attributes(self.given)
        self.ambient = ambient()

    def _take_state(self, state: TrainState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        packed = packed_leaves(state)
        attributes = packed[2] if packed else carried.attributes_of(state.buffers)
        if attributes:
            kwargs = kwargs | {CARRIED: attributes}
        self.given = args, kwargs

        # One tuple of tensors is the usual batch, and worth a shortcut.
        self._are_columns = len(args) == 1 and not kwargs and tree.are_columns(args[0])
        if self._are_columns:
            kind: Any = type(args[0])
            leaves = list(args[0])
            self.structure = _structure_of(kind, len(args[0]))
        else:
            leaves, self.structure = tree.flatten_with_attributes(self.given)
        attributed = [Attributed(x, vars(x)) for x in leaves if type(x) is Tensor and x.__dict__]
        if attributed:
            self._are_columns = False
            self.given = args, self.given[1] | {ATTRIBUTED: attributed}
            leaves, self.structure = tree.flatten_with_attributes(self.given)
        self.has_aliases = len(set(map(id, leaves))) < len(leaves)
        self.all_leaves = leaves

        # Only now: if the state is among the other arguments too, that has unpacked it.
        packed = packed_leaves(state)
        if packed:
            self.layout, self.own, _ = packed
            self.exposed = False
        else:
            self.own, structure = tree.flatten_with_attributes(with_attributes(state, carried.NONE))
            self.layout = state_layout(structure, leaf_types(self.own, state))  # type: ignore[arg-type]

    def select(self, outline: Outline | None) -> bool:
        """Takes an outline's parts as the leaves, or with None all. Says if the outline fits."""
        self.examples: tuple[int, ...] = ()
        others: list[Any]
        if outline is None:
            others = list(self.all_leaves)
            self.rest = self.structure
            self.rest_types = leaf_types(others, None, self.has_aliases)
        elif outline.structure.is_prefix(self.structure):
            parts = outline.structure.flatten_up_to(self.given)
            self.rest = outline.structure
            others = cast(list[Any], parts)
            unread = [others[at] for at in outline.unread]
            for at in outline.unread:
                others[at] = Hidden(type(others[at]))
            self.rest_types = leaf_types(others, None, self.has_aliases)
            for at, part in zip(outline.unread, unread, strict=True):
                others[at] = part  # the function may pass it on to its result
            self.examples = outline.examples_in(self.given)
        else:
            return False

        self.outline = outline
        self.leaves = [*self.own, *others]
        args, kwargs = self.given
        orders = () if self._are_columns else _key_orders(args, others)
        if kwargs:
            orders += _key_orders([x for name, x in kwargs.items() if name != CARRIED], others)
        # A plain tuple, as each call builds one.
        self.key = (self.layout, self.rest, self.ambient, orders)
        return True

    def wants_gradients(self) -> bool:
        """Whether the caller is differentiating through this call with plain autograd."""
        if not torch.is_grad_enabled():
            return False
        leaves = self.own if self.layout else self.all_leaves
        return any(getattr(leaf, "requires_grad", False) for leaf in leaves)

    @property
    def types(self) -> tuple[Any, ...]:
        return (self.layout.leaves if self.layout else ()) + self.rest_types

    def names(self) -> list[str]:
        """A name for each leaf, for messages."""
        own = tree.path_names(self.layout.structure) if self.layout else []
        names = [f"state/{name}" for name in own]
        for is_keyword, key, *path in self.rest.paths():
            if is_keyword:
                argument = key
            elif self.layout and key == 0:
                argument = "batch"
            else:
                argument = f"argument {key + bool(self.layout)}"
            names.append("/".join(map(str, [argument, *path])))
        return names

    def rebuild(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with other leaves."""
        count = len(self.layout.leaves) if self.layout else 0
        args, kwargs = self.rest.unflatten(leaves[count:])  # type: ignore[misc]
        if self.layout:
            args = (self.layout.structure.unflatten(leaves[:count]), *args)
        return args, kwargs  # type: ignore[return-value]

    def arguments(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For the function itself, from a trace's example inputs. It fills in the aliases'."""
        count = len(self.own)
        for at, kind in enumerate(self.rest_types, count):
            if type(kind) is Alias:
                leaves[at] = leaves[count + kind.first]
        args, kwargs = self.rebuild(leaves)
        for one in kwargs.pop(ATTRIBUTED, ()):
            vars(one.tensor).update(one.attributes)
        if CARRIED in kwargs:
            args = (with_attributes(args[0], kwargs.pop(CARRIED)), *args[1:])
        return args, kwargs

    # The next methods rebuild the arguments with each leaf's position in its place, and look there.
    def carried_positions(self) -> set[int]:
        """Where the tensors that the state carries in attributes are."""
        _, kwargs = self.rebuild(range(len(self.leaves)))
        return set(tree.leaves(kwargs.get(CARRIED)))

    def flag_positions(self) -> set[int]:
        """Where the state's small buffers are, on which the model may branch."""
        args, _ = self.rebuild(range(len(self.leaves)))
        buffers = args[0].buffers.values() if self.layout else ()
        dense = set(tensor_positions(self.types))
        return {at for at in buffers if at in dense and self.leaves[at].numel() <= _LARGEST_FLAG}

    def state_positions(self) -> tuple[set[int], set[int]]:
        """Where the leaves of states are, in any argument, and where their host counters are."""
        marked = self.rebuild(range(len(self.leaves)))
        parts = tree.flatten(marked, lambda part: type(part) is TrainState)[0]
        states = [part for part in parts if type(part) is TrainState]
        counters = [getattr(state, field) for state in states for field in HOST_FIELDS]
        return set(tree.leaves(states)), set(tree.leaves(counters))

    def first_positions(self) -> set[int]:
        """Where the leaves of the first argument are."""
        args, _ = self.rebuild(range(len(self.leaves)))
        return set(tree.flatten_with_attributes(args[:1])[0])

    def frozen_positions(self) -> set[int]:
        """Where the frozen weights of states are, in any argument."""
        return set(frozen_tensors(self.rebuild(range(len(self.leaves)))))

    def patterns(self, dynamic: bool | None) -> tuple[Any, ...]:
        """`types`, with the sizes that stay free blanked. A state's sizes are always fixed."""
        patterns = list(self.types)
        fixed, _ = self.state_positions()
        for at in set(tensor_positions(patterns)) - fixed:
            patterns[at] = patterns[at]._replace(shape=size_pattern(self.leaves[at], dynamic))
        return tuple(patterns)


@functools.cache
def _structure_of(kind: Any, columns: int) -> optree.PyTreeSpec:
    return tree.flatten_with_attributes(((kind([0] * columns),), {}))[1]


def _key_orders(values: Iterable[Any], leaves: list[Any]) -> tuple[tuple[Any, ...], ...]:
    """Of the dicts above some leaves. A tree's structure leaves them out, but code sees them."""
    found: list[tuple[Any, ...]] = []
    waiting = list(values)
    ends = None
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind is Tensor:
            continue
        ends = ends or set(map(id, leaves))
        if id(value) not in ends:
            if kind is dict or kind is defaultdict:
                found.append(tuple(value))
            waiting += tree.children(value)
    return tuple(found)


def ambient() -> Hashable:
    """The settings around a call that change what a trace records, or which kernels run it."""
    autocast = _torch.any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    switches = _HAS_CUDA and _torch.kernel_switches()
    deterministic = torch.are_deterministic_algorithms_enabled()
    return autocast, torch.get_default_dtype(), deterministic, switches
