"""Rewrites of a trace, each a function that changes one `Trace` in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from purestep._jit import nodes
from purestep._jit.passes import exchanges, tidy
from purestep._jit.trace import Trace

Pass = Callable[[Trace], None]
FOR_EVERY_BACKEND: tuple[Pass, ...] = (
    tidy.drop_idle_copies,
    tidy.make_dropout_pure,
    tidy.name_written_tensors_once,
    tidy.select_rows_not_tables,
    tidy.fill_like_the_destination,
    tidy.drop_dead_code,
    tidy.lift_captured_tensors,
    exchanges.fetch_weights_when_needed,
    exchanges.send_gradients_when_ready,
    exchanges.settle_the_order,
)


def apply(passes: Iterable[Pass], trace: Trace) -> None:
    for rewrite in passes:
        rewrite(trace)
    nodes.infer_values(trace.graph, trace.world)
