"""Newton's method, without forming a matrix."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from purestep._module.functional_call import is_differentiated
from purestep._module.layout import ModuleLayout
from purestep._module.lock import Borrowed
from purestep._module.lookups import sparse_tables
from purestep._step.gradient import Gradients, like_parameter
from purestep._step.makers import GradientMaker, Objective
from purestep._step.plan import Plan
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.transform_state import TransformState
from purestep._values.tree import Tree
from purestep.curvature._conjugate import solve
from purestep.curvature._fisher import require_choice
from purestep.curvature._layers import Capture, Tapping
from purestep.curvature._linalg import working
from purestep.optim._hyperparams import Setting, Settings

Matrix = Literal["hessian", "gauss_newton"]
Tensors = Sequence[Tensor]
_REPORTED = {"cg_iterations": torch.int64, "cg_residual": torch.float32, "cg_negative": torch.bool}


def newton(
    damping: Setting = 1.0,
    iterations: int = 10,
    matrix: Matrix = "hessian",
    *,
    tolerance: float = 0.0,
    output: str | None = None,
) -> GradientMaker:
    """Newton's method by conjugate gradients (Martens, 2010): g ← (H + λI)⁻¹g.

    Each update solves that system on its own batch, from products Hv. The solver stops before a
    direction in which H + λI is not positive, and if that is the first, the gradient stays plain.
    So the result never points uphill. An update must be one batch on one process.

    Args:
        damping: λ.
        iterations: The most products Hv in an update. A compiled step always takes that many.
        matrix: ``"hessian"`` is that of the loss. ``"gauss_newton"`` is JᵀLJ, for the prediction's
            Jacobian J and the Hessian L of the loss with respect to the prediction. It has no
            negative curvature if the loss is convex in the prediction.
        tolerance: Stop once the residual is this share of |g|. With 0, it stops at rounding error.
        output: For ``"gauss_newton"``, the module that gives the prediction. By default the last
            to return one.

    >>> maker = ps.curvature.newton(damping=0.1, iterations=5, matrix="gauss_newton")
    """
    require_choice("matrix", matrix, Matrix)
    if output is not None and matrix == "hessian":
        raise ValueError("The Hessian has no use for output=. Pass matrix='gauss_newton'.")
    iterations = checks.whole_number("iterations", iterations)
    tolerance = checks.real_number("tolerance", tolerance, 0, 1, below=True)
    return _Newton(Settings(damping=damping), iterations, matrix, tolerance, output)


def _pulled_back(sources: Tensors, ends: Tensors, seeds: Tensors, keep_graph: bool) -> Tensors:
    """The gradient of Σ seed·source at each end, which is zeros where nothing depends on it."""
    pairs = [(x, seed) for x, seed in zip(sources, seeds, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(end) for end in ends]
    sources = [x for x, _ in pairs]
    seeds = [seed.to(x.dtype) for x, seed in pairs]
    found = torch.autograd.grad(sources, ends, seeds, True, keep_graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(ends, found, strict=True)]


def _reached(source: Tensor, ends: Tensors) -> list[bool]:
    """Whether the source depends on each end, from the graph alone."""
    waiting: list[Any] = [get_gradient_edge(source).node]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [get_gradient_edge(end).node in seen for end in ends]


def _flat(parts: Tensors) -> Tensor:
    return torch.cat([working(part).flatten() for part in parts])


def _shaped(vector: Tensor, like: Tensors) -> list[Tensor]:
    parts = vector.split([one.numel() for one in like])
    return [part.view(one.shape) for part, one in zip(parts, like, strict=True)]


class _Pass(NamedTuple):
    """A forward pass whose graph is still there. All that is pulled back has the loss scale."""

    loss: Tensor
    params: Tensors
    scale: Tensor
    keep_graph: bool

    def slopes(self, ends: Tensors) -> Tensors:
        return _pulled_back([self.loss], ends, [self.scale], True)

    def hessian(self, grads: Tensors) -> Callable[[Tensors], Tensors]:
        return lambda vector: _pulled_back(grads, self.params, vector, self.keep_graph)

    def gauss_newton(self, prediction: Tensor) -> Callable[[Tensors], Tensors]:
        slope = self.slopes([prediction])
        keep = self.keep_graph
        # Jᵀu is linear in u, so its gradient there gives Jv, with no forward-mode rule needed.
        anywhere = [prediction * 0]
        transposed = _pulled_back([prediction], self.params, anywhere, True)

        def product(vector: Tensors) -> Tensors:
            moved = _pulled_back(transposed, anywhere, vector, keep)
            curved = _pulled_back(slope, [prediction], moved, keep)
            return _pulled_back([prediction], self.params, curved, keep)

        return product


@dataclasses.dataclass(eq=False, repr=False)
class _Newton(GradientMaker):
    """It solves in `gradients`, since the products need the batch's graph."""

    settings: Settings
    iterations: int
    matrix: str
    tolerance: float
    output: str | None

    def __post_init__(self) -> None:
        self.warn_once = checks.WarnOnce()
        self._may_draw = self.settings.may_draw

    def _check_plan(self, plan: Plan) -> None:
        if plan.accumulate > 1 or plan.parallel.has_collectives:
            raise ValueError(
                "newton needs all of an update's examples for each product, so it cannot take "
                f"{'accumulate=' if plan.accumulate > 1 else 'parallel='}. Use one batch on one "
                "process, or ps.curvature.kfac, ekfac or natural_gradient."
            )

    def init(self, model: nn.Module, params: Mapping[str, Tensor]) -> Tree:
        tables = sparse_tables(ModuleLayout(model))
        plain = [name for name, p in params.items() if name in tables or p.is_complex()]
        if plain:
            if len(plain) == len(params):
                raise ValueError("newton needs a parameter that is real, and no sparse table.")
            self.warn_once(f"newton leaves the plain gradient to {tree.listing(plain, 20)}.")
        device = next(iter(params.values())).device
        last = {
            key: torch.zeros((), dtype=dtype, device=device) for key, dtype in _REPORTED.items()
        }
        return TransformState(self.settings.init(params), {}), last

    def gradients(self, objective: Objective, state: Tree) -> Gradients:
        tables = objective._run.tables
        keep_graph = is_differentiated(objective.params)
        names = [n for n, p in objective.params.items() if n not in tables and not p.is_complex()]
        capture = Capture((), self.output)

        @contextlib.contextmanager
        def recording(modules: Mapping[str, nn.Module]) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                if self.matrix == "gauss_newton":
                    stack.enter_context(capture.recording(modules))
                yield
            own = (param for name, param in modules[""].named_parameters() if name in names)
            if any(param.is_leaf and param.grad is not None for param in own):
                raise ValueError(
                    "newton cannot see a backward() in the loss. Return the whole loss."
                )

        def solved(loss: Tensor, _: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            context = dataclasses.replace(objective.context, loss=loss.detach())
            damping = self.settings.advance(state[0].hyper, context)[0]["damping"]
            if scale is None:
                scale = torch.ones_like(loss)
            here = _Pass(loss, [params[name] for name in names], scale, keep_graph)
            x, *report = self._solve(here, capture, names, damping)
            return dict(zip(names, _shaped(x, here.params), strict=True)), report

        # Only attention's plain kernel has second derivatives, and checkpointing may run it again.
        with Borrowed(lambda: sdpa_kernel(SDPBackend.MATH)):
            found = objective(_tap=Tapping(recording, solved))
        steps, report = found.statistics
        grads = {
            name: like_parameter(steps[name], objective.params[name]) if name in steps else grad
            for name, grad in found.grads.items()
        }
        last = {k: v.to(dtype) for (k, dtype), v in zip(_REPORTED.items(), report, strict=True)}
        return dataclasses.replace(found, grads=grads, statistics=last)

    def _solve(self, here: _Pass, capture: Capture, names: list[str], damping: Any) -> Tensors:
        grads = here.slopes(here.params)
        if self.matrix == "hessian":
            times = here.hessian(grads)
        else:
            times = here.gauss_newton(self._prediction(capture, here, names))

        def product(vector: Tensor) -> Tensor:
            return _flat(times(_shaped(vector, here.params))) / here.scale + damping * vector

        slope = _flat(grads) / here.scale
        if not here.keep_graph:
            slope = slope.detach()
        return solve(product, slope, self.iterations, self.tolerance)

    def _prediction(self, capture: Capture, here: _Pass, names: list[str]) -> Tensor:
        prediction = capture.prediction
        problem = None
        if prediction is None:
            problem = "no module gives one"
        elif prediction.grad_fn is not None and "LogSoftmax" in prediction.grad_fn.name():
            problem = "it gets log-probabilities, in which a log-likelihood has no curvature"
        elif not _reached(here.loss, [prediction])[0]:
            problem = "the loss does not depend on the output of the module that it took"
        if prediction is None or problem:
            raise ValueError(
                f"matrix='gauss_newton' needs the model's prediction, but {problem}. Name the "
                "module that gives it, such as the logits', with output=, or pass matrix='hessian'."
            )
        if self.output is None:
            in_loss = _reached(here.loss, here.params)
            in_prediction = _reached(prediction, here.params)
            beside = [n for at, n in enumerate(names) if in_loss[at] and not in_prediction[at]]
            if beside:
                self.warn_once(
                    "newton takes the last module to return as the prediction, which does not "
                    f"depend on {tree.listing(beside)}. Choose the module with output=, or pass "
                    "matrix='hessian'."
                )
        return prediction

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: Tree, context: Context
    ) -> tuple[dict[str, Any], Tree]:
        hyper = self.settings.advance(state[0].hyper, context)[1]
        return grads, (TransformState(hyper, {}), statistics)

    def metrics(self, state: Tree) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in state[1].items()}
