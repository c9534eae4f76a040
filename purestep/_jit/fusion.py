"""Which operators a compiler fuses into loops of its own. The others call a library's kernel."""

from __future__ import annotations

import torch
from torch import fx

from purestep._jit import nodes

aten = torch.ops.aten
# These lack torch's tag for pointwise operators.
_ALSO_INLINED = {
    *(aten._to_copy, aten.clone, aten.constant_pad_nd, aten.masked_fill, aten.slice_backward),
    *(aten.zeros, aten.zeros_like, aten.ones_like, aten.full, aten.full_like, aten.new_zeros),
    *(aten.select_backward, aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward),
    *(aten.nll_loss_backward, aten.scatter, aten.embedding),
}
_ALSO_GENERATED = {
    *(aten.cat, aten.stack, aten.copy_, aten.sum, aten.mean, aten.amax, aten.var_mean),
    *(aten._log_softmax, aten._log_softmax_backward_data, aten.nll_loss_forward),
    *(aten._softmax, aten._softmax_backward_data, aten.embedding_dense_backward),
    *(aten.native_layer_norm, aten.native_layer_norm_backward),
    *(aten.native_group_norm, aten.native_group_norm_backward),
    *(aten._fused_rms_norm, aten._fused_rms_norm_backward),
}


def is_inlined(node: fx.Node) -> bool:
    """Whether it can be computed where it is read, and so need no memory."""
    return nodes.has_tag(node, torch.Tag.pointwise) or nodes.is_one_of(node, _ALSO_INLINED)


def is_generated(node: fx.Node) -> bool:
    """Whether it is a loop that others can be inlined into, and costs one pass over its data."""
    return is_inlined(node) or nodes.is_one_of(node, _ALSO_GENERATED)
