"""The host's copies of a batch's masks and labels, so that it can read them without a wait."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from purestep import _torch

MOST_ELEMENTS = 2**22
_COPIES = WeakTensorKeyDictionary()


def is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def keep(original: Tensor, sent: Tensor) -> None:
    """Notes what a new tensor on a device holds, for as long as it lives and is not written to."""
    is_plain = type(original) is Tensor and original.layout is torch.strided
    if not (is_plain and original.is_cpu and sent.is_cuda and is_integral(original)):
        return
    if original.numel() <= MOST_ELEMENTS and not sent.is_inference():  # those count no writes
        _COPIES[sent] = original.clone(), _torch.version(sent)  # a loader may refill its own


def on_the_host(tensor: Tensor) -> Tensor:
    """A tensor's values. Without a copy, it waits for the device."""
    copy, version = _COPIES.get(tensor, (None, None))
    if copy is not None and version == _torch.version(tensor):
        return copy
    return tensor.cpu()
