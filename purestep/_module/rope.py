"""Hugging Face's dynamic RoPE, in states of format 3 or older.

It stretches the buffer ``inv_freq`` for the longest sequence so far, and notes that length in an
attribute. Such a state has only the buffer, and the length follows from the stretch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep._module.snapshot import joined

_LENGTH = "max_seq_len_cached"


class Rope(NamedTuple):
    """One table of frequencies. A module with several gives their attributes a ``prefix``."""

    name: str
    module: Any
    prefix: str
    factor: float

    @property
    def key(self) -> str:
        return self.prefix + _LENGTH

    @property
    def label(self) -> str:
        return joined(self.name, self.key)

    def length(self) -> Tensor:
        """The lowest frequency is divided by factor·length/limit − (factor − 1)."""
        now = getattr(self.module, f"{self.prefix}inv_freq")
        first = getattr(self.module, f"{self.prefix}original_inv_freq").to(now)
        share = (first[-1] / now[-1] - 1) / self.factor + 1
        return (share * self.module.original_max_seq_len).round().to(torch.int64)


def dynamic_ropes(modules: Mapping[str, nn.Module]) -> list[Rope]:
    ropes = []
    for name, module in modules.items():
        if not {_LENGTH, "original_max_seq_len", "rope_type", "config"} <= vars(module).keys():
            continue
        config = vars(module)["config"]
        kinds = vars(module)["rope_type"]
        given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [("", kinds)]:
            prefix = layer and f"{layer}_"
            table = getattr(module, f"{prefix}inv_freq", None)
            # In 16 bits the length cannot be read back, so it is the module's own.
            if kind == "dynamic" and given and table is not None and table.itemsize >= 4:
                factor = (given[layer] if layer else given)["factor"]
                ropes.append(Rope(name, module, prefix, factor))
    return ropes
