"""Many runs as one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from purestep._jit.jit import uncompiled
from purestep._tracing.context import tracer
from purestep._values import checksums, tree
from purestep._values.state import (
    FIELDS,
    TrainState,
    frozen_tensors,
    is_repeated,
    population_size,
    require_state,
)
from purestep.optim._hyperparams import hyperparams_in

_SHARED = ("step", "epoch", "counters")  # the host decides by them, once for all members


def _own(state: TrainState) -> dict[str, tree.Tree]:
    """The fields of which each member has its own."""
    return {name: getattr(state, name) for name in FIELDS if name not in _SHARED}


def stack(states: Iterable[TrainState]) -> TrainState:
    """A population: one state whose tensors have a first axis of members, for `vmap`.

    Members come from one ``init``, and may differ in weights, seeds and the optimizer's numbers.
    They share the step, the epoch, and all that is not in a state, such as schedules. Frozen
    weights that are equal in all members take the memory of one.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd())
    >>> ps.stack([init(seed) for seed in range(3)]).params["weight"].shape
    torch.Size([3, 1, 2])
    """
    states = list(states)
    if not states:
        raise ValueError("stack needs at least one state.")
    for number, state in enumerate(states):
        require_state(state, "stack")
        if state.ranks is not None or population_size(state) is not None:
            raise ValueError(
                "stack takes single runs: no populations, and none made with parallel=."
            )
        first = _outline(states[0])
        own = _outline(state)
        odd = [name for name in first | own if first.get(name) != own.get(name)]
        if odd:
            raise ValueError(
                f"States 0 and {number} differ in {tree.listing(odd)}. Members must come from one "
                "init, and have taken equally many steps."
            )
        odd = _other_schedules(states[0], state)
        if odd:
            raise ValueError(
                f"States 0 and {number} follow different schedules for {tree.listing(odd)}, but "
                "a step has one. Chain optim.scale(1.0) after the optimizer, and vary its factor."
            )

    frozen = frozen_tensors(states)
    checksums.refuse_writes(frozen, thorough=True)
    may_repeat = set(map(id, frozen))
    repeats: dict[int, Tensor] = {}

    def stacked(first: Tensor, *others: Tensor) -> Tensor:
        if id(first) in may_repeat and all(_is_same(first, other) for other in others):
            return repeats.setdefault(id(first), first.expand(len(states), *first.shape))
        return torch.stack([first, *others])

    population = states[0].replace(**tree.map_tensors(stacked, *map(_own, states)))
    # Members that were built with other numbers keep them, whichever step takes the population.
    first, *others = map(tree.notes_in, states)
    odd = [path for path in first if any(notes[path] != first[path] for notes in others)]
    if not odd:
        return population
    return tree.with_notes(population, dict.fromkeys(odd))


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one is other or (checksums.can_share(one) and torch.equal(one, other))


def _repeated(state: TrainState) -> dict[int, Tensor]:
    """The frozen weights that the members share, by the id of the population's leaf."""
    return {id(leaf): leaf[0] for leaf in frozen_tensors(state) if is_repeated(leaf)}


def _outline(state: TrainState) -> dict[str, Any]:
    """What members must have in common: the shared counters, and the type of each other leaf."""
    leaves = tree.named_leaves(state).items()
    return {n: leaf.item() if n.startswith(_SHARED) else tree.describe(leaf) for n, leaf in leaves}


def _other_schedules(one: TrainState, other: TrainState) -> list[str]:
    """The scheduled values that differ after equally many updates. A plateau's may."""
    pairs = zip(*map(hyperparams_in, (one, other)), strict=True)
    return [
        name
        for a, b in pairs
        for name, value in a.scheduled.items()
        if name not in a.memory and a.count == b.count and value != b.scheduled[name]
    ]


def _size(state: TrainState, caller: str) -> int:
    size = population_size(state) if type(state) is TrainState else None
    if size is None:
        raise ValueError(f"{caller} needs a population. Make one with ps.stack(states).")
    return size


def unstack(state: TrainState) -> list[TrainState]:
    """The members of a population, as copies. Frozen weights stay shared.

    >>> state = ps.init_state(nn.Linear(2, 1), optim.sgd())
    >>> [int(member.seed) for member in ps.unstack(ps.stack([state, state.replace(seed=4)]))]
    [0, 4]
    """
    size = _size(state, "unstack")
    own = _own(state)
    shared = _repeated(state)

    def of_member(at: int, leaf: Tensor) -> Tensor:
        if id(leaf) in shared:
            return shared[id(leaf)]
        return leaf[at].clone()

    members = (tree.map_tensors(functools.partial(of_member, at), own) for at in range(size))
    return [state.replace(**member) for member in members]


class Vmapped:
    """What `vmap` returns."""

    def __init__(self, function: Callable[..., Any], shared_batch: bool) -> None:
        self.__wrapped__ = function
        self._shared_batch = shared_batch
        self.carries = getattr(function, "carries", False)

    def __call__(self, state: TrainState, *batch: tree.Tree, **options: Any) -> Any:
        size = _size(state, "A function from vmap")
        own_batch = () if self._shared_batch else batch
        inputs = _own(state), own_batch
        odd = [tensor for tensor in tree.tensors(inputs) if tensor.shape[:1] != (size,)]
        if odd:
            raise ValueError(
                f"Each tensor needs a first axis of {size} members, but one is "
                f"{tree.describe(odd[0])}. For validation batches that all members share, pass "
                "eval_step=ps.vmap(step.evaluate) to fit."
            )
        run = functools.partial(self._mapped, state, inputs, batch, options)
        shared = _repeated(state)
        if shared:
            # It fails if each member writes to a frozen weight. Any other error will come again.
            with contextlib.suppress(RuntimeError):
                return run(shared)
        return run({})

    def _mapped(
        self, state: TrainState, inputs: Any, batch: Any, options: Any, shared: dict[int, Tensor]
    ) -> Any:
        """One call under torch's vmap. The frozen weights in ``shared`` have no member axis."""
        leaves = tree.tensors(inputs)
        expanded = {id(shared[id(leaf)]): leaf for leaf in leaves if id(leaf) in shared}
        seen: list[Any] = []  # torch's vmap passes only tensors, so the rest goes around it

        def member(tensors: list[Tensor]) -> list[Tensor]:
            tracer().watch_function(self.__wrapped__)
            given = iter(tensors)
            own, own_batch = tree.map_tensors(
                lambda leaf: shared[id(leaf)] if id(leaf) in shared else next(given), inputs
            )
            arguments = batch if self._shared_batch else own_batch
            result = self.__wrapped__(state.replace(**own), *arguments, **options)
            results, shape = tree.flatten(result)
            mapped = [at for at in _members_own(result) if id(results[at]) not in expanded]
            seen.extend(([expanded.get(id(leaf), leaf) for leaf in results], shape, mapped))
            return [results[at] for at in mapped]

        varying = [leaf for leaf in leaves if id(leaf) not in shared]
        stacked = torch.func.vmap(member, randomness="different")(varying)
        results, shape, mapped = seen
        for at, tensor in zip(mapped, stacked, strict=True):
            results[at] = tensor.contiguous()
        return shape.unflatten(results)

    def adopt(self, state: TrainState) -> TrainState:
        """``step.adopt`` of each member."""
        return stack(map(self.__wrapped__.adopt, unstack(state)))  # type: ignore[attr-defined]

    @functools.cached_property
    def flush(self) -> Vmapped:
        return Vmapped(self.__wrapped__.flush, True)  # type: ignore[attr-defined]

    @functools.cached_property
    def evaluate(self) -> Vmapped:
        return Vmapped(self.__wrapped__.evaluate, self._shared_batch)  # type: ignore[attr-defined]


def _members_own(result: tree.Tree) -> list[int]:
    """The places of a result's tensors, but for the counters that a state's members share."""
    parts = tree.flatten(result, lambda part: type(part) is TrainState)[0]
    states = [part for part in parts if type(part) is TrainState]
    # By identity, as a counter that is also returned as a metric has no axis of members either.
    shared = set(map(id, tree.leaves([getattr(s, name) for s in states for name in _SHARED])))
    leaves = enumerate(tree.leaves(result))
    return [at for at, leaf in leaves if isinstance(leaf, Tensor) and id(leaf) not in shared]


def vmap(step: Callable[..., Any], *, shared_batch: bool = True) -> Vmapped:
    """A step, or an evaluation step, of every member of a population at once. Compile the result.

    Each member draws its own random numbers and skips its own bad steps. Metrics get a first axis
    of members: read a meter with ``.compute()``. With ``shared_batch=False`` the batch has one too.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd())
    >>> members = [optim.with_hyperparams(init(), lr=lr) for lr in (0.5, 0.25)]
    >>> state, metrics = ps.vmap(step)(ps.stack(members), torch.ones(4, 2))
    >>> metrics["lr"].tolist()
    [0.5, 0.25]
    """
    return Vmapped(uncompiled(step, "vmap"), shared_batch)
