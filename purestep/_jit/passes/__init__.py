"""Rewrites of a trace, each a function that changes one `Trace` in place.

A trace has views and operators that write in place. So the docstring of every pass has a paragraph
"Writes:", which says how it handles them; most ask `nodes.Writes`. That can tell which values share
memory only after `tidy.name_written_tensors_once`, and only in a trace that ``can_be_cut``. In any
other trace, `apply` runs no pass but those that a back end cannot do without.

- ``tidy``: what every trace needs.
- ``thin_images``: what Inductor needs to read cuDNN's convolutions rightly.
- ``collectives``: moves all-gathers and reduce-scatters to where they overlap with computing.
- ``arithmetic``, ``channels_last``, ``products``: speed-ups, which the back ends choose from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.passes import collectives, tidy

Pass = Callable[[Trace], None]
FOR_EVERY_BACKEND: tuple[Pass, ...] = (
    tidy.drop_detaches,
    tidy.make_dropout_pure,
    tidy.name_written_tensors_once,
    tidy.drop_idle_copies,
    tidy.select_rows_not_tables,
    tidy.fill_like_the_destination,
    tidy.drop_dead_code,
    tidy.lift_captured_tensors,
    tidy.lift_numbers,
    collectives.fetch_weights_when_needed,
    collectives.send_gradients_when_ready,
    collectives.settle_the_order,
)
_NEEDED = (
    tidy.drop_dead_code,
    tidy.lift_captured_tensors,
    tidy.lift_numbers,
    collectives.settle_the_order,
)


def apply(passes: Iterable[Pass], trace: Trace) -> None:
    for rewrite in passes:
        if trace.can_be_cut or rewrite in _NEEDED:
            rewrite(trace)
    nodes.infer_values(trace.graph, trace.fake_mode)
