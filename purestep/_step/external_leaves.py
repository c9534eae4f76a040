"""The tensors, other than the model's parameters, at which a loss's graph ends.

Some are made in the pass, such as an input for a gradient penalty, or a cached loss with a hook.
The backward pass must go to them too, as hooks and functions on the way may do the real work.
Others were there before the pass. Those are parameters that nobody trains, so they are named.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from purestep import _torch
from purestep._module.functional_call import PureModule
from purestep._module.layout import held
from purestep._step.autodiff import refuse_strays
from purestep._tracing.context import tracer
from purestep._tracing.watching import BUILT_IN
from purestep._values import tree

_THOROUGH_EVERY = 256  # passes
_MOST_SEARCHED = 20_000
_LONGEST = 1000
_NOTHING = contextlib.nullcontext()


class ExternalLeaves:
    """Looks at one loss's graphs. The other methods are for use inside `watching`.

    Traces, the first pass and one in `_THOROUGH_EVERY` get a thorough look. Between those, a graph
    is trusted if a plain one had as many nodes, since a walk takes a microsecond a node.
    """

    def __init__(self, module: PureModule, loss_fn: Callable[..., Any]) -> None:
        self._module = module
        self._loss_fn = loss_fn
        self._quick_looks = 0
        self._has_searched = False
        self._named: dict[int, tuple[Tensor, str]] = {}  # surely older than the pass
        self._suspects: dict[int, Tensor] = {}  # those of them that a quick look watches too
        self._latest: list[weakref.ref[Tensor]] = []  # older, if the next pass meets them again
        self._plain_sizes: set[int] = set()
        self._reported: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ExternalLeaves, (self._module, self._loss_fn)

    def watching(self, keep_graph: bool) -> contextlib.AbstractContextManager[None]:
        """The context of a pass. With ``keep_graph`` the caller may train what is outside."""
        self._first_node = _torch.next_node_number()
        self._reports = not keep_graph
        self._in_forward = True
        is_traced = tracer().makes_graph
        self._is_thorough = keep_graph or is_traced or not self._quick_looks
        if keep_graph:
            return _NOTHING
        watched = [leaf for leaf in (ref() for ref in self._latest) if leaf is not None]
        if not self._is_thorough:
            self._quick_looks -= 1
            watched += self._suspects.values()
            if not watched:
                return _NOTHING
            return self._hooked(watched, {})
        own = held(self._module.layout.params)
        if is_traced or not self._has_searched:
            self._search(set(map(id, own.values())))
        return self._hooked(watched + [tensor for tensor, _ in self._named.values()], own)

    def _search(self, own: set[int]) -> None:
        self._has_searched = True
        for root in (("loss_fn", self._loss_fn), ("model", self._module.layout.model)):
            for name, tensor in _reachable(*root):
                if id(tensor) not in own:
                    self._remember(tensor, name)

    def _remember(self, tensor: Tensor, name: str) -> None:
        self._named.setdefault(id(tensor), (tensor, name))
        if not isinstance(tensor, nn.Parameter):  # of which a teacher may have hundreds
            self._suspects[id(tensor)] = tensor

    @contextlib.contextmanager
    def _hooked(self, watched: list[Tensor], own: dict[str, Tensor]) -> Iterator[None]:
        """Sees gradients arrive, also from the user's own ``backward``, and leaves no .grad."""
        differentiated: set[int] = set()
        reached: list[Tensor] = []

        def arrived(tensor: Tensor, grad: Tensor | None) -> None:
            if self._in_forward:  # the loss differentiates by it, as a PINN does by its points
                differentiated.add(id(tensor))
            elif grad is not None and id(tensor) not in differentiated:
                reached.append(tensor)

        with contextlib.ExitStack() as stack:
            for tensor in [tensor for tensor in watched if tensor.requires_grad]:
                stack.enter_context(tensor.register_hook(functools.partial(arrived, tensor)))
            for tensor in [*watched, *own.values()]:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            yield
            refuse_strays([name for name, param in own.items() if param.grad is not None])
            deposited = {id(tensor): tensor for tensor in watched if tensor.grad is not None}
            self._suspects |= {key: deposited[key] for key in deposited.keys() & self._named}
            self._report([*reached, *deposited.values()])
        if self._is_thorough and not tracer().makes_graph:
            self._quick_looks = _THOROUGH_EVERY - 1

    def is_familiar(self) -> bool:
        """Ends the forward pass. Whether its graph can be trusted to end at the state's tensors."""
        self._in_forward = False
        self._size = _torch.next_node_number() - self._first_node
        return self._size in self._plain_sizes and not self._is_thorough

    def leaves(
        self, objective: Tensor, given: Iterable[object], own: Iterable[Tensor]
    ) -> list[Tensor]:
        """The graph's leaves that are not the model's. Parameters among them are named."""
        found = _torch.graph_leaves(_torch.unwrap_func_tensor(objective), self._first_node)
        expected = set(map(id, given))
        strays = set(map(id, own))
        others = [leaf for leaf in found if id(leaf) not in expected]
        if others:
            self._plain_sizes.discard(self._size)
        else:
            self._plain_sizes.add(self._size)
        others = [leaf for leaf in others if id(leaf) not in strays]
        if self._reports:
            self._recognize(others)
        return [] if _torch.under_func_transform() else others

    def _recognize(self, leaves: list[Tensor]) -> None:
        """Finds the leaves that are older than the pass: parameters that nobody trains."""
        new = [leaf for leaf in leaves if id(leaf) not in self._named]
        if tracer().makes_graph:  # what a trace makes has no data
            old = unhooked = [leaf for leaf in new if not _torch.is_fake(leaf)]
        else:
            latest = {id(ref()) for ref in self._latest}
            old = [leaf for leaf in new if id(leaf) in latest]
            unhooked = []
            self._latest = [weakref.ref(leaf) for leaf in new if id(leaf) not in latest]
        for leaf in old:
            self._remember(leaf, f"a {tree.describe(leaf)} tensor")
        # A plain tensor may be there for another reason, so its hook decides, if that will run.
        is_mapped = _torch.under_func_transform()
        self._report(unhooked + [x for x in leaves if is_mapped or isinstance(x, nn.Parameter)])

    def _report(self, tensors: list[Tensor]) -> None:
        reached = set(map(id, tensors)) - self._reported
        names = {key: name for key, (_, name) in self._named.items() if key in reached}
        if names:
            self._reported.update(names)
            self._module.warn_once(
                f"The loss has a gradient for {tree.listing(names.values())}, but a step trains "
                "only the model's own parameters. To train them, make them parameters of the "
                "model, as in nn.ModuleDict({'net': net, 'criterion': criterion}). If they are to "
                "stay as they are, call requires_grad_(False) on them."
            )


def _reachable(name: str, root: object) -> Iterator[tuple[str, Tensor]]:
    """The leaves that require a gradient near a function or an object, the nearest first."""
    waiting = collections.deque([(name, root)])
    seen = {id(root): root}
    while waiting:
        name, value = waiting.popleft()
        if issubclass(type(value), Tensor):
            tensor: Any = value
            if tensor.requires_grad and tensor.is_leaf and not nn.parameter.is_lazy(tensor):
                yield name, tensor
        elif len(seen) < _MOST_SEARCHED:
            for label, part in _parts(name, value):
                if id(part) not in seen:
                    seen[id(part)] = part
                    waiting.append((label, part))


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        own = _torch.own_parameters(value), _torch.own_children(value), vars(value)
        for key, part in itertools.chain.from_iterable(store.items() for store in own):
            if key not in BUILT_IN:
                yield f"{name}.{key}", part
    elif kind is types.FunctionType:
        if not (value.__module__ or "").startswith(("torch.", "purestep._")):
            yield from _variables(value)
    elif kind is types.MethodType:
        yield from ((name, value.__self__), (name, value.__func__))
    elif kind is functools.partial:
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif issubclass(kind, dict | list | tuple):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", part) for key, part in itertools.islice(items, _LONGEST))
    elif not issubclass(kind, type | types.ModuleType):
        with contextlib.suppress(AttributeError):  # never through a __getattr__, which may act
            attributes = object.__getattribute__(value, "__dict__")
            yield from ((f"{name}.{key}", part) for key, part in attributes.items())


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    names = function.__code__.co_names
    yield from (
        (name, function.__globals__[name]) for name in names if name in function.__globals__
    )
