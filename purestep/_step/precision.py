"""Mixed precision, with the loss scale as state."""

from __future__ import annotations

import contextlib
import dataclasses

import torch
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.selection import is_finite

SMALLEST_SCALE = 2.0**-14


@tree.node
class LossScale:
    """The factor on the loss, and the number of finite updates since it last changed."""

    scale: Tensor
    good_steps: Tensor


@dataclasses.dataclass(frozen=True)
class Precision:
    """Autocast over float32 weights, on the state's device.

    ``torch.float16`` brings a dynamic loss scale with ``torch.amp.GradScaler``'s defaults: it
    shrinks by ``backoff_factor`` when an update overflows, and grows by ``growth_factor`` after
    ``growth_interval`` finite ones. It stays finite and at least 2⁻¹⁴. ``scaled`` turns the scale
    on or off for any dtype, and ``torch.float32`` turns autocast off.

    >>> precision = ps.Precision(torch.float16)
    >>> precision.update(precision.init("cpu"), finite=torch.tensor(False)).scale
    tensor(32768.)
    """

    dtype: torch.dtype
    _: dataclasses.KW_ONLY
    scaled: bool | None = None
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(
                "Precision takes torch.bfloat16, torch.float16 or torch.float32, "
                f"but got {self.dtype!r}."
            )
        largest = torch.finfo(torch.float32).max
        checks.real_number("init_scale", self.init_scale, SMALLEST_SCALE, largest)
        checks.finite_number("growth_factor", self.growth_factor, 1.0)
        checks.real_number("backoff_factor", self.backoff_factor, SMALLEST_SCALE, 1.0)
        checks.whole_number("growth_interval", self.growth_interval)

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """The context for a forward pass."""
        if self.dtype is torch.float32 or device.type == "meta":
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.dtype, cache_enabled=False)

    def init(self, device: torch.device | str) -> LossScale | None:
        """The first loss scale, or None if there is none."""
        if not has_scale(self):
            return None
        return LossScale(
            torch.full((), self.init_scale, dtype=torch.float32, device=device),
            torch.zeros((), dtype=torch.int64, device=device),
        )

    def update(self, scaler: LossScale, finite: Tensor) -> LossScale:
        """The loss scale after an update whose gradient was, or was not, finite."""
        good_steps = (scaler.good_steps + 1) * finite
        due = good_steps >= self.growth_interval
        grown = scaler.scale * self.growth_factor
        grown = torch.where(due & is_finite(grown), grown, scaler.scale)
        shrunk = (scaler.scale * self.backoff_factor).clamp(min=SMALLEST_SCALE)
        return LossScale(torch.where(finite, grown, shrunk), torch.where(due, 0, good_steps))


def has_scale(precision: Precision) -> bool:
    if precision.scaled is not None:
        return precision.scaled
    return precision.dtype is torch.float16


def as_precision(value: Precision | None) -> Precision:
    if value is None:
        return Precision(torch.float32)
    if not isinstance(value, Precision):
        raise TypeError(f"precision must be like ps.Precision(torch.bfloat16), but is {value!r}.")
    return value
