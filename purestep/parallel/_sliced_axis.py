"""Following the axis along which ranks hold slices of an activation, through autograd's graph.

An operation that works along that axis, such as a softmax, sees only one rank's part of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from purestep import _torch

_PRODUCTS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Linear", "Matmul")
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze")
_ALONG_AN_AXIS = (
    *("Softmax", "LogSoftmax", "Sum", "Mean", "Var", "Std", "LinalgVectorNorm", "Amax", "Max"),
    *("Logsumexp", "Cumsum", "Glu", "Split", "UnsafeSplit", "Slice", "Select", "Unbind", "Cat"),
    "Topk",
)
_NORMS = ("NativeLayerNorm", "FusedRmsNorm")


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _hints(shape: Any) -> list[int]:
    return [_torch.size_hint(size) for size in shape]


class SlicedAxis:
    """An axis is counted from the end. ``slicer`` names a leaf that is sliced along its outputs."""

    def __init__(self, slicer: Callable[[Any], str | None]) -> None:
        self._slicer = slicer
        self._known: dict[Any, tuple[int, str] | None] = {}

    def crossed_by(self, node: Any) -> tuple[str, str] | None:
        """If a node works along the sliced axis: its operation, and the weight that sliced it."""
        kind = _kind(node)
        if kind not in _ALONG_AN_AXIS + _NORMS:
            return None
        for parent, shape in _torch.operands(node):
            found = self._of(parent)
            if found is None or _hints(shape)[found[0]] == 1:
                continue
            if kind == "Slice" and _hints(shape) == _hints(_torch.result_shape(node)):
                continue
            if found[0] in self._axes(node, len(shape)):
                return kind, found[1]
        return None

    def _axes(self, node: Any, ndim: int) -> list[int]:
        if _kind(node) in _NORMS:
            return list(range(-len(_torch.saved_by(node, "normalized_shape")), 0))
        axes = _torch.saved_axes(node)
        if axes is None:
            return list(range(-ndim, 0))
        return [axis % ndim - ndim for axis in axes]

    def _of(self, node: Any) -> tuple[int, str] | None:
        """The sliced axis of a node's result, and the weight that sliced it. None without one."""
        if node not in self._known:
            self._known[node] = None if hasattr(node, "border_of") else self._found(node)
        return self._known[node]

    def _found(self, node: Any) -> tuple[int, str] | None:
        kind = _kind(node)
        operands = _torch.operands(node)
        if kind in _PRODUCTS:
            weights = (self._weight(parent) for parent, _ in operands)
            return next(((-1, name) for name in weights if name is not None), None)
        for parent, shape in operands:
            found = self._of(parent)
            if found is not None:
                axis = _moved(node, found[0], _hints(shape), _hints(_torch.result_shape(node)))
                return None if axis is None else (axis, found[1])
        return None

    def _weight(self, node: Any) -> str | None:
        while _kind(node) in ("T", "ToCopy"):
            node = _torch.operands(node)[0][0]
        return self._slicer(node)


def _moved(node: Any, axis: int, before: list[int], after: list[int]) -> int | None:
    """Where an operand's axis is in the result. None if that cannot be told."""
    kind = _kind(node)
    ndim = len(before)
    if kind in _RESHAPES:
        block = math.prod(before[axis:])
        return next((at for at in range(-len(after), 0) if math.prod(after[at:]) == block), None)
    if kind == "Transpose":
        one, other = (_torch.saved_by(node, name) % ndim - ndim for name in ("dim0", "dim1"))
        return {one: other, other: one}.get(axis, axis)
    if kind == "Permute":
        return [at % ndim - ndim for at in _torch.saved_axes(node, "dims") or ()].index(axis) - ndim
    return axis if before == after else None
