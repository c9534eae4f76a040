"""Python values as data that a state can hold and a checkpoint can store, and back again.

A form is a tuple that begins with its kind, as in ``("list", (("number",), ("tensor", False)))``.
"""

from __future__ import annotations

import collections
import enum
import functools
import json
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from purestep import _torch
from purestep._tracing.cells import ABSENT
from purestep._tracing.context import TraceError
from purestep._values import foreign
from purestep._values.carried import Packed

Form = tuple[Any, ...]
MOST_ITEMS = 10_000
"""In one attribute, as each call packs and unpacks them all."""
LARGEST_ARRAY = 2**20  # bytes
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 8
_CONSTANTS = (type(None), bool, str, bytes)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, torch.Size)}
_SETS: dict[str, Any] = {kind.__name__: kind for kind in (set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Model(Protocol):
    """What packing needs to know of the model that holds the values."""

    def name_of(self, value: object) -> str | None:
        """For one of its own parts, such as a layer, which is then kept by name."""

    def named(self, name: str) -> Any:
        """The part with that name."""

    def defines(self, cls: type) -> bool:
        """Whether a class is of the model's own code. Only such objects are ever built."""

    def tensor_in(self, value: object) -> tuple[Any, bool, bool] | None:
        """For a tensor: what to keep, whether it had a gradient, and whether it is on the host."""


class Lost:
    """In the place of a value that no state can hold. A call may replace it, but not read it."""

    __slots__ = ("_class_name", "_name")

    def __init__(self, name: str, class_name: str) -> None:
        self._name = name
        self._class_name = class_name

    def _refuse(self, *_: object, **__: object) -> Any:
        raise ValueError(
            f"The model reads {self._name}, where an earlier call left a "
            f"{self._class_name.rpartition(':')[2]} that the state could not carry. Make it when "
            "the model is built, or call the model once before make_step. A state carries "
            "tensors, numbers, strings, generators, and containers and plain objects of those."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # or a test with isinstance would silently take another branch
        return _class_named(self._class_name) or Lost

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [item for one in given if type(one) in (list, tuple) for item in one]
        return next(one for one in given if type(one) is cls)._refuse()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Lost, (self._name, self._class_name)

    def __repr__(self) -> str:
        return f"<{self._name}, which was not carried>"

    __bool__ = __call__ = __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = _refuse
    __eq__ = __ne__ = __lt__ = __gt__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    __hash__ = object.__hash__


def lost(cls: type) -> Packed:
    return Packed((), ("lost", _name_of(cls)))


def has_lost(form: Any) -> bool:
    """Whether any value in a form could not be packed."""
    if type(form) is not tuple or not form:
        return False
    if type(form[0]) is str and form[0] in ("lost", "constant"):
        return form[0] == "lost"
    return any(map(has_lost, form))


def _name_of(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _CLASSES[name] = cls  # a class that a function defines cannot be looked up
    return name


def _class_named(name: str) -> Any:
    """None unless the program has defined it. A checkpoint cannot make it import anything."""
    if name in _CLASSES:
        return _CLASSES[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for key in path.split("."):
        found = getattr(found, "__dict__", {}).get(key)
    return found if isinstance(found, type) else None


def is_global(generator: object) -> bool:
    """Steps and loops seed those by themselves."""
    draws: Any = random.random, np.random.random
    return generator is torch.default_generator or any(generator is x.__self__ for x in draws)


def position_of(source: Any) -> Form:
    """Where a random generator stands, or what an array holds."""
    if isinstance(source, np.ndarray | np.generic):
        shape = source.shape if isinstance(source, np.ndarray) else None
        return "array", source.dtype.str, shape, source.tobytes()
    if isinstance(source, random.Random):
        return "random.Random", source.getstate()
    if isinstance(source, torch.Generator):
        with _torch.outside_the_trace():
            return "torch.Generator", str(source.device), source.get_state().numpy().tobytes()
    is_legacy = isinstance(source, np.random.RandomState)
    state = source.get_state(legacy=False) if is_legacy else source.bit_generator.state
    return "numpy.random", is_legacy, json.dumps(state, default=np.ndarray.tolist)


def move_to(source: Any, position: Form) -> None:
    """Undoes what has happened to a generator or an array since `position_of`."""
    if isinstance(source, np.ndarray):
        source[...] = _array(*position[1:])
    elif isinstance(source, random.Random):
        source.setstate(position[1])
    elif isinstance(source, torch.Generator):
        with _torch.outside_the_trace():
            source.set_state(torch.frombuffer(bytearray(position[2]), dtype=torch.uint8))
    elif isinstance(source, np.random.RandomState):
        source.set_state(json.loads(position[2]))
    else:
        source.bit_generator.state = json.loads(position[2])


def _array(dtype: str, shape: tuple[int, ...] | None, content: bytes) -> Any:
    values = np.frombuffer(content, dtype).copy()
    if shape is None:
        return values[0]
    return values.reshape(shape)


def _generator(position: Form) -> Any:
    generator: Any
    if position[0] == "numpy.random":
        kind = getattr(np.random, json.loads(position[2])["bit_generator"])
        assert issubclass(kind, np.random.BitGenerator)
        generator = (np.random.RandomState if position[1] else np.random.Generator)(kind(0))
    elif position[0] == "torch.Generator":
        generator = torch.Generator(position[1])
    else:
        generator = random.Random(0)
    move_to(generator, position)
    return generator


def is_plain_array(value: Any) -> bool:
    is_array = type(value) is np.ndarray or issubclass(type(value), np.generic)
    return is_array and value.dtype.kind in "biufc" and value.nbytes <= LARGEST_ARRAY


def pack(name: str, value: Any, model: Model) -> Packed:
    packer = _Packer(name, model)
    form = packer.form(value, 0)
    return Packed(tuple(packer.tensors), form, tuple(packer.numbers), tuple(packer.on_host))


class _Packer:
    def __init__(self, name: str, model: Model) -> None:
        self._name = name
        self._model = model
        self._count = 0
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self.on_host: list[int] = []

    def form(self, value: Any, depth: int) -> Form:
        self._count += 1
        if self._count > MOST_ITEMS:
            raise ValueError(
                f"The model keeps more than {MOST_ITEMS:,} values in {self._name}, and a state "
                "would copy them all on each step. Return a record as a metric, or keep the values "
                "in one tensor."
            )
        kind = type(value)  # isinstance would ask the object
        if kind in _NUMBERS:
            self.numbers.append(value)
            return ("number",)
        if kind in _CONSTANTS:
            return "constant", value
        if value is ABSENT:
            return ("absent",)
        if kind is Lost:
            return "lost", value._class_name
        found = self._immutable(value, depth + 1) or self._mutable(value, depth + 1)
        if found is None and kind.__module__.startswith(
            "purestep._jit"
        ):  # it stands for a value in a trace
            raise TraceError(f"it keeps a value in {self._name} that only the host has")
        return found or lost(kind).form

    def _immutable(self, value: Any, depth: int) -> Form | None:
        kind = type(value)
        if kind is torch.SymBool:
            return "constant", bool(value)
        if kind in (torch.dtype, torch.device):
            return kind.__name__, str(value)
        if issubclass(kind, enum.Enum):
            return "enum", _name_of(kind), value.name
        if kind in (tuple, torch.Size):
            return kind.__name__, self._forms(value, depth)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return "namedtuple", _name_of(kind), self._forms(value, depth)
        return None

    def _mutable(self, value: Any, depth: int) -> Form | None:
        kind = type(value)
        model = self._model
        name = model.name_of(value)
        if name is not None:
            return "part", name
        found = model.tensor_in(value)
        if found is not None:
            tensor, had_gradient, is_on_host = found
            if is_on_host:
                self.on_host.append(len(self.tensors))
            self.tensors.append(tensor)
            return "tensor", had_gradient
        if kind in GENERATORS or is_plain_array(value):
            return position_of(value)
        if depth > _DEEPEST:
            return None
        if kind is list:
            return "list", self._forms(value, depth)
        if kind is collections.deque:
            return "deque", value.maxlen, self._forms(value, depth)
        if kind in _SETS.values():
            return kind.__name__, self._keys(sorted(value, key=repr), depth)
        if kind in _MAPPINGS.values():
            return kind.__name__, *self._items(value, depth)
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", value.default_factory.__name__, *self._items(value, depth)
        if _can_build(kind, model):
            return "object", _name_of(kind), *self._items(foreign.attributes_of(value), depth)
        return None

    def _forms(self, values: Any, depth: int) -> tuple[Form, ...]:
        return tuple(self.form(value, depth) for value in values)

    def _keys(self, keys: Any, depth: int) -> tuple[Form, ...]:
        """A number that is a key cannot be an input of a graph."""
        return tuple(
            ("constant", key) if type(key) in (int, float) else self.form(key, depth)
            for key in keys
        )

    def _items(self, mapping: Any, depth: int) -> tuple[Any, Any]:
        return self._keys(mapping.keys(), depth), self._forms(mapping.values(), depth)


def _can_build(cls: Any, model: Model) -> bool:
    # Not what can be called, so that a checkpoint holds data, and never chooses the code to run.
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    return model.defines(cls) and foreign.is_only_attributes(cls) and not is_callable


def unpack(name: str, packed: Packed, model: Model, put_in: Callable[[Any, bool], Any]) -> Any:
    """A new value. ``lend(tensor, had_gradient)`` gives what to put in each tensor's place."""
    tensors = (
        tensor.cpu() if at in packed.on_host and isinstance(tensor, torch.Tensor) else tensor
        for at, tensor in enumerate(packed.tensors)
    )
    return _built(name, tensors, iter(packed.numbers), model, put_in, packed.form)


def _built(
    name: str,
    tensors: Iterator[Any],
    numbers: Iterator[Any],
    model: Model,
    put_in: Callable[[Any, bool], Any],
    form: Form,
) -> Any:
    build = functools.partial(_built, name, tensors, numbers, model, put_in)

    def items(keys: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(list(map(build, keys)), map(build, values), strict=True))

    match form:
        case ("number",):
            return next(numbers)
        case ("constant", value):
            return value
        case ("tensor", had_gradient):
            return put_in(next(tensors), had_gradient)
        case ("absent",):
            return ABSENT
        case ("part", part):
            return model.named(part)
        case ("lost", class_name):
            return Lost(name, class_name)
        case ("dtype", text):
            return vars(torch)[text.removeprefix("torch.")]
        case ("device", text):
            return torch.device(text)
        case ("array", *description):
            return _array(*description)
        case ("random.Random" | "torch.Generator" | "numpy.random", *_):
            return _generator(form)
        case ("deque", most, forms):
            return collections.deque(map(build, forms), most)
        case ("defaultdict", factory, keys, values):
            return collections.defaultdict(_FACTORIES[factory], items(keys, values))
        case ("enum", class_name, member):
            members = getattr(_class_named(class_name), "__members__", {})
            return members.get(member, Lost(name, class_name))
        case ("namedtuple", class_name, forms):
            cls = _class_named(class_name)
            fields = list(map(build, forms))
            if hasattr(cls, "_fields"):
                return tuple.__new__(cls, fields)
            return Lost(name, class_name)
        case ("object", class_name, keys, values):
            cls = _class_named(class_name)
            attributes = items(keys, values)
            if cls is None or not _can_build(cls, model):
                return Lost(name, class_name)
            rebuilt = foreign.blank(cls)
            foreign.put_attributes(rebuilt, attributes)
            return rebuilt
        case (kind, keys, values):
            return _MAPPINGS[kind](items(keys, values))
    kind, forms = form
    return (_SEQUENCES | _SETS)[kind](list(map(build, forms)))
