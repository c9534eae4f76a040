"""Lending the state's tensors to the user's own module for one call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import attributes
from purestep._module.attributes import joined
from purestep._module.layout import ModuleLayout, Place, held
from purestep._module.lazy_copy import is_unwritten, lazy_copies
from purestep._module.lock import LOCK, OWED, repay
from purestep._module.modes import Modes, Wishes
from purestep._module.rope import dynamic_ropes
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.checks import WarnOnce
from purestep._values.placement import Placement
from purestep._values.state import WITHOUT_VALUES, TrainState
from purestep._values.tree import Tree

_LOOK_EVERY = 32  # compiled calls, after as many in a row


class PureModule:
    """A module, with the layers and the trainable parameters that it had when the step was made."""

    frozen: Sequence[str] = ()  # for one that an earlier release pickled

    def __init__(self, model: nn.Module) -> None:
        with LOCK:
            self.layout = layout = ModuleLayout(model)
            self.trainable, self.began_on_meta = layout.trainable(), layout.is_on_meta()
            self.frozen = sorted(layout.frozen())
            self.modes, self.ropes = Modes(layout), dynamic_ropes(layout.modules)
            self.attributes = attributes.Attributes(layout.modules, {r.label for r in self.ropes})
            _refuse_shared_memory(layout)
            to_train, to_eval = map(layout.own_train.effects, (True, False))
            self.eval_modes, self.switched = (
                to_eval.modes,
                {*to_train.rewritten, *to_eval.rewritten},
            )
            layout.edits.accept()
            layout.edits.excused.update(self.switched)
        self._judged: Wishes = ()
        self._edited: list[str] = []
        self._has_warned_of_edits = False
        self.empty_buffers = [
            Place(joined(prefix, key), module, _torch.own_buffers(module), key)
            for prefix, module in layout.modules.items()
            for key, value in _torch.own_buffers(module).items()
            if value is None
        ]
        self.warn_once = WarnOnce()

    def was_refrozen(self) -> bool:
        with LOCK:
            return self.layout.trainable() != self.trainable

    def follow(self, state: TrainState) -> None:
        """Before a training pass, and before each call of its graph: what has the user changed?"""
        layout, wishes = self.layout, self.modes.wishes()
        if wishes is not self._judged:
            self._judged = wishes
            self._warn_of_eval_mode(list(self.modes.forgotten(self.trainable)))
        if not tracer().makes_graph:
            # Said after the pass, which shows what the model writes to whenever it is called.
            self._edited = layout.edits.lost(lambda: tree.named_leaves(state))
            return
        flags, calls = layout.requires_grad(), itertools.count()

        def change(names: Sequence[str], leaves: Sequence[Any]) -> str | None:
            nonlocal calls
            if (now := self.modes.wishes()) is not wishes and now != wishes:
                return "a part of the model changed its mode"
            # The rest only leads to warnings, and its signs last, so it need not cost every call.
            if (call := next(calls)) > _LOOK_EVERY and call % _LOOK_EVERY:
                return None
            if edited := layout.edits.lost(lambda: dict(zip(names, leaves, strict=True))):
                self._edited = edited
                self.warn_of_edits()
            if layout.requires_grad() == flags:
                return None
            calls = itertools.count()  # jit asks again before it traces, and must hear the same
            return "requires_grad changed"

        tracer().watch_calls(change)

    def _warn_of_eval_mode(self, parts: list[str]) -> None:
        if parts:
            self.warn_once(
                f"The model is in training mode, but {tree.listing(parts)} is in eval mode, as a "
                "pretrained model is when loaded, so it trains without dropout or batch "
                "statistics. Call model.train(); or, to keep it fixed, freeze it with "
                "requires_grad_(False) before make_step. To train it so on purpose, call eval() "
                "only on its dropout and BatchNorm layers."
            )

    def warn_of_edits(self) -> None:
        names = [name for name in self._edited if name not in self.layout.edits.excused]
        if names and not self._has_warned_of_edits:
            self._has_warned_of_edits = True
            self.warn_once(
                f"Something wrote to the module's own {tree.listing(names)} after init. A step "
                "uses the state's tensors, so it does not see that. To clamp or mask weights after "
                "each update, pass make_step(after_update=fn); to set them once, call init again "
                "or use state.replace(params=..., buffers=...)."
            )

    def warn_of_lost(self, names: list[str]) -> None:
        self.warn_once(
            f"The model sets {tree.listing(names)} during a step. A pure step undoes that, so if "
            "a later step reads it, the result differs from a hand-written loop's. To carry a "
            "value from step to step, make it a buffer of fixed shape when the model is built. To "
            "fill a cache, call the model once before make_step. Return a record as a metric."
        )


class Loan:
    """A context in which a module holds copies of a state's tensors. Afterwards it is as before.

    The caller holds `LOCK`. ``trained`` names the parameters that get gradients, and is None in
    evaluation. ``keep_graph`` says that the caller's caller is differentiating.

    Attributes:
        own: The module's own parameters.
        params: The copies in their place.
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
        self._module, self._training, self._keep_graph = module, trained is not None, keep_graph
        self._given, self._tracer = (params, buffers), tracer()
        shapes = placement.slice_shapes if placement else None
        self.own = module.layout.check_state(params, buffers, shapes)
        self._lazy = lazy_copies(
            {n: params[n] for n in module.frozen if params[n].dtype is self.own[n].dtype}
        )
        self.params = {
            name: self._lazy[name]
            if name in self._lazy
            else self._stand_in(param, self.own[name], name in (trained or ()))
            for name, param in params.items()
        }
        self._buffers = {name: self._copy(buffer, keep_graph) for name, buffer in buffers.items()}

    def _was_written(self, name: str, lent: Tensor) -> bool:
        return not is_unwritten(lent) if name in self._lazy else self._tracer.was_written(lent)

    def _copy(self, tensor: Tensor, attached: bool) -> Tensor:
        return self._tracer.clone(
            tensor if attached or not tensor.requires_grad else tensor.detach()
        )

    def _stand_in(self, param: Tensor, own: Tensor, is_trained: bool) -> Tensor:
        param = param if param.dtype is own.dtype else param.to(own.dtype)
        lent = self._copy(param, self._keep_graph or (is_trained and _torch.under_func_transform()))
        if is_trained:
            if not lent.requires_grad:
                lent.requires_grad_()
            for hook in _torch.tensor_hooks(own):
                lent.register_hook(hook)
        return lent

    def __enter__(self) -> nn.Module:
        module, layout = self._module, self._module.layout
        self._tracer.watch_modules(layout.modules)
        lent: list[tuple[Any, str, Any]] = [
            *[(store, key, self.params[name]) for name, _, store, key in layout.params],
            *[(store, key, self._buffers[name]) for name, _, store, key in layout.buffers],
            *[(store, key, None) for _, _, store, key in module.empty_buffers],
            *layout.compiled_children,
        ]
        wishes = module.modes.wishes() if self._training else module.eval_modes
        for part, wish in zip(layout.modules.values(), wishes, strict=True):
            if part.training is (wish is False) and layout.own_train.is_plain:
                store = vars(part) if "training" in vars(part) else _Attributes(part)
                lent.append((store, "training", not part.training))
            if vars(part).get(_torch.COMPILED_CALL) is not None:
                lent.append((vars(part), _torch.COMPILED_CALL, None))
        # Validation reads values on the host, and raises on the NaN that a step should skip.
        lent.append((_Attributes(torch.distributions.Distribution), _torch.VALIDATES, False))
        self._mark = len(OWED)
        OWED.append(functools.partial(_put, [(store, key, store[key]) for store, key, _ in lent]))
        _put(lent)
        if not layout.own_train.is_plain:
            self._call_train(wishes)
        module.attributes.remember()
        OWED.append(module.attributes.restore)
        self._inside = len(OWED)
        for rope in module.ropes:
            vars(rope.module)[rope.key] = rope.length()
        return layout.model

    def _call_train(self, wishes: Sequence[bool | None]) -> None:
        module, own = self._module, self._module.layout.own_train
        own.owe_undoing()
        own.begin()
        if self._training:
            self._unkept = module.switched if own.switch(wishes) else ()
        elif self._keep_graph and module.switched & self.params.keys():
            own.switch(wishes, calls=False)  # merging an adapter would cut off its gradient
        else:
            own.evaluate()

    def __exit__(self, error_type: object, *error: object) -> None:
        module = self._module
        repay(self._inside)
        lost, kept = module.attributes.restore(judge=error_type is None and self._training)
        OWED.pop()
        lost += [name for name, _, store, key in module.empty_buffers if store[key] is not None]
        repay(self._mark)
        if error_type is not None or not self._training:
            return
        module.warn_of_edits()
        if lost:
            module.warn_of_lost(lost)
        if kept:
            module.warn_once(
                f"The model moves {tree.listing(kept)} on during a step. That is outside the "
                "state, so the step is not pure and will not resume exactly. Use a buffer, or for "
                "random numbers the global generators."
            )

    def written(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Before the loan ends: the parameters and the buffers that the module has changed."""
        layout, (params, buffers) = self._module.layout, self._given
        return (
            self._written(layout.params, self.params, params, False),
            self._written(layout.buffers, self._buffers, buffers, self._keep_graph),
        )

    def _written(
        self, places: list[Place], lent: dict[str, Tensor], old: Mapping[str, Tensor], graph: bool
    ) -> dict[str, Tensor]:
        written: dict[str, Tensor] = {}
        for name, module, store, key in places:
            now = store[key]
            if now is lent[name] and (name in written or not self._was_written(name, now)):
                continue
            if name in self._unkept:
                continue
            if now is not lent[name] and len(places) > len(lent):
                self._warn_of_untying(places, name, now)
            if now is not None and now.shape == old[name].shape:
                written[name] = _rewritten(old[name], now if graph else now.detach())
            elif _torch.is_persistent(module, key):
                raise ValueError(
                    f"The model changes {name} from {tree.describe(old[name])} to "
                    f"{tree.describe(now)}, but a state's shapes are fixed. Allocate it at its "
                    "largest size, or register it with persistent=False if it is a cache."
                )
            else:
                self._module.warn_of_lost([name])
        self._module.layout.edits.excused.update(written)
        return written

    def _warn_of_untying(self, places: list[Place], name: str, now: Tensor | None) -> None:
        if tied := [p.key for p in places if p.name == name and p.store[p.key] is not now]:
            self._module.warn_once(
                f"The model replaces {name}, which is one tensor with {tree.listing(tied)}, but a "
                "state keeps them tied. Give each a clone of its own before make_step."
            )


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
            is_constant = isinstance(value, Tensor) and not value.requires_grad
            if is_constant and not attributes.is_derived(module, key):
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


def private_batch(batch: Tree, device: torch.device) -> Tree:
    """A copy of the batch for the loss to write to, if it likes."""
    values, structure = tree.flatten(batch)
    for at, value in enumerate(values):
        if not isinstance(value, Tensor):
            continue
        # Lengths and other integers often stay on the host on purpose.
        if (
            value.device != device
            and value.ndim
            and (value.is_floating_point() or not value.is_cpu)
        ):
            name = "/".join(filter(None, ["batch", tree.path_names(structure)[at]]))
            repair = "Move the batch, as fit and evaluate do, or the state with state.to(device)."
            raise ValueError(
                f"{name} is on {value.device}, but the state is on {device}. "
                + (WITHOUT_VALUES if device.type == "meta" else repair)
            )
        tracked = value.requires_grad and not _torch.under_func_transform()
        values[at] = tracer().clone(value.detach() if tracked else value)
    return structure.unflatten(values)
