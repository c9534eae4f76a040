"""Carrying what a model changes in itself: from a state into the model, and back out of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import copies, packing
from purestep._module.copies import Copy, Swaps
from purestep._module.hooks import Hooks
from purestep._module.lazy_copy import GUARD_ATTRIBUTES
from purestep._module.snapshot import Held, Snapshot, contents_of, fill, joined
from purestep._tracing.cells import ABSENT, PLAIN, put_item
from purestep._tracing.context import DrawsFromIterator, tracer
from purestep._tracing.watching import BUILT_IN
from purestep._values import carried, tree
from purestep._values.carried import Packed
from purestep._values.selection import Flag, select, surely

CONTENTS = "[:]"
"""It ends the name of an entry for what is in an object, and not for which object a place has."""
_UNCARRIED = {*BUILT_IN - {"training"}, *GUARD_ATTRIBUTES}


StoreKey = tuple[int, str]
"""The id of a module's parameters or buffers, and a key there."""


class Replacements(NamedTuple):
    """What a call has done to the places of the parameters and buffers.

    Attributes:
        settled: Those whose new tensors go into the state's parameters or buffers.
        untied: Those that no longer share their buffer, and so must be carried.
        replaced: The ids of the tensors that have lost a place.
    """

    settled: set[StoreKey]
    untied: set[StoreKey]
    replaced: set[int]


class Places:
    """What stays the same from call to call of one model."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self.hooks = Hooks(modules)
        registries = {
            joined(prefix, key): vars(module).get(key)
            for prefix, module in modules.items()
            for key in ("_parameters", "_buffers")
        }
        # A scripted module keeps its tensors in C++.
        self.registries = {name: x for name, x in registries.items() if isinstance(x, dict)}
        self.with_extra_state = {
            joined(prefix, carried.EXTRA_STATE): module
            for prefix, module in modules.items()
            if _torch.has_extra_state(module)
        }
        self._snapshot: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = Snapshot(self.modules)
        return self._snapshot


class Carrier:
    """One call's changes to a model's attributes. `undo` leaves the model as it was before.

    It is a `packing.Model`. ``tensors`` has the parameters and buffers as the call sees them.

    Attributes:
        attached: The carried tensors that had a gradient when an earlier call left them.
    """

    def __init__(self, places: Places, tensors: Mapping[str, Tensor], device: Any = None) -> None:
        self._places = places
        self._tensors = tensors
        self._device = device
        snapshot = places.snapshot()
        self._snapshot = snapshot
        # These hold tensors, which a lasting snapshot would keep alive.
        self._dicts = [*places.registries.values(), *map(vars, tensors.values())]
        self._dicts_before = list(map(dict.copy, self._dicts))
        self._hooks_before = places.hooks.now()
        self._positions = {name: packing.position_of(x) for name, x in snapshot.sources.items()}
        for cell in snapshot.fixed:
            cell.remember()
        self._extra = {name: x.get_extra_state() for name, x in places.with_extra_state.items()}
        self._given: Mapping[str, Packed] = carried.NONE
        self._contents: dict[str, Copy] = {}
        # By id, each carried tensor in the model, its copy, and whether it had a gradient.
        self._carried: dict[int, tuple[Any, Copy | None, bool]] = {}
        self._replaced: Collection[int] = ()
        self._keeps_graph = False
        self._is_untouched = False  # as far as `changes` has seen, which ends a call
        self.attached: list[Tensor] = []

    # What packing asks

    def name_of(self, value: object) -> str | None:
        if id(value) in self._replaced:
            return None
        return self._tensor_names.get(id(value)) or self._snapshot.names.get(id(value))

    @functools.cached_property
    def _tensor_names(self) -> dict[int, str]:
        return {id(tensor): f"tensor {name}" for name, tensor in self._tensors.items()}

    def named(self, name: str) -> Any:
        is_tensor = name.startswith("tensor ")
        found = self._tensors if is_tensor else self._snapshot.parts
        key = name.removeprefix("tensor ")
        if key not in found:
            raise _misfit(key)
        return found[key]

    def defines(self, cls: type) -> bool:
        return self._snapshot.defines(cls)

    def tensor_in(self, value: Any) -> tuple[Any, bool, bool] | None:
        if id(value) in self._carried:
            _, copy, had_gradient = self._carried[id(value)]
            if copy is None:  # a trace has hidden it, as nothing reads it
                return value, had_gradient, False
            if not copy.was_written(if_unsure=True):
                return copy.source, had_gradient, self._is_on_host(value)
        if not issubclass(type(value), Tensor) or isinstance(value, nn.Parameter):
            return None
        kept = value if self._keeps_graph else value.detach()
        return kept, value.requires_grad, self._is_on_host(value)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return self._device is not None and self._device.type != "cpu" and tensor.is_cpu

    # Into the model

    def put_in(
        self, given: Mapping[str, Packed], swaps: Swaps, *, keep_graph: bool, has_gradients: bool
    ) -> None:
        """Puts copies of the carried values in their places."""
        self._given = given
        self._keeps_graph = keep_graph
        current = tracer()
        # A tensor that is no buffer may be written to all the same.
        for name, own in self._snapshot.tensors.items():
            if id(own) not in self._tensor_names:
                source = self._contents_for(name, own)
                self._contents[name] = copies.of_buffer(source, keep_graph, current)
        if self._contents:
            pairs = [(self._snapshot.tensors[name], x) for name, x in self._contents.items()]
            swaps.add(pairs, current.makes_graph)
        if given:
            self._put(given, functools.partial(self._carried_copy, has_gradients))

    def _contents_for(self, name: str, own: Tensor) -> Tensor:
        if name + CONTENTS in self._given:
            return packing.unpack(name, self._given[name + CONTENTS], self, lambda x, _: x)
        # The object itself is about to get another tensor. A graph reads it afresh on each call.
        if tracer().makes_graph:
            return tracer().clone(own)
        return own.detach()

    def _carried_copy(self, has_gradients: bool, tensor: Any, had_gradient: bool) -> Any:
        if not isinstance(tensor, Tensor):
            self._carried[id(tensor)] = tensor, None, had_gradient
            return tensor
        is_detached = tensor.requires_grad and not self._keeps_graph
        copy = Copy(tensor, tracer().clone(tensor.detach() if is_detached else tensor), tracer())
        self._carried[id(copy.tensor)] = copy.tensor, copy, had_gradient
        if had_gradient and has_gradients:
            with _torch.without_function_modes():  # a trace that hides the tensor would differ
                copy.tensor.requires_grad_().register_hook(functools.partial(self._refuse, tensor))
            self.attached.append(copy.tensor)
        return copy.tensor

    def _refuse(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is None:
            return
        name = next(n for n, x in self._given.items() if any(t is tensor for t in x.tensors))
        raise ValueError(
            f"The loss has a gradient through {name.removesuffix(CONTENTS)}, which the model kept "
            "from its last call, but that call's backward pass is over. Inside loss_fn or forward, "
            "detach it to carry it on, or reset it to start afresh. What is done to the module "
            "between steps does not reach the state."
        )

    def put_for_good(self, given: Mapping[str, Packed]) -> None:
        """For a model that is not given back."""
        for name, own in self._snapshot.tensors.items():
            if name + CONTENTS in given:
                own.data = given[name + CONTENTS].tensors[0].detach().to(own.device, copy=True)
        self._put(given, lambda tensor, _: tensor.detach().clone())

    def _put(self, given: Mapping[str, Packed], put_in: Callable[[Any, bool], Any]) -> None:
        snapshot = self._snapshot
        values: dict[str, Any] = {}
        # set_extra_state comes first, and another name for a value after that value.
        for name in sorted(given, key=lambda x: (x not in self._extra, given[x].form[0] == "same")):
            packed = given[name]
            owner = name.removesuffix(CONTENTS)
            if name == Hooks.REMOVED:
                self._places.hooks.remove(packed.form[1])
            elif owner != name and owner in snapshot.sources:
                packing.move_to(snapshot.sources[owner], packed.form)
            elif packed.form[0] == "same":
                if packed.form[1] in values:  # or else it was reset
                    self._write(name, values[packed.form[1]])
            elif owner == name or owner not in snapshot.tensors:
                values[name] = packing.unpack(owner, packed, self, put_in)
                self._write(name, values[name])

    def _write(self, name: str, value: Any) -> None:
        owner = name.removesuffix(CONTENTS)
        if name in self._extra:
            self._places.with_extra_state[name].set_extra_state(value)
        elif owner == name:
            held, key = self._place_of(name)
            put_item(held.container, key, value)
        elif owner in self._snapshot.containers:
            fill(self._snapshot.containers[owner].container, value)
        else:
            raise _misfit(owner)

    @functools.cached_property
    def _namespaces(self) -> dict[str, Held]:
        names = [*self._places.registries, *self._tensors]
        for_this_call = zip(names, map(Held, self._dicts, self._dicts_before), strict=True)
        return self._snapshot.namespaces | dict(for_this_call)

    def _place_of(self, name: str) -> tuple[Held, str]:
        owner, _, key = name.rpartition(".")
        if owner not in self._namespaces:
            raise _misfit(name)
        return self._namespaces[owner], key

    def own_values(self, names: Collection[str]) -> Iterator[tuple[str, Any]]:
        """What the module itself has in some of the places that a state carries."""
        for name in names:
            owner, _, key = name.rpartition(".")
            if name in self._extra:
                yield name, self._extra[name]
            elif owner in self._snapshot.namespaces and not name.endswith(CONTENTS):
                yield name, self._snapshot.namespaces[owner].before.get(key, ABSENT)

    # Out of it

    def extra_state(self) -> dict[str, Packed]:
        """Copies of what the modules' ``get_extra_state`` gives."""
        found = {name: self._packed(name, value, {}) for name, value in self._extra.items()}
        return {name: x.holding(map(Tensor.clone, x.tensors)) for name, x in found.items()}

    def has_same_tensors(self) -> bool:
        """Whether each parameter and buffer is still in its place, with its own attributes."""
        if list(map(len, self._dicts)) != list(map(len, self._dicts_before)):
            return False
        # Most of these dicts are empty.
        news = chain.from_iterable(map(dict.values, filter(None, self._dicts)))
        olds = chain.from_iterable(map(dict.values, filter(None, self._dicts_before)))
        return all(map(operator.is_, news, olds))

    def changes(
        self, replacements: Replacements, is_finite: Callable[[], Flag]
    ) -> dict[str, Packed]:
        """All that the next call must find. What was carried stays so, even if it has not moved.

        Unless the loss ``is_finite``, the carried tensors that the call has read keep their values.
        """
        self._replaced = replacements.replaced
        self._refuse_what_cannot_be_carried()

        values = {name: x.get_extra_state() for name, x in self._places.with_extra_state.items()}
        self._is_untouched = self._snapshot.is_current() and self.has_same_tensors()
        has_values = self._given or values or self._contents or self._snapshot.sources
        if self._is_untouched and not has_values:  # as with most models
            return self._places.hooks.settled({}, self._hooks_before, self._given)

        given = [copy for _, copy, _ in self._carried.values() if copy is not None]
        read = {id(copy.source) for copy in given if tracer().was_read(copy.tensor)}
        if self._given or not self._is_untouched:
            values |= self._changed_values(replacements)

        found: dict[str, Packed] = {}
        first_names: dict[int, str] = {}
        for name in sorted(values):
            found[name] = self._packed(name, values[name], first_names)
        for name, copy in self._contents.items():
            if copy.was_written(if_unsure=False):
                found[name + CONTENTS] = self._new_contents(copy, is_finite)
        for name, source in self._snapshot.sources.items():
            self._note_position(name, source, found)

        flag = is_finite() if read else True
        if not surely(flag):
            for name in filter(self._given.__contains__, sorted(values)):
                found[name] = self._unspoiled(found[name], self._given[name], read, flag)
        found = self._places.hooks.settled(found, self._hooks_before, self._given)
        # A tensor or a generator that the call has left alone keeps its entry.
        kept = {name: packed for name, packed in self._given.items() if name.endswith(CONTENTS)}
        return dict(sorted((kept | found).items()))

    def _new_contents(self, copy: Copy, is_finite: Callable[[], Flag]) -> Packed:
        """Of a tensor that is no buffer, and that the call has written to."""
        new = copy.tensor.clone() if self._keeps_graph else copy.tensor.detach()
        if _fits(new, copy.source):
            new = select(is_finite(), new, copy.source)
        on_host = (0,) if self._is_on_host(new) else ()
        return Packed((new,), ("tensor", False), (), on_host)

    def _refuse_what_cannot_be_carried(self) -> None:
        moved = [cell.label for cell in self._snapshot.fixed if cell.change()]
        if moved:
            raise ValueError(
                f"The model changes {tree.listing(moved)}, but a state cannot carry an iterator, "
                "or a container of over 1,000 items. Count in a number, and keep many values in a "
                "tensor."
            )

    def _changed_values(self, replacements: Replacements) -> dict[str, Any]:
        """By name, what each place holds that has changed, or that the state carries already."""
        settled, untied, _ = replacements
        values: dict[str, Any] = {}
        if untied:
            for owner, store in self._places.registries.items():
                values |= {joined(owner, k): store[k] for k in store if (id(store), k) in untied}

        for owner, (now, before) in self._namespaces.items():
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in {**before, **now}:
                name = joined(owner, key)
                new = now.get(key, ABSENT)
                is_exempt = key in _UNCARRIED or name in self._snapshot.derived
                is_exempt = is_exempt or (id(now), key) in settled
                if not (is_exempt or alike(new, before.get(key, ABSENT))):
                    values[name] = new

        for owner, held in self._snapshot.containers.items():
            is_new = (
                owner + CONTENTS not in self._given
                and owner not in self._snapshot.derived
                and held.has_changed()
                and not alike(contents_of(held.container), held.before)
            )
            if is_new or owner + CONTENTS in self._given:
                values[owner + CONTENTS] = contents_of(held.container)

        for name in self._given:
            if not (name.endswith(CONTENTS) or name in self._extra or name == Hooks.REMOVED):
                held, key = self._place_of(name)
                values[name] = held.container.get(key, ABSENT)
        for name in list(values):
            self._move_out_of_registry(name, values)
        return values

    def _move_out_of_registry(self, name: str, values: dict[str, Any]) -> None:
        """A new layer or parameter is lost. Among the real ones, `Lost` would stop every walk."""
        owner, _, key = name.rpartition(".")
        prefix, _, registry = owner.rpartition(".")
        is_new = isinstance(values[name], nn.Module | nn.Parameter)
        if registry in ("_modules", "_parameters") and is_new and not self.name_of(values[name]):
            values[joined(prefix, key)] = values.pop(name)

    def _packed(self, name: str, value: Any, first_names: dict[int, str]) -> Packed:
        can_change = type(value) not in (*PLAIN, tuple, torch.SymInt, torch.SymFloat, object)
        if name not in self._extra:
            # Two names for one object that can change must stay so.
            if can_change and first_names.setdefault(id(value), name) != name:
                return Packed((), ("same", first_names[id(value)]))
            return packing.pack(name, value, self)

        replaced = self._replaced
        self._replaced = self._snapshot.names.keys()
        packed = packing.pack(name, value, self)  # by value, as another model may load it
        self._replaced = replaced
        if packing.has_lost(packed.form):
            raise TypeError(
                f"get_extra_state() gives a value for {name} that a state cannot hold. Return "
                "tensors, numbers and strings, in dicts, lists and tuples."
            )
        return packed

    def _note_position(self, name: str, source: Any, found: dict[str, Packed]) -> None:
        given = self._given.get(name + CONTENTS)
        position = packing.position_of(source)
        if position == (self._positions[name] if given is None else given.form):
            return
        if tracer().makes_graph:
            raise DrawsFromIterator(f"it moves {name} on, which only Python can do")
        found[name + CONTENTS] = Packed((), position)

    def _unspoiled(self, new: Packed, old: Packed, read: set[int], is_finite: Flag) -> Packed:
        """Or one bad batch would leave NaN in a hidden state for ever."""
        if new.form != old.form:
            return new
        return new.holding(
            select(is_finite, now, was) if id(was) in read and _fits(now, was) else now
            for now, was in zip(new.tensors, old.tensors, strict=True)
        )

    def undo(self, undone: list[object]) -> None:
        """It adds the containers that it has put back to a list. It can be repeated."""
        snapshot = self._snapshot
        places = self._places
        for name, module in places.with_extra_state.items():
            module.set_extra_state(self._extra[name])
        is_known = self._is_untouched and not places.with_extra_state
        if not (is_known or (snapshot.is_current() and self.has_same_tensors())):
            everything = [*self._namespaces.values(), *snapshot.containers.values()]
            for held in filter(Held.has_changed, everything):
                fill(held.container, _with_current_guard(held))
            undone += [held.container for held in everything]
        for name, position in self._positions.items():
            if packing.position_of(snapshot.sources[name]) != position:
                packing.move_to(snapshot.sources[name], position)
                undone.append(snapshot.sources[name])
        places.hooks.restore(self._hooks_before)


def _with_current_guard(held: Held) -> Any:
    """A write to a frozen weight ends its guard, which must not come back."""
    if not isinstance(held.before, dict) or GUARD_ATTRIBUTES[0] in held.container:
        return held.before
    return {key: value for key, value in held.before.items() if key not in GUARD_ATTRIBUTES}


def _fits(new: Any, old: Any) -> bool:
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


def _misfit(name: str) -> ValueError:
    return ValueError(
        f"The state carries a value for {name}, but this model has no such place. Build the model "
        "as it was built then, or go on without the carried values: state.reset_attributes()."
    )


def alike(new: Any, old: Any) -> bool:
    """Whether a value is as good as the one that it has replaced."""
    kind = type(new)
    if new is old:
        return True
    if kind in (torch.SymInt, torch.SymFloat):
        return type(old) in (int, float) and bool(new == old)
    if kind is not type(old):
        return False
    if kind in (list, tuple, torch.Size):
        return len(new) == len(old) and all(map(alike, new, old))
    if kind is dict:
        return list(new) == list(old) and all(map(alike, new.values(), old.values()))
    return kind in (*PLAIN, bytes, set, torch.device) and bool(new == old)
