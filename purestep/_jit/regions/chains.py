"""One parameter's elementwise update, as a kernel that takes flat tensors of any length."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep._jit import nodes
from purestep._jit.nodes import TensorMeta
from purestep._jit.regions.region import Copier, Region

aten = torch.ops.aten
TYPICAL_LENGTH = 2**20
_FILLS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.masked_fill}
_ALSO_ELEMENTWISE = {aten._to_copy, aten.copy_, *_FILLS}  # they lack the tag


def memory_order(meta: TensorMeta) -> tuple[int, ...] | None:
    """The axes from the slowest to the quickest. None unless the elements lie without gaps."""
    if not meta.is_fixed or not 0 < math.prod(meta.shape) < 2**31:
        return None
    long = [axis for axis, size in enumerate(meta.shape) if size > 1]
    long.sort(key=lambda axis: -meta.stride[axis])
    sizes = [meta.shape[axis] for axis in long]
    if any(meta.stride[axis] != math.prod(sizes[at + 1 :]) for at, axis in enumerate(long)):
        return None
    moved = iter(long)
    return tuple(next(moved) if size > 1 else axis for axis, size in enumerate(meta.shape))


def is_elementwise(node: fx.Node) -> bool:
    """Whether a node would mean the same if its tensors were flat."""
    if not (nodes.has_tag(node, torch.Tag.pointwise) or nodes.is_one_of(node, _ALSO_ELEMENTWISE)):
        return False
    if not all(isinstance(nodes.value(x), Tensor) for x in (node, *node.all_input_nodes)):
        return False
    own = nodes.meta(node)
    others = list(map(nodes.meta, node.all_input_nodes))
    order = memory_order(own)
    if order is None or node.kwargs.get("memory_format") not in (None, torch.preserve_format):
        return False
    layouts = {(other.shape, memory_order(other)) for other in others if other.shape}
    return layouts <= {(own.shape, order)} and all(other.device == own.device for other in others)


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """Elementwise operators on tensors of one shape and layout, and on scalars."""

    module: fx.GraphModule
    members: list[fx.Node]
    lanes: int
    """A length that is known to be a multiple of this is loaded that many elements at a time."""

    @functools.cached_property
    def inputs(self) -> list[fx.Node]:
        sources = (source for node in self.members for source in node.all_input_nodes)
        return [source for source in dict.fromkeys(sources) if source not in self.members]

    @functools.cached_property
    def outputs(self) -> list[fx.Node]:
        return [node for node in self.members if not set(node.users) <= set(self.members)]

    @functools.cached_property
    def written(self) -> set[fx.Node]:
        return nodes.written(self.members)

    @functools.cached_property
    def meta(self) -> TensorMeta:
        return max(map(nodes.meta, self.members), key=lambda meta: len(meta.shape))

    @property
    def length(self) -> int:
        return math.prod(self.meta.shape)

    @property
    def multiple(self) -> int:
        """What its length is known to be a multiple of."""
        if self.length % self.lanes != 0:
            return 1
        return self.lanes

    @property
    def is_sound(self) -> bool:
        """Whether all inputs exist before it runs, and none is a second view of what it writes."""
        bases = [nodes.base(source) for source in self.inputs]
        is_shared = any(bases.count(base) > 1 for base in self.written)
        return set(bases).isdisjoint(self.members) and not is_shared

    @functools.cached_property
    def key(self) -> Any:
        """Equal for chains that one kernel can serve."""
        # In lists, which tell a node's number from an argument that is a number.
        numbers = {node: [at] for at, node in enumerate((*self.inputs, *self.members))}
        steps = [(n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in self.members]
        kinds = [self.flat(source, 0) for source in self.inputs]
        return repr((steps, kinds, [numbers[node] for node in self.outputs]))

    def flat(self, node: fx.Node, number: int) -> TensorMeta:
        """An input's form, in the kernel's ``number``-th chain."""
        meta = nodes.meta(node)
        # CUDA's kernels copy an input that they were promised is aligned, and is not.
        is_aligned = meta.offset * meta.dtype.itemsize % 16 == 0
        is_item = not meta.shape and nodes.is_view(node)
        offset = int(is_item or not is_aligned)
        if not meta.shape:
            return meta._replace(offset=offset)
        import sympy  # slow to import, and only compiling needs it

        length = self.multiple * sympy.Symbol(f"length{number}", positive=True, integer=True)
        return meta._replace(shape=(length,), stride=(1,), offset=offset)


class Kernel:
    """Equal chains, run ``width`` at a time by one region. A shared scalar is passed once."""

    def __init__(self, chains: Sequence[Chain], width: int) -> None:
        first = chains[0]
        self._chains = chains
        self._width = width
        columns = list(zip(*(chain.inputs for chain in chains), strict=True))
        common = [c[0] for c in columns if len(set(c)) == 1 and nodes.is_scalar(c[0])]
        shared = common if width > 1 else []
        self._own = [at for at, node in enumerate(first.inputs) if node not in shared]
        self.inputs = shared + [chain.inputs[at] for chain in chains for at in self._own]
        self.outputs = [node for chain in chains for node in chain.outputs]
        self._metas = [first.flat(first.inputs[at], 0) for at in self._own]

        copier = Copier(first.module, shared)
        results = []
        metas = [first.flat(node, 0) for node in shared]
        for number in range(width):
            for at in self._own:
                copier.add_input(first.inputs[at])
                metas.append(first.flat(first.inputs[at], number))
            for node in first.members:
                copier.add(node)
            results += [copier.take(node) for node in first.outputs]
        self.region: Region = copier.finish(results, metas)

    @property
    def typical_sizes(self) -> dict[Any, int]:
        return dict.fromkeys(self.region.symbols, TYPICAL_LENGTH // self._chains[0].multiple)

    def caller(self, run: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], list[Any]]:
        """A function from `inputs` to `outputs`, that frees each input when it is done with it."""
        first = self._chains[0]
        count = len(self._own)
        width = self._width
        shared = len(self.inputs) - count * len(self._chains)
        each = len(first.outputs)

        # All that can be is worked out here, as the function below runs for every parameter.
        written = [nodes.base(first.inputs[at]) in first.written for at in self._own]
        # A view raises where a reshape would copy, and so lose the write.
        ways = [Tensor.view if is_written else Tensor.reshape for is_written in written]
        flatten = [(at, way) for at, way in enumerate(ways) if self._metas[at].shape]
        shaped = [not nodes.is_scalar(node) for node in first.outputs]
        layouts = [(c.meta, _permutation(c.meta), c.length // c.multiple) for c in self._chains]
        batches = [layouts[at : at + width] for at in range(0, len(layouts), width)]
        metas = self._metas
        multiple = first.multiple
        has_length = bool(self.region.symbols)

        def update_each(values: list[Any]) -> list[Any]:
            common = values[:shared]
            outputs = []
            del values[:shared]
            for batch in batches:
                arguments = common.copy()
                for meta, order, _ in batch:
                    own = values[:count]
                    values[:count] = ()
                    if len(meta.shape) > 1:
                        for at, flat in flatten:
                            in_order = own[at] if order is None else own[at].permute(order)
                            own[at] = flat(in_order, -1)
                    arguments += own
                for _ in range(width - len(batch)):
                    arguments += [_filler(one, 2 * multiple) for one in metas]
                if has_length:
                    arguments += [length for *_, length in batch] + [2] * (width - len(batch))
                results = run(arguments)
                if not each:  # it only writes in place
                    continue
                for number, (meta, *_) in enumerate(batch):
                    flats = results[number * each : (number + 1) * each]
                    outputs += [
                        result.as_strided(meta.shape, meta.stride) if is_shaped else result
                        for result, is_shaped in zip(flats, shaped, strict=True)
                    ]
            return outputs

        return update_each


def _permutation(meta: TensorMeta) -> tuple[int, ...] | None:
    order = memory_order(meta)
    if order == tuple(range(len(meta.shape))):
        return None
    return order


def _filler(meta: TensorMeta, length: int) -> Tensor:
    """An input for a place in the kernel that no chain needs."""
    return torch.empty([length] * len(meta.shape), dtype=meta.dtype, device=meta.device)
