"""The metrics of torchmetrics as meters. A batch updates a blank copy, whose states are totals."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._values import tree
from purestep._values.meters import Meter
from purestep._values.scalars import widen

_METRICS: dict[str, Any] = {}
"""By `_key`. A meter holds only the key, so that a checkpoint can store it without pickle."""


class Summed(Meter):
    """A state that adds up. Here and below, a count of 0 marks a step that was skipped."""

    value: Tensor
    count: Tensor


class Extreme(Meter):
    value: Tensor
    count: Tensor
    is_max: bool = tree.static()

    def merge(self, other: Self) -> Self:
        def chosen(flag: Tensor, one: Tensor, otherwise: Tensor) -> Tensor:
            flag = flag.reshape(flag.shape + (1,) * (one.ndim - flag.ndim))
            return torch.where(flag, one, otherwise)

        extreme = torch.maximum if self.is_max else torch.minimum
        both = extreme(self.value, other.value)
        value = chosen(self.count == 0, other.value, chosen(other.count == 0, self.value, both))
        return type(self)(value, self.count + other.count, self.is_max)


class Kept(Meter):
    """A state with a row for each example. They are on the last axis, as checkpoints want them."""

    value: Tensor
    count: Tensor

    def merge(self, other: Self) -> Self:
        return tree.map_tensors(lambda a, b: torch.cat([a, b], -1), self, other)


class Torchmetric(Meter):
    """The states of a metric whose states all add up."""

    states: dict[str, Any]
    key: str = tree.static()

    def compute(self) -> Any:
        first = next(iter(self.states.values()), None)
        own_axes = 1 if isinstance(first, Kept) else 0
        if first is not None and first.count.ndim > own_axes:
            return self._each(first.count)
        if first is None or not first.count.any():
            return torch.tensor(math.nan)
        if self.key not in _METRICS:
            raise ValueError(
                f"This meter is of {self.key}, but from_torchmetrics has not been given that "
                "metric with those settings here. To resume within an epoch, keep its settings."
            )
        metric = _copy(_METRICS[self.key], first.count.device)
        for name, default in metric._defaults.items():
            state = self.states.get(name)
            value: Any = [] if isinstance(default, list) else default.to(metric.device)
            if isinstance(state, Kept):
                rows = state.value.movedim(-1, 0)[state.count]
                value = [rows] if isinstance(value, list) else torch.cat([value, rows])
            elif isinstance(state, Summed):
                value = state.value + value
            elif state is not None:
                value = state.value
            setattr(metric, name, value)
        metric._update_count = 1
        return metric.compute()

    def _each(self, counts: Tensor) -> Any:
        """The values along a first axis, which is of members or of steps."""
        picks = map(operator.itemgetter, range(len(counts)))
        values = [tree.map_tensors(pick, self).compute() for pick in picks]
        filled = [bool(count.any()) for count in counts]
        like = values[filled.index(True) if any(filled) else 0]
        blank = tree.map_tensors(lambda leaf: leaf * math.nan, like)
        values = [one if has else blank for one, has in zip(values, filled, strict=True)]
        return tree.map_tensors(lambda *leaves: torch.stack(leaves), *values)


class MergedTorchmetric(Torchmetric):
    """The states of a metric that keeps examples or extremes. One without rows is left out."""

    def merge(self, other: Self) -> Self:
        if other.key != self.key:
            raise ValueError(f"A meter of {self.key} cannot merge with one of {other.key}.")
        both = self.states.keys() & other.states.keys()
        merged = {name: self.states[name].merge(other.states[name]) for name in both}
        return type(self)(self.states | other.states | merged, self.key)


def _copy(metric: Any, device: torch.device) -> Any:
    """A metric to update or compute once. It shares any network, and never talks to other ranks."""
    own = copy.copy(metric)
    buffers = {n: b if b is None else b.to(device) for n, b in _torch.own_buffers(metric).items()}
    vars(own).update(_buffers=buffers, _device=device, _to_sync=False, _computed=None)
    own.compute_on_cpu = False
    return own


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes that every metric has."""
    from torchmetrics import Metric

    return frozenset(vars(type("Blank", (Metric,), {"update": print, "compute": print})()))


def _settings(metric: Any) -> dict[str, Any]:
    own = vars(metric).keys() - _bookkeeping() - metric._defaults.keys() - {"validate_args"}
    return {name: vars(metric)[name] for name in sorted(own)}


def _described(value: Any, depth: int = 4) -> Any:
    """Enough to tell two settings apart, in a form that is the same in every process."""
    if value is None or isinstance(value, int | float | str | bytes | torch.dtype):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    inner: Any = getattr(value, "__dict__", None)
    if isinstance(value, Mapping | list | tuple):
        inner = value
    elif isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        code = value.__code__
        inner = [code.co_code, code.co_names, code.co_consts, value.__defaults__, cells]
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if not depth or not inner or isinstance(value, nn.Module | type):
        return name
    items = inner.items() if isinstance(inner, Mapping) else enumerate(inner)
    return name, [(str(key), _described(item, depth - 1)) for key, item in items]


def _key(metric: Any) -> str:
    kind = type(metric)
    settings = kind.__module__, _settings(metric), _torch.own_buffers(metric), metric._defaults
    digest = hashlib.sha256(repr(_described(settings, 6)).encode()).hexdigest()
    return f"{kind.__qualname__}-{digest[:12]}"


def _refusal(metric: Any, reason: str) -> ValueError:
    return ValueError(
        f"from_torchmetrics cannot merge {type(metric).__name__} over batches: {reason}. Get the "
        "outputs with ps.predict and give it those, or write a ps.metrics.Meter."
    )


def _kinds(metric: Any) -> dict[str, str]:
    """How each state merges: by "sum", "min", "max" or "cat". With "mean" it must be constant."""
    from torchmetrics import Metric
    from torchmetrics.retrieval.base import RetrievalMetric
    from torchmetrics.utilities import data

    if not isinstance(metric, Metric):
        raise TypeError(
            f"from_torchmetrics takes one torchmetrics.Metric, not {tree.describe(metric)}. "
            "Of a MetricCollection, convert each metric."
        )
    if not metric._defaults or any(isinstance(m, Metric) for m in list(metric.modules())[1:]):
        raise _refusal(metric, "its states are not its own, as in a wrapper of other metrics")
    known = {getattr(data, f"dim_zero_{k}"): k for k in ("sum", "min", "max", "cat", "mean")}
    if isinstance(metric, RetrievalMetric):  # they declare no reduction, and concatenate
        known[None] = "cat"
    kinds = {name: known.get(reduction, "") for name, reduction in metric._reductions.items()}
    for name, kind in kinds.items():
        if not kind or (kind != "cat" and isinstance(metric._defaults[name], list)):
            raise _refusal(metric, f"its state {name!r} is not reduced by sum, min, max or cat")
    return kinds


class _WithoutReads(TorchFunctionMode):
    """Keeps the host from reading values in the two places that most metrics share."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.device and args == ("cpu",):
            # To tell logits from probabilities, it takes an `if` on a tensor whose device equals
            # this one, and else uses torch.where. With an index it is the same CPU, but unequal.
            return func("cpu", 0)
        # The number of bins is known, but bincount's shape depends on the values.
        if func is not torch.bincount or len(args) != 1 or set(kwargs or ()) != {"minlength"}:
            return func(*args, **(kwargs or {}))
        index = args[0].long()
        return index.new_zeros(kwargs["minlength"]).scatter_add(0, index, torch.ones_like(index))


class _Converted:
    def __init__(self, metric: Any) -> None:
        self._kinds = _kinds(metric)
        self._metric = copy.copy(metric)
        self._key = _key(metric)
        _METRICS[self._key] = self._metric

    def __reduce__(self) -> tuple[Any, ...]:
        return _Converted, (self._metric,)

    def __call__(self, *args: Any, **kwargs: Any) -> Meter:
        args, kwargs = tree.map_tensors(_plain, (args, kwargs))
        # Made from the arguments, so that under vmap the states have members as they do.
        zeros = [given.new_zeros((), dtype=torch.bool) for given in tree.tensors((args, kwargs))]
        zero = functools.reduce(operator.or_, zeros or [torch.tensor(False)])
        metric = _copy(self._metric, zero.device)
        for name, kind in self._kinds.items():
            setattr(metric, name, _blank(kind, metric._defaults[name], zero))
        self._update(metric, args, kwargs)
        states = {
            name: _state(kind, getattr(metric, name), zero.device)
            for name, kind in self._kinds.items()
            if kind != "mean"
        }
        states = {name: state for name, state in states.items() if state is not None}
        adds_up = {"sum", "mean"}.issuperset(self._kinds.values())
        meter = Torchmetric if adds_up else MergedTorchmetric
        return meter(states, self._key)

    def _update(self, metric: Any, args: Any, kwargs: Any) -> None:
        constants = {n: getattr(metric, n) for n, kind in self._kinds.items() if kind == "mean"}
        versions = list(map(_torch.version_of, constants.values()))
        before = _settings(metric)
        with _torch.without_autocast():
            if _torch.is_observed():
                metric.validate_args = False  # it reads values on the host
                with _WithoutReads():
                    metric.update(*args, **kwargs)
            else:
                metric.update(*args, **kwargs)
        for (name, value), version in zip(constants.items(), versions, strict=True):
            if getattr(metric, name) is not value or _torch.version_of(value) != version:
                raise _refusal(metric, f"its state {name!r} is reduced by a mean of means")
        changed = [n for n, v in _settings(metric).items() if n not in before or v is not before[n]]
        if changed:
            raise _refusal(metric, f"its update sets {tree.listing(changed)} beside its states")


def _plain(tensor: Tensor) -> Tensor:
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    if is_half:
        return tensor.detach().float()
    return tensor.detach()


def _blank(kind: str, default: Any, zero: Tensor) -> Any:
    if isinstance(default, list):
        return []
    if kind == "sum":  # the default is added once, at the end
        return zero.new_zeros(default.shape, dtype=default.dtype)
    return default.to(zero.device) + zero


def _state(kind: str, value: Any, device: torch.device) -> Meter | None:
    if kind == "cat":
        parts = [torch.atleast_1d(part) for part in (value if isinstance(value, list) else [value])]
        if not parts:
            return None
        rows = torch.cat(parts)
        return Kept(rows.movedim(0, -1), rows.new_ones(rows.shape[0], dtype=torch.bool))
    value = torch.as_tensor(value)
    count = torch.ones((), dtype=torch.int64, device=device)
    if kind == "sum":
        return Summed(widen(value), count)
    return Extreme(value, count, kind == "max")


def from_torchmetrics(metric: Any) -> Callable[..., Meter]:
    """A function ``meter(*args)``, to call in a loss with what ``metric.update`` takes.

    Its meters merge as the metric's states do: by sum, min, max or cat. Other metrics are refused.
    ``metric`` itself never changes. Under `jit` and `vmap` it does not validate its arguments.

    >>> import torchmetrics
    >>> error = ps.metrics.from_torchmetrics(torchmetrics.MeanAbsoluteError())
    >>> float(error(torch.tensor([1.0, 3.0]), torch.zeros(2)))
    2.0
    """
    return _Converted(metric)
