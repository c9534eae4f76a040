"""`evaluate`: an evaluation step over some data."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler

from purestep._hosts import Hosts, hosts_of
from purestep._loop.block import Block
from purestep._loop.tally import Tally
from purestep._module.gathering import placement_of
from purestep._module.generators import SeededBetweenSteps
from purestep._step.evaluation import with_written
from purestep._values import carried, checks, randomness, tree
from purestep._values.meters import Meter
from purestep._values.state import TrainState, first_seed, population_size, require_state
from purestep._values.tree import FrozenMap, Tree
from purestep.data._sources import borrowed, fingerprint_of, parts_of, require_batches
from purestep.parallel._agreement import require_same_batches

T = TypeVar("T")
S = TypeVar("S")
EvalFn = Callable[[TrainState, Tree], Mapping[str, Any]]
_BLOCK = 100  # batches whose metrics come to the host together


def carrying(function: Callable[..., T]) -> Callable[[TrainState, Tree], T]:
    """For one pass over some data: each call finds what the model wrote in the calls before it."""
    if not getattr(function, "carries", False):
        return function
    so_far = FrozenMap()

    def call(state: TrainState, batch: Tree) -> T:
        nonlocal so_far
        pair: Any = function(with_written(state, so_far), batch, carry=True)
        result, written = pair
        so_far = carried.with_attributes({**so_far, **written}, carried.attributes_of(written))
        return result

    return call


def tally_of(
    eval_step: EvalFn,
    state: TrainState,
    data: Iterable[Tree],
    name: str,
    limit: int | None,
    after_each: Callable[[], None] = lambda: None,
) -> Tally:
    """The meters of all ranks' batches, or of each one's first ``limit``."""
    hosts = hosts_of(state)
    tally = Tally()
    evaluated = carrying(eval_step)

    def one(seeded: TrainState, batch: Tree) -> tuple[Mapping[str, Any], int]:
        metrics = evaluated(seeded, batch)
        after_each()
        if not isinstance(metrics, Mapping):
            raise TypeError(
                "eval_step must return a dict of metrics. Make it with ps.make_eval, or pass "
                "step.evaluate; a training step will not do."
            )
        return metrics, tree.count_examples(batch)

    summarise = functools.partial(_own_meters, members=population_size(state), name=name)
    parts = one_pass(one, summarise, state, data, limit)[:: hosts.tp_size]
    if not any(count for count, _ in parts):
        raise no_batches(data, name)
    for _, meters in parts:
        tally.add({key: [meter] for key, meter in meters.items()})
    return tally


def no_batches(data: object, name: str) -> ValueError:
    empty = f"{name} is empty: it gave no batches."
    hint = " An iterator can be read only once; pass a list."
    return ValueError(empty + hint if isinstance(data, Iterator) else empty)


def one_pass(
    function: Callable[[TrainState, Tree], T],
    summarise: Callable[[Iterator[T]], S],
    state: TrainState,
    data: Iterable[Tree],
    limit: int | None = None,
) -> list[S]:
    """Each rank's summary of the function of its batches, which go to the state's device."""
    hosts = hosts_of(state)
    device = state.device

    def call(number: int, batch: Tree) -> T:
        # A seed for each batch. It is an input of a compiled step, so nothing recompiles.
        seed = state.seed
        if number:
            seed = seed ^ randomness.derive_key(0, number, "batch")
        return function(state.replace(seed=seed), tree.to_device(batch, device))

    @contextlib.contextmanager
    def opened() -> Iterator[Iterator[Tree]]:
        key = randomness.derive_key(first_seed(state), 0, "val")
        with SeededBetweenSteps(key, device), borrowed(data, 0), _unpadded(data):
            # A rank's share of a batch may be empty.
            yield filter(tree.count_examples, itertools.islice(data, limit))

    def at_own_pace() -> S:
        with opened() as batches:
            return summarise(itertools.starmap(call, enumerate(batches)))

    if placement_of(state) is None:
        return hosts.attempt(at_own_pace)
    with opened() as batches:
        results = _in_lockstep(hosts, call, batches)
    return hosts.attempt(lambda: summarise(iter(results)))


def _in_lockstep(
    hosts: Hosts, function: Callable[[int, Tree], T], batches: Iterator[Tree]
) -> list[T]:
    """The function of each numbered batch, for a sharded state, on which a call takes all ranks.

    A rank that has run out goes on with an old batch, and drops the result.
    """
    latest: list[Tree] = []  # this rank's latest batch, if it has had one
    results: list[T] = []
    fetched: list[int | None] = []  # each rank's fingerprint of its batch; None if it has run out

    # One function, so that one sync point covers the errors of both.
    def call_and_fetch() -> int | None:
        if fetched:
            result = function(len(results), latest[0])
            if fetched[hosts.rank] is not None:
                results.append(result)
        for batch in batches:
            latest[:] = [batch]
            return fingerprint_of(batch) if hosts.tp_size > 1 else 0
        return None

    while True:
        found = hosts.attempt(call_and_fetch)
        if set(found) == {None}:
            return results
        require_same_batches(hosts, found)
        if not fetched and None in found:  # some rank has no old batch either, and borrows one
            offers = hosts.gather(tree.to_device(latest, torch.device("cpu")))
            latest[:] = latest or next(filter(None, offers))
        fetched = found


@contextlib.contextmanager
def _unpadded(data: object) -> Iterator[None]:
    """Keeps a DistributedSampler from repeating examples to make the ranks' shares equal."""
    found = (part for part in parts_of(data) if isinstance(part, DistributedSampler))
    sampler: Any = next(found, None)
    if sampler is None or sampler.drop_last:
        yield
        return
    before = (sampler.total_size, sampler.num_samples)
    count = len(sampler.dataset)
    sampler.total_size = count
    sampler.num_samples = len(range(sampler.rank, count, sampler.num_replicas))
    try:
        yield
    finally:
        sampler.total_size, sampler.num_samples = before


def _own_meters(
    results: Iterator[tuple[Mapping[str, Any], int]], members: int | None, name: str
) -> tuple[int, dict[str, Meter]]:
    """The number of this rank's batches, and their meters."""
    done = 0
    tally = Tally()
    while some := list(itertools.islice(results, _BLOCK)):
        block = Block(some, members, keep_bad=True)
        for prefix, phase in block.phases.items():
            # In a population, a diverged member's own result shows it.
            if members is None and phase.bad.any():
                at = done + int(phase.bad.int().argmax())
                raise FloatingPointError(
                    f"The {prefix}loss is not finite on batch {at} of {name}. Look for NaN in "
                    "that batch, or for overflow in half precision."
                )
        tally.add(block.columns)
        done += len(some)
    return done, tally.meters


def evaluate(
    eval_step: EvalFn, state: TrainState, data: Iterable[Tree], *, batches: int | None = None
) -> dict[str, Any]:
    """The metrics of all of ``data`` together: exact, whatever the sizes of its batches.

    With ``batches``, only that many are read. Each batch draws its own random numbers, and the
    same ones at every call. Raises FloatingPointError if a loss is not finite. A metric by class,
    or a matrix, is a tensor.

    >>> eval_step = ps.make_eval(nn.Identity(), lambda model, x: model(x).mean())
    >>> ps.evaluate(eval_step, ps.TrainState({}), [torch.ones(4), torch.tensor([3.0])])
    {'loss': 1.4}
    """
    require_state(state, "evaluate(eval_step, state, data)")
    require_batches(data, "data")
    limit = None if batches is None else checks.whole_number("batches", batches)
    return tally_of(eval_step, state, data, "data", limit).results(population_size(state))
