"""Attention over packed rows, by the CPU's fused kernel on each sequence's own length.

A packed tensor is [rows, heads, 1, features]. ``at_queries`` and ``at_keys`` have each row's number
among all tokens, and ``lengths`` the padded lengths of the queries and of the keys.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_FEWEST_KEYS_IN_16_BITS = 256
"""With fewer, the backward kernel is up to nine times as fast in float32."""


class _Side(NamedTuple):
    """The queries or the keys of some sequences in a row, which all have the same tokens."""

    rows: slice
    tokens: Any  # a slice if they are neighbours, and otherwise an index

    def of(self, packed: Tensor, count: int) -> Tensor:
        """As the kernel wants it: [sequences, heads, tokens, features]."""
        return packed[self.rows, :, 0].unflatten(0, (count, -1)).transpose(1, 2)


class _Group(NamedTuple):
    first: int
    size: int
    queries: _Side
    keys: _Side


def _sides(places: Tensor, length: int) -> dict[int, _Side]:
    sequences, counts = (places // length).unique_consecutive(return_counts=True)
    tokens = places % length
    ends = counts.cumsum(0)
    columns = sequences, ends - counts, ends, tokens[ends - counts], tokens[ends - 1] + 1
    found = {}
    for sequence, start, end, first, last in torch.stack(columns, 1).tolist():
        are_neighbours = last - first == end - start
        own = slice(first, last) if are_neighbours else tokens[start:end]
        found[sequence] = _Side(slice(start, end), own)
    return found


def _joined(earlier: _Side, later: _Side) -> _Side | None:
    are_slices = type(earlier.tokens) is type(later.tokens) is slice
    if not (are_slices and earlier.tokens == later.tokens):
        return None
    return _Side(slice(earlier.rows.start, later.rows.stop), earlier.tokens)


def _groups(at_queries: Tensor, at_keys: Tensor, lengths: Sequence[int]) -> list[_Group]:
    """Sequences of one length share a call, so a batch without padding takes just one."""
    all_keys = _sides(at_keys, lengths[1])
    groups: list[_Group] = []
    for sequence, queries in _sides(at_queries, lengths[0]).items():
        keys = all_keys.get(sequence)
        if keys is None:
            continue
        if groups and groups[-1].first + groups[-1].size == sequence:
            last = groups[-1]
            more_queries = _joined(last.queries, queries)
            more_keys = _joined(last.keys, keys)
            if more_queries and more_keys:
                groups[-1] = _Group(last.first, last.size + 1, more_queries, more_keys)
                continue
        groups.append(_Group(sequence, 1, queries, keys))
    return groups


def _masking(group: _Group, bias: Tensor | None, is_causal: bool, like: Tensor) -> tuple[Any, bool]:
    """A group's part of the bias, and whether the kernel's own causal mask is right for it."""
    queries = group.queries.tokens
    keys = group.keys.tokens
    if bias is not None:
        bias = bias[group.first : group.first + group.size, :, queries][..., keys]
    are_slices = type(queries) is type(keys) is slice
    if not is_causal or (are_slices and queries.start == keys.start):
        return bias, is_causal
    is_later = _as_index(keys) > _as_index(queries)[:, None]
    causal = like.new_zeros(is_later.shape).masked_fill_(is_later, -math.inf)
    if bias is not None:
        causal = bias + causal
    return causal, False


def _as_index(tokens: Any) -> Tensor:
    if type(tokens) is not slice:
        return tokens
    return torch.arange(tokens.start, tokens.stop, device="cpu")


def _calls(
    query: Tensor,
    bias: Tensor | None,
    at_queries: Tensor,
    at_keys: Tensor,
    lengths: Sequence[int],
    is_causal: bool,
) -> Iterator[tuple[_Group, Tensor | None, bool]]:
    """The kernel's calls: each with its group, its mask, and whether it is causal."""
    groups = _groups(at_queries, at_keys, lengths)
    if bias is not None and groups:
        bias = bias[(None,) * (4 - bias.ndim)]
        batch = max(len(bias), groups[-1].first + groups[-1].size)
        bias = bias.expand(batch, -1, *lengths)
    for group in groups:
        yield group, *_masking(group, bias, is_causal, query)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    """The kernel takes the last stride to be 1, unchecked."""
    if tensor.stride(-1) == 1:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    at_queries: Tensor,
    at_keys: Tensor,
    lengths: Sequence[int],
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    results = _forward_shapes(query)
    query, key, value = map(_with_unit_stride, (query, key, value))
    for group, mask, causal in _calls(query, bias, at_queries, at_keys, lengths, is_causal):
        _, count, queries, keys = group
        given = queries.of(query, count), keys.of(key, count), keys.of(value, count)
        found = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *given, 0.0, causal, attn_mask=mask, scale=scale
        )
        for result, part in zip(results, found, strict=True):
            queries.of(result, count).copy_(part)
    return results


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    bias: Tensor | None,
    at_queries: Tensor,
    at_keys: Tensor,
    lengths: Sequence[int],
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _backward_shapes(grad, query, key, value)
    tensors = [*map(_with_unit_stride, (grad, query, key, value, output)), logsumexp]
    for group, mask, causal in _calls(query, bias, at_queries, at_keys, lengths, is_causal):
        _, count, queries, keys = group
        sides = queries, queries, keys, keys, queries, queries
        given = [side.of(tensor, count) for side, tensor in zip(sides, tensors, strict=True)]
        if query.itemsize == 2 and given[2].shape[2] < _FEWEST_KEYS_IN_16_BITS:
            given = [tensor.float() for tensor in given]
            if mask is not None:
                mask = mask.float()
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *given, 0.0, causal, attn_mask=mask, scale=scale
        )
        for side, result, part in zip((queries, keys, keys), results, found, strict=True):
            side.of(result, count).copy_(part)
    return results


def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Zeros, which is what a query without keys gets."""
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_zeros(query.shape), query.new_zeros(query.shape[:3], dtype=wide)


def _backward_shapes(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_zeros(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)


@functools.cache
def operators() -> tuple[Any, Any]:
    """The forward and the backward operator."""
    for name, run, shapes in (
        ("packed_attention", _forward, _forward_shapes),
        ("packed_attention_backward", _backward, _backward_shapes),
    ):
        torch.library.define(f"purestep::{name}", torch.library.infer_schema(run, mutates_args=()))
        torch.library.impl(f"purestep::{name}", "cpu", run)
        torch.library.register_fake(f"purestep::{name}", shapes)
    own = torch.ops.purestep
    return own.packed_attention.default, own.packed_attention_backward.default
