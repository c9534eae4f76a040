"""What a trace has changed in Python values around it, sorted by what a graph can do about it."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.unread import Unread
from purestep._tracing.cells import Effect, contents, undo
from purestep._tracing.context import TraceError
from purestep._values import tree


class SideEffects:
    """It must be made while the trace still runs. It empties the caches that the trace has filled.

    Attributes:
        stored: Traced tensors that the code has put somewhere, as a hook does with an activation.
            A graph gives them as further outputs, and each call puts them there.
        plain: Changes of the user's other values. No graph can repeat them, so they must be
            such that a second call changes nothing, as with ``teacher.eval()``.
    """

    def __init__(self, effects: Iterable[Effect] = (), memoized: Iterable[Any] = ()) -> None:
        self.stored: list[Effect] = []
        self.plain: list[Effect] = []
        for effect in effects:
            held = _traced_values_in(effect.new)
            if held and effect.fills and not any(map(_depends_on_the_call, held)):
                undo([effect])  # a cache, such as of a mask: the graph computes that each time
            elif held:
                self.stored.append(effect)
            elif effect.is_users:
                self.plain.append(effect)
        for function in memoized:
            if _traced_values_in(gc.get_referents(function)):
                function.cache_clear()  # or a later call would get a tensor without data

    def __bool__(self) -> bool:
        return bool(self.stored or self.plain)

    def undo(self) -> None:
        undo([*self.plain, *self.stored])

    def refusal(self) -> TraceError:
        labels = dict.fromkeys(effect.label for effect in [*self.plain, *self.stored])
        return TraceError(
            f"it changes {tree.listing(labels)} as it runs, which a graph would not do again; "
            "count with context.step, keep the value in a buffer of the model, or return it"
        )

    def only_replaces_tensors(self) -> bool:
        """Whether the places end as they began, but for the values in their tensors."""
        are_alike = (_without_tensors(x.old) == _without_tensors(x.new) for x in self.stored)
        return not self.plain and all(are_alike)


def _traced_values_in(value: object) -> list[Any]:
    def is_traced(part: Any) -> bool:
        kind = type(part)
        is_fake = issubclass(kind, Tensor) and _torch.is_fake(_torch.unwrap_func_tensor(part))
        return is_fake or kind in (torch.SymInt, torch.SymFloat, Unread)

    return list(filter(is_traced, contents(value)))


def _depends_on_the_call(stand_in: Any) -> bool:
    """On more than its sizes."""
    if not issubclass(type(stand_in), Tensor):
        return True
    node = _torch.traced_node(_torch.unwrap_func_tensor(stand_in))
    return node is None or any(x.op == "placeholder" for x in nodes.ancestors(node))


def _without_tensors(value: object) -> Any:
    leaves, structure = tree.flatten_with_attributes(value)
    return structure, [Tensor if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves]
