"""A plan that slices an axis along which the model computes is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from purestep.parallel._sliced_axis import SlicedAxis


def heads(y, parts=1):
    return y.view(2, 3, -1, parts * 2).transpose(1, 2)


def attention(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


CROSSING = {
    "Softmax": lambda y: y.tanh().softmax(-1),
    "NativeLayerNorm": lambda y: F.layer_norm(y, [12]),
    "Mean": lambda y: y * y.square().mean(-1, keepdim=True).rsqrt(),
    "Split": lambda y: attention(*map(heads, y.chunk(3, -1))),
    "Unbind": lambda y: attention(*y.view(2, 3, 3, -1, 2).permute(2, 0, 3, 1, 4).unbind()),
    "Slice": lambda y: y[..., :6] * y[..., 6:],
    "Sum": lambda y: heads(y).sum(1),
}
WITHIN = {
    "elementwise": lambda y: F.gelu(y) * y,
    "attention": lambda y: attention(*[heads(y)] * 3),
    "joined by head": lambda y: attention(*heads(y, 3).chunk(3, -1)),
    "a norm of each head": lambda y: F.layer_norm(heads(y), [2]),
    "rotation": lambda y: torch.cat([-heads(y)[..., 1:], heads(y)[..., :1]], -1),
    "along the sequence": lambda y: y.softmax(1)[:, -1],
}


def crossings(function):
    layer = nn.Linear(4, 12)
    axis = SlicedAxis(lambda node: "up" if getattr(node, "variable", 0) is layer.weight else None)
    waiting, found = [function(layer(torch.randn(2, 3, 4))).grad_fn], set()
    while waiting:
        found.add(axis.crossed_by(node := waiting.pop()))
        waiting += [parent for parent, _ in node.next_functions if parent is not None]
    return found - {None}


@pytest.mark.parametrize("name", CROSSING)
def test_work_across_the_slices_is_found(name):
    assert crossings(CROSSING[name]) == {(name, "up")}


@pytest.mark.parametrize("name", WITHIN)
def test_work_within_a_slice_is_not(name):
    assert not crossings(WITHIN[name])
