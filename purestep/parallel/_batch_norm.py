"""BatchNorm over several ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep._module.plain_layers import batch_norm_arguments
from purestep._values.ranks import Ranks
from purestep.parallel._collectives import differentiable_sum


class SharedBatchNorm(TorchFunctionMode):
    """Normalises with the statistics of all ranks' examples together."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._active = ranks.active

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            given = batch_norm_arguments(args, kwargs)
            if given.arguments["training"]:
                return self._normalised(*given.args)
        return func(*args, **(kwargs or {}))

    def _normalised(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).movedim(1, -1)
        # In float64, as E[x²] − E[x]² cancels.
        rows = x.reshape(-1, x.shape[-1]).double()
        totals = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_full((1,), rows.shape[0])])
        totals = differentiable_sum(torch.where(self._active, totals, 0))
        count = totals[-1].clamp(min=1)
        mean, squares = (totals[:-1] / count).chunk(2)
        variance = (squares - mean.square()).clamp(min=0)

        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_mean.copy_(running_mean + momentum * (mean - running_mean))
                running_var.copy_(running_var + momentum * (unbiased - running_var))

        x = (x - mean.to(x.dtype)) * (variance + eps).rsqrt().to(x.dtype)
        if weight is not None:
            x = x * weight
        if bias is not None:
            x = x + bias
        return x.movedim(-1, 1).contiguous().to(inputs.dtype)
