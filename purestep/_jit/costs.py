"""A compiled graph that says what it costs: its FLOPs, and which part of the step is running."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Run
from purestep._tracing.costs import spent


def flops_of(trace: Trace) -> Any:
    """As torch's ``FlopCounterMode`` counts them: a number, or a formula of the dynamic sizes."""
    total = 0
    known: dict[Any, Any] = {}
    node: Any
    for node in trace.graph.nodes:
        count = _torch.flop_formula(node.target)
        if count is None:
            continue
        # Layers ask the same, and arithmetic on dynamic sizes is slow.
        key = repr((node.target, fx.map_arg(node.args, nodes.metas)))
        if key not in known:
            args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.value)
            with trace.fake_mode.assuming_nothing():
                known[key] = _torch.formula(count(*args, **kwargs, out_val=nodes.value(node)))
        total += known[key]
    return total


def counting(trace: Trace, done: Any, whole: Any, run: Run) -> Run:
    """``run``, which adds to what is `spent`. ``whole`` has the FLOPs with no row left out."""
    count = len(trace.sizes)
    flops_at: Callable[..., Any] = _torch.as_function([done, whole - done], list(trace.sizes))

    def counted(inputs: list[Any]) -> Sequence[Any]:
        flops, skipped = flops_at(*inputs[len(inputs) - count :])
        spent.flops += flops
        if skipped:
            spent.skipped_flops += skipped
        return run(inputs)

    return counted


def label_of(operators: Iterable[fx.Node]) -> str:
    """The parts of the step that some operators are in, such as "forward, backward"."""
    return ", ".join(dict.fromkeys(nodes.section(node).value for node in operators))


def labelled(label: str, run: Run) -> Run:
    def named(inputs: list[Any]) -> Sequence[Any]:
        if spent.on_section is not None:
            spent.on_section(label)
        return run(inputs)

    return named
