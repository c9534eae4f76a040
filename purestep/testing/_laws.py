"""The laws that any pure function with a state can be held to."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint import checkpoint, loading
from purestep._jit.jit import Jitted, jit
from purestep._values import randomness, tree
from purestep._values.tree import Tree
from purestep.testing._trees import assert_trees_equal, paired_leaves


class LawViolation(AssertionError):
    """A broken law. ``law`` is its name, such as ``"no mutation"``."""

    law = ""


@contextlib.contextmanager
def law(name: str, claim: str, *errors: type[Exception]) -> Iterator[None]:
    """Reports a failed assertion inside, or one of some other errors, as a violation of a law."""
    failures: tuple[type[Exception], ...] = (AssertionError, *errors)
    try:
        yield
    except LawViolation:
        raise
    except failures as error:
        violation = LawViolation(f"{name.capitalize()}: {claim}. {error}")
        violation.law = name
        raise violation from None


def copied(values: Tree) -> Tree:
    return tree.map_tensors(lambda leaf: leaf.detach().clone(), values)


def in_float32(values: Tree) -> Tree:
    """Float64 counters and totals in the precision that they came from, which sets a tolerance."""
    return tree.map_tensors(lambda t: t.float() if t.dtype is torch.float64 else t, values)


def strictly_compiled(function: Callable[..., Any], compiled: bool | str) -> Jitted | None:
    """For the argument ``compiled``: False, True for Inductor, or a backend's name."""
    backend = "inductor" if compiled is True else compiled
    if not backend:
        return None
    return jit(function, backend=backend, strict=True)


def _generators() -> dict[str, Any]:
    python, numpy = randomness.host_generator_states()
    states = {"torch": torch.get_rng_state().tolist(), "Python": python, "NumPy": numpy}
    if torch.cuda.is_initialized():
        states["CUDA"] = [state.tolist() for state in torch.cuda.get_rng_state_all()]
    return states


def call_purely(
    function: Callable[..., Any], arguments: dict[str, Tree], others: Callable[[], Tree] = dict
) -> Any:
    """Call a function twice, checking no mutation and determinism. ``others`` must not change."""
    results = []
    for seed in (1, 2):
        given = copied(arguments)
        before = copied(others())
        with randomness.Seeded(seed, torch.device("cpu")):
            generators = _generators()
            results.append(function(*(given[name] for name in arguments)))
            after = _generators()
        drawn = [name for name, state in after.items() if generators.get(name, state) != state]
        with law("no mutation", "a call must change nothing that it is given or can reach"):
            assert_trees_equal(given, copied(arguments))
            assert_trees_equal(others(), before)
    with law("determinism", "the same inputs must give the same bits"):
        try:
            assert_trees_equal(results[1], results[0])
        except AssertionError as error:
            hint = ""
            if drawn:
                hint = " It draws from a global generator: use ps.randomness(state)."
            raise AssertionError(f"In a second call's result, {error}{hint}") from None
    with law("no mutation", "a call must leave the global generators alone"):
        if drawn:
            raise AssertionError(f"It moved {drawn[0]}'s generator: use ps.randomness(state).")
    return results[0]


def check_stable_shape(new: Tree, old: Tree, returned: Tree) -> None:
    with law("stable shape", "the next state must be shaped like the last, and carry no graph"):
        for name, one, other in paired_leaves(new, old):
            if type(one) is not type(other) and not isinstance(one, Tensor):
                kind = type(one).__name__
                wanted = type(other).__name__
                raise AssertionError(f"{name} is a {kind}, not a {wanted}.")
        if tree.flatten(new)[1] != tree.flatten(old)[1]:
            raise AssertionError("It has the same leaves, in other containers or another order.")
        for name, leaf in tree.named_leaves(returned).items():
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                raise AssertionError(f"{name} has a grad_fn, so it keeps a graph alive. Detach it.")


def reloaded(state: Tree, like: Tree) -> Tree:
    """A state after saving and loading."""
    claim = "a state must survive ps.save and ps.load"
    with tempfile.TemporaryDirectory() as folder, law("resume", claim, TypeError, ValueError):
        checkpoint.save(folder, state)
        loaded = loading.load(folder, like)
        assert_trees_equal(loaded, state)
        return loaded
