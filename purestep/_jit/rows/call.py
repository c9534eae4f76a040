"""A graph that runs on live rows only: each call works them out first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from purestep import _torch
from purestep._jit import nodes, passes
from purestep._jit.backends.job import Job
from purestep._jit.causes import gist
from purestep._jit.checks import FailedCheck
from purestep._jit.compiler import Run
from purestep._jit.passes.tidy import make_writes_pure
from purestep._jit.regions.driver import NothingWritten
from purestep._jit.regions.region import uncompiled_part
from purestep._jit.rows import terms
from purestep._jit.rows.chunks import run_heads_in_chunks
from purestep._jit.rows.liveness import Liveness
from purestep._jit.rows.packing import Packer
from purestep._jit.rows.rules import aten
from purestep._jit.trace import Trace

FEWEST_MULTIPLICATIONS = 2**28
"""In the products that could be packed. With fewer, finding the rows takes what they would save."""


def _multiplications(node: Any, trace: Trace) -> int:
    terms_in_each = _torch.evaluate(nodes.form(node.args[-1]).shape[0], trace.sizes)
    return int(nodes.form(node).elements(trace.sizes) * terms_in_each)


def _would_pay(some: Any, trace: Trace) -> bool:
    products = [node for node in some if nodes.is_one_of(node, (aten.mm, aten.addmm))]
    work = sum(_multiplications(node, trace) for node in products)
    return bool(products) and work >= FEWEST_MULTIPLICATIONS


class CannotPack(Exception):
    """The trace is spoiled, but a new one may still compile with all its rows."""


def on_live_rows(job: Job, compiled: Callable[[Job], Run]) -> Run:
    """The back end's graph, packed if that pays."""
    trace = job.trace
    if not (job.packs and trace.can_be_cut and _would_pay(trace.graph.nodes, trace)):
        return compiled(job)
    try:
        passes.apply([make_writes_pure], trace)
        liveness = Liveness(trace.graph)
        if _would_pay(liveness.packed, trace):
            return _packed(job, liveness, compiled)
    except Exception as error:
        raise CannotPack(gist(error)) from error
    return compiled(job)


def _packed(job: Job, liveness: Liveness, compiled: Callable[[Job], Run]) -> Run:
    trace = job.trace
    tensor_count, own_symbols = len(trace.inputs), list(trace.sizes)
    all_rows = frozenset(rows for live in liveness.packed.values() for rows in live.values())
    known: list[fx.Node] = sorted(set(terms.nodes_in(all_rows)))
    find_known = uncompiled_part(trace, known)
    packer = Packer(trace, liveness)
    indices = list(packer.indices)
    counted = {_torch.formula(count): rows for rows, count in packer.counts.items()}
    loops = run_heads_in_chunks(job, counted.keys())

    # What the kernels assume depends on the rows, so only this function can test it.
    earlier = len(trace.assumptions)
    run = compiled(job)
    assumptions = trace.assumptions[earlier:]
    del trace.assumptions[earlier:]

    def add_rows(inputs: list[Any]) -> None:
        sizes = dict(zip(own_symbols, inputs[tensor_count:], strict=True))
        host = terms.Host(dict(zip(known, find_known(*inputs), strict=True)), sizes)
        counts = {symbol: len(host.index(rows)) for symbol, rows in counted.items()}
        if not all(holds(sizes | counts) for holds in assumptions):
            raise FailedCheck("its kernels do not fit some counts of rows")
        inputs[tensor_count:tensor_count] = [method(host, *given) for method, given in indices]
        inputs += counts.values()

    def run_packed(inputs: list[Any]) -> Sequence[Any]:
        try:
            add_rows(inputs)
        except BaseException as error:
            raise NothingWritten from error
        return run(inputs)

    vars(run_packed)["loops"] = loops  # the graph knows them only by name
    return run_packed
