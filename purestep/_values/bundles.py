"""Arithmetic on many tensors at once, for an uncompiled step on a GPU.

There a launch costs more than the work on most tensors. Code written with a `Bundle`'s operators
runs unchanged on one tensor, which is what a CPU, a trace and ``torch.func`` get.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import tree

K = TypeVar("K")
T = TypeVar("T")
MOST_ELEMENTS = 2**25
"""In one bundle. This bounds the temporaries, and a kernel takes about as many at a time."""
_PLAIN = frozenset({Tensor})
_dtype_and_device = operator.attrgetter("dtype", "device")
_metadata = operator.attrgetter("layout", "requires_grad", "dtype", "shape", "device")


class Bundle:
    """Dense tensors of one device and dtype.

    An operand is a bundle with the same shapes and strides, a number, a scalar tensor, or a tuple
    with a scalar tensor for each member. Results keep the dtype.
    """

    requires_grad = False

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self.dtype = tensors[0].dtype

    def _operand(self, other: Any) -> Any:
        """What a foreach kernel takes for ``other``."""
        if isinstance(other, tuple):
            if all(scalar is other[0] for scalar in other):
                return self._operand(other[0])
            # The kernels do not broadcast, so each scalar is spread over its tensor.
            pairs = zip(torch.stack(other).to(self.dtype).unbind(), self.tensors, strict=True)
            other = self.unflatten(torch.cat([scalar.expand(t.numel()) for scalar, t in pairs]))
        if isinstance(other, Tensor):
            return other.to(self.dtype)
        if not isinstance(other, Bundle):
            return other
        return other.tensors

    def _each(self, operation: str, *others: Any, **options: Any) -> Bundle:
        kernel = _torch.each(operation)
        results = kernel(self.tensors, *map(self._operand, others), **options)
        if operation.endswith("_"):
            return self
        return Bundle(results)

    def __add__(self, other: Any) -> Bundle:
        other = self._operand(other)
        if isinstance(other, Tensor):
            # Without alpha, torch takes a scalar tensor for a number, and waits for its value.
            return self._each("add", other, alpha=1)
        return self._each("add", other)

    def __or__(self, flag: Tensor) -> Bundle:
        return self._each("add", flag, alpha=True)

    def __sub__(self, other: Bundle) -> Bundle:
        return self._each("sub", other)

    def __mul__(self, other: Any) -> Bundle:
        if type(other) is float and self.dtype is torch.float32 and self.tensors[0].is_cpu:
            return Bundle(_torch.each("mul")(self.tensors, float32_operand(other)))
        return self._each("mul", other)

    def __truediv__(self, other: Bundle) -> Bundle:
        return self._each("div", other)

    def __neg__(self) -> Bundle:
        return self._each("neg")

    def add(self, other: Bundle, *, alpha: float) -> Bundle:
        return self._each("add", other, alpha=alpha)

    def addcmul(self, first: Bundle, second: Bundle) -> Bundle:
        return self._each("addcmul", first, second)

    def addcmul_(self, first: Bundle, second: Bundle, *, value: float) -> Bundle:
        return self._each("addcmul_", first, second, value=value)

    def clamp_min(self, least: float) -> Bundle:
        return self._each("clamp_min", least)

    def lerp(self, end: Bundle, weight: float) -> Bundle:
        return self._each("lerp", end, weight)

    def maximum(self, other: Bundle) -> Bundle:
        return self._each("maximum", other)

    def sign(self) -> Bundle:
        return self._each("sign")

    def sqrt(self) -> Bundle:
        return self._each("sqrt")

    def clone(self) -> Bundle:
        """Of floats. One call, where making blanks and copying into them takes one for each."""
        return self * 1.0

    def zeros(self) -> Bundle:
        return self._blank()._each("zero_")

    def where(self, condition: Any, other: Bundle | None = None) -> Bundle:
        """Each tensor where its condition holds, and ``other``'s, or zeros, where not.

        There is no such kernel. Integer arithmetic on the bits is exact, and knows no NaN.
        """
        bits = bits_of(self.dtype)
        if other is None:
            return (self._as(bits) * condition)._as(self.dtype)
        old = other._as(bits)
        change = (self._as(bits) - old)._each("mul_", condition)
        return change._each("add_", old)._as(self.dtype)

    def flat(self) -> Tensor:
        """A copy of all elements, in the order of their memory."""
        return torch.cat([t.as_strided((t.numel(),), (1,)) for t in self.tensors])

    def unflatten(self, flat: Tensor) -> Bundle:
        """Undo `flat`, with views."""
        starts = itertools.accumulate(map(Tensor.numel, self.tensors), initial=0)
        pairs = zip(self.tensors, starts, strict=False)
        return Bundle([flat.as_strided(t.shape, t.stride(), start) for t, start in pairs])

    def _as(self, dtype: torch.dtype) -> Bundle:
        if dtype is self.dtype:
            return self
        return Bundle([t.view(dtype) for t in self.tensors])

    def _blank(self) -> Bundle:
        return Bundle([torch.empty_like(tensor) for tensor in self.tensors])


@functools.lru_cache(maxsize=8)
def float32_operand(number: float) -> Tensor:
    """A CPU's operator would convert a number again for each tensor."""
    with torch.inference_mode(False):
        return torch.scalar_tensor(number, dtype=torch.float32, device="cpu")


def bits_of(dtype: torch.dtype) -> torch.dtype:
    """The integer dtype of the same width."""
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def has_foreach_kernels(value: object) -> bool:
    return getattr(value, "is_cuda", False)


def can_bundle(value: object) -> bool:
    """Whether a tensor is on a GPU, and nothing differentiates, traces or captures its use."""
    return (
        has_foreach_kernels(value)
        and type(value) is Tensor
        and not (value.requires_grad or _torch.is_observed() or _torch.is_recorded(value))
    )


def _is_dense(tensor: Tensor) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=layout) for layout in formats)


def _is_in_step(row: Sequence[Any]) -> bool:
    """Whether one kernel can go through the memory of all of a row's tensors together."""
    if not _PLAIN.issuperset(map(type, row)):
        return False
    kinds = list(map(_metadata, row))
    if kinds.count(kinds[0]) < len(kinds):
        return False
    layout, requires_grad, dtype, shape, _ = kinds[0]
    if layout is not torch.strided or requires_grad or dtype.is_complex or 0 in shape:
        return False
    if all(map(Tensor.is_contiguous, row)):
        return True
    return len(set(map(Tensor.stride, row))) == 1 and _is_dense(row[0])


def alike(rows: Mapping[K, Sequence[Any]]) -> Iterator[tuple[list[K], list[Bundle]]]:
    """The keys of rows that go together, and a bundle for each column. Some rows go with none."""
    groups: list[list[K]] = []
    filling: dict[object, tuple[list[K], int]] = {}  # each kind's newest group, and its elements
    for key, row in rows.items():
        if _is_in_step(row):
            kind = _dtype_and_device(row[0])
            elements = row[0].numel()
            keys, size = filling.get(kind, ([], MOST_ELEMENTS))
            if size + elements > MOST_ELEMENTS:
                keys = []
                groups.append(keys)
                size = 0
            keys.append(key)
            filling[kind] = keys, size + elements
    for keys in groups:
        columns = zip(*map(rows.__getitem__, keys), strict=True)
        yield keys, list(map(Bundle, columns))


def saves_launches(bundle: Bundle, *scalars: Any, fewest: int = 2) -> bool:
    """Whether to work on a bundle, and not on each of its tensors. ``scalars`` are the operands."""
    tensors = [scalar for scalar in scalars if isinstance(scalar, Tensor)]
    if any(t.ndim or t.requires_grad or not torch.can_cast(t.dtype, bundle.dtype) for t in tensors):
        return False
    return len(bundle.tensors) >= fewest and can_bundle(bundle.tensors[0])


def bundled(
    rows: Mapping[K, Sequence[Any]], *scalars: Any, fewest: int = 2
) -> Iterator[tuple[list[K], list[Bundle]]]:
    """`alike`, where that `saves_launches`."""
    rows = {key: row for key, row in rows.items() if has_foreach_kernels(row[0])}
    if not rows or _torch.is_observed():
        return
    for keys, columns in alike(rows):
        if saves_launches(columns[0], *scalars, fewest=fewest):
            yield keys, columns


def clones(bundles: Mapping[K, Bundle]) -> dict[K, Bundle]:
    """Copies of some equally long bundles, in one call."""
    copies = Bundle([t for bundle in bundles.values() for t in bundle.tensors]).clone().tensors
    length = len(copies) // len(bundles)
    return {key: Bundle(copies[at * length :][:length]) for at, key in enumerate(bundles)}


def map_rows(
    function: Callable[..., Any], rows: Mapping[K, Sequence[Any]], *scalars: Any
) -> dict[K, Any]:
    """``function(*row, *scalars)`` for each row, on bundles where that saves launches."""
    first_row = next(iter(rows.values()), [None])
    if not has_foreach_kernels(first_row[0]):
        return {key: function(*row, *scalars) for key, row in rows.items()}
    done: dict[K, Tensor] = {}
    for keys, columns in bundled(rows, *scalars):
        done.update(zip(keys, function(*columns, *scalars).tensors, strict=True))
    return {k: done[k] if k in done else function(*row, *scalars) for k, row in rows.items()}


def map_tensors(function: Callable[..., Any], values: T, *scalars: Any) -> T:
    """`map_rows` over the tensors of a tree."""
    leaves, structure = tree.flatten(values)
    rows = {at: (leaf,) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    done = map_rows(function, rows, *scalars)
    return structure.unflatten(done.get(at, leaf) for at, leaf in enumerate(leaves))  # type: ignore[return-value]


def zeros_like(values: T) -> T:
    """A tree with zeros for its tensors."""
    return map_tensors(lambda x: x.zeros() if type(x) is Bundle else torch.zeros_like(x), values)
