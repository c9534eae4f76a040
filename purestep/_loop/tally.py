"""Exact summaries of many steps' metrics, with one trip to the device for all of them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.meters import Mean, Meter, is_additive
from purestep._values.scalars import widen
from purestep.parallel._hosts import ALONE, Hosts

_LOOPS_OWN = (
    "epoch",
    "step",
    "data_time",
    "step_time",
    "total_time",
    "samples_per_second",
    "peak_memory",
)


class Sum(Meter):
    total: Tensor

    def compute(self) -> Tensor:
        return self.total


class Last(Meter):
    value: Tensor

    def compute(self) -> Tensor:
        return self.value

    def merge(self, other: Self) -> Self:
        return other


def _on_host(values: Sequence[Any]) -> Tensor:
    """Values side by side, in 64 bits."""
    if not all(map(isinstance, values, itertools.repeat(Tensor))):
        values = [torch.as_tensor(value, dtype=torch.float64, device="cpu") for value in values]
    if values[0].is_cpu and not values[0].ndim:  # far quicker than stacking scalars
        return widen(torch.from_numpy(np.array(list(map(Tensor.item, values)))))
    return widen(torch.stack(list(values)).detach().cpu())


def _means(totals: Tensor, weights: Tensor) -> Mean:
    """A `Mean` with a first axis of steps, which its constructor would refuse."""
    means = object.__new__(Mean)
    vars(means).update(total=totals, weight=weights)
    return means


def _by_step(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


class Block:
    """The metrics of some steps, on the host. Under ``vmap``, each has an axis of members.

    Attributes:
        columns: For each name, a meter whose first axis is the step, or a list of meters.
        steps: For each name, which of the block's steps reported it.
        bad: For each phase's prefix, whether each of its steps was not finite.
    """

    def __init__(
        self,
        steps: Sequence[tuple[Mapping[str, Any], int]],
        members: int | None,
        hosts: Hosts = ALONE,
        keep_bad: bool = False,
    ) -> None:
        self._members, self._keep_bad = members, keep_bad
        self._raw: dict[str, list[Any]] = {}
        self.steps: dict[str, list[int]] = {}
        for position, (metrics, _) in enumerate(steps):
            for name, value in metrics.items():
                self._raw.setdefault(name, []).append(value)
                self.steps.setdefault(name, []).append(position)
        self._examples = torch.tensor([examples for _, examples in steps], device="cpu")
        self._host: dict[str, Any] = {name: self._fetch(name) for name in self._raw}
        if hosts.size > 1:
            self._join(hosts.gather((self._host, self._examples)))
        self.examples = int(self._examples.sum())
        prefixes = [name[:-4] for name in self._raw if name == "loss" or name.endswith("/loss")]
        self.bad = {prefix: self._bad(prefix) for prefix in prefixes if self._is_phase(prefix)}
        # A metric may not take the place of one of the loop's own numbers.
        self.columns = {
            f"metric/{name}" if name in _LOOPS_OWN and not keep_bad else name: self._column(name)
            for name in self._raw
        }

    def _join(self, ranks: list[tuple[dict[str, Any], Tensor]]) -> None:
        """Make the metrics those of all ranks, where the step has not already."""
        self._examples = torch.stack([examples for _, examples in ranks]).sum(0)
        local = any(name.rpartition("/")[2] == "updated" for name in self._raw)
        for name, own in self._host.items():
            each = [host[name] for host, _ in ranks]
            if isinstance(own, list):
                busy = [[bool(n) for n in examples[self.steps[name]]] for _, examples in ranks]
                self._host[name] = [
                    _merged(
                        [meters[at] for meters, flags in zip(each, busy, strict=True) if flags[at]]
                        or [meter]
                    )
                    for at, meter in enumerate(own)
                ]
            elif name.rpartition("/")[2] in ("skipped", "nonfinite"):
                self._host[name] = torch.stack(each).amax(0)
            elif isinstance(own, Meter) and local:
                self._host[name] = _merged(each)

    def _is_phase(self, prefix: str) -> bool:
        return not prefix or "loss" not in self._raw

    def _fetch(self, name: str) -> Any:
        values = self._raw[name]
        first = values[0]
        if isinstance(first, Meter):
            if not is_additive(first):
                return tree.map_tensors(lambda leaf: leaf.detach().cpu(), values)
            if type(first) is Mean:  # by far the most common, so without the tree's overhead
                return _means(
                    _on_host([v.total for v in values]), _on_host([v.weight for v in values])
                )
            return tree.map_tensors(lambda *column: _on_host(column), *values)
        if not isinstance(first, Tensor | int | float):
            raise TypeError(
                f"The metric {name!r} is a {type(first).__name__}, not a tensor, number or meter."
            )
        rank = 0 if self._members is None else 1
        if getattr(first, "ndim", 0) > rank:
            values = [value.float().flatten(rank).mean(-1) for value in values]
        return _on_host(values)

    def value(self, name: str) -> Tensor | None:
        """A plain metric at each step that reported it."""
        found = self._host.get(name)
        return found if isinstance(found, Tensor) else None

    def _bad(self, prefix: str) -> Tensor:
        flags, loss = self.value(prefix + "nonfinite"), self._host[prefix + "loss"]
        if flags is not None and self.steps[prefix + "nonfinite"] == self.steps[prefix + "loss"]:
            return flags.bool()
        if isinstance(loss, Mean):
            return ~loss.total.isfinite() & (loss.weight != 0)
        return ~loss.isfinite()

    def _column(self, name: str) -> Any:
        values = self._host[name]
        parts = name.split("/")
        prefix = next((p for p in self.bad if name.startswith(p)), name.removesuffix(parts[-1]))
        if isinstance(values, Tensor):
            if parts[-1] in ("skipped", "nonfinite", "updated"):
                return Sum(values)
            if parts[-1] in ("loss_scale", "curvature_failures") or "lr" in parts[:2]:
                return [Last(values[-1])]
            if parts[-1] == "grad_norm":  # of updates only
                weights = self._applied(prefix, name, values)
            else:
                weights = _by_step(self._examples[self.steps[name]], values).expand_as(values)
            values = _means(torch.where(weights == 0, 0, values * weights), weights)
        if (
            self._keep_bad
            or prefix not in self.bad
            or self.steps[name] != self.steps[prefix + "loss"]
        ):
            return values
        bad, loss = self.bad[prefix], self._host[prefix + "loss"]
        if isinstance(values, list):  # for these, zeros need not mean no examples
            void = bad | (loss.weight == 0) if isinstance(loss, Mean) else bad
            return [meter for meter, flag in zip(values, void, strict=True) if not flag.all()]
        if not bad.any():
            return values
        return tree.map_tensors(lambda leaf: leaf.masked_fill(_by_step(bad, leaf), 0), values)

    def _applied(self, prefix: str, name: str, norms: Tensor) -> Tensor:
        applied = norms.isfinite()
        for flag, wanted in (("skipped", 0), ("updated", 1)):
            if self.steps.get(prefix + flag) == self.steps[name]:
                applied = applied & (self._host[prefix + flag] == wanted)
        return applied.long()


def _merged(meters: list[Meter]) -> Meter:
    # In pairs, so that meters that keep their examples are copied log(n) times, not n.
    if len(meters) == 1:
        return meters[0]
    half = len(meters) // 2
    return _merged(meters[:half]).merge(_merged(meters[half:]))


def _running_total(steps: Tensor, before: Tensor | None = None) -> Tensor:
    # In order, so that the bits do not depend on where blocks begin. NumPy's calls cost less.
    terms = steps.numpy() if before is None else np.concatenate([[before.numpy()], steps.numpy()])
    with np.errstate(all="ignore"):  # a NaN shows in the total
        return torch.from_numpy(np.array(terms.cumsum(0)[-1]))


class Tally:
    """Meters by name, over the blocks added so far."""

    def __init__(self, meters: Mapping[str, Meter] | None = None) -> None:
        self.meters = dict(meters or {})

    def add(self, columns: Mapping[str, Any]) -> None:
        for name, column in columns.items():
            before = [self.meters[name]] if name in self.meters else []
            if not isinstance(column, list):
                self.meters[name] = tree.map_tensors(_running_total, column, *before)
            elif column:
                self.meters[name] = _merged([*before, _merged(column)])

    def values(self, members: int | None = None) -> dict[str, float]:
        """Each meter as a number. Of a population: the mean, and ``"<name>/<i>"`` for each."""
        values: dict[str, float] = {}
        for name, meter in self.meters.items():
            if members is None or any(leaf.ndim == 0 for leaf in tree.tensors(meter)):
                values[name] = float(meter)
                continue
            each = [
                float(tree.map_tensors(lambda leaf, i=i: leaf[i], meter)) for i in range(members)
            ]
            values[name] = float(torch.tensor(each, dtype=torch.float64).nanmean())
            values |= {f"{name}/{i}": value for i, value in enumerate(each)}
        if "_examples" in values and (seconds := values.get("total_time")):
            values["samples_per_second"] = values.pop("_examples") / seconds
        values.pop("_examples", None)
        return values
