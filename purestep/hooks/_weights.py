"""Hooks that run a copy of the model on the state's weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._hosts import hosts_of
from purestep._module.export import to_module
from purestep._module.layout import ModuleLayout, held
from purestep._module.modes import Modes
from purestep._transforms.population import stack, unstack
from purestep._values import checks, tree
from purestep._values.state import TrainState, population_size
from purestep._values.tree import Tree
from purestep.data._sources import borrowed, require_batches
from purestep.hooks._hook import Call, Every, Hook, Run


class Sample(Call):
    """Logs what ``function(module)`` returns: images, text, or a dict of them.

    The module is a copy in eval mode. It has the EMA's weights if the state has any, unless
    ``ema`` says otherwise.

    >>> draw = lambda model: model(torch.randn(16, 4)).sigmoid().view(16, 1, 8, 8)
    >>> hook = ps.hooks.Sample(nn.Linear(4, 64), draw, every=500)
    """

    def __init__(
        self,
        model: nn.Module,
        function: Callable[[Any], Tensor | str | list[str] | Mapping[str, Any]],
        every: Every | int,
        *,
        ema: bool | None = None,
    ) -> None:
        def drawn(state: TrainState) -> Mapping[str, Any]:
            uses_ema = bool(state.ema) if ema is None else ema
            module = to_module(model, state, ema=uses_ema).eval()
            with torch.no_grad():
                result: Any = function(module)
            if isinstance(result, Mapping):
                return result
            return {"samples": result}

        def sample(run: Run) -> None:
            if population_size(run.state) is None:
                return run.log(drawn(run.state))
            for at, member in enumerate(unstack(run.state)):
                run.log({f"{name}/{at}": value for name, value in drawn(member).items()})

        super().__init__(sample, every)


class RecomputeBatchNorm(Hook):
    """Replaces BatchNorm's running statistics with those of the current weights.

    It does so before each validation. If validations are measured in epochs, after every epoch.

    ``forward(module, batch)`` runs on up to ``batches`` batches of ``data``, and the statistics
    become the mean of the batches', weighted by their sizes. An EMA gets its own.

    >>> model = nn.BatchNorm1d(1)
    >>> hook = ps.hooks.RecomputeBatchNorm(model, lambda m, x: m(x), [torch.tensor([[1.0], [5.0]])])
    >>> hook.revise(ps.init_state(model, optim.sgd())).buffers["running_mean"]
    tensor([3.])
    """

    prepares_validation = True

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[Any, Tree], object],
        data: Iterable[Tree],
        batches: int = 200,
    ) -> None:
        require_batches(data, "data")
        self._model = model
        self._forward = forward
        self._data = data
        self._batches = checks.whole_number("batches", batches)
        self._layout = ModuleLayout(model)
        self._modes = Modes(self._layout)
        if not self._layers():
            raise ValueError("The model has no BatchNorm layer that keeps running statistics.")

    def _layers(self) -> list[str]:
        """A layer that trains in eval mode is frozen."""
        parts = itertools.compress(self._layout.modules.items(), self._modes.in_training())
        return [name for name, module in parts if _torch.is_batch_norm(module)]

    def revise(self, state: TrainState) -> TrainState:
        if not self._layers():
            return state
        if population_size(state) is not None:
            return stack(map(self.revise, unstack(state)))
        state = state.replace(buffers=state.buffers | self._statistics(state, ema=False))
        if not state.ema:
            return state
        averaged = self._statistics(state, ema=True).items()
        return state.replace(ema=state.ema | {n: v.to(state.ema[n].dtype) for n, v in averaged})

    def _statistics(self, state: TrainState, ema: bool) -> dict[str, Tensor]:
        module = to_module(self._model, state, ema=ema).eval()
        layers: list[Any] = [module.get_submodule(name).train() for name in self._layers()]
        seen = dict.fromkeys(layers, 0)

        def weigh(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            """A momentum of the batch's share of the examples so far keeps an exact mean."""
            seen[layer] += len(inputs[0])
            layer.momentum = len(inputs[0]) / seen[layer]

        for layer in layers:
            layer.register_forward_pre_hook(weigh)
        with torch.no_grad(), borrowed(self._data, int(state.epoch)):
            for batch in filter(tree.count_examples, itertools.islice(self._data, self._batches)):
                self._forward(module, tree.to_device(batch, state.device))

        names = {id(buffer): name for name, buffer in held(ModuleLayout(module).buffers).items()}
        own = {
            names[id(statistic)]: (statistic.cpu().double() * seen[layer], seen[layer])
            for layer in layers
            for statistic in (layer.running_mean, layer.running_var)
        }
        ranks = hosts_of(state).gather(own)
        means = {}
        for name in own:
            totals, counts = zip(*(rank[name] for rank in ranks), strict=True)
            if sum(counts):
                means[name] = (torch.stack(totals).sum(0) / sum(counts)).to(state.buffers[name])
        if not means:
            raise ValueError(
                "RecomputeBatchNorm got no batches. Give it data that can be read again."
            )
        return means
