"""Estimating the Fisher matrix: the gradients at the layers' outputs of which it is made."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from purestep._step.gradient import Gradients
from purestep._step.makers import Objective
from purestep._values import tree
from purestep._values.scalars import divisor
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature._layers import Capture
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot

Fisher = Literal["mc", "empirical", "exact"]
Likelihood = Literal["categorical", "gaussian"]


def require_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, but is {value!r}.")


class Term(NamedTuple):
    """One backward pass. It adds Σggᵀ/``count`` to the Fisher matrix, over examples' gradients g.

    Attributes:
        deltas: For each layer, the gradient at its outputs, as [examples, positions, features].
    """

    deltas: dict[str, Tensor]
    count: Tensor | int  # type: ignore[assignment]


def moving_means(slot: Slot, seen: Evidence, *keys: str) -> Slot:
    """The slot, with the update's statistics, if it has any, in its moving averages."""
    new = seen.statistics
    if not new:
        return slot
    decay = seen.numbers["decay"]
    started = slot["started"]
    means = {key: linalg.running_mean(slot[key], new[key], decay, started) for key in keys}
    return slot | means | {"started": torch.ones_like(started)}


@dataclasses.dataclass(eq=False, repr=False)
class FisherMethod(Method):
    """A method that approximates the Fisher matrix. A subclass says what it keeps of the terms."""

    fisher: str
    likelihood: str
    output: str | None
    sums_positions = True
    """Whether it adds up an example's positions before it squares, so that examples must be told
    apart."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("fisher", self.fisher, Fisher)
        require_choice("likelihood", self.likelihood, Likelihood)

    def estimate(self, capture: Capture, terms: Iterator[Term], state: CurvatureState) -> Tree:
        """The statistics of each layer that was called."""
        raise NotImplementedError

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        capture = Capture(state.layers, self.output)
        examples = tree.count_examples(objective._batch)

        def statistics(loss: Tensor, weight: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            if self.sums_positions:
                for layer in capture.called:
                    self.check_first_axis(layer, capture.outputs(layer), examples)
            if self.fisher == "empirical":
                terms = iter([Term(capture.deltas(loss, weight, scale), divisor(weight))])
            else:
                terms = self._model_terms(capture, loss, examples)
            return self.estimate(capture, terms, state)

        return capture.run(objective, statistics)

    def _prediction(self, capture: Capture, loss: Tensor) -> Tensor:
        """The likelihood's parameters, with classes last."""
        prediction = capture.prediction
        problem = None
        if prediction is None:
            problem = "no module gives a prediction"
        elif self.likelihood == "categorical":
            if prediction.ndim == 4 and capture.ends_in_convolution:
                prediction = prediction.movedim(1, -1)
            if prediction.ndim < 2 or prediction.shape[-1] < 2:
                problem = f"the prediction has the shape {list(prediction.shape)}"
            elif isinstance(capture.predicted_by, nn.Softmax | nn.Sigmoid):
                problem = f"the prediction comes from a {type(capture.predicted_by).__name__}"
            elif loss.grad_fn is not None and "MseLoss" in loss.grad_fn.name():
                problem = "the loss is a squared error"
            elif loss.grad_fn is not None and "BinaryCrossEntropy" in loss.grad_fn.name():
                problem = "the loss treats each output as a label of its own, and not as a softmax"
        if prediction is None or problem:
            raise ValueError(
                f"{self.title} needs logits, but {problem}. Name their module with output=, or "
                "pass likelihood='gaussian', or fisher='empirical' for any loss."
            )
        return prediction

    def _model_terms(self, capture: Capture, loss: Tensor, examples: int) -> Iterator[Term]:
        prediction = self._prediction(capture, loss)
        width = prediction.shape[-1] if prediction.ndim > 1 else 1
        values = linalg.working(prediction.detach()).reshape(-1, width)
        count = values.shape[0]
        # One pass gives all rows the same label, as if an example's labels were not independent.
        shares_labels = self.fisher == "exact" and self.sums_positions
        if shares_labels and count > examples:
            raise ValueError(
                f"{self.title} needs one prediction for each example with fisher='exact', but the "
                f"prediction has the shape {list(prediction.shape)}. Pass fisher='mc'."
            )
        for seed in self._square_roots(values):
            yield Term(capture.pulled_back(prediction, seed.reshape(prediction.shape)), count)
        if capture.unreached and self.output is None:
            self.warn_once(
                f"{self.title} takes the last module to return as the prediction, which does not "
                f"depend on {tree.listing(capture.unreached)}. Choose the module with output=, or "
                "pass fisher='empirical'."
            )

    def _square_roots(self, values: Tensor) -> Iterator[Tensor]:
        """Rows z whose Σzzᵀ is, or estimates, the Fisher matrix of each row of the prediction."""
        classes = torch.arange(values.shape[1], device=values.device)
        columns = range(values.shape[1])
        if self.likelihood == "gaussian":
            if self.fisher == "mc":
                yield torch.randn_like(values)
            else:
                yield from (torch.zeros_like(values) + (classes == column) for column in columns)
            return
        chances = values.softmax(-1)

        def error(label: Tensor | int) -> Tensor:
            return chances - (classes == label).to(chances.dtype)

        if self.fisher == "mc":
            passed = chances.cumsum(-1)[:, :-1] < torch.rand_like(chances[:, :1])
            yield error(passed.sum(-1, keepdim=True))
        else:
            yield from (chances[:, column, None].sqrt() * error(column) for column in columns)
