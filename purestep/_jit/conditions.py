"""Which sizes and Python values a graph is right for, among calls of the same types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._jit.arguments import Call, Value
from purestep._jit.capture import shapes
from purestep._jit.capture.causes import Uncompilable
from purestep._jit.capture.search import Attempt
from purestep._jit.capture.signature import Place, values_at
from purestep._jit.capture.trace import Formula, Sizes, Trace
from purestep._jit.passes.tidy import symbols_in_use
from purestep._values import tree

Test = Callable[[Sequence[Any]], bool]
"""Of the values of a signature's symbols."""

_FIXES_A_SIZE = "the code fixes a size, as len(x) does where x.shape[0] would not"


class Conditions:
    """Each method that judges a call gives None if it fits, and else a clause that says why not.

    Attributes:
        values: What the symbols were in the call that was traced.
        literals: The numbers and strings that are built into the graph, by position.
        size_places: Where a call has the sizes that the kernels take.
    """

    def __init__(self, made: Attempt, call: Call, setback: str) -> None:
        signature = made.signature
        fake_mode = made.given.fake_mode
        self._names = call.names()
        self._setback = setback
        self._places = signature.places
        self._fixed = signature.fixed
        self.values = values_at(self._places, call.leaves)
        self._fixed_sizes = values_at(self._fixed, call.leaves)
        self.has_numbers = bool(signature.numbers)
        self.literals = {
            at: call.leaves[at]
            for at, kind in enumerate(call.types)
            if type(kind) is Value and at not in signature.numbers
        }
        self._formulas = fake_mode.formulas()
        self._symbols = {s: self._formulas.index(s) for x in self._formulas for s in x.free_symbols}
        self._meets_the_code = fake_mode.assumptions()
        self._of_kernels: list[Test] = []
        self._numbers_as_sizes: list[int] = []
        self.size_places: list[Place] = []

    def built_in(self) -> list[Any]:
        """What tells this graph from others of its kind, in terms that every process shares."""
        return [self._fixed_sizes, list(self.literals.values()), list(map(str, self._formulas))]

    def other_literal(self, leaves: Sequence[Any]) -> str | None:
        for at, value in self.literals.items():
            if not _is_same(leaves[at], value):
                return self._change(at, value, leaves[at])
        return None

    def _change(self, at: int, old: object, new: object) -> str:
        change = f"{self._names[at]} changed from {tree.describe(old)} to {tree.describe(new)}"
        return f"{change}, and {self._setback or 'the code needs its value in Python'}"

    def misfit(self, leaves: Sequence[Any]) -> str | None:
        """Of the sizes, and of the numbers that are inputs."""
        if self._fixed and values_at(self._fixed, leaves) != self._fixed_sizes:
            return f"its sizes cannot stay free: {self._setback}"
        values = values_at(self._places, leaves)
        if not self._meets_the_code(values):
            return self._blame(values)
        for at in self._numbers_as_sizes:
            old = self.values[at]
            new = values[at]
            if new < 2 or shapes.magnitude(new, None) != shapes.magnitude(old, None):
                name = self._names[self._places[at][0]]
                return f"{name} serves as a size, and {new} has another magnitude than {old}"
        if not all(test(values) for test in self._of_kernels):
            return "its kernels were made for another range of sizes"
        return None

    def _blame(self, values: list[Any]) -> str:
        """Why the code's own assumptions do not hold for some values."""
        # A place without an axis is a number, and any other is a size.
        compared = list(zip(self._places, self._formulas, self.values, values, strict=True))
        with_old_numbers = [old if axis is None else new for (_, axis), _, old, new in compared]
        changed = [one for one in compared if one[2] != one[3]]
        if self._meets_the_code(with_old_numbers):
            numbers = [(at, old, new) for (at, axis), _, old, new in changed if axis is None]
            return tree.listing([self._change(*number) for number in numbers], 1)
        if any(not formula.free_symbols for _, formula, _, _ in changed):
            return _FIXES_A_SIZE
        return "the code takes another branch at these sizes"

    def tune(self, traced: Trace, tuning: shapes.Tuning) -> None:
        """Chooses the sizes to make a trace's kernels for. They do not depend on the call's own."""
        in_use = symbols_in_use(traced.graph) if self.has_numbers else set()
        axes = [axis for _, axis in self._places]
        # A number that only scalar tensors follow from is nothing to the kernels.
        kept = [
            at for at, axis in enumerate(axes) if axis is not None or self._formulas[at] in in_use
        ]

        formulas = [self._formulas[at] for at in kept]
        free = sorted({self._symbols[s] for formula in formulas for s in formula.free_symbols})
        if not free:
            return
        wanted = [tuning[shapes.magnitude(self.values[at], axes[at])] for at in kept]
        allowed = traced.fake_mode.assumptions(without=set(range(len(axes))) - set(kept))
        typical = shapes.typical_sizes(formulas, wanted, allowed)
        if typical is None:
            raise Uncompilable("the code allows too few sizes to share a graph")
        traced.sizes = {self._formulas[at]: typical[kept.index(at)] for at in free}
        self.size_places = [self._places[at] for at in free]
        self._numbers_as_sizes = [at for at in free if axes[at] is None]

    def kernel_test(self, traced: Trace) -> Test:
        """Whether a trace's kernels, once they are compiled, fit some values."""
        tests = traced.assumptions
        symbols = self._symbols

        def fits(values: Sequence[Any]) -> bool:
            sizes: Sizes = {symbol: values[at] for symbol, at in symbols.items()}
            return all(test(sizes) for test in tests)

        return fits

    def require(self, test: Test) -> None:
        self._of_kernels.append(test)

    def worked_out(self, constants: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
        """A graph's constant results, with each `Formula` as its value in a call."""
        known = self._known(leaves)
        return [
            one.kind(_torch.evaluate(one.expression, known)) if type(one) is Formula else one
            for one in constants
        ]

    def _known(self, leaves: Sequence[Any]) -> dict[Any, Any]:
        values = values_at(self._places, leaves)
        return {symbol: values[at] for symbol, at in self._symbols.items()}

    def scalars(
        self, wanted: Sequence[tuple[Any, torch.dtype]], leaves: Sequence[Any]
    ) -> list[Tensor]:
        """The inputs that follow from a call's numbers."""
        known = self._known(leaves)
        scalars = []
        for formula, dtype in wanted:
            number = _torch.evaluate(formula, known)  # it may be one of SymPy's
            number = float(number) if dtype.is_floating_point else int(number)
            scalars.append(torch.scalar_tensor(number, dtype=dtype, device="cpu"))
        return scalars


def _is_same(new: Any, old: Any) -> bool:
    return bool(new == old) or (isinstance(old, float) and math.isnan(old) and math.isnan(new))
