"""Which sizes a graph is specialised to, and which it leaves free.

``torch.compile`` frees a size once it has seen it change. Then the kernel that runs a batch, and
so the last bits of the result, depends on the batches before it, and a resumed run would differ.
Here a call's own sizes decide.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_TYPICAL = {"small": 48, "medium": 600, "large": 12_000}


def _odd_part(size: int) -> int:
    return size // (size & -size)


def _is_fixed(tensor: Tensor, axis: int, dynamic: bool | None) -> bool:
    size = tensor.shape[axis]
    if size < 2 or dynamic is not None:
        return size < 2 or not dynamic
    if axis > 0 and tensor.ndim >= 4 and tensor.is_floating_point():  # an image's own sizes
        return True
    if axis == 0:  # the batch sizes that people choose
        return size >= 8 and _odd_part(size) in (1, 3, 25, 125)
    return size >= 8 and _odd_part(size) == 1


def _magnitude(size: int) -> str:
    return "small" if size < 160 else "medium" if size < 2600 else "large"


def size_pattern(tensor: Tensor, dynamic: bool | None) -> tuple[int | str, ...]:
    """A shape with each free size replaced by its order of magnitude."""
    return tuple(
        size if _is_fixed(tensor, axis, dynamic) else _magnitude(size)
        for axis, size in enumerate(tensor.shape)
    )


def typical_sizes(
    formulas: Sequence[Any], sizes: Sequence[int], allowed: Callable[[Sequence[int]], bool]
) -> list[int] | None:
    """Sizes to tune the kernels for: the same for every call that can share the graph.

    ``formulas`` give each size in terms of those that the trace left free.
    """
    symbols = sorted({s for formula in formulas for s in formula.free_symbols}, key=formulas.index)
    centres = [_TYPICAL[_magnitude(sizes[formulas.index(symbol)])] for symbol in symbols]
    shifts = [0, *(sign * n for n in range(1, 48) for sign in (-1, 1))]
    together = ([centre + shift for centre in centres] for shift in shifts)
    options = [[c, c // 2, c // 3, c * 2, c + 1, c // 8, c * 3, 2] for c in centres]
    for values in itertools.islice(itertools.chain(together, itertools.product(*options)), 2000):
        chosen = dict(zip(symbols, values, strict=True))
        candidate = [int(formula.subs(chosen)) for formula in formulas]
        if min(candidate) >= 2 and allowed(candidate):
            return candidate
    return None
