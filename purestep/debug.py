"""Finding out why a step was not finite."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from purestep._checkpoint import checkpoint
from purestep._checkpoint.checkpoint import PathLike
from purestep._checkpoint.run_directory import NONFINITE
from purestep._jit.jit import Jitted
from purestep._step.gradient import Gradients
from purestep._tracing.context import TraceError, tracing
from purestep._tracing.keyed_random import Replay
from purestep._values import tree
from purestep._values.state import TrainState, require_state
from purestep._values.tree import Tree
from purestep.optim import global_norm

__all__ = ["Finding", "explain", "load"]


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
        return (
            self.message if self.phase is None else f"In the phase {self.phase!r}: {self.message}"
        )


def _fault(values: Tree, *, masks_pass: bool = False) -> tuple[str, str] | None:
    """The first leaf that is not finite, and what it holds."""
    for name, leaf in tree.named_leaves(values).items():
        if not isinstance(leaf, Tensor) or leaf.is_sparse or not leaf.is_floating_point():
            continue
        wrong = leaf.isnan() | leaf.isposinf() if masks_pass else ~leaf.isfinite()
        if count := int(wrong.sum()):
            kind = "NaN" if leaf.isnan().any() else "infinity"
            return name, f"{kind} in {count} of {leaf.numel()} values"
    return None


class _Detective(Replay):
    """Checks each module's output, and the gradients into and out of it."""

    found: Finding | None = None

    def probed(self, run: Callable[[], Any], modules: Any, state: Any, phase: str | None) -> Any:
        self._suspects: list[tuple[str, str, str]] = []
        self._latest = "the loss function"
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    check = self._after(name, f"{name or 'the model'} ({type(module).__name__})")
                    stack.enter_context(module.register_forward_hook(check, with_kwargs=True))
            result = run()
        self._judge(state, result, phase)
        return result

    def _after(self, name: str, label: str) -> Callable[..., None]:
        def check(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            # Minus infinity is how attention and classifiers mask.
            if fault := _fault(output, masks_pass=True):
                inherited = _fault((args, kwargs), masks_pass=True)
                origin = (
                    "its input already had it, from code just before"
                    if inherited
                    else "its input was finite"
                )
                self._suspects.append(
                    ("forward", name, f"The output of {label} has {fault[1]}; {origin}.")
                )
            for tensor in tree.tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(self._gradient_check(name, label))

        return check

    def _gradient_check(self, name: str, label: str) -> Callable[[Tensor], None]:
        def check(grad: Tensor | None) -> None:
            if fault := _fault(grad):
                message = (
                    f"The gradient at the output of {label} has {fault[1]}. The forward pass was "
                    f"finite, so look at the derivative of {self._latest}, or of code between "
                    "the two."
                )
                self._suspects.append(("backward", name, message))
            self._latest = label

        return check

    def _judge(self, state: TrainState, result: Gradients, phase: str | None) -> None:
        suspects = [suspect for suspect in self._suspects if suspect[0] == "forward"]
        loss, grads = _fault(result.loss), _fault(result.grads)
        if not (loss or grads):
            suspects = []  # the model may well deal with an infinity itself
        if loss:
            message = (
                f"The loss is {float(result.loss)}, though no module gave NaN or +inf. A "
                "module's -inf, as from a mask, may be the cause."
            )
            suspects.append(("loss", "", message))
        if grads:
            name = grads[0].removesuffix("/values")
            suspects += [suspect for suspect in self._suspects if suspect[0] == "backward"]
            suspects.append(("gradient", name, f"The gradient of {name} has {grads[1]}."))
        finite_before = {n: b for n, b in result.buffers.items() if not _fault(state.buffers[n])}
        if buffer := _fault(finite_before):
            suspects.append(("buffer", buffer[0], f"The buffer {buffer[0]} gets {buffer[1]}."))
        if not global_norm(result.grads).isfinite() and result.grads:
            sizes = {
                n: float(max(t.abs().max() for t in tree.tensors(g) if t.is_floating_point()))
                for n, g in result.grads.items()
            }
            name = max(sizes, key=sizes.__getitem__)
            message = f"The gradient of {name} reaches {sizes[name]:.3g}, so the norm overflows."
            suspects.append(("gradient", name, message))
        if suspects and self.found is None and result.loss.weight != 0:
            stage, name, message = suspects[0]
            if state.scaler is not None and stage in ("backward", "gradient"):
                message += " The loss scale may be too large, which corrects itself."
            self.found = Finding(stage, name, phase, message)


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
    batch = tree.to_device(batch, state.device)
    if fault := _fault(state.params):
        return Finding("state", fault[0], None, f"The parameter {fault[0]} already has {fault[1]}.")
    # The run may have been compiled or not, whatever this step is: fit compiles on CUDA.
    for keyed in (True, False) if isinstance(step, Jitted) else (False, True):
        detective = _Detective(keyed)
        with tracing(detective):
            try:
                step(state, batch)
            except TraceError:  # such a step never ran compiled
                continue
        if found := detective.found:
            if fault := _fault(batch, masks_pass=True):
                name = "/".join(filter(None, ["batch", fault[0]]))
                return Finding(
                    "batch", name, found.phase, f"{name} has {fault[1]}. {found.message}"
                )
            return found
    return None


def load(path: PathLike, like: TrainState, batch_like: Tree = None) -> tuple[TrainState, Tree]:
    """The state and the batch that `fit` saved when it gave up, from ``<run_dir>/nonfinite``.

    Dataclasses and named tuples in the batch come back as dicts and tuples, unless you pass any
    batch of the same structure as ``batch_like``.

    >>> ps.debug.explain(step, *ps.debug.load("runs/first", like=init()))  # doctest: +SKIP
    """
    folder = Path(path) / NONFINITE if (Path(path) / NONFINITE).is_dir() else Path(path)
    leaves = checkpoint.read(folder)
    extra = leaves.run()
    if not isinstance(extra, dict) or "batch" not in extra:
        raise ValueError(f"{folder} holds no batch. Pass the run_dir of a fit that gave up.")
    batch = (
        extra["batch"]
        if batch_like is None
        else tree.flatten(batch_like)[1].unflatten(extra["leaves"])
    )
    return checkpoint.restore(folder, leaves, like), batch
