"""A graph that runs on live rows only: each call works them out first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import costs, nodes, passes
from purestep._jit.backends.job import Job
from purestep._jit.capture.causes import gist
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Run
from purestep._jit.passes.tidy import make_writes_pure
from purestep._jit.regions.driver import NothingWritten
from purestep._jit.regions.region import uncompiled_part
from purestep._jit.rows import terms
from purestep._jit.rows.chunks import give_meters_their_own_logits
from purestep._jit.rows.liveness import Liveness
from purestep._jit.rows.packing import Packer
from purestep._jit.rows.rules import aten
from purestep._values.host_copies import on_the_host

FEWEST_MULTIPLICATIONS = {"cpu": 2**30, "cuda": 2**39}
"""In the products that could be packed: some milliseconds' worth. With fewer, what dead rows save
does not make up for finding them and for compiling longer, which batches with none pay too."""
BUCKETS = {"cpu": None, "cuda": 8}
"""A CUDA graph is recorded for one count of rows, so there the counts are rounded up."""


class CannotPack(Exception):
    """The trace is spoiled, but a new one may still compile with all its rows."""


def on_live_rows(job: Job, back_end: Callable[[Job], Run]) -> Run:
    """The back end's graph, packed if that pays. It counts its FLOPs."""
    trace = job.trace
    all_flops = costs.flops_of(job.trace)

    def compiled(job: Job) -> Run:
        flops = costs.flops_of(trace) if trace.row_counts else all_flops
        return costs.counting(trace, flops, all_flops, back_end(job))

    if not (job.packs and trace.can_be_cut and _would_pay(trace.graph.nodes, job)):
        return compiled(job)
    # To read a buffer on a device, the host would have to wait for the step before.
    inputs = enumerate(trace.inputs)
    readable = {x for at, x in inputs if at in job.of_the_batch or nodes.value(x).is_cpu}
    try:
        passes.apply([make_writes_pure], trace)
        liveness = Liveness(trace.graph, readable)
        if give_meters_their_own_logits(trace.graph, liveness.packed):
            liveness = Liveness(trace.graph, readable)
        if _would_pay(liveness.packed, job):
            return _packed(job, liveness, compiled)
    except Exception as error:
        raise CannotPack(gist(error)) from error
    return compiled(job)


def _would_pay(some: Any, job: Job) -> bool:
    """Whether the products among some nodes are enough work to pack."""
    products = [node for node in some if nodes.is_one_of(node, (aten.mm, aten.addmm))]
    if not products or job.device.type not in FEWEST_MULTIPLICATIONS:
        return False
    work = sum(_multiplications(node, job.trace) for node in products)
    return work >= FEWEST_MULTIPLICATIONS[job.device.type]


def _multiplications(node: Any, trace: Trace) -> int:
    terms_in_each = _torch.evaluate(nodes.meta(node.args[-1]).shape[0], trace.sizes)
    return int(nodes.meta(node).elements(trace.sizes) * terms_in_each)


def _packed(job: Job, liveness: Liveness, compiled: Callable[[Job], Run]) -> Run:
    """Packs the trace, and gives a graph that works out its rows before each run."""
    trace = job.trace
    device = job.device
    tensor_count = len(trace.inputs)
    own_symbols = list(trace.sizes)
    in_use = frozenset(rows for live in liveness.packed.values() for rows in live.values())
    known: list[fx.Node] = sorted(set(terms.nodes_in(in_use)))
    find_known = _for_the_host(uncompiled_part(trace, known), tensor_count)
    packer = Packer(trace, liveness, device)
    indices = list(packer.indices)
    counted = list(packer.counts)
    run = compiled(job)

    def add_rows(inputs: list[Any]) -> None:
        """The packed graph takes the indices after its tensors, and the counts after its sizes."""
        values = dict(zip(known, find_known(inputs), strict=True))
        sizes = dict(zip(own_symbols, inputs[tensor_count:], strict=True))
        host = terms.Host(values, sizes, in_use, BUCKETS[device.type])
        found = [_sent(method(host, *given), device) for method, given in indices]
        inputs[tensor_count:tensor_count] = found
        inputs += [len(host.index(rows)) for rows in counted]

    def run_packed(inputs: list[Any]) -> Sequence[Any]:
        try:
            add_rows(inputs)
        except BaseException as error:
            raise NothingWritten from error
        return run(inputs)

    return run_packed


def _for_the_host(part: fx.GraphModule, tensor_count: int) -> Run:
    """Some work that may have been traced on a device."""
    for node in part.graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", torch.device("cpu"))
        if node.op == "get_attr":
            setattr(part, node.target, getattr(part, node.target).cpu())
    part.recompile()
    tensors = part.graph.find_nodes(op="placeholder")[:tensor_count]
    read = [at for at, node in enumerate(tensors) if node.users]

    def run(inputs: list[Any]) -> Sequence[Any]:
        inputs = list(inputs)
        for at in read:
            inputs[at] = on_the_host(inputs[at])
        return part.forward(*inputs)

    return run


def _sent(index: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory does not wait."""
    if device.type == "cpu":
        return index
    return index.pin_memory().to(device, non_blocking=True)
