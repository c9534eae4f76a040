"""`jit`: a pure function, traced and compiled whole."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from purestep import _torch
from purestep._jit import donation, interrupts
from purestep._jit.arguments import Call
from purestep._jit.capture.checks import FailedCheck
from purestep._jit.capture.search import Tracing
from purestep._jit.capture.trace import Function
from purestep._jit.compiler import Compiler
from purestep._jit.program import Options, Subject, cause_of
from purestep._jit.programs import Graph, Programs, is_sharded
from purestep._jit.recompiles import Recompiles
from purestep._module.lock import leaves_no_trace, prepare_for_forks
from purestep._tracing.context import TraceError, tracer
from purestep._values.checks import WarnOnce, real_number, warn
from purestep._values.state import IN_USE

log = logging.getLogger("purestep")
_SIBLINGS = ("flush", "evaluate")


class Jitted:
    """A compiled function, as `jit` makes it."""

    def __init__(
        self, function: Function, options: Options, strict: bool, compiler: Compiler | None = None
    ) -> None:
        prepare_for_forks()
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", type(function).__name__.lower())
        self.donates = options.donate
        self.carries = getattr(function, "carries", False)
        self._options = options
        self._strict = strict
        self._warn_once = WarnOnce()
        self._recompiles = Recompiles()
        self._compiler = compiler or Compiler(options.backend, options.memory_budget)
        # Each notice is given once.
        say = functools.cache(functools.partial(log.warning, "purestep: %s %s.", self.__name__))
        tracing = Tracing(function, options.donate, uses_formulas=options.backend == "inductor")
        subject = Subject(tracing, options, self._compiler, say, self._recompiles)
        self._programs = Programs(self.__name__, subject, strict)

    @property
    def compilations(self) -> int:
        """The number of graphs that it has compiled."""
        return len(self._programs.graphs)

    @_torch.outside_dynamo
    @leaves_no_trace
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever traces or transforms the caller sees through this.
        if tracer().looks_inside or _torch.under_func_transform():
            tracer().watch_function(self.__wrapped__)
            return self.__wrapped__(*args, **kwargs)
        call = Call(args, kwargs)
        if call.exposed and call.wants_gradients():
            self._fall_back(TraceError("autograd is following its inputs; use torch.func.grad"))
            return self.__wrapped__(*args, **kwargs)

        program = self._programs.find(call)
        failure: Exception
        if program is None:
            failure = TraceError(self._recompiles.reason)
        elif program.failure is not None:
            failure = program.failure
        else:
            try:
                result = program.executable.run(call, program.guards)
                if self.donates:
                    interrupts.watch_result(args[0], result)
                return result
            except FailedCheck as error:  # the state is intact, so the function can run eagerly
                failure = FailedCheck(*error.args)  # without the frames, which hold tensors
            except BaseException as error:
                if self.donates:
                    program.executable.settle(call, error)
                raise
            finally:
                if not call.has_written and call.layout is not None:
                    vars(args[0]).pop(IN_USE, None)  # it was not donated after all

        result = self._run_eagerly(args, kwargs, failure)
        first = result[0] if type(result) is tuple and result else result
        if self.donates and first is not args[0]:
            donation.retire(args[0], {})  # so that a script behaves the same, compiled or not
            interrupts.watch_result(args[0], result)
        return result

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: Exception) -> Any:
        if is_sharded(args, kwargs):
            raise TraceError(
                f"ps.jit cannot compile {self.__name__}: {cause_of(why)}. On a mesh it does "
                "not run eagerly instead, as each rank would then hold the full model."
            ) from why
        # The call comes first: if the function itself is at fault, its own error is the useful one.
        result = self.__wrapped__(*args, **kwargs)
        self._fall_back(why)
        return result

    def _fall_back(self, failure: Exception) -> None:
        problem = f"ps.jit cannot compile {self.__name__}: {cause_of(failure)}."
        if self._strict:
            raise TraceError(problem) from failure
        self._warn_once(f"{problem} It runs eagerly instead; strict=True makes this an error.")

    def state_dict(self) -> dict[str, Any]:
        """What decides when the function stops compiling. `fit` keeps it in its checkpoints.

        >>> resumed = ps.jit(torch.sin)
        >>> resumed.load_state_dict(ps.jit(torch.sin).state_dict())
        """
        siblings = {name: vars(self)[name].state_dict() for name in _SIBLINGS if name in vars(self)}
        return self._recompiles.state_dict() | siblings

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`. A strict function does not, as it never runs uncompiled."""
        if self._strict:
            return
        self._recompiles.load_state_dict(saved)
        if self._recompiles.reason is not None:
            self._programs.forget()
        for name in _SIBLINGS:
            if name in saved and hasattr(self.__wrapped__, name):
                getattr(self, name).load_state_dict(saved[name])

    def _sibling(self, name: str, donate: bool) -> Jitted:
        function = getattr(self.__wrapped__, name)
        options = dataclasses.replace(self._options, donate=donate)
        return Jitted(function, options, self._strict, self._compiler)

    @functools.cached_property
    def flush(self) -> Jitted:
        """The compiled ``step.flush``."""
        return self._sibling("flush", self._options.donate)

    @functools.cached_property
    def evaluate(self) -> Jitted:
        """The compiled ``step.evaluate``."""
        return self._sibling("evaluate", donate=False)

    @property
    def adopt(self) -> Callable[..., Any]:
        """``step.adopt``, which runs uncompiled."""
        return self.__wrapped__.adopt  # type: ignore[attr-defined, no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__, self._options, self._strict)


def graphs_of(jitted: Jitted) -> list[Graph]:
    return list(jitted._programs.graphs)


def for_timing(jitted: Jitted) -> Jitted:
    """The same function, in which the forward pass, the backward pass and the update run apart."""
    options = dataclasses.replace(jitted._options, cuda_graphs=False)
    return Jitted(jitted.__wrapped__, options, jitted._strict, jitted._compiler.for_timing())


def uncompiled(step: Any, transform: str) -> Callable[..., Any]:
    """Checks the argument of a transform that must come before `jit`."""
    if not callable(step):
        raise TypeError(f"{transform} needs a step, but got a {type(step).__name__}.")
    if isinstance(step, Jitted) and transform == "vmap":
        warn("A compiled step runs eagerly inside vmap. Compile last: ps.jit(ps.vmap(step)).")
    return step


def jit(
    fn: Callable[..., Any],
    *,
    donate: bool = False,
    backend: str | Callable[..., Any] = "inductor",
    strict: bool = False,
    dynamic: bool | None = None,
    cuda_graphs: bool = True,
    memory_budget: float | None = None,
) -> Jitted:
    """Compile a pure function of pytrees as one graph: forward, backward and update together.

    Args:
        fn: A step, or any pure function, also one that calls steps.
        donate: Reuse the first argument's memory for the result. Using it again raises.
        backend: A ``torch.compile`` backend. ``"eager"`` runs the traced graph as it is.
        strict: Raise `TraceError` where the function would warn and run eagerly.
        dynamic: Whether one graph serves many batch shapes. By default, round sizes get graphs of
            their own and the others share one.
        cuda_graphs: On a GPU, replay each call that repeats as one CUDA graph.
        memory_budget: Trades time for memory. Of the activations that a block would keep for the
            backward pass, this share is kept and the rest computed again; 0 keeps only its inputs.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).square().mean(), optim.sgd())
    >>> fast = ps.jit(step, donate=True, backend="eager")
    >>> state, metrics = fast(init(), torch.ones(8, 2))
    >>> state, metrics = fast(state, torch.ones(8, 2))
    >>> int(state.step), fast.compilations
    (2, 1)
    """
    if not callable(fn):
        hint = " make_step returns (init, step)." if isinstance(fn, tuple) else ""
        raise TypeError(f"jit needs a function, but got a {type(fn).__name__}.{hint}")
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be True, False or None, but is {dynamic!r}.")
    is_known = callable(backend) or backend == "inductor"  # listing the others takes seconds
    if not is_known and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"There is no backend {backend!r}. Use 'inductor', 'aot_eager' or 'eager'."
        )
    if memory_budget is not None:
        memory_budget = real_number("memory_budget", memory_budget, 0.0, 1.0)
    function = fn.__wrapped__ if isinstance(fn, Jitted) else fn
    return Jitted(function, Options(donate, backend, dynamic, cuda_graphs, memory_budget), strict)
