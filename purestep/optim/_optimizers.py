"""The optimizers, with the argument names, defaults and numbers of ``torch.optim``."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import bundles, checks
from purestep.optim import _small_moments
from purestep.optim._counts import Factors
from purestep.optim._formula import Formula, Moved, Slot, add_scaled, blend, blend_square, root
from purestep.optim._hyperparams import Scalar, Setting, Settings, is_zero, named_betas
from purestep.optim._per_parameter import PerParameter
from purestep.optim._transform import Transform


def sgd(
    lr: Setting = 1e-3,
    momentum: Setting = 0.0,
    dampening: Setting = 0.0,
    weight_decay: Setting = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Transform:
    """Gradient descent: b ← momentum·b + (1 − dampening)·g, and θ ← θ − lr·b.

    g includes weight_decay·θ, b starts as the first g, and ``nesterov`` steps along g + momentum·b.

    >>> optimizer, params = optim.sgd(0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.ones(1)}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    heavy = not is_zero(momentum)
    if nesterov and not (heavy and is_zero(dampening)):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
    inertia = {"momentum": momentum, "dampening": dampening}
    Settings(**inertia)  # checks them even where they are unused

    def formula_for(h: dict[str, Scalar]) -> Formula:
        descent = -h["lr"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            if maximize:
                grad = -grad
            grad = add_scaled(grad, h["weight_decay"], param)
            if not heavy:
                return grad * descent, slot
            (share,) = factors
            velocity = add_scaled(slot["velocity"] * h["momentum"], share, grad)
            direction = velocity
            if nesterov:
                direction = add_scaled(grad, h["momentum"], velocity)
            return direction * descent, {"velocity": velocity}

        return formula

    if heavy:
        settings = Settings(lr=lr, weight_decay=weight_decay, **inertia)
        moments = {"velocity": 0.0}
        return PerParameter("sgd", settings, moments, formula_for, _gradient_share).transform()
    return PerParameter(
        "sgd",
        Settings(lr=lr, weight_decay=weight_decay),
        {},
        formula_for,
        sparse="rows" if is_zero(weight_decay) else "densify",
    ).transform()


def _gradient_share(h: dict[str, Scalar], count: Scalar) -> Factors:
    """The first gradient enters the velocity undamped."""
    if is_zero(h["dampening"]):
        return (1,)
    # Not count > 0, as a number times booleans would be float32.
    started = count.clamp(max=1) if isinstance(count, Tensor) else min(count, 1)
    return (1 - h["dampening"] * started,)


def adam(
    lr: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    moment_dtype: torch.dtype | None = None,
) -> Transform:
    """Adam (Kingma and Ba, 2015): θ ← θ − lr·m̂/(√v̂ + eps).

    m̂ and v̂ are moving averages of g and g², divided by 1 − βᵗ. g includes weight_decay·θ, unless
    the decay is decoupled. ``amsgrad`` uses the largest v so far.

    With ``moment_dtype``, m and v are stored as ``torch.bfloat16``, in half the memory, or as
    ``torch.int8`` in blocks of 256, in a quarter. Both are rounded stochastically.

    >>> optimizer, params = optim.adam(0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    _small_moments.require_dtype(moment_dtype)

    def formula_for(h: dict[str, Scalar]) -> Formula:
        rate1 = 1 - h["beta1"]
        rate2 = 1 - h["beta2"]
        shrink = -h["lr"] * h["weight_decay"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            if maximize:
                grad = -grad
            if not decoupled_weight_decay:
                grad = add_scaled(grad, h["weight_decay"], param)
            new = {
                "exp_avg": blend(slot["exp_avg"], grad, rate1),
                "exp_avg_sq": blend_square(slot["exp_avg_sq"], grad, rate2),
            }
            squares = new["exp_avg_sq"]
            if amsgrad:
                squares = slot["max_exp_avg_sq"].maximum(squares)
                new["max_exp_avg_sq"] = squares
            size, eps = factors
            update = new["exp_avg"] / (root(squares) + eps) * size
            if decoupled_weight_decay:
                update = add_scaled(update, shrink, param)
            return update, new

        return formula

    moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    if amsgrad:
        moments["max_exp_avg_sq"] = 0.0
    return PerParameter(
        "adamw" if decoupled_weight_decay else "adam",
        Settings(lr=lr, **named_betas(betas), eps=eps, weight_decay=weight_decay),
        moments,
        formula_for,
        _small_moments.with_dither(_bias_corrected) if moment_dtype else _bias_corrected,
        kernel=functools.partial(_fused_adam, decoupled_weight_decay, maximize),
        moment_dtype=moment_dtype,
    ).transform()


def _fused_adam(
    decoupled: bool,
    maximize: bool,
    h: dict[str, Scalar],
    grad: Any,
    param: Any,
    slot: Any,
    steps: Any,
) -> Any:
    """Adam's `Kernel`. The formula would pass over each parameter a dozen times."""
    lr = h["lr"]
    decay = h["weight_decay"]
    first = param.tensors[0]
    tensors = {name: value for name, value in h.items() if type(value) is not float}
    if tensors.keys() - {"lr", "weight_decay"}:  # the kernel takes the others only as numbers
        return None
    if not all(map(bundles.can_bundle, tensors.values())):
        return None
    if "lr" in tensors:  # the kernel reads it as float32
        lr = lr.float()
        has_kernel = param.dtype is torch.float32 and bundles.can_bundle(first)
    else:
        has_kernel = param.dtype in (torch.float32, torch.float64) and first.is_cpu
    if not has_kernel:
        return None
    if maximize:
        grad = -grad
    if not decoupled:
        grad = add_scaled(grad, decay, param)
    # In the place of the parameters the kernel moves their decay, which makes that the update.
    update = param * (lr * -decay if decoupled else 0.0)
    new = bundles.clones(slot)
    moments = [moment.tensors for moment in new.values()]
    _torch.adam_in_place(update.tensors, grad.tensors, moments, steps(), h | {"lr": lr})
    return update, new


def _bias_corrected(h: dict[str, Scalar], count: Scalar) -> Factors:
    """The signed step size with both bias corrections in it, and eps with the second."""
    step = count + 1
    correction = (1 - h["beta2"] ** step) ** 0.5
    return h["lr"] * correction / (h["beta1"] ** step - 1), h["eps"] * correction


def adamw(
    lr: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    moment_dtype: torch.dtype | None = None,
) -> Transform:
    """AdamW (Loshchilov and Hutter, 2019): θ ← θ − lr·(m̂/(√v̂ + eps) + weight_decay·θ).

    ``moment_dtype`` stores the moments in less memory, as for `adam`.

    >>> optimizer, params = optim.adamw(0.5, weight_decay=0.5), {"w": torch.ones(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.7500])}
    """
    return adam(
        lr,
        betas,
        eps,
        weight_decay,
        amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
        moment_dtype=moment_dtype,
    )


def sparse_adam(
    lr: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    *,
    maximize: bool = False,
) -> Transform:
    """Adam on only the rows of a ``sparse=True`` table that the batch looked up.

    θ ← θ − lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·m/(√v + eps). The moments of other rows stand still.

    >>> optimizer = optim.partition({"tables.*": optim.sparse_adam(), "*": optim.adam()})
    """

    def formula_for(h: dict[str, Scalar]) -> Formula:
        rate1 = 1 - h["beta1"]
        rate2 = 1 - h["beta2"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            mean = blend(slot["exp_avg"], -grad if maximize else grad, rate1)
            squares = blend_square(slot["exp_avg_sq"], grad, rate2)
            size, _ = factors
            new = {"exp_avg": mean, "exp_avg_sq": squares}
            return mean / (root(squares) + h["eps"]) * size, new

        return formula

    settings = Settings(lr=lr, **named_betas(betas), eps=eps)
    moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    return PerParameter(
        "sparse_adam", settings, moments, formula_for, factors_for=_bias_corrected, sparse="only"
    ).transform()


def adagrad(
    lr: Setting = 1e-2,
    lr_decay: Setting = 0.0,
    weight_decay: Setting = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: Setting = 1e-10,
    *,
    maximize: bool = False,
) -> Transform:
    """Adagrad (Duchi et al., 2011): s ← s + g², and θ ← θ − lr/(1 + t·lr_decay)·g/(√s + eps).

    >>> optimizer, params = optim.adagrad(0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """

    def formula_for(h: dict[str, Scalar]) -> Formula:
        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            if maximize:
                grad = -grad
            grad = add_scaled(grad, h["weight_decay"], param)
            squares = slot["sum"].addcmul(grad, grad)
            (size,) = factors
            return grad / (root(squares) + h["eps"]) * size, {"sum": squares}

        return formula

    return PerParameter(
        "adagrad",
        Settings(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps),
        {"sum": checks.finite_number("initial_accumulator_value", initial_accumulator_value)},
        formula_for,
        factors_for=_decayed_rate,
        sparse="rows" if is_zero(weight_decay) else "densify",
    ).transform()


def _decayed_rate(h: dict[str, Scalar], count: Scalar) -> Factors:
    if is_zero(h["lr_decay"]):
        return (-h["lr"],)
    return (-h["lr"] / (1 + count * h["lr_decay"]),)


def rmsprop(
    lr: Setting = 1e-2,
    alpha: Setting = 0.99,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    momentum: Setting = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Transform:
    """RMSprop: v ← alpha·v + (1 − alpha)·g², b ← momentum·b + g/(√v + eps), and θ ← θ − lr·b.

    ``centered`` subtracts the square of the average of g from v.

    >>> optimizer, params = optim.rmsprop(0.5, alpha=0.75), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-1.])}
    """
    heavy = not is_zero(momentum)

    def formula_for(h: dict[str, Scalar]) -> Formula:
        rate = 1 - h["alpha"]
        descent = -h["lr"]

        def formula(grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
            if maximize:
                grad = -grad
            grad = add_scaled(grad, h["weight_decay"], param)
            squares = blend_square(slot["square_avg"], grad, rate)
            new = {"square_avg": squares}
            if centered:
                mean = blend(slot["grad_avg"], grad, rate)
                new["grad_avg"] = mean
                # Rounding can take the variance of a steady gradient below 0.
                squares = (squares - mean * mean).clamp_min(0)
            direction = grad / (root(squares) + h["eps"])
            if heavy:
                direction = add_scaled(direction, h["momentum"], slot["velocity"])
                new["velocity"] = direction
            return direction * descent, new

        return formula

    inertia = {"momentum": momentum} if heavy else {}
    settings = Settings(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, **inertia)
    moments = {"square_avg": 0.0}
    if centered:
        moments["grad_avg"] = 0.0
    if heavy:
        moments["velocity"] = 0.0
    return PerParameter("rmsprop", settings, moments, formula_for).transform()


def norms_and_biases(name: str, param: Tensor) -> bool:
    """A key for `partition` that takes biases, and vectors and scalars such as a norm's gain.

    >>> optimizer = optim.partition(
    ...     {optim.norms_and_biases: optim.adamw(weight_decay=0), "*": optim.adamw()}
    ... )
    """
    return param.ndim < 2 or name.rpartition(".")[2] == "bias"
