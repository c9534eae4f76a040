"""One parameter's moments and count, between a built-in optimizer's slot and ``torch.optim``'s."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from purestep._values import tree
from purestep._values.ranks import Shard
from purestep._values.transform_state import SCALES
from purestep.parallel._collectives import gathered

Group = Mapping[str, Any]
_OUR_NAMES = {"momentum_buffer": "velocity"}
_UNCOUNTED = (optim.SGD, optim.Muon)


def _moments_of(optimizer: optim.Optimizer, group: Group, param: Tensor) -> list[str] | None:
    """What torch keeps for a parameter, besides its count. None if purestep lacks the optimizer."""
    inertia = ["momentum_buffer"] * bool(group.get("momentum"))
    match optimizer:
        case optim.Adam() | optim.AdamW() | optim.SparseAdam():
            return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group.get("amsgrad"))
        case optim.SGD():
            return inertia
        case optim.Muon():
            return ["momentum_buffer"]
        case optim.Adagrad():
            return ["sum"]
        case optim.RMSprop():
            return ["square_avg"] + ["grad_avg"] * bool(group["centered"]) + inertia
        case optim.Adafactor():
            if param.ndim > 1:
                return ["row_var", "col_var"]
            return ["variance"]
    return None


def paired_keys(
    optimizer: optim.Optimizer, group: Group, name: str, param: Tensor, slot: Collection[str]
) -> dict[str, str]:
    """torch's key for each key of the slot. Raises if the two keep different things."""
    title = type(optimizer).__name__
    theirs = _moments_of(optimizer, group, param)
    if theirs is None:
        raise ValueError(
            f"The state trains {name} with an optimizer of purestep's own, and none of those is a "
            f"{title}. Make the step with optim.from_torch({title}, ...)."
        )
    if any(key.endswith(SCALES) for key in slot):
        raise ValueError(
            f"The state keeps the moments of {name} in int8, which {title} cannot. To hand "
            "moments over, leave moment_dtype out."
        )
    keys = {_OUR_NAMES.get(key, key): key for key in theirs}
    if keys.keys() != set(slot):
        raise ValueError(
            f"For {name}, this {title} keeps {tree.listing(theirs) or 'no moments'}, but the "
            f"state keeps {tree.listing(slot) or 'none'}. Use the same optimizer on both sides, "
            "with the same amsgrad, centered and momentum."
        )
    extra = optimizer.state.get(param, {}).keys() - {"step", "momentum_buffer", *theirs}
    if extra:
        raise ValueError(
            f"This {title} also keeps {tree.listing(sorted(extra))}, which would be lost. Make the "
            f"step with optim.from_torch({title}, ...)."
        )
    return keys


def check_momentum(optimizer: optim.Optimizer, name: str, hyperparams: Collection[str]) -> None:
    """SGD and Muon keep one moment of the same name, on different scales. Only Muon has an eps."""
    if not isinstance(optimizer, _UNCOUNTED):
        return
    if ("eps" in hyperparams) != ("eps" in optimizer.defaults):
        raise ValueError(
            f"The state trains {name} with another optimizer than {type(optimizer).__name__}. "
            "Use the same one on both sides."
        )


def imported(name: str, like: Any, moment: Tensor | None, fill: float) -> Any:
    """A copy of torch's moment, in the form of ``like``. Without one, ``fill``."""
    if isinstance(like, Shard):
        full = like.values.new_empty(like.shape)
        return Shard.of(imported(name, full, moment, fill), like.rank, like.size)
    if moment is None:
        return torch.full_like(like, fill)
    moment = moment.detach().to_dense()
    if moment.is_complex():
        moment = torch.view_as_real(moment.resolve_conj())
    if moment.shape != like.shape:
        raise ValueError(
            f"{name} is {tree.describe(moment)} in the torch optimizer, but "
            f"{tree.describe(like)} in the state."
        )
    return torch.empty_like(like).copy_(moment)


def exported(moment: Any, param: Tensor) -> Tensor:
    """A copy of a moment, as torch keeps it for this parameter."""
    if isinstance(moment, Shard):
        moment = gathered([moment.values], moment.size)[0][: param.numel()].view(moment.shape)
    if param.is_complex():
        moment = torch.view_as_complex(moment.contiguous())
    if moment.shape == param.shape:
        blank = torch.empty_like(param)
    else:
        blank = param.new_empty(moment.shape)
    return blank.copy_(moment.detach())


def count_device(group: Group, param: Tensor) -> torch.device:
    """torch keeps its counts on the host, unless its kernels read them."""
    if group.get("fused") or group.get("capturable"):
        return param.device
    return torch.device("cpu")


def exported_count(optimizer: optim.Optimizer, group: Group, param: Tensor, count: int) -> Group:
    if isinstance(optimizer, _UNCOUNTED):
        return {}
    if isinstance(optimizer, optim.SparseAdam):
        return {"step": count}
    is_wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
    dtype = torch.float64 if is_wide else torch.float32
    return {"step": torch.tensor(count, dtype=dtype, device=count_device(group, param))}


def numbers_of(group: Group) -> dict[str, float]:
    """A group's hyperparameters, by the names that they have in a state."""
    values = dict(group)
    for key, stem in (("betas", "beta"), ("eps", "eps")):
        if isinstance(values.get(key), tuple | list):
            values |= {f"{stem}{at}": value for at, value in enumerate(values.pop(key), 1)}
    return {key: float(v) for key, v in values.items() if isinstance(v, int | float) or _is_one(v)}


def _is_one(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
