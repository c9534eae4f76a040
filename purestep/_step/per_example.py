"""`per_example`: clip each example's gradient, and add noise to their sum."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import packing
from purestep._module.attributes import CONTENTS
from purestep._module.functional_call import is_differentiated
from purestep._step.example_gradients import (
    DifferentiatedTwiceError,
    ExampleGradients,
    Factoring,
    embedding_tables,
)
from purestep._step.examples import Alone, Examples
from purestep._step.gradient import Differentiator, Gradients, Request, like_parameter
from purestep._step.makers import GradientMaker, Objective
from purestep._tracing.context import TraceError, tracer
from purestep._values import carried, checks, tree
from purestep._values.context import Context
from purestep._values.meters import Mean
from purestep._values.randomness import derive_key
from purestep._values.rows import Rows, times_each
from purestep._values.scalars import as_scalar, divisor
from purestep._values.selection import is_finite
from purestep._values.state import counter
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._strategy import Strategy

_MOST_NUMBERS = 2**27  # in the gradients of a default chunk, if all had to be formed
_MOST_TRACED_CHUNKS = 16
_NEXT_TO_NOTHING = 2.0**-40  # the weight of an empty batch that must still lead to an update


def per_example(
    clip: float, noise: float = 0.0, *, batch_size: float | None = None, chunk: int | None = None
) -> GradientMaker:
    """The gradient of DP-SGD: (Σᵢ gᵢ·min(1, clip / ‖gᵢ‖) + noise·clip·z) / n, with z ~ N(0, I).

    gᵢ is the gradient of the loss on example i alone, as a batch of one. The sum runs over all
    micro-batches and ranks of an update, and z is drawn once for it. Sampling the batches and
    accounting for privacy are yours to do, and the step's metrics are not private.

    Args:
        clip: The largest norm of one example's gradient, over all trained parameters together.
        noise: The noise's deviation, as a multiple of ``clip``.
        batch_size: A fixed n, in place of the update's number of examples. With Poisson sampling,
            pass the expected number. An empty batch then gives an update of noise alone.
        chunk: The most examples to differentiate at once. By default, as many as have 2²⁷ numbers
            in their gradients. With 1, the loss does not run under ``torch.func.vmap``.

    >>> model, grads = nn.Linear(1, 1, bias=False), ps.per_example(clip=2.0)
    >>> init, step = ps.make_step(model, lambda m, x: m(x).mean(), optim.sgd(), grads=grads)
    >>> state, metrics = step(init(), torch.tensor([[1.0], [100.0]]))
    >>> float(metrics["grad_norm"])  # (1 + 2) / 2
    1.5
    """
    if checks.finite_number("clip", clip) == 0:
        raise ValueError("clip must be above 0.")
    if batch_size is not None and checks.finite_number("batch_size", batch_size) == 0:
        raise ValueError("batch_size must be above 0.")
    if batch_size is not None and batch_size < 1:
        raise ValueError(
            f"batch_size is {batch_size}, but must be the expected number of examples: the "
            "sampling rate times the size of the data."
        )
    return PerExample(
        float(clip),
        checks.finite_number("noise", noise),
        None if batch_size is None else float(batch_size),
        None if chunk is None else checks.whole_number("chunk", chunk),
    )


@dataclasses.dataclass(frozen=True)
class PerExample(GradientMaker):
    clip: float
    noise: float
    batch_size: float | None
    chunk: int | None

    def gradients(self, objective: Objective, state: Tree) -> Gradients:
        with tracer().bookkeeping():  # a batch of a dynamic size is filled up
            return self._gradients(objective)

    def _gradients(self, objective: Objective) -> Gradients:
        run, call = objective._taken_over()
        examples = Examples(call.batch)
        params = objective.params
        if is_differentiated(call.state.params):
            raise ValueError("A step with per_example cannot be differentiated. Detach the state.")
        found = self._clipped_sum(run, call, examples, params)
        run.unused.note(found.grads, call.state.step)

        weight = as_scalar(examples.count, call.state.device).to(found.loss.total.dtype)
        grads: dict[str, Any] = times_each(found.grads, divisor(weight).reciprocal())
        grads = {
            # Noise goes to all of them, or those that stood still would tell of the batch.
            name: like_parameter(grads[name], param) if name in grads else torch.zeros_like(param)
            for name, param in params.items()
            if name in grads or self.noise
        }
        if examples.count == 0:
            grads = {name: torch.zeros_like(grad) for name, grad in grads.items()}
            # Among other batches it is only a share that is empty.
            if self.noise and self.batch_size is None and not run.loss.is_joined:
                raise ValueError(
                    "per_example got an empty batch. To skip its update would show that, and no "
                    "noise would hide it. With Poisson sampling, pass the expected size as "
                    "batch_size=."
                )
            if self.batch_size is not None:
                weight = weight + _NEXT_TO_NOTHING
        loss, _ = Strategy().weighed(call.state, Mean(found.loss.total, weight), None)
        return dataclasses.replace(found, loss=loss, grads=grads)

    def _clipped_sum(
        self, run: Differentiator, call: Request, examples: Examples, params: Mapping[str, Tensor]
    ) -> Gradients:
        """By the quickest way that the loss allows. Passes are pure, so one can be tried first."""
        most = self.chunk or max(1, _MOST_NUMBERS // sum(map(Tensor.numel, params.values())))
        passes = _Passes(run, call, examples, self.clip)
        if self.chunk == 1:
            return passes.in_chunks(1, passes.one)
        try:
            with contextlib.suppress(DifferentiatedTwiceError):
                return passes.in_chunks(most, passes.factored)
            return passes.in_chunks(most, passes.mapped)
        except (TraceError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            if examples.fix_other_sizes():  # under vmap, dropout takes no dynamic size
                return self._clipped_sum(run, call, examples, params)
            cause = str(error).partition("\n")[0].partition(". ")[0]
        found = passes.in_chunks(1, passes.one)  # if the fault is not vmap's, this raises it again
        run.module.warn_once(
            "per_example takes one example at a time, which is slow, because the loss cannot run "
            f"under torch.func.vmap ({cause}). Pass chunk=1 to accept that."
        )
        return found

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: Tree, context: Context
    ) -> tuple[dict[str, Any], Tree]:
        count = context._weight
        if self.batch_size is not None:
            grads = times_each(grads, count / self.batch_size)
        if not self.noise:
            return grads, state
        deviation = self.noise * self.clip / (self.batch_size or divisor(count))
        dense = {
            n: grad.to_dense() if isinstance(grad, Rows) else grad for n, grad in grads.items()
        }
        # In a fixed order, as the sums of an accumulation may come in another.
        draws = times_each({name: _normal_like(dense[name]) for name in sorted(dense)}, deviation)
        return {name: grad + draws[name] for name, grad in dense.items()}, state


def _normal_like(grad: Tensor) -> Tensor:
    """Of deviation 1 in each real number, whatever the gradient's layout."""
    if grad.is_complex():
        return torch.complex(_normal_like(grad.real), _normal_like(grad.imag))
    return torch.randn(grad.shape, dtype=grad.dtype, device=grad.device)


def refuse_mixing(augment: object, makers: Sequence[object]) -> None:
    is_private = any(isinstance(maker, PerExample) and maker.noise for maker in makers)
    if is_private and getattr(augment, "_mixes_examples", False):
        raise ValueError(
            "This augment mixes examples, so each would reach two gradients, and per_example's "
            "noise covers one. Augment each example alone."
        )


class _Chunk(NamedTuple):
    """What some examples give, with a first axis of examples; but all share the ``buffers``."""

    grads: dict[str, Any]
    calls: dict[str, list[Any]]
    reports: Tree
    buffers: Any


class _Passes:
    """The forward and backward passes over one batch's examples."""

    def __init__(self, run: Differentiator, call: Request, examples: Examples, clip: float) -> None:
        # The strategy has nothing to do for one example, and no example has a weight of its own.
        self._run = copy.copy(run)
        self._run.parallel = Strategy()
        self._run.loss = copy.copy(run.loss)
        self._run.loss.is_joined = False
        self._call = call._replace(by_examples=True)
        self._examples = examples
        self._clip = clip
        self._weight: Any = None

    def in_chunks(
        self, most: int, differentiate: Callable[[Request, Sequence[Tensor]], _Chunk]
    ) -> Gradients:
        """``grads`` is the sum of the clipped gradients, and the loss's total that of the means."""
        examples = self._examples
        state = self._call.state
        chunks = -(-examples.size // most)
        if chunks > _MOST_TRACED_CHUNKS and tracer().makes_graph:
            raise TraceError(
                f"per_example would put {chunks} chunks into one graph, each with a copy of the "
                "model; pass a larger chunk=, or smaller batches with accumulate="
            )
        sums: dict[str, Tensor] = {}
        reports = []
        size = -(-examples.size // chunks)  # even, so that they share their kernels
        for start in range(0, examples.size, size):
            # Or each chunk would repeat the first one's dropout.
            if start:
                seed = derive_key(state.seed, counter(start), "chunk")
            else:
                seed = state.seed
            call = self._call._replace(state=state.replace(seed=seed))
            chunk = differentiate(call, [c[start : start + size] for c in examples.columns])
            for name, total in self._clipped(chunk, start).items():
                if name in sums:
                    total = sums[name] + total
                sums[name] = total
            reports.append(chunk.reports)
            buffers = chunk.buffers
            del chunk  # before the next one is made
        meters, output = tree.map_tensors(lambda *parts: torch.cat(parts), *reports)
        metrics = examples.joined_meters(meters)
        loss: Any = metrics.pop("loss")
        output = tree.map_tensors(examples.joined_output, output)
        return Gradients(loss, metrics, sums, state.params, buffers, output)  # type: ignore[arg-type]

    def _clipped(self, chunk: _Chunk, start: int) -> dict[str, Tensor]:
        """The sum of a chunk's gradients, each clipped."""
        each = {}
        params = self._call.state.params
        scale = self._call.scale
        for name in self._run.trained:
            calls = [call for call in chunk.calls.get(name, ()) if call.deltas]
            if scale is not None:
                calls = [
                    dataclasses.replace(c, deltas=[c.deltas[0].float() / scale]) for c in calls
                ]
            if calls or name in chunk.grads:
                each[name] = ExampleGradients(params[name], chunk.grads.get(name), calls)
        norms = torch.stack([one.squared_norms() for one in each.values()]).sum(0).sqrt()
        # A norm that overflows must skip the update, and not drop the example.
        factors = torch.where(is_finite(norms), self._clip / norms.clamp(min=self._clip), torch.nan)
        if self._examples.has_fillers:
            factors = factors * self._examples.are_real(start, start + len(norms), norms.device)
        return {name: one.weighted_sum(factors) for name, one in each.items()}

    def factored(self, call: Request, columns: Sequence[Tensor]) -> _Chunk:
        """The quickest way: under vmap, with layers' gradients as factors and tables' as rows."""
        run = copy.copy(self._run)
        layout = self._run.module.layout
        run.tables = run.tables | (embedding_tables(layout) & run.trained.keys())
        tap = _Guarded(Factoring(layout, run.trained))
        return self._mapped(run, call._replace(tap=tap), columns)

    def mapped(self, call: Request, columns: Sequence[Tensor]) -> _Chunk:
        """Under vmap, with each example's gradient in full."""
        return self._mapped(self._run, call._replace(tap=_Guarded()), columns)

    def _mapped(self, run: Differentiator, call: Request, columns: Sequence[Tensor]) -> _Chunk:
        shared: list[Any] = []  # vmap passes only tensors, and gives each an axis of examples

        def example(*rows: Tensor) -> list[Tensor]:
            found = run(call._replace(batch=self._examples.batch_of_one(rows)))
            weights = found.params | found.buffers
            _refuse_writes([name for name, weight in weights.items() if _torch.is_mapped(weight)])
            if _torch.is_mapped(found.loss.weight):
                raise ValueError(_WEIGHTED)
            values, structure = tree.flatten((found.grads, found.statistics or {}, _reports(found)))
            shared.extend((structure, _without_examples(found.buffers, _torch.is_mapped)))
            return values

        values = torch.func.vmap(example, randomness="different")(*columns)
        structure, buffers = shared
        grads, calls, reports = structure.unflatten(values)
        return _Chunk(grads, calls, reports, buffers)

    def one(self, call: Request, columns: Sequence[Tensor]) -> _Chunk:
        """One example, without vmap."""
        batch = self._examples.batch_of_one([column[0] for column in columns])
        found = self._run(call._replace(batch=batch, tap=_Guarded()))
        state = call.state
        before = state.params | state.buffers
        after = found.params | found.buffers
        _refuse_writes([name for name, old in before.items() if _was_changed(old, after[name])])
        weight = tracer().peek(found.loss.weight)
        if weight is not None:
            if self._weight is None:
                self._weight = weight
            if weight != self._weight:
                raise ValueError(_WEIGHTED)
        grads, reports = tree.map_tensors(lambda x: x[None], (found.grads, _reports(found)))
        attributes = carried.attributes_of(_without_examples(found.buffers, lambda _: True))
        return _Chunk(grads, {}, reports, carried.with_attributes(state.buffers, attributes))


class _Guarded(NamedTuple):
    """The `Tap` of an example's pass."""

    inner: Factoring | None = None

    @contextlib.contextmanager
    def recording(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inner:
                stack.enter_context(self.inner.recording(modules))
            stack.enter_context(Alone())
            yield

    def statistics(self, *_: object) -> Tree:
        return self.inner and self.inner.statistics()


_WEIGHTED = (
    "per_example counts each example once, but the weight of this loss depends on the example, as "
    "a number of tokens does. Return a scalar: the mean of each example's own loss, or a Hugging "
    "Face output's .loss."
)


def _without_examples(buffers: FrozenMap, is_examples: Callable[[Tensor], bool]) -> FrozenMap:
    """What a model keeps of an example would escape the clipping, so no later call may read it."""
    attributes = {
        name: packing.lost(Tensor) if any(map(is_examples, packed.tensors)) else packed
        for name, packed in carried.attributes_of(buffers).items()
    }
    lost = [name for name, packed in attributes.items() if packed.form[0] == "lost"]
    _refuse_writes([name for name in lost if name.endswith(CONTENTS)])
    return carried.with_attributes(buffers, attributes)


def _reports(found: Gradients) -> Tree:
    loss = Mean(found.loss.total / divisor(found.loss.weight), 1)
    return {"loss": loss, **found.metrics}, found.output


def _was_changed(old: Tensor, new: Tensor) -> bool:
    # Under a dispatch mode, a functional call takes every tensor for written.
    return new is not old and (tracer().makes_graph or not torch.equal(new, old))


def _refuse_writes(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"The model writes to {tree.listing(names)} as it reads an example, which no clipping "
            "or noise would hide. With per_example, turn off running statistics and the like."
        )
