"""SOAP: Adam in the eigenbasis of each parameter's gradient statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.gathering import in_turn
from purestep._tracing.context import TraceError
from purestep._tracing.opaque import call_opaque
from purestep._values import checks
from purestep._values.context import Context
from purestep._values.placement import in_force
from purestep._values.selection import known
from purestep._values.transform_state import REFRESHED, TransformState
from purestep.optim._counts import Factors
from purestep.optim._custom import FullTensors, Tensors, full_slots, sharded_like
from purestep.optim._formula import Formula, Moved, Slot, add_scaled, blend, blend_square, root
from purestep.optim._hyperparams import Scalar, Setting, Settings, named_betas
from purestep.optim._per_parameter import PerParameter
from purestep.optim._stacks import map_stacked, refuse
from purestep.optim._transform import Named, Transform, chain, keeping_sign, named_transform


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

    def first_slot(param: Tensor) -> Slot:
        if precondition_1d or param.ndim > 1:
            return _first_slot(param, max_precondition_dim)
        return _first_slot(param, 0)

    rotated_adam = FullTensors("SOAP", settings, _rotated_adam, first_slot).transform()

    def init(params: Named) -> TransformState:
        refuse("SOAP", [n for n, p in params.items() if p.is_complex()], "complex parameters")
        return rotated_adam.init(params)

    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        updates, new = rotated_adam.update(grads, state, params, context)
        rotated = {name: new.slots[name] for name in grads if REFRESHED in new.slots[name]}
        if not rotated or _updates(context, state) % precondition_frequency != 0:
            return updates, new
        fresh = {}
        for names in in_turn(in_force(), rotated):
            full = full_slots({name: rotated[name] for name in names})
            for name, views in map_stacked(_refreshed, full).items():
                old = {key: rotated[name][key] for key in views}
                changed = {key: _copied(view) for key, view in views.items()}
                fresh[name] = rotated[name] | sharded_like(old, changed)
        return updates, dataclasses.replace(new, slots=new.slots | fresh)

    return keeping_sign(named_transform(init, update, draws=settings.may_draw))


def _first_slot(param: Tensor, longest: int) -> Slot:
    """A basis has its vectors as rows. Axes count from 1, as they do in a stack."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    # Both moments are kept in the rotated space, which spares each update a third rotation.
    slot = {key: param.new_zeros(param.shape, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}
    for axis, size in enumerate(param.shape, 1):
        if 1 < size <= longest and param.numel():
            slot[f"gram{axis}"] = param.new_zeros((size, size), dtype=dtype)
            slot[f"basis{axis}"] = torch.eye(size, dtype=dtype, device=param.device)
            slot[REFRESHED] = param.new_zeros((), dtype=torch.bool)
    return slot


def _updates(context: Context | None, state: TransformState) -> Tensor:
    """The updates before this one, as the host counts them: `jit` keeps a graph for each branch."""
    if context is not None:
        if context.updates is None:
            return context.step
        return context.updates
    if _torch.is_observed():
        raise TraceError(
            "SOAP needs a fourth argument to update(), to know when to refresh: "
            "ps.Context(state.step, state.epoch)"
        )
    assert state.counts is not None
    return state.counts.max()


def _rotated_adam(
    grads: Tensors, slots: dict[str, Slot], params: Tensors, h: Tensors, counts: Tensors
) -> tuple[Tensors, dict[str, Slot]]:
    """Only the products work on stacks. A compiler makes one pass of all else for each tensor."""
    count = torch.stack(list(counts.values()))
    step = count.clamp(min=1)
    sizes = (1 - h["beta2"] ** step).sqrt() / (1 - h["beta1"] ** step)
    factors = zip(count.clamp(max=1).unbind(), sizes.unbind(), strict=True)
    rate1 = known(1 - h["beta1"])
    rate2 = known(1 - h["beta2"])
    gram_rate = known(1 - h.get("shampoo_beta", h["beta2"]))
    # With eps=0, the first gradient would give 0/0.
    eps = known(h["eps"].clamp(min=torch.finfo(torch.float32).tiny))

    wide = {name: grad.to(slots[name]["exp_avg"].dtype) for name, grad in grads.items()}
    products = _with_bases(_into_bases, wide, slots)
    directions = {}
    for name, (started, size) in zip(counts, factors, strict=True):
        slot = slots[name]
        seen = products[name].pop("x")
        seen = (seen * started).to(seen.dtype)  # against a scalar, the factor sets the dtype
        slot["exp_avg"] = blend(slot["exp_avg"], seen, rate1)
        slot["exp_avg_sq"] = blend_square(slot["exp_avg_sq"], seen, rate2)
        slot |= {key: blend(slot[key], gram, gram_rate) for key, gram in products[name].items()}
        directions[name] = slot["exp_avg"] / (root(slot["exp_avg_sq"]) + eps) * size
    rotated_back = _with_bases(_out_of_bases, directions, slots)
    return {name: result["x"] for name, result in rotated_back.items()}, slots


def _with_bases(
    function: Callable[[Slot], Slot], tensors: Tensors, slots: dict[str, Slot]
) -> dict[str, Slot]:
    """The function of each tensor, as ``"x"``, and its bases. One without bases stays as it is."""
    given = {
        name: {"x": x} | {key: v for key, v in slots[name].items() if key.startswith("basis")}
        for name, x in tensors.items()
    }
    return given | map_stacked(function, {n: own for n, own in given.items() if len(own) > 1})


def _into_bases(stack: Slot) -> Slot:
    x = stack["x"]
    bases = _by_axis(stack, "basis")
    fibres = {axis: _fibres(x, axis) for axis in bases}
    return {"x": _rotated(x, bases)} | {f"gram{at}": rows.mT @ rows for at, rows in fibres.items()}


def _out_of_bases(stack: Slot) -> Slot:
    return {"x": _rotated(stack["x"], _by_axis(stack, "basis"), back=True)}


def _by_axis(stack: Slot, kind: str) -> dict[int, Tensor]:
    return {int(k.removeprefix(kind)): stack[k] for k in sorted(stack) if k.startswith(kind)}


def _fibres(x: Tensor, axis: int) -> Tensor:
    """A stack of matrices, whose rows are the vectors along one axis."""
    return x.movedim(axis, -1).reshape(len(x), -1, x.shape[axis])


def _rotated(x: Tensor, bases: dict[int, Tensor], *, back: bool = False) -> Tensor:
    for axis, basis in bases.items():
        matrix = basis.mT if back else basis
        if axis == 1 and x.ndim > 2:  # the same, but with no transposed result
            x = (matrix @ x.flatten(2)).view(x.shape)
        else:
            x = (_fibres(x, axis) @ matrix.mT).view(x.movedim(axis, -1).shape).movedim(-1, axis)
    return x


def _copied(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _refreshed(stack: Slot) -> Slot:
    changing = {key: value for key, value in stack.items() if not key.startswith("gram")}
    return call_opaque("soap", _in_new_bases, changing, _by_axis(stack, "gram"))


def _in_new_bases(stack: Slot, grams: dict[int, Tensor]) -> Slot:
    """The next bases, with the moments carried over into them."""
    old = _by_axis(stack, "basis")
    new = {}
    squares = stack["exp_avg_sq"]
    is_later = stack[REFRESHED]
    # A skipped update may have taken a first refresh with it, so only the device knows which it is.
    if _torch.under_func_transform():
        kinds = {False, True}
    else:
        kinds = set(is_later.tolist())
    for axis, basis in old.items():
        if True in kinds:
            basis, order = _power_iteration(grams[axis].detach(), basis)
            index = order.view(len(order), *[1] * (squares.ndim - 2), -1).movedim(-1, axis)
            squares = _where(is_later, squares.gather(axis, index.expand(squares.shape)), squares)
        if False in kinds:
            first = _eigenvectors(grams[axis].detach())
            basis = _where(is_later, basis, first)
            # After a late start v is not 0. Left in place, it could be 0 where the turned m is not.
            squares = _where(is_later, squares, _rotated(squares, {axis: first.square()}))
        new[axis] = basis
    mean = _rotated(_rotated(stack["exp_avg"], old, back=True), new)
    moments = {"exp_avg": mean, "exp_avg_sq": squares, REFRESHED: torch.ones_like(is_later)}
    return moments | {f"basis{axis}": basis for axis, basis in new.items()}


def _where(flags: Tensor, stack: Tensor, other: Tensor) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (stack.ndim - 1)), stack, other)


def _power_iteration(gram: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """A basis nearer to the eigenvectors, largest eigenvalue first; and whence each one came."""
    images = basis @ gram
    order = (images * basis).sum(-1).argsort(descending=True, stable=True)
    members = torch.arange(len(order), device=order.device).unsqueeze(1)
    return torch.linalg.qr(images[members, order].mT).Q.mT, order


def _eigenvectors(gram: Tensor) -> Tensor:
    gram = gram.nan_to_num(0, 0, 0)  # a compiled step also proposes an update that it will discard
    try:
        vectors = torch.linalg.eigh(gram).eigenvectors
    except torch.linalg.LinAlgError:  # float32 can fail on many equal eigenvalues
        vectors = torch.linalg.eigh(gram.double()).eigenvectors.to(gram.dtype)
    return vectors.mT.flip(1)
