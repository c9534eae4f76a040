"""Finding out why a step was not finite."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep._checkpoint import checkpoint, loading
from purestep._checkpoint.checkpoint import PathLike
from purestep._checkpoint.run_directory import NONFINITE
from purestep._jit.jit import Jitted
from purestep._module.gathering import placement_of
from purestep._step.gradient import Gradients
from purestep._tracing.context import TraceError, tracing
from purestep._tracing.keyed_random import Replay
from purestep._values import checks, tree
from purestep._values.state import TrainState, require_state
from purestep._values.tree import Tree
from purestep.optim import global_norm


@dataclasses.dataclass(frozen=True)
class Finding:
    """Where a step first stopped being finite. Printing it gives a sentence.

    Attributes:
        stage: ``"state"``, ``"batch"``, ``"forward"``, ``"loss"``, ``"backward"``, ``"gradient"``
            or ``"buffer"``.
        name: The leaf, module, parameter or buffer; empty for the whole model or the loss.
        phase: The phase's name, with named phases.
    """

    stage: str
    name: str
    phase: str | None
    message: str

    def __str__(self) -> str:
        place = "" if self.phase is None else f"In the phase {self.phase!r}: "
        return place + self.message


class _Fault(NamedTuple):
    name: str
    what: str


def _fault(values: Tree, *, masks_pass: bool = False) -> _Fault | None:
    """The first leaf that is not finite, and what it holds."""
    for name, leaf in tree.named_leaves(values).items():
        if not isinstance(leaf, Tensor) or leaf.is_sparse or not leaf.is_floating_point():
            continue
        if masks_pass:
            wrong = leaf.isnan() | leaf.isposinf()
        else:
            wrong = ~leaf.isfinite()
        count = int(wrong.sum())
        if count:
            kind = "NaN" if leaf.isnan().any() else "infinity"
            return _Fault(name, f"{kind} in {count} of {leaf.numel()} values")
    return None


class _Detective(Replay):
    """Checks each module's output, and the gradients into and out of it."""

    found: Finding | None = None

    def probed(self, run: Callable[[], Any], modules: Any, state: Any, phase: str | None) -> Any:
        self._forward: list[Finding] = []
        self._backward: list[Finding] = []
        self._phase = phase
        self._latest = "the loss function"
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    check = self._after(name, f"{name or 'the model'} ({type(module).__name__})")
                    stack.enter_context(module.register_forward_hook(check, with_kwargs=True))
            result = run()
        found = next(self._suspects(state, result), None)
        if found and self.found is None and result.loss.weight != 0:
            if state.scaler is not None and found.stage in ("backward", "gradient"):
                hint = " The loss scale may be too large, which corrects itself."
                found = dataclasses.replace(found, message=found.message + hint)
            self.found = found
        return result

    def _after(self, name: str, label: str) -> Callable[..., None]:
        def check(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            # Minus infinity is how attention and classifiers mask.
            fault = _fault(output, masks_pass=True)
            if fault:
                origin = "its input was finite"
                if _fault((args, kwargs), masks_pass=True):
                    origin = "its input already had it, from code just before"
                message = f"The output of {label} has {fault.what}; {origin}."
                self._forward.append(Finding("forward", name, self._phase, message))
            for tensor in tree.tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(self._gradient_check(name, label))

        return check

    def _gradient_check(self, name: str, label: str) -> Callable[[Tensor], None]:
        def check(grad: Tensor | None) -> None:
            fault = _fault(grad)
            if fault:
                message = (
                    f"The gradient at the output of {label} has {fault.what}. The forward pass was "
                    f"finite, so look at the derivative of {self._latest}, or of code between "
                    "the two."
                )
                self._backward.append(Finding("backward", name, self._phase, message))
            self._latest = label

        return check

    def _suspects(self, state: TrainState, result: Gradients) -> Iterator[Finding]:
        """What was not finite in one pass, from the earliest on."""
        phase = self._phase
        loss = _fault(result.loss)
        grad = _fault(result.grads)
        if loss or grad:  # else the model has dealt with an infinity itself
            yield from self._forward
        if loss:
            message = (
                f"The loss is {float(result.loss)}, though no module gave NaN or +inf. A "
                "module's -inf, as from a mask, may be the cause."
            )
            yield Finding("loss", "", phase, message)
        if grad:
            yield from self._backward
            name = grad.name.removesuffix("/values")  # of a sparse table's rows
            yield Finding("gradient", name, phase, f"The gradient of {name} has {grad.what}.")
        finite_before = {n: b for n, b in result.buffers.items() if not _fault(state.buffers[n])}
        buffer = _fault(finite_before)
        if buffer:
            message = f"The buffer {buffer.name} gets {buffer.what}."
            yield Finding("buffer", buffer.name, phase, message)
        if result.grads and not global_norm(result.grads).isfinite():
            sizes = {
                n: float(max(t.abs().max() for t in tree.tensors(g) if t.is_floating_point()))
                for n, g in result.grads.items()
            }
            name = max(sizes, key=sizes.__getitem__)
            message = f"The gradient of {name} reaches {sizes[name]:.3g}, so the norm overflows."
            yield Finding("gradient", name, phase, message)


def explain(step: Callable[..., Any], state: TrainState, batch: Tree) -> Finding | None:
    """Replay a step, and name the first module or gradient that was not finite; None if none was.

    ``step`` is any step built on `make_step` or `value_and_grad`. A compiled one is replayed
    eagerly, with the random numbers that it draws when compiled. The state is not donated.

    >>> model = nn.Sequential(nn.Linear(1, 1), nn.Threshold(1e9, float("nan")))
    >>> init, step = ps.make_step(model, lambda m, x: m(x).mean(), optim.sgd())
    >>> print(ps.debug.explain(step, init(), torch.ones(2, 1)))
    The output of 1 (Threshold) has NaN in 2 of 2 values; its input was finite.
    """
    require_state(state, "explain(step, state, batch)")
    if placement_of(state):
        raise ValueError(
            "explain needs the whole model, but this state is sharded over a mesh. Run it in "
            "one process, with the step and the state of a make_step without parallel=."
        )
    batch = tree.to_device(batch, state.device)
    fault = _fault(state.params)
    if fault:
        message = f"The parameter {fault.name} already has {fault.what}."
        return Finding("state", fault.name, None, message)
    # The run may have been compiled or not, whatever this step is: fit compiles on CUDA.
    is_compiled = isinstance(step, Jitted)
    for keyed in (is_compiled, not is_compiled):
        detective = _Detective(keyed)
        with tracing(detective):
            try:
                step(state, batch)
            except TraceError:  # such a step never ran compiled
                continue
        found = detective.found
        if found:
            fault = _fault(batch, masks_pass=True)
            if fault:
                name = "/".join(filter(None, ["batch", fault.name]))
                message = f"{name} has {fault.what}. {found.message}"
                return Finding("batch", name, found.phase, message)
            return found
    return None


def load(path: PathLike, like: TrainState, batch_like: Tree = None) -> tuple[TrainState, Tree]:
    """The state and the batch that `fit` saved when it gave up, from ``<run_dir>/nonfinite``.

    Dataclasses and named tuples in the batch come back as dicts and tuples, unless you pass any
    batch of the same structure as ``batch_like``.

    >>> ps.debug.explain(step, *ps.debug.load("runs/first", like=init()))  # doctest: +SKIP
    """
    folder = checks.as_path(path)
    if (folder / NONFINITE).is_dir():
        folder = folder / NONFINITE
    leaves = checkpoint.read(folder)
    extra = leaves.run()
    if not isinstance(extra, dict) or "batch" not in extra:
        raise ValueError(f"{folder} holds no batch. Pass the run_dir of a fit that gave up.")
    batch = extra["batch"]
    if batch_like is not None:
        batch = tree.flatten(batch_like)[1].unflatten(extra["leaves"])
    return loading.restore(folder, leaves, like), batch
