"""Transforms that multiply all gradients by one factor."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from purestep import _torch
from purestep._values.context import Context, Window
from purestep._values.placement import Placement, in_force
from purestep._values.rows import Rows, times_each
from purestep._values.selection import known
from purestep._values.transform_state import TransformState
from purestep._values.tree import Tree
from purestep.optim._hyperparams import Scalar, Setting, Settings
from purestep.optim._transform import Named, Transform, by_name, keeping_sign, named_transform
from purestep.parallel._collectives import summed


def global_norm(grads: Tree) -> Tensor:
    """The Euclidean norm of all tensors in a tree together, in float32 or better.

    >>> optim.global_norm([torch.tensor([3.0]), torch.tensor([4.0])])
    tensor(5.)
    """
    dense = [g.distinct_values() if isinstance(g, Rows) else g for g in by_name(grads).values()]
    parts = [part.float() if part.itemsize < 4 else part for part in dense]
    if not parts:
        return torch.zeros(())
    if _torch.is_observed():
        norms = map(torch.linalg.vector_norm, parts)
    else:
        norms = _torch.norm_of_each(parts)
    return torch.linalg.vector_norm(torch.stack(list(norms)))


def full_norm(grads: Named, placement: Placement | None, *, but_replicas: bool = False) -> Tensor:
    """`global_norm` of the tensors that these are a rank's shards of. It is the same on all ranks.

    With ``but_replicas``, the replicas may differ, and it is that of this rank's own.
    """
    if placement is None or not grads:
        return global_norm(grads)
    grid = placement.grid
    copies = {name: placement.copies(name) for name in grads}
    norms = {
        count: global_norm({name: grads[name] for name in grads if copies[name] == count})
        for count in sorted(set(copies.values()))
    }
    squares = torch.stack([norm.double().square() / count for count, norm in norms.items()]).sum()
    if but_replicas:
        squares = summed(summed(squares, over=grid.shards), over=grid.tensor) * grid.replicas.size
    else:
        squares = summed(squares, over=grid.world)
    return squares.sqrt().to(next(iter(norms.values())).dtype)


def _scaling(
    settings: Settings, factor_for: Callable[[dict[str, Scalar], Named, Context | None], Scalar]
) -> Transform:
    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        values, hyper = settings.advance(state.hyper, context)
        factor = factor_for(values, grads, context)
        if isinstance(factor, Tensor) or factor != 1:
            grads = times_each(grads, factor)
        return grads, TransformState(hyper, {})

    return named_transform(
        lambda params: TransformState(settings.init(params), {}), update, draws=settings.may_draw
    )


def clip_by_global_norm(max_norm: Setting, *, window: Window | None = None) -> Transform:
    """g ← g·min(1, max_norm/(‖g‖ + 1e-6)), as ``torch.nn.utils.clip_grad_norm_`` does.

    With a ``window``, calls outside it are not clipped.

    >>> clip, params = optim.clip_by_global_norm(1.0), {"w": torch.zeros(2)}
    >>> clip.update({"w": torch.tensor([3.0, 4.0])}, clip.init(params), params)[0]
    {'w': tensor([0.6000, 0.8000])}
    """
    if isinstance(max_norm, int | float) and max_norm == 0:
        raise ValueError("max_norm=0 would stop training. For no clipping, pass float('inf').")
    if not isinstance(window, Window | None):
        raise TypeError(f"window must be a ps.Window, but is {window!r}.")

    def factor_for(h: dict[str, Scalar], grads: Named, context: Context | None) -> Scalar:
        # The step has measured its gradient, so clipping that comes first need not.
        measured = context and context._measured
        if measured and measured[0] is grads:
            norm = measured[1]
        else:
            norm = full_norm(grads, in_force())
        factor = h["max_norm"] / (known(norm) + 1e-6)
        if isinstance(factor, Tensor):
            factor = factor.clamp(max=1.0)
        else:
            factor = min(factor, 1.0)
        if window is None:
            return factor
        if context is None:
            raise ValueError("Clipping in a window needs update() to get a Context.")
        inside = window.contains(context)
        if isinstance(factor, Tensor):
            return torch.where(inside, factor, 1.0)
        return factor if inside else 1.0

    return keeping_sign(_scaling(Settings(max_norm=max_norm), factor_for))


def scale(factor: Setting) -> Transform:
    """u ← factor·u. After an optimizer, it scales a scheduled learning rate by a number.

    >>> optimizer = optim.chain(optim.adamw(optim.schedules.cosine(1, steps=99)), optim.scale(1e-3))
    """
    return _scaling(Settings(factor=factor), lambda h, grads, context: h["factor"])


def scale_by_learning_rate(lr: Setting) -> Transform:
    """u ← −lr·u. It ends a chain of parts, and turns their direction into a step downhill.

    >>> sgd, params = optim.scale_by_learning_rate(0.5), {"w": torch.zeros(1)}
    >>> sgd.update({"w": torch.ones(1)}, sgd.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    return _scaling(Settings(lr=lr), lambda h, grads, context: -h["lr"])
