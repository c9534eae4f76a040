"""Noticing a write to a frozen weight, whose memory a state shares with the user's module."""

from __future__ import annotations

import functools
import hashlib
import random
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import tree
from purestep._values.bundles import bits_of
from purestep._values.scratch import scratch

_SAMPLED = 64  # elements of each tensor
_BLOCK = 1024  # terms in each sum, and sums that are found at once


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """A plain sum would miss rows that change places, or signs that flip in pairs."""
    draw = random.Random(0).getrandbits
    return torch.tensor([draw(31) | 1 for _ in range(_BLOCK)], dtype=torch.int32, device=device)


class _Checksum:
    """What a tensor held: a sample of its bits, and a weighted sum of each block of them."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self._version = _torch.version(tensor)
        self._is_new = True  # so its first check reads all of it
        # Not a view of the tensor itself, which would keep that, and so this checksum, alive.
        flat = tensor.detach().as_strided([tensor.numel()], [1])
        self._bits = flat.view(torch.int64 if flat.itemsize > 8 else bits_of(flat.dtype))
        self._sampled = self._bits[
            :: len(self._bits) // _SAMPLED | 1
        ]  # an odd stride meets every column
        self._sample = self._sampled.clone()
        self._sums = self._summed()

    def _summed(self) -> Tensor:
        # Narrow terms, or a product that wraps around would keep just one bit for a sign.
        if self._bits.itemsize > 2:
            bits = self._bits.view(torch.int16)
        else:
            bits = self._bits
        end = len(bits) // _BLOCK * _BLOCK
        factors = _factors(bits.device)
        blocks = bits[:end].view(-1, _BLOCK).split(_BLOCK)
        room = scratch(blocks[0].numel(), torch.int32, bits.device).view(blocks[0].shape)
        sums = [room[: len(x)].copy_(x).mul_(factors).sum(1, dtype=torch.int32) for x in blocks]
        return torch.cat([*sums, bits[end:]])

    def is_broken(self, thorough: bool) -> bool:
        """True once for each change. A write through ``.data`` leaves the version as it was."""
        version = _torch.version(self._bits)
        is_free = self._bits.is_cpu  # reading it waits for no device
        thorough = thorough or version != self._version or (is_free and self._is_new)
        if not thorough and (not is_free or torch.equal(self._sampled, self._sample)):
            return False
        before = torch.cat([self._sample, self._sums])
        self._version = version
        self._is_new = False
        self._sample = self._sampled.clone()
        self._sums = self._summed()
        return not torch.equal(before, torch.cat([self._sample, self._sums]))

    def digest(self) -> str:
        return hashlib.sha256(torch.cat([self._sample, self._sums]).cpu().numpy().data).hexdigest()


_CHECKSUMS: dict[int, _Checksum] = {}
"""By the id of the tensor that each was taken of."""


def can_share(tensor: Tensor) -> bool:
    """Whether a tensor is one plain stretch of memory, whose writes can be noticed."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    if _torch.under_dispatch_mode() or _torch.unwrap_func_tensor(tensor) is not tensor:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_inference() or tensor.is_conj():
        return False
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def checksummed(name: str, tensor: Tensor) -> Tensor:
    """A tensor in the same memory, for which `refuse_writes` works. So it does for its views."""
    alias = tensor.detach()
    _CHECKSUMS[id(alias)] = _Checksum(name, alias)
    weakref.finalize(alias, _CHECKSUMS.pop, id(alias))
    return alias


def _checksum_of(tensor: Tensor) -> _Checksum | None:
    return _CHECKSUMS.get(id(tensor)) or _CHECKSUMS.get(id(_torch.base_of(tensor)))


def digest(tensor: Tensor) -> str | None:
    """A hash of the values that a tensor's checksum was taken of. None if it has no checksum."""
    checksum = _checksum_of(tensor)
    if checksum is None:
        return None
    return checksum.digest()


def refuse_writes(tensors: Iterable[Tensor], *, thorough: bool = False) -> None:
    """With ``thorough`` it reads every element, and waits for a device. Otherwise it is quick."""
    if not _CHECKSUMS or _torch.under_dispatch_mode():
        return
    with _torch.outside_func_transforms():
        checksums = filter(None, map(_checksum_of, tensors))
        names = [checksum.name for checksum in checksums if checksum.is_broken(thorough)]
    if names:
        raise ValueError(
            f"Something wrote to the frozen {tree.listing(names)} after init. A state shares the "
            "module's frozen weights, so every state from that init now has the new values. To "
            "merge an adapter or edit weights, do so on ps.to_module(model, state). To keep a "
            "state apart from its module, use copy.deepcopy(state). To go on with the new values, "
            "repeat this call."
        )
