"""Lending the state's tensors to the user's own module for one call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._step import attributes
from purestep._step.layout import ModuleLayout, Place, held
from purestep._values import tree
from purestep._values.checks import WarnOnce
from purestep._values.tracing import PROCESS_LOCK, current_tracer


def scratch(tensor: Tensor) -> Tensor:
    """A copy that code may write to. It is free, or nearly so, if nothing does."""
    if tracer := current_tracer():
        return tracer.clone(tensor)
    if _torch.is_observed() or tensor.requires_grad or tensor.is_meta:
        return tensor.clone()
    return _torch.copy_on_write(tensor)


def _is_unwritten(copy: Tensor) -> bool:
    if tracer := current_tracer():
        return not tracer.was_written(copy)
    return not _torch.is_observed() and _torch.is_unwritten_copy(copy)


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
            if isinstance(value, Tensor) and not (
                value.requires_grad or attributes.is_derived(module, key)
            ):
                tensors[f"{prefix}.{key}".lstrip(".")] = value
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.numel() * t.itemsize, name)
        for name, t in tensors.items()
        if t.layout is torch.strided
        and not t.is_meta
        and t.numel()
        and type(t) in (Tensor, nn.Parameter)
    )
    for (_, end, one), (start, _, other) in itertools.pairwise(spans):
        if start < end and (tensors[one].requires_grad or tensors[other].requires_grad):
            raise ValueError(
                f"{one} and {other} share memory, but a state would keep them apart. Tie weights "
                "by assigning the parameter itself, as in b.weight = a.weight; or clone one."
            )


class Binding:
    """A module, with the training flags that it had when the step was made."""

    def __init__(self, model: nn.Module) -> None:
        with PROCESS_LOCK:
            self.layout = ModuleLayout(model)
            self._modules = list(self.layout.modules.values())
            self._flags = {training: self._flags_in(training) for training in (True, False)}
        self._attributes = attributes.Attributes(self.layout.modules)
        _refuse_shared_memory(self.layout)
        self._empty_buffers = [
            (f"{prefix}.{key}".lstrip("."), _torch.own_buffers(module), key)
            for prefix, module in self.layout.modules.items()
            for key, value in _torch.own_buffers(module).items()
            if value is None
        ]
        self.warn_once = WarnOnce()

    def _flags_in(self, training: bool) -> list[bool]:
        """A model in training mode keeps the parts that its owner put in eval mode."""
        before = [module.training for module in self._modules]
        if training and self.layout.model.training:
            return before
        self.layout.model.train(training)
        flags = [module.training for module in self._modules]
        for module, flag in zip(self._modules, before, strict=True):
            module.training = flag
        return flags

    @contextlib.contextmanager
    def holding(
        self, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor], *, training: bool
    ) -> Iterator[nn.Module]:
        """The module, with these tensors in the place of its own. Afterwards it is as before.

        The caller holds `PROCESS_LOCK`.
        """
        layout = self.layout
        if tracer := current_tracer():
            tracer.watch_modules(layout.modules)
        lent = [(p.store, p.key, params[p.name]) for p in layout.params]
        lent += [(p.store, p.key, buffers[p.name]) for p in layout.buffers]
        lent += [(store, key, None) for _, store, key in self._empty_buffers]  # type: ignore[misc]
        for store, key, child in layout.compiled_children:
            lent.append((store, key, _torch.without_compile_wrapper(child)))  # type: ignore[arg-type]
        for module, flag in zip(self._modules, self._flags[training], strict=True):
            own = vars(module)
            if "training" not in own:  # a scripted module keeps it elsewhere
                lent.append((_Attributes(module), "training", flag))  # type: ignore[arg-type]
            elif own["training"] is not flag:
                lent.append((own, "training", flag))  # type: ignore[arg-type]
            if own.get(_torch.COMPILED_CALL) is not None:
                lent.append((own, _torch.COMPILED_CALL, None))  # type: ignore[arg-type]
        originals = [(store, key, store[key]) for store, key, _ in lent]
        for store, key, value in lent:
            store[key] = value
        self._attributes.remember()
        try:
            with _torch.unvalidated_distributions():
                yield layout.model
        finally:
            lost, kept = self._attributes.restore()
            lost += [name for name, store, key in self._empty_buffers if store[key] is not None]
            for store, key, value in originals:
                store[key] = value
        if lost and training:
            self._warn_of_lost(lost)
        if kept and training:
            self.warn_once(
                f"The model moves {tree.listing(kept)} on during a step. That is outside the "
                "state, "
                "so the step is not pure and will not resume exactly. Use a buffer, or for random "
                "numbers the global generators."
            )

    def _warn_of_lost(self, names: list[str]) -> None:
        self.warn_once(
            f"The model sets {tree.listing(names)} during a step. A pure step undoes that, so the "
            "next step will not see it. To carry a value from step to step, register it as a "
            "buffer when the model is built; for a cache or a record, ignore this."
        )

    def written(
        self,
        places: list[Place],
        lent: Mapping[str, Tensor],
        old: Mapping[str, Tensor],
        keep_graph: bool = False,
    ) -> dict[str, Tensor]:
        """Inside `holding`: the tensors that the module has written to or replaced."""
        written = {}
        for name, module, store, key in places:
            now = store[key]
            if now is lent[name] and (name in written or _is_unwritten(now)):
                continue
            if now is not None and now.shape == old[name].shape:
                written[name] = _rewritten(old[name], now if keep_graph else now.detach())
            elif _torch.is_persistent(module, key):
                raise ValueError(
                    f"The model changes {name} from {tree.describe(old[name])} to "
                    f"{tree.describe(now)}, but a state's shapes are fixed. Allocate it at its "
                    "largest size, or register it with persistent=False if it is a cache."
                )
            else:
                self._warn_of_lost([name])
        return written

    def own_params(self) -> dict[str, Tensor]:
        """Outside `holding`: the module's own parameters."""
        return held(self.layout.params)


class _Attributes:
    """An object's attributes as the items of a dict."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> object:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._owner, key, value)
