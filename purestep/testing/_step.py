"""`check_step`: the laws, on anyone's step."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from purestep._jit.jit import Jitted
from purestep._module.functional_call import PureModule
from purestep._step.gradient import Differentiator
from purestep._step.plan import Plan
from purestep._step.step import Step
from purestep._tracing import watching
from purestep._tracing.context import TraceError, tracing
from purestep._tracing.keyed_random import Replay
from purestep._values import tree
from purestep._values.meters import Meter
from purestep._values.state import TrainState, population_size, require_state
from purestep._values.tree import Tree
from purestep.testing import _laws as laws
from purestep.testing._laws import LawViolation, copied, law
from purestep.testing._strategies import cut
from purestep.testing._trees import assert_finite, assert_trees_close, assert_trees_equal

StepFn = Callable[[TrainState, Tree], tuple[TrainState, Mapping[str, Any]]]
InitFn = Callable[..., TrainState]
Maker = Callable[[int], tuple[InitFn, StepFn]]
_LEARNED = ("params", "buffers", "opt_state", "ema", "grads_state")
_OVERFIT_STEPS = 500


def _modules(value: Any, seen: set[int]) -> Iterator[nn.Module]:
    """The modules that a step can reach."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, PureModule):
        yield value.layout.model
    elif isinstance(value, Step | Plan | Differentiator) or hasattr(value, "__wrapped__"):
        for part in vars(value).values():
            yield from _modules(part, seen)
    elif isinstance(value, types.FunctionType):
        for _, read in watching.variables(value):
            yield from _modules(read(), seen)


def _contents(model: nn.Module) -> dict[str, Any]:
    params = dict(model.named_parameters())
    return {
        **params,
        **dict(model.named_buffers()),
        **{f"{name}.grad": param.grad for name, param in params.items()},
        **{f"{name}.training".lstrip("."): part.training for name, part in model.named_modules()},
    }


def _fields(state: TrainState, names: Iterable[str]) -> dict[str, Tree]:
    return {name: getattr(_bare(state), name) for name in names}


def _bare(state: TrainState) -> TrainState:
    """A carried attribute may appear, change its shape, and move on in a step that is skipped."""
    return state.reset_attributes()


def _losses(metrics: Mapping[str, Any]) -> list[float]:
    if "loss" in metrics:
        names = ["loss"]
    else:
        names = [name for name in metrics if name.endswith("/loss")]
    values = [metrics[name] for name in names]
    numbers = [value.compute() if isinstance(value, Meter) else value for value in values]
    return [float(torch.as_tensor(number).double().mean()) for number in numbers]


def _nan_like(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return torch.full_like(tensor, math.nan)


@dataclasses.dataclass
class _Checker:
    init: InitFn
    step: StepFn
    partition: Maker | None
    compiled: Jitted | None
    tolerance: dict[str, float | None]

    def __post_init__(self) -> None:
        self._models = list(_modules(self.step, set()))

    def _external(self) -> Tree:
        return {f"model{at or ''}": _contents(model) for at, model in enumerate(self._models)}

    def _call(self, state: TrainState, batch: Tree) -> dict[str, Any]:
        # A step that donates has given up the first law on purpose, for its first argument.
        if getattr(self.step, "donates", False):
            state = state.clone()
        result = self.step(state, batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("step(state, batch) must return the next state and a dict of metrics.")
        return {"state": result[0], "metrics": result[1]}

    def __call__(self, batches: Sequence[Tree]) -> None:
        first = laws.call_purely(lambda: self.init(seed=0), {}, self._external)
        state = first
        require_state(state, "check_step")
        for batch in batches:
            result = laws.call_purely(self._call, {"state": state, "batch": batch}, self._external)
            new, old = ({"state": _bare(one)} for one in (result["state"], state))
            laws.check_stable_shape(new, old, result)
            with law("determinism", "each step must draw other random numbers"):
                if int(result["state"].step) <= int(state.step):
                    raise AssertionError("state/step did not advance. Return it plus 1.")
            self._all_or_nothing(state, result)
            self._poison(state, batch)
            loaded = laws.reloaded(state, first)
            with law("resume", "a loaded state must go on with the same bits"):
                assert_trees_equal(self._call(loaded, copied(batch)), result)
            if self.compiled is not None:
                self._compare_compiled(self.compiled, state, batch)
            if self.partition is not None:
                self._compare_split(self.partition, batch)
            state = result["state"]

    def _all_or_nothing(self, state: TrainState, result: dict[str, Any]) -> None:
        metrics = result["metrics"]
        losses = _losses(result["metrics"])
        claim = "a step that is not finite must leave what was learned as it was"
        with law("all or nothing", claim):
            has_no_loss = losses and not any(map(math.isfinite, losses))
            # A last micro-batch with no examples has no loss, and yet its accumulation updates.
            flags = [flag for name, flag in metrics.items() if name.endswith("updated")]
            has_updated = any(torch.as_tensor(flag).any() for flag in flags)
            if has_no_loss and not has_updated and population_size(state) is None:
                assert_trees_equal(_fields(result["state"], _LEARNED), _fields(state, _LEARNED))
            old, new = map(tree.named_leaves, (_bare(state), _bare(result["state"])))
            tensors = [name for name, was in old.items() if isinstance(was, Tensor)]
            assert_finite({name: new[name] for name in tensors if old[name].isfinite().all()})

    def _poison(self, state: TrainState, batch: Tree) -> None:
        """NaN in the batch; or, as token ids cannot hold one, in the weights."""
        if any(tensor.is_floating_point() for tensor in tree.tensors(batch)):
            batch = tree.map_tensors(_nan_like, batch)
        else:
            state = state.replace(params=tree.map_tensors(_nan_like, state.params))
        try:
            result = self._call(copied(state), copied(batch))
        except (ValueError, RuntimeError, FloatingPointError):
            return  # refusing, as binary_cross_entropy does, changes nothing either
        self._all_or_nothing(state, result)

    def _compare_compiled(self, fast: Jitted, state: TrainState, batch: Tree) -> None:
        claim = "ps.jit(step) must agree with step, to rounding"
        with law("compiled equals eager", claim, TraceError):
            new, metrics = fast(copied(state), copied(batch))
            with tracing(Replay(keyed=True)):  # the random numbers that a graph draws
                eager = self._call(copied(state), copied(batch))
            assert_trees_close(_numbers(new, metrics), _numbers(**eager), **self.tolerance)

    def _compare_split(self, make: Maker, batch: Tree) -> None:
        count = tree.count_examples(batch)
        init, step = make(1)
        whole, _ = step(init(seed=0), copied(batch))
        for cuts in dict.fromkeys([(1,), (count - 1,), (1, count // 2 + 1)]):
            if not 0 < cuts[0] <= cuts[-1] < count or len(set(cuts)) < len(cuts):
                continue
            init, step = make(len(cuts) + 1)
            state = init(seed=0)
            for part in cut(batch, cuts):
                state, _ = step(state, part)
            claim = f"micro-batches cut at {list(cuts)} must give the whole batch's update"
            with law("partition", claim):
                ours, theirs = (_fields(one, ("params", "opt_state")) for one in (state, whole))
                assert_trees_close(ours, theirs, **self.tolerance)


def _numbers(state: TrainState, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A result in the precision that it was computed in, which sets the default tolerance."""
    widest = max((p.dtype for p in state.params.values()), key=lambda dtype: dtype.itemsize)
    result = {"state": state, "metrics": metrics}
    if widest is torch.float64:
        return result
    return laws.in_float32(result)


def _shrunk(check: _Checker, batches: list[Tree], failure: LawViolation) -> LawViolation:
    """The same violation, on as few batches and examples as still show it."""

    def smaller(batches: list[Tree]) -> Iterator[list[Tree]]:
        for at, batch in enumerate(batches):
            if len(batches) > 1:
                yield batches[:at] + batches[at + 1 :]
            count = tree.count_examples(batch)
            if count > 1:
                for rows in (range(count // 2), range(count // 2, count)):
                    yield [*batches[:at], tree.take_rows(batch, rows), *batches[at + 1 :]]

    candidates = smaller(batches)
    for _ in range(60):
        candidate = next(candidates, None)
        if candidate is None:
            break
        with contextlib.suppress(ValueError, RuntimeError, IndexError):  # too small for the model
            try:
                check(candidate)
            except LawViolation as violation:
                if violation.law == failure.law:
                    batches = candidate
                    failure = violation
                    candidates = smaller(candidate)
    failure.add_note(f"Smallest failing batches: {batches!r:.2000}")
    return failure


def _check_overfit(init: InitFn, step: StepFn, batch: Tree, share: float) -> None:
    state = init(seed=0)
    first = math.nan
    lowest = math.inf
    for _ in range(_OVERFIT_STEPS):
        state, metrics = step(state, copied(batch))
        loss = next(iter(_losses(metrics)), math.nan)
        if not math.isfinite(first):
            first = loss
        lowest = min(lowest, loss)
        if lowest <= first - (1 - share) * abs(first):
            return
    with law("overfit", f"{_OVERFIT_STEPS} steps on one batch must bring its loss to {share:.0%}"):
        raise AssertionError(f"The loss went from {first:.4g} to {lowest:.4g} at best.")


def check_step(
    init: Callable[..., TrainState],
    step: StepFn,
    batches: Any,
    *,
    partition: bool | Maker = False,
    compiled: bool | str = False,
    overfit: bool | float = False,
    rtol: float | None = None,
    atol: float | None = None,
    examples: int = 15,
) -> None:
    """Check no mutation, determinism, stable shape, all or nothing, and saving and loading.

    Raises `LawViolation`, an AssertionError that names the law and the leaf, after shrinking the
    batches that show it.

    Args:
        init: ``init(seed=0) -> state``.
        step: ``step(state, batch) -> (state, metrics)``.
        batches: A list to step through, or a Hypothesis strategy for one batch.
        partition: Also check that micro-batches give the whole batch's update. True, for a step
            from `make_step`; or a function from k to an ``(init, step)`` that accumulates k calls.
        compiled: Also compare with `jit`. True for Inductor, or a backend's name.
        overfit: Also check that training on one batch brings its loss to a tenth, or this share.
        rtol: For ``partition`` and ``compiled``; see `assert_trees_close`.
        atol: Likewise.
        examples: How many sequences of batches to draw from a strategy.

    >>> init, step = ps.make_step(nn.Linear(3, 1), lambda m, x: m(x).pow(2).mean(), optim.sgd(0.1))
    >>> ps.testing.check_step(init, step, [torch.randn(5, 3)], partition=True, overfit=True)
    """
    if not callable(init):
        raise TypeError("check_step takes the function init, not a state. Or: lambda seed: state.")
    plain = step.__wrapped__ if isinstance(step, Jitted) else step
    if partition is True:
        if not isinstance(plain, Step):
            raise TypeError(
                "For a hand-written step, pass partition=lambda k: (init, step), where that step "
                "updates on every k-th call."
            )
        partition = plain.accumulating
    fast = laws.strictly_compiled(plain, compiled)
    tolerance = {"rtol": rtol, "atol": atol}
    check = _Checker(init, plain if fast else step, partition or None, fast, tolerance)

    is_strategy = type(batches).__module__.startswith("hypothesis.")
    if is_strategy:
        example = _check_drawn(check, batches, examples)
    else:
        example = _check_list(check, batches)
    if overfit:
        _check_overfit(init, step, example, 0.1 if overfit is True else overfit)


def _check_list(check: _Checker, batches: Any) -> Tree:
    """Returns the first batch."""
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | Mapping | tuple):
        raise TypeError("batches must be a list of batches or a strategy. For one, pass [batch].")
    batches = list(batches)
    if not batches:
        raise ValueError("batches is empty, so nothing would be checked.")
    try:
        check(batches)
    except LawViolation as violation:
        raise _shrunk(check, batches, violation) from None
    return batches[0]


def _check_drawn(check: _Checker, strategy: Any, examples: int) -> Tree:
    """Returns the first batch that was drawn, which is the simplest."""
    from hypothesis import HealthCheck, Phase, given, settings, strategies

    drawn = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )
    @given(strategies.lists(strategy, min_size=1, max_size=4))
    def laws_hold(batches: list[Tree]) -> None:
        drawn.append(batches[0])
        check(batches)

    laws_hold()
    return drawn[0]
