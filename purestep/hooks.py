"""Hooks for `fit`. They observe a run, and may ask it to stop. Their state survives resume."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._loop import checkpoint
from purestep._loop.checkpoint import PathLike
from purestep._loop.feed import borrowed, require_batches
from purestep._loop.group import group_of
from purestep._loop.hook import Call, Every, Hook, LastBatch, Run
from purestep._step.layout import ModuleLayout, held, to_module
from purestep._transforms.population import stack, unstack
from purestep._values import checks, tree
from purestep._values.state import TrainState, population_size
from purestep._values.tree import Tree

__all__ = [
    "Call",
    "EarlyStopping",
    "Every",
    "Hook",
    "KeepBest",
    "LastBatch",
    "Profile",
    "RecomputeBatchNorm",
    "Run",
    "Sample",
    "StopAtLocalOptimum",
]

Mode = Literal["min", "max"]


class _Monitor(Hook):
    """Follows one name in the history, which is all the state that it needs.

    Of a population it follows the best member, as one that blows up would rule the mean.
    """

    def __init__(self, monitor: str = "val/loss", mode: Mode = "min") -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
        self._monitor, self._sign = monitor, 1 if mode == "min" else -1
        self._warn_once = checks.WarnOnce()

    def on_end(self, run: Run) -> None:
        if not run.history and run.step == run.total_steps:
            self._warn_once(
                f"{type(self).__name__} acts when an epoch ends, and none has. For an endless "
                "stream, pass data whose __iter__ gives an epoch's worth of it."
            )

    def _costs(self, run: Run) -> list[float]:
        """The values so far, turned so that lower is better. NaN is the worst."""
        epochs = [epoch for epoch in run.history if self._monitor in epoch]
        if len(run.history) >= run._validate_every and not epochs:
            self._warn_once(
                f"{type(self).__name__} monitors {self._monitor!r}, and does nothing until the "
                f"history has it. It has {tree.listing(run.history[-1], 30)}."
            )
        members = range(population_size(run.state) or 0)
        names = [f"{self._monitor}/{member}" for member in members]
        return [
            min(
                self._cost(epoch.get(name, epoch[self._monitor]))
                for name in names or [self._monitor]
            )
            for epoch in epochs
        ]

    def _cost(self, value: float) -> float:
        return math.inf if math.isnan(value) else self._sign * value


class _Stopper(_Monitor):
    def _is_over(self, costs: list[float]) -> bool:
        raise NotImplementedError

    def on_epoch_end(self, run: Run) -> None:
        if self._is_over(self._costs(run)):
            run.stop()

    def on_start(self, run: Run) -> None:
        self.on_epoch_end(run)  # a run that has stopped early stays stopped


class EarlyStopping(_Stopper):
    """Stops when ``patience`` values in a row fail to beat the best by more than ``min_delta``.

    >>> hook = ps.hooks.EarlyStopping("val/accuracy", mode="max", patience=5)
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: Mode = "min",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode)
        self._patience = checks.whole_number("patience", patience)
        self._min_delta = checks.finite_number("min_delta", min_delta)

    def _is_over(self, costs: list[float]) -> bool:
        best, misses = math.inf, 0
        for cost in costs:
            best, misses = (cost, 0) if cost < best - self._min_delta else (best, misses + 1)
        return misses >= self._patience


class StopAtLocalOptimum(_Stopper):
    """Stops when a value is strictly worse than the one before, which was strictly an improvement.

    The first value counts as an improvement.

    >>> hook = ps.hooks.StopAtLocalOptimum("val/loss")
    """

    def _is_over(self, costs: list[float]) -> bool:
        return (
            len(costs) > 1 and costs[-1] > costs[-2] and (len(costs) == 2 or costs[-2] < costs[-3])
        )


class KeepBest(_Monitor):
    """Saves the state after each epoch that is the best so far: to ``path``, or ``<run_dir>/best``.

    >>> hook = ps.hooks.KeepBest("val/accuracy", mode="max")
    """

    def __init__(
        self, monitor: str = "val/loss", mode: Mode = "min", *, path: PathLike | None = None
    ) -> None:
        super().__init__(monitor, mode)
        self._path = path

    def on_start(self, run: Run) -> None:
        if self._path is None and run.run_dir is None:
            raise ValueError("KeepBest needs a path, or a run_dir in fit.")
        self._folder = Path(self._path or f"{run.run_dir}/best")
        if self._folder in run._claimed:
            raise ValueError(f"Two KeepBest hooks would write to {self._folder}. Give one a path=.")
        run._claimed.add(self._folder)

    def on_epoch_end(self, run: Run) -> None:
        costs = self._costs(run)
        if self._monitor in run.history[-1] and costs[-1] < min(costs[:-1], default=math.inf):
            checkpoint.save(self._folder, run.state)


class Sample(Call):
    """Logs what ``function(module)`` returns: images, text, or a dict of them.

    The module is a copy in eval mode. It has the averaged weights if the state has any, unless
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
            module = to_module(model, state, ema=bool(state.ema) if ema is None else ema).eval()
            with torch.no_grad():
                result: Any = function(module)
            return result if isinstance(result, Mapping) else {"samples": result}

        def sample(run: Run) -> None:
            if population_size(run.state) is None:
                return run.log(drawn(run.state))
            for at, member in enumerate(unstack(run.state)):
                run.log({f"{name}/{at}": value for name, value in drawn(member).items()})

        super().__init__(sample, every)


class RecomputeBatchNorm(Hook):
    """After each epoch, replaces BatchNorm's running statistics with those of the final weights.

    ``forward(module, batch)`` runs on up to ``batches`` batches of ``data``, and the statistics
    become the mean of the batches', weighted by their sizes. Averaged weights get their own.

    >>> model = nn.BatchNorm1d(1)
    >>> hook = ps.hooks.RecomputeBatchNorm(model, lambda m, x: m(x), [torch.tensor([[1.0], [5.0]])])
    >>> hook.revise(ps.init_state(model, optim.sgd())).buffers["running_mean"]
    tensor([3.])
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[Any, Tree], object],
        data: Iterable[Tree],
        batches: int = 200,
    ) -> None:
        require_batches(data, "data")
        self._model, self._forward, self._data = model, forward, data
        self._batches = checks.whole_number("batches", batches)
        self._layers = [
            name
            for name, module in ModuleLayout(model).modules.items()
            if _torch.is_batch_norm(module) and (module.training or not model.training)
        ]
        if not self._layers:
            raise ValueError("The model has no BatchNorm layer that keeps running statistics.")

    def revise(self, state: TrainState) -> TrainState:
        if population_size(state) is not None:
            return stack(map(self.revise, unstack(state)))
        state = state.replace(buffers=state.buffers | self._statistics(state, ema=False))
        if not state.ema:
            return state
        averaged = self._statistics(state, ema=True)
        return state.replace(
            ema=state.ema | {n: v.to(state.ema[n].dtype) for n, v in averaged.items()}
        )

    def _statistics(self, state: TrainState, ema: bool) -> dict[str, Tensor]:
        module = to_module(self._model, state, ema=ema).eval()
        layers: list[Any] = [module.get_submodule(name).train() for name in self._layers]
        seen = dict.fromkeys(layers, 0)

        def weigh(layer: Any, inputs: tuple[Tensor, ...]) -> None:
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
        ranks, means = group_of(state).gather(own), {}
        for name in own:
            totals, counts = zip(*(rank[name] for rank in ranks), strict=True)
            if sum(counts):
                means[name] = (torch.stack(totals).sum(0) / sum(counts)).to(state.buffers[name])
        if not means:
            raise ValueError(
                "RecomputeBatchNorm got no batches. Give it data that can be read again."
            )
        return means


class Profile(Hook):
    """Runs torch's profiler over ``steps`` steps from step ``start``, and writes a Chrome trace.

    The file is ``path``, or ``<run_dir>/trace.json``. ``options`` go to ``torch.profiler.profile``.

    >>> hook = ps.hooks.Profile(start=10, steps=5, record_shapes=True)
    """

    def __init__(
        self, start: int = 5, steps: int = 5, *, path: PathLike | None = None, **options: Any
    ) -> None:
        self._start = checks.whole_number("start", start, least=0)
        self._end = self._start + checks.whole_number("steps", steps)
        self._path, self._options = path, options
        self._profiler: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        if self._path is None and run.run_dir is None:
            raise ValueError("Profile needs a path, or a run_dir in fit.")
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step >= self._end:
            self.on_end(run)
        elif run.step >= self._start and self._profiler is None:
            self._profiler = torch.profiler.profile(**self._options)
            self._profiler.start()

    def on_end(self, run: Run) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()
            path = Path(self._path or f"{run.run_dir}/trace.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
