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

Tuning = dict[str, int]
"""For each magnitude, the size that kernels are made for."""

TUNINGS: tuple[Tuning, ...] = (
    {"few": 48, "some": 600, "short": 240, "large": 12_000},
    # Kernels may assume that a tensor is small enough for indices of 32 bits. These sizes serve the
    # calls for which that is wrong, and the next those that are too small for what it assumes.
    {"few": 152, "some": 2560, "short": 2560, "large": 2**20},
    {"few": 6, "some": 168, "short": 6, "large": 2688},
)


def _odd_part(size: int) -> int:
    """The size without its factors of 2."""
    return size // (size & -size)


def _is_fixed(tensor: Tensor, axis: int, dynamic: bool | None) -> bool:
    """Whether a size gets kernels of its own. By default the round ones do."""
    size = tensor.shape[axis]
    if size < 2:  # torch's tracing treats 0 and 1 apart
        return True
    if dynamic is not None:
        return not dynamic
    if axis > 0 and tensor.ndim >= 4 and tensor.is_floating_point():  # an image's own sizes
        return True
    if axis == 0:  # the batch sizes that people choose
        return size >= 8 and _odd_part(size) in (1, 3, 25, 125)
    return size >= 8 and _odd_part(size) == 1


def magnitude(size: int, axis: int | None) -> str:
    """Lengths have a wide one, as those of one data set often lie a hundredfold apart."""
    if size >= 2600:
        return "large"
    if axis != 0:
        return "short"
    return "few" if size < 160 else "some"


def size_pattern(tensor: Tensor, dynamic: bool | None) -> tuple[int | str, ...]:
    """A shape with each dynamic size replaced by its order of magnitude."""
    return tuple(
        size if _is_fixed(tensor, axis, dynamic) else magnitude(size, axis)
        for axis, size in enumerate(tensor.shape)
    )


def typical_sizes(
    formulas: Sequence[Any], wanted: Sequence[int], allowed: Callable[[Sequence[int]], bool]
) -> list[int] | None:
    """Sizes to tune the kernels for: the same for every call that can share the graph.

    ``formulas`` give each size in terms of those that the trace left free. The result is as near
    to ``wanted`` as is ``allowed``.
    """
    symbols = sorted({s for formula in formulas for s in formula.free_symbols}, key=formulas.index)
    centres = [wanted[formulas.index(symbol)] for symbol in symbols]
    # First all sizes move together, which keeps their differences. Then each moves by itself.
    shifts = [0, *(sign * n for n in range(1, 48) for sign in (-1, 1))]
    together = ([centre + shift for centre in centres] for shift in shifts)
    options = [[c, c // 2, c // 3, c * 2, c + 1, c // 8, c * 3, 2] for c in centres]
    for values in itertools.islice(itertools.chain(together, itertools.product(*options)), 2000):
        chosen = dict(zip(symbols, values, strict=True))
        candidate = [int(formula.xreplace(chosen)) for formula in formulas]
        if all(size >= 2 for size in values) and allowed(candidate):
            return candidate
    return None
