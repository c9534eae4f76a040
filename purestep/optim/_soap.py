"""SOAP: Adam in the eigenbasis of each parameter's gradient statistics."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import TraceError
from purestep._tracing.opaque import call_opaque
from purestep._values import checks
from purestep._values.context import Context
from purestep._values.scalars import wide_float
from purestep._values.transform_state import REFRESHED, TransformState
from purestep.optim._counts import Factors
from purestep.optim._formula import Formula, Moved, Slot, add_scaled, blend, blend_square, root
from purestep.optim._hyperparams import Scalar, Setting, Settings, named_betas
from purestep.optim._per_parameter import PerParameter, densified, require_slots
from purestep.optim._stacks import map_stacked, refuse
from purestep.optim._transform import Named, Transform, chain, named_transform


def soap(
    lr: Setting = 3e-3,
    betas: tuple[Setting, Setting] = (0.95, 0.95),
    shampoo_beta: Setting | None = None,
    weight_decay: Setting = 1e-2,
    precondition_frequency: int = 10,
    max_precondition_dim: int = 10_000,
    *,
    precondition_1d: bool = False,
    eps: Setting = 1e-8,
) -> Transform:
    """SOAP (Vyas et al., 2024): θ ← (θ − lr·u)·(1 − lr·weight_decay), with u from `scale_by_soap`.

    It takes parameters of any shape. A parameter's first gradient only starts its statistics, so
    the first update moves nothing. The names, defaults and numbers are ``pytorch_optimizer``'s.

    >>> optimizer = optim.soap(3e-3, max_precondition_dim=2048)
    """
    direction = scale_by_soap(
        betas,
        shampoo_beta,
        precondition_frequency,
        max_precondition_dim,
        precondition_1d=precondition_1d,
        eps=eps,
    )
    return chain(direction, _descend_then_decay(lr, weight_decay))


def _descend_then_decay(lr: Setting, weight_decay: Setting) -> Transform:
    """Unlike AdamW, SOAP decays the weight that it has moved, and not at the first update."""

    def factors_for(h: dict[str, Scalar], count: Scalar) -> Factors:
        started = count.clamp(max=1) if isinstance(count, Tensor) else min(count, 1)
        shrink = h["lr"] * h["weight_decay"] * started
        return h["lr"] * (shrink - 1), -shrink

    def formula(direction: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
        return add_scaled(direction * factors[0], factors[1], param), slot

    def formula_for(h: dict[str, Scalar]) -> Formula:
        return formula

    settings = Settings(lr=lr, weight_decay=weight_decay)
    return PerParameter("soap", settings, {}, formula_for, factors_for).transform()


def scale_by_soap(
    betas: tuple[Setting, Setting] = (0.95, 0.95),
    shampoo_beta: Setting | None = None,
    precondition_frequency: int = 10,
    max_precondition_dim: int = 10_000,
    *,
    precondition_1d: bool = False,
    eps: Setting = 1e-8,
) -> Transform:
    """SOAP's direction: u = P·adam(PᵀGQ)·Qᵀ for a gradient G, and 0 for the first gradient.

    P and Q follow the eigenvectors of the moving averages of GGᵀ and GᵀG. A tensor with more axes
    has such a basis for each. adam is √(1 − β₂ᵗ)/(1 − β₁ᵗ)·m/(√v + eps).

    Args:
        betas: The decays of m and v.
        shampoo_beta: The decay of GGᵀ and GᵀG; by default, that of v.
        precondition_frequency: Updates between refreshes of the bases. The first refresh is an
            eigendecomposition, and each later one a step of power iteration.
        max_precondition_dim: A longer axis is not rotated. An axis of n costs 2n² numbers.
        precondition_1d: Whether vectors are rotated too.
        eps: Added to √v.

    >>> optimizer = optim.chain(optim.scale_by_soap(), optim.scale_by_learning_rate(3e-3))
    """
    checks.whole_number("precondition_frequency", precondition_frequency)
    checks.whole_number("max_precondition_dim", max_precondition_dim)
    own_decay = {} if shampoo_beta is None else {"shampoo_beta": shampoo_beta}
    settings = Settings(**named_betas(betas), eps=eps, **own_decay)
    warn_once = checks.WarnOnce()

    def init(params: Named) -> TransformState:
        refuse("SOAP", [n for n, p in params.items() if p.is_complex()], "complex parameters")
        slots = {
            name: _first_slot(
                param, max_precondition_dim if precondition_1d or param.ndim > 1 else 0
            )
            for name, param in params.items()
        }
        return TransformState(settings.init(params), slots)

    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        require_slots("SOAP", grads, state)
        h, hyper = settings.advance(state.hyper, context)
        given = {
            name: state.slots[name] | {"grad": densified("SOAP", grad, warn_once)}
            for name, grad in grads.items()
        }
        moved = map_stacked(functools.partial(_advanced, h), given)
        updates = {name: new.pop("grad") for name, new in moved.items()}
        slots = state.slots | {name: state.slots[name] | new for name, new in moved.items()}
        rotated = {name: slots[name] for name in grads if REFRESHED in slots[name]}
        if rotated and _updates(context, state) % precondition_frequency == 0:
            fresh = map_stacked(_refreshed, rotated)
            slots |= {name: slots[name] | new for name, new in fresh.items()}
        return updates, TransformState(hyper, slots)

    return named_transform(init, update, draws=settings.may_draw)


def _first_slot(param: Tensor, longest: int) -> Slot:
    """Both moments are kept in the rotated space, which spares each update a third rotation."""
    dtype, device = torch.promote_types(param.dtype, torch.float32), param.device
    slot = {key: param.new_zeros(param.shape, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}
    slot["count"] = param.new_zeros((), dtype=torch.int64)
    for axis, size in enumerate(param.shape, 1):  # as in a stack
        if 1 < size <= longest and param.numel():
            slot[f"gram{axis}"] = param.new_zeros((size, size), dtype=dtype)
            slot[f"basis{axis}"] = torch.eye(size, dtype=dtype, device=device)
            slot[REFRESHED] = param.new_zeros((), dtype=torch.bool)
    return slot


def _updates(context: Context | None, state: TransformState) -> Tensor:
    """The updates before this one, as the host counts them: `jit` keeps a graph for each branch."""
    if context is not None:
        return context.step if context.updates is None else context.updates
    if _torch.is_observed():
        raise TraceError(
            "SOAP needs a fourth argument to update(), to know when to refresh: "
            "ps.Context(state.step, state.epoch)"
        )
    return torch.stack([slot["count"] for slot in state.slots.values()]).max()


def _bases(stack: Slot) -> dict[int, Tensor]:
    axes = range(1, stack["exp_avg"].ndim)
    return {axis: stack[f"basis{axis}"] for axis in axes if f"basis{axis}" in stack}


def _fibres(x: Tensor, axis: int) -> Tensor:
    """A stack of matrices, whose rows are the vectors along one axis."""
    return x.movedim(axis, -1).reshape(len(x), math.prod(x.shape[1:]) // x.shape[axis], -1)


def _rotated(x: Tensor, bases: dict[int, Tensor], *, back: bool = False) -> Tensor:
    for axis, basis in bases.items():
        product = _fibres(x, axis) @ (basis.mT if back else basis)
        x = product.view(x.movedim(axis, -1).shape).movedim(-1, axis)
    return x


def _for_each(values: Tensor, like: Tensor) -> Tensor:
    """A number for each tensor of a stack, shaped to broadcast."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _advanced(h: dict[str, Scalar], stack: Slot) -> Slot:
    """The direction as ``"grad"``, and all of the next state but the bases."""
    grad, bases = stack["grad"].to(stack["exp_avg"].dtype), _bases(stack)
    count = _for_each(stack["count"], grad).to(wide_float(grad.device))
    seen = torch.where(count > 0, _rotated(grad, bases), 0)
    mean = blend(stack["exp_avg"], seen, 1 - h["beta1"])
    squares = blend_square(stack["exp_avg_sq"], seen, 1 - h["beta2"])
    step = count.clamp(min=1)
    size = ((1 - h["beta2"] ** step).sqrt() / (1 - h["beta1"] ** step)).to(grad.dtype)
    direction = mean / (root(squares) + h["eps"]).clamp(min=torch.finfo(grad.dtype).tiny) * size
    new = {"exp_avg": mean, "exp_avg_sq": squares, "count": stack["count"] + 1}
    rate = 1 - h.get("shampoo_beta", h["beta2"])
    for axis in bases:
        fibres = _fibres(grad, axis)
        new[f"gram{axis}"] = blend(stack[f"gram{axis}"], fibres.mT @ fibres, rate)
    return new | {"grad": _rotated(direction, bases, back=True).to(stack["grad"].dtype)}


def _refreshed(stack: Slot) -> Slot:
    changing = {k: v for k, v in stack.items() if k != "count" and not k.startswith("gram")}
    grams = {axis: stack[f"gram{axis}"] for axis in _bases(stack)}
    return call_opaque("soap", _in_new_bases, changing, grams)


def _in_new_bases(stack: Slot, grams: dict[int, Tensor]) -> Slot:
    """The next bases, with the moments carried over into them."""
    old, new, squares, later = _bases(stack), {}, stack["exp_avg_sq"], stack[REFRESHED]
    # A skipped update may have taken a first refresh with it, so only the device knows which it is.
    kinds = {False, True} if _torch.is_observed() else set(later.tolist())
    for axis, basis in old.items():
        # A compiled step also proposes an update for a gradient that it will discard.
        gram = grams[axis].detach().nan_to_num(0, 0, 0)
        if True in kinds:
            basis, order = _power_iteration(gram, basis)
            index = order.view(len(order), *[1] * (squares.ndim - 2), -1).movedim(-1, axis)
            ordered = squares.gather(axis, index.expand(squares.shape))
            squares = torch.where(_for_each(later, squares), ordered, squares)
        if False in kinds:
            basis = torch.where(_for_each(later, basis), basis, _eigenvectors(gram))
        new[axis] = basis
    mean = _rotated(_rotated(stack["exp_avg"], old, back=True), new)
    moments = {"exp_avg": mean, "exp_avg_sq": squares, REFRESHED: torch.ones_like(later)}
    return moments | {f"basis{axis}": basis for axis, basis in new.items()}


def _power_iteration(gram: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """A basis nearer to the eigenvectors, largest eigenvalue first; and whence each one came."""
    images = basis.mT @ gram  # as rows, which is the layout that LAPACK takes
    order = (images * basis.mT).sum(-1).argsort(descending=True, stable=True)
    return torch.linalg.qr(images.gather(1, order.unsqueeze(-1).expand(images.shape)).mT).Q, order


def _eigenvectors(gram: Tensor) -> Tensor:
    try:
        vectors = torch.linalg.eigh(gram).eigenvectors
    except torch.linalg.LinAlgError:  # float32 can fail on many equal eigenvalues
        vectors = torch.linalg.eigh(gram.double()).eigenvectors.to(gram.dtype)
    return vectors.flip(-1)
