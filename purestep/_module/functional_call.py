"""A functional call: the user's own module runs once, with a state's tensors and attributes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import copies
from purestep._module.attributes import Carrier, Places, Replacements
from purestep._module.copies import Copy, Swaps
from purestep._module.layout import ModuleLayout, Place, held
from purestep._module.lazy_copy import lazy_copies
from purestep._module.lock import LOCK, UNDO_STACK, prepare_for_forks, unwind
from purestep._module.modes import Modes, Wishes
from purestep._module.rope import dynamic_ropes
from purestep._module.snapshot import is_derived, joined
from purestep._tracing.context import tracer
from purestep._values import carried, tree
from purestep._values.carried import Packed
from purestep._values.checks import WarnOnce
from purestep._values.placement import Placement
from purestep._values.selection import Flag
from purestep._values.state import TrainState
from purestep._values.tree import Tree


class PureModule:
    """A module, with the layers and the trainable parameters that it had when the step was made.

    Attributes:
        switched: The tensors that the model's own ``train()`` or ``eval()`` rewrites.
        edited: Those that the user has written to since ``init``, which no state has seen.
    """

    def __init__(self, model: nn.Module) -> None:
        prepare_for_forks()
        with LOCK:
            layout = ModuleLayout(model)
            self.layout = layout
            self.trainable = layout.trainable()
            self.began_on_meta = layout.is_on_meta()
            self.frozen = sorted(layout.frozen())
            self.modes = Modes(layout)
            self.ropes = dynamic_ropes(layout.modules)
            self.places = Places(layout.modules)
            _refuse_shared_memory(layout)
            to_train, to_eval = map(layout.own_train.effects, (True, False))
            self.eval_modes = to_eval.modes
            self.switched = {*to_train.rewritten, *to_eval.rewritten}
            layout.edits.accept()
            layout.edits.excused.update(self.switched)
        self.recurrent = [x for x in layout.modules.values() if isinstance(x, nn.RNNBase)]
        self._judged: Wishes = ()
        self.edited: list[str] = []
        self.warn_once = WarnOnce()

    def __reduce__(self) -> tuple[Any, ...]:
        return PureModule, (self.layout.model,)

    def was_refrozen(self) -> bool:
        with LOCK:
            return self.layout.trainable() != self.trainable

    def follow(self, state: TrainState) -> Collection[str]:
        """Before a training pass, and before each call of its graph: what has the user changed?

        Returns the parameters that have been frozen since the step was made.
        """
        layout = self.layout
        wishes = self.modes.wishes()
        if wishes is not self._judged:
            self._judged = wishes
            self._warn_of_eval_mode(list(self.modes.forgotten(self.trainable)))

        if tracer().makes_graph:
            self.edited = []
            tracer().watch_calls(functools.partial(self._change, wishes, layout.requires_grad()))
        elif layout.edits.are_none():
            self.edited = []
        else:  # refused after the pass, which shows what the model writes to whenever it is called
            self.edited = layout.edits.lost(lambda: tree.named_leaves(state))

        # During another call the module has that one's tensors, whose flags say nothing.
        if layout.edits.open_calls:
            return ()
        now = layout.trainable()
        if now == self.trainable:
            return ()
        unfrozen = [name for name in now if name not in self.trainable]
        if unfrozen:
            raise ValueError(
                f"{tree.listing(unfrozen)} got requires_grad=True after make_step, so the "
                "optimizer has nothing for those. Make a new step, and go on from "
                "step.adopt(state). To start a part late in one run, use optim.unfreeze."
            )
        return set(self.trainable).difference(now)

    def _change(
        self, wishes: Wishes, flags: list[bool], names: Sequence[str], leaves: Sequence[Any]
    ) -> str | None:
        """A compiled step's guard: how the module differs from when it was traced, if it does."""
        layout = self.layout
        now = self.modes.wishes()
        if now is not wishes and now != wishes:
            return "a part of the model changed its mode"
        edits = layout.edits
        if not edits.are_none():
            edits.refuse(edits.lost(lambda: dict(zip(names, leaves, strict=True))))
        if layout.requires_grad() == flags:
            return None
        return "requires_grad changed"

    def _warn_of_eval_mode(self, parts: list[str]) -> None:
        if parts:
            self.warn_once(
                f"The model is in training mode, but {tree.listing(parts)} is in eval mode, as a "
                "pretrained model is when loaded, so it trains without dropout or batch "
                "statistics. Call model.train(); or, to keep it fixed, freeze it with "
                "requires_grad_(False) before make_step. To train it so on purpose, call eval() "
                "only on its dropout and BatchNorm layers."
            )


class FunctionalCall:
    """A context in which a module holds copies of a state's values. Afterwards it is as before.

    The caller holds `LOCK`. ``trained`` names the parameters that get gradients, and is None in
    evaluation. ``keep_graph`` says that the caller's caller is differentiating.

    Attributes:
        params: The parameters as the module's code sees them. They are its own objects, unless the
            graph outlives the call, and might then read one that has its own tensor back.
    """

    _unkept: Collection[str] = ()  # what a part's eval() wrote, which is no training

    def __init__(
        self,
        module: PureModule,
        params: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor],
        trained: Collection[str] | None,
        keep_graph: bool,
        placement: Placement | None = None,
    ) -> None:
        self._module = module
        self._training = trained is not None
        self._keep_graph = keep_graph
        self._tracer = tracer()
        self._attributes = carried.attributes_of(buffers)
        shapes = placement.slice_shapes if placement else None
        self._own = module.layout.check_state(params, buffers, shapes)
        self._parts = module.layout.parts

        self._copies = self._copies_of(params, trained or ())
        for name, buffer in buffers.items():
            self._copies[name] = copies.of_buffer(buffer, keep_graph, self._tracer)
        self._swapped: list[tuple[Tensor, Copy]] = []
        self._seen: dict[str, Tensor] = {}
        self._place_copies(params)
        self.params = {name: self._seen[name] for name in params}

    def _place_copies(self, params: Mapping[str, Tensor]) -> None:
        """Each copy goes under the module's own object if it can, and else takes its place."""
        own = self._own
        parts = self._parts
        for name, alias in parts.aliases.items():
            view = self._copies[name].tensor.detach()
            self._swapped.append((alias, Copy(params[name], view, self._tracer)))

        # A profiler that records shapes would keep a swap from being undone.
        is_profiled = not self._tracer.makes_graph and _torch.pins_tensors()
        may_swap = not (self._keep_graph or is_profiled)
        for name, copy in self._copies.items():
            if copy.source is own[name]:  # a state that was built from the module's own tensors
                copy.source = copy.source.detach()
            # No other object could take the place of a quantized weight's part.
            if name in parts.tensors or (may_swap and copies.can_go_under(own[name], copy.tensor)):
                self._swapped.append((own[name], copy))
                self._seen[name] = own[name]
            else:
                self._substitute(copy.tensor, own[name])
                self._seen[name] = copy.tensor

    def _copies_of(self, params: Mapping[str, Tensor], trained: Collection[str]) -> dict[str, Copy]:
        own = self._own
        parts = self._parts
        quantized = {*parts.tensors, *parts.layers}
        plain = (name for name in self._module.frozen if name in params and name not in quantized)
        lazy = lazy_copies({n: params[n] for n in plain if params[n].dtype is own[n].dtype})
        found = {}
        for name, param in params.items():
            if name in quantized:
                found[name] = copies.of_quantized(param, self._tracer)
            elif name in lazy:
                found[name] = Copy(param, lazy[name], self._tracer)
            else:
                found[name] = self._copy_of(param, own[name], name in trained)
        return found

    def _copy_of(self, param: Tensor, own: Tensor, is_trained: bool) -> Copy:
        cast = param if param.dtype is own.dtype else param.to(own.dtype)
        is_attached = self._keep_graph or (is_trained and _torch.under_func_transform())
        if cast.requires_grad and not is_attached:
            cast = cast.detach()
        copy = self._tracer.clone(cast)
        if is_trained and not copy.requires_grad:
            copy.requires_grad_()
        return Copy(param, copy, self._tracer)

    def _substitute(self, copy: Tensor, own: Tensor) -> None:
        copies.dress(copy, own)
        if self._training and copy.requires_grad:
            for hook in _torch.tensor_hooks(own):
                copy.register_hook(hook)

    def original(self, name: str) -> Tensor:
        """During the call, the object that has the module's own tensor. It must not be read."""
        return self._swaps.originals.get(id(self._own[name]), self._own[name])

    @property
    def attached(self) -> list[Tensor]:
        """The carried tensors that a backward pass must not reach. They raise if it does."""
        return self._carrier.attached

    def __enter__(self) -> nn.Module:
        """Before each change, it puts on the undo stack how to take that back."""
        module = self._module
        layout = module.layout
        self._tracer.watch_modules(layout.modules)
        self._mark = len(UNDO_STACK)
        open_calls = layout.edits.open_calls
        UNDO_STACK.append(functools.partial(_truncate, open_calls, len(open_calls)))
        open_calls.append(None)
        undone: list[object] = []
        if self._tracer.makes_graph:  # it runs last, when the modes too are the module's own again
            UNDO_STACK.append(functools.partial(self._tracer.note_undone, undone))

        # The parameters, the buffers and the modes.
        wishes = module.modes.wishes() if self._training else module.eval_modes
        settings = self._settings(wishes)
        before = [(store, key, store[key]) for store, key, _ in settings]
        UNDO_STACK.append(functools.partial(_put, before))
        self._swaps = Swaps()
        self._swaps.add(self._swapped, self._tracer.makes_graph)
        _put(settings)  # after the swap, as a scripted module keeps the C++ tensor
        if not layout.own_train.is_plain:
            self._call_train(wishes, undone)

        # The attributes that the state carries.
        device = next(iter(self._copies.values())).source.device if self._copies else None
        self._carrier = Carrier(module.places, self._seen | self._parts.by_name(), device)
        UNDO_STACK.append(functools.partial(self._carrier.undo, undone))
        self._put_attributes()

        if module.recurrent and device and device.type == "cuda" and not _torch.is_observed():
            for layer in module.recurrent:  # cuDNN wants a layer's weights in one block
                layer.flatten_parameters()
        return layout.model

    def _settings(self, wishes: Sequence[bool | None]) -> list[tuple[Any, str, Any]]:
        """Stores, keys, and what those hold during the call."""
        layout = self._module.layout
        seen = self._seen
        settings: list[tuple[Any, str, Any]] = [
            (store, key, seen[name])
            for name, _, store, key in itertools.chain(layout.params, layout.buffers)
            if type(store) is not dict or store[key] is not seen[name]
        ]
        settings += layout.compiled_children
        for part, wish in zip(layout.modules.values(), wishes, strict=True):
            has_other_mode = part.training is (wish is False)
            if has_other_mode and layout.own_train.is_plain:
                store = vars(part) if "training" in vars(part) else _Attributes(part)
                settings.append((store, "training", not part.training))
            # A trace, or a swapped tensor, must not meet the code that module.compile() has made.
            if vars(part).get(_torch.COMPILED_CALL) is not None:
                settings.append((vars(part), _torch.COMPILED_CALL, None))
        # Validation reads values on the host, and raises on the NaN that a step should skip.
        settings.append((_Attributes(torch.distributions.Distribution), _torch.VALIDATES, False))
        return settings

    def _put_attributes(self) -> None:
        given = self._attributes
        edits = self._module.layout.edits
        if given and not self._training:
            given = without_modes(given)
        if given:
            edits.check_attributes(self._carrier.own_values(given), given)
        has_gradients = self._training and not (self._keep_graph or _torch.under_func_transform())
        self._carrier.put_in(
            given, self._swaps, keep_graph=self._keep_graph, has_gradients=has_gradients
        )
        for rope in self._module.ropes:
            if rope.label not in given:
                vars(rope.module)[rope.key] = rope.length()

    def _call_train(self, wishes: Sequence[bool | None], undone: list[object]) -> None:
        module = self._module
        own = self._module.layout.own_train
        own.push_undo(undone)
        own.begin()
        if self._training:
            self._unkept = module.switched if own.switch(wishes) else ()
        elif self._keep_graph and module.switched & self.params.keys():
            own.switch(wishes, calls=False)  # merging an adapter would cut off its gradient
        else:
            self._unkept = module.switched
            own.evaluate()

    def __exit__(self, *error: object) -> None:
        unwind(self._mark)

    def released(self, outputs: Tree) -> Tree:
        """Before the call ends: a result without the module's own objects, which it takes back."""
        values, structure = tree.flatten_with_attributes(outputs)
        swapped = self._swaps.originals
        if swapped.keys().isdisjoint(map(id, values)):
            return outputs
        return structure.unflatten(x.detach().clone() if id(x) in swapped else x for x in values)

    def written(
        self, is_finite: Callable[[], Flag] = lambda: True
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], Mapping[str, Packed]]:
        """Before the call ends: the changed parameters and buffers, and the attributes."""
        module = self._module
        layout = self._module.layout
        replacements = Replacements(set(), set(), set())
        repacked = self._repacked_layers()
        places = layout.params
        if repacked:
            places = [place for place in places if not place.name.startswith(repacked)]
        params = self._written(places, replacements, False)
        buffers = self._written(layout.buffers, replacements, self._keep_graph)

        attributes = self._carrier.changes(replacements, is_finite)
        if repacked:
            attributes = {n: x for n, x in attributes.items() if not n.startswith(repacked)}
        if attributes and not self._training:
            attributes = without_modes(attributes)

        if self._training:
            layout.edits.excused.update(params, buffers)
            layout.edits.refuse(module.edited)
            new = [name for name in attributes if name not in self._attributes]
            layout.edits.note_attributes(self._carrier.own_values(new))
        return params, buffers, attributes

    def _repacked_layers(self) -> tuple[str, ...]:
        """The prefixes of those that have laid a quantized weight out anew, for inference.

        None of that is kept, so they do it again in the next call. Any other change raises.
        """
        parts = self._parts
        if not parts.layers:
            return ()
        layout = self._module.layout
        now = held(layout.params)
        weights = [name for name in parts.layers if name in now]
        written = [name for name in weights if self._copies[name].was_written(if_unsure=False)]
        refused = [name for name in weights if now[name] is not self._copies[name].tensor]
        for name in filter(self._copies.__contains__, parts.tensors):
            if self._copies[name].was_written(if_unsure=False):
                refused.append(name)
        if self._training:
            refused += written
        if refused:
            raise ValueError(
                f"The model changes the quantized {tree.listing(refused)}, but a state cannot "
                "follow that. To merge an adapter, do so on ps.to_module(model, state)."
            )
        return tuple(joined(parts.layers[name], "") for name in written)

    def _written(self, places: list[Place], found: Replacements, graph: bool) -> dict[str, Tensor]:
        """The new values of the tensors in some places. It adds to ``found``."""
        settled, untied, replaced = found
        written: dict[str, Tensor] = {}
        firsts: dict[str, Any] = {}
        for place in places:
            name, _, store, key = place
            copy = self._copies[name]
            now = store[key] if key in store else None  # noqa: SIM401 (a scripted one has no get)
            is_first = name not in firsts
            # A tied tensor has several places, which must still agree.
            if firsts.setdefault(name, now) is not now:
                self._check_untying(place)
                untied.add((id(store), key))
                continue
            if now is not copy.tensor:
                replaced.add(id(copy.tensor))
            elif not (is_first and copy.was_written(if_unsure=self._training)):
                continue

            if name in self._unkept:
                settled.add((id(store), key))
            elif isinstance(now, Tensor) and now.shape == copy.source.shape:
                if now is not copy.tensor:
                    settled.add((id(store), key))
                written[name] = _rewritten(copy.source, now if graph else now.detach())
            elif now is copy.tensor or _torch.is_persistent(place.module, key):
                raise ValueError(
                    f"The model changes {name} from {tree.describe(copy.source)} to "
                    f"{tree.describe(now)}, but a state's weights keep their shapes. If that "
                    "happens once, call the model once before make_step. If it is a cache, make "
                    "it a plain attribute, or replace a buffer that has persistent=False."
                )
        return written

    def _check_untying(self, place: Place) -> None:
        if place.name in self.params:
            raise ValueError(
                f"The model replaces {place.name} in only one of the layers that share it, but a "
                "state keeps them tied. Give each a parameter of its own before make_step."
            )


def without_modes(attributes: Mapping[str, Packed]) -> dict[str, Packed]:
    """The mode in which a model has left a part holds only for training."""
    return {n: packed for n, packed in attributes.items() if n.rpartition(".")[2] != "training"}


def _truncate(items: list[Any], length: int) -> None:
    del items[length:]


def _put(items: list[tuple[Any, str, Any]]) -> None:
    for store, key, value in items:
        store[key] = value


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
            is_constant = issubclass(type(value), Tensor) and not value.requires_grad
            if is_constant and not is_derived(module, key):
                tensors[joined(prefix, key)] = value
    spans = sorted(
        (_torch.address_of(t), _torch.address_of(t) + t.nbytes, name)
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
