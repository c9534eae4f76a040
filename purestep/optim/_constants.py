"""The values of hyperparameters on a GPU, known to the host without waiting for them.

Kernels take most hyperparameters only as numbers. A constant is the same tensor in step after step.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from purestep import _torch
from purestep._values import bundles

_known = _torch.by_tensor_identity()


def remembered(constant: Tensor, value: Tensor | float) -> Tensor:
    """A constant that was just filled with ``value``."""
    if not isinstance(value, Tensor) and bundles.can_bundle(constant):
        _known[constant] = _torch.version_of(constant), float(value)
    return constant


def as_numbers(constants: Mapping[str, Tensor]) -> dict[str, float]:
    """All but the rate, which callers may change on the device on every step."""
    return {
        name: _value_of(constant)
        for name, constant in constants.items()
        if name != "lr" and bundles.can_bundle(constant)
    }


def _value_of(constant: Tensor) -> float:
    """Waits for the device once for a tensor that was loaded, moved, copied or written to."""
    version, value = _known.get(constant, (None, 0.0))
    if version is None or version != _torch.version_of(constant):
        value = constant.item()
        remembered(constant, value)
    return value
