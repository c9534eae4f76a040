"""Finding the stretches of a pass that do the same work, such as a model's layers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace

aten = torch.ops.aten
SHORTEST = 8
"""Operators in a stretch. A call of a region costs about as much as a small operator."""
LEAST_SAVED = 12
"""Operators that need no compiling. Fewer would not pay for another run of the compiler."""
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}


def cuts(trace: Trace, span: Sequence[fx.Node]) -> list[int]:
    """The places at which a repeated stretch of some operators starts or ends, in order."""
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(_kind(trace, node), len(numbers)) for node in span])
    is_product = [nodes.is_one_of(node, _PRODUCTS) for node in span]
    products = np.cumsum([0, *is_product])
    crossing = _crossing_bytes(trace, span)
    found: set[int] = set()
    waiting = [(0, len(span))]
    while waiting:
        start, end = waiting.pop()
        repeat = _best_repeat(kinds[start:end], products[start : end + 1])
        if repeat:
            first, length, period = repeat
            first += start
            # A stretch may start anywhere in the repeat's slack. It does where the least must be
            # stored.
            first += int(crossing[first + period : first + period + length % period + 1].argmin())
            last = first + length // period * period
            found.update(range(first, last + 1, period))
            waiting += [(start, first), (last, end)]
    return sorted(found)


def _kind(trace: Trace, node: fx.Node) -> Hashable:
    """What a node adds to a region's code, without the names."""

    def described(source: Any) -> Any:
        if nodes.is_size(source):
            return _torch.formula(nodes.value(source))
        if source.op == "get_attr":
            return nodes.fingerprint(trace.module, source)
        if nodes.is_view(source):
            return _kind(trace, source)
        return nodes.metas(source)

    return repr((node.target, fx.map_arg((node.args, node.kwargs), described)))


def _best_repeat(kinds: np.ndarray, products: np.ndarray) -> tuple[int, int, int] | None:
    """The start, length and period of the repetition that saves the most.

    It must have a product in it: to cut other work apart would only keep it from fusing.
    """
    best = None
    most = LEAST_SAVED - 1
    for period in range(SHORTEST, len(kinds) // 2 + 1):
        # Where the sequence differs from itself one period later.
        breaks = np.flatnonzero(np.r_[True, kinds[:-period] != kinds[period:], True])
        starts = breaks[:-1]
        matches = np.diff(breaks) - 1
        has_product = products[starts + period] > products[starts]
        saved = matches // period * period * has_product
        at = saved.argmax()
        if saved[at] > most:
            best = (int(starts[at]), int(matches[at]) + period, period)
            most = saved[at]
    return best


def _crossing_bytes(trace: Trace, span: Sequence[fx.Node]) -> np.ndarray:
    """For each place, the bytes made before it that are read after it. A cut there stores them."""
    places = {node: at for at, node in enumerate(span)}
    last_read = {source: at for at, node in enumerate(span) for source in nodes.reads(node)}
    changes = [0] * (len(span) + 2)
    for source, at in last_read.items():
        made = places.get(nodes.maker(source))
        if made is not None:
            size = sum(x.elements(trace.sizes) * x.dtype.itemsize for x in nodes.metas(source))
            changes[made + 1] += size
            changes[at + 1] -= size
    return np.array(list(itertools.accumulate(changes)))
