"""Sizes and numbers that are symbols. As in `compiler`, functions import what they need."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool

# Inductor's functions that ask about a size only to choose between two kernels, which are both
# right at any size: a sum with or without partial sums, a narrower vector, and two joined sums.
_TUNING = ("need_use_acc_helper", "TilingSelect.select_tiling", "MixOrderReduction.can_fuse")


@functools.cache
def shape_environment() -> Any:
    """A class like torch's ShapeEnv, which notes what is assumed of symbols."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def is_tuning() -> bool:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_filename.endswith(
            ("symbolic_shapes.py", "sizevars.py", "recording.py")
        ):
            frame = frame.f_back
        return frame.f_code.co_qualname.endswith(_TUNING)

    class Shapes(ShapeEnv):
        """Answers Inductor's questions of tuning by the typical sizes, and assumes nothing."""

        def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
            with self.suppress_guards() if is_tuning() else contextlib.nullcontext():
                return super().evaluate_expr(*args, **kwargs)

        def guard_or_defer_runtime_assert(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            return is_tuning() or super().guard_or_defer_runtime_assert(*args, **kwargs)

        def _maybe_guard_rel(self, expr: Any) -> None:  # type: ignore[override]
            super()._maybe_guard_rel(_cancelled(expr))

    return Shapes


def _cancelled(relation: Any) -> Any:
    """b·n = b·m → n - m = 0, from which torch makes one symbol of the two.

    It solves only for the symbol with the largest value. So without this, two calls that share a
    graph could give different ones, depending on which came first.
    """
    import sympy

    if not isinstance(relation, sympy.Eq):
        return relation
    difference = sympy.factor_terms(sympy.expand(relation.lhs - relation.rhs))
    sizes = [x for x in sympy.Mul.make_args(difference) if x.is_Symbol and x.is_positive]
    if not sizes:
        return relation
    return sympy.Eq(difference / sympy.Mul(*sizes), 0)


def remember_arithmetic_on_sizes() -> None:
    """Autograd compares the same few sizes for every operator, which is slow in SymPy."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    compute = mode.__sym_dispatch__
    known: dict[Any, Any] = {}

    def recall(func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if kwargs or not all(isinstance(x, _SYMBOLIC | int) for x in args):
            return compute(func, kinds, args, kwargs)
        key = func, *(x.node._expr if isinstance(x, _SYMBOLIC) else x for x in args)
        if key not in known:
            known[key] = compute(func, kinds, args, kwargs)
        return known[key]

    mode.__sym_dispatch__ = recall


def formula(size: Any) -> Any:
    """A size as a number, or as a SymPy expression of the symbols that have stayed free."""
    if not isinstance(size, _SYMBOLIC):
        return size
    expression = size.node.expr
    if expression.is_Integer:
        return int(expression)
    return expression


def symbols_of(size: Any) -> set[Any]:
    if not isinstance(size, _SYMBOLIC):
        return set()
    return size.node.expr.free_symbols


def evaluate(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """A `formula`'s value, by Python's operators on whatever stands for its symbols."""
    from torch.utils._sympy.functions import CeilToInt, FloorDiv, IntTrueDiv
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(expression, int):
        return expression
    # Attention pads to ceil(length / 32) * 32, and a proxy can follow only integer arithmetic.
    for rounded in expression.atoms(CeilToInt):
        if isinstance(rounded.args[0], IntTrueDiv):
            top, bottom = rounded.args[0].args
            expression = expression.xreplace({rounded: FloorDiv(top + bottom - 1, bottom)})
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)


def size_hint(size: Any) -> Any:
    """A dynamic size's value in the call that is being traced. Unlike ``int``, it adds no guard."""
    if not isinstance(size, _SYMBOLIC):
        return size
    return size.node.hint


def as_function(formulas: Sequence[Any], symbols: Sequence[Any]) -> Callable[..., Any]:
    """From the symbols' values to those of the formulas. Unlike `evaluate`, it is quick to call."""
    from torch.utils._sympy.printers import PythonPrinter

    results = "".join(f"{PythonPrinter().doprint(one)}, " for one in formulas)
    return eval(f"lambda {', '.join(map(str, symbols))}: ({results})", {"math": math})
