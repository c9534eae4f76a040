"""Lion, which steps by the sign of its momentum."""

from __future__ import annotations

from torch import Tensor

from purestep.optim._counts import Factors
from purestep.optim._formula import Formula, Moved, Slot, blend
from purestep.optim._hyperparams import Scalar, Setting, Settings, named_betas
from purestep.optim._parts import add_decayed_weights
from purestep.optim._per_parameter import PerParameter
from purestep.optim._scaling import scale_by_learning_rate
from purestep.optim._transform import Transform, chain


def lion(
    lr: Setting = 1e-4, betas: tuple[Setting, Setting] = (0.9, 0.99), weight_decay: Setting = 0.0
) -> Transform:
    """Lion (Chen et al., 2023): θ ← θ − lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·θ).

    Then m ← β₂·m + (1 − β₂)·g. It keeps one moment, where Adam keeps two.

    >>> optimizer, params = optim.lion(0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """

    def formula_for(h: dict[str, Scalar]) -> Formula:
        rate1 = 1 - h["beta1"]
        rate2 = 1 - h["beta2"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            mean = slot["exp_avg"]
            return blend(mean, grad, rate1).sign(), {"exp_avg": blend(mean, grad, rate2)}

        return formula

    signs = PerParameter("lion", Settings(**named_betas(betas)), {"exp_avg": 0.0}, formula_for)
    return chain(signs.transform(), add_decayed_weights(weight_decay), scale_by_learning_rate(lr))
