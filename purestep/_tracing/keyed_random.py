"""Random operators as plain arithmetic on a key, so that they fuse and read no generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import TraceError, Tracer
from purestep._values import tree
from purestep._values.randomness import LOW_32, derive_key, scramble

aten = torch.ops.aten
_MANTISSA_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 32}
_SALT_SEED = 0x5A17


class _Stream:
    """The random numbers of one call of one operator."""

    def __init__(self, halves: tuple[Tensor, Tensor], salt: int, given: dict[str, Any]) -> None:
        self._halves = halves
        self._salt = salt
        self.given = given
        like = given.get("self", given.get("input"))
        self.shape: Sequence[int] = given["size"] if "size" in given else getattr(like, "shape", ())
        dtype = given.get("dtype") or getattr(like, "dtype", torch.get_default_dtype())
        self.dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64  # a schema's default
        self.device = given.get("device") or getattr(like, "device", "cpu")

    def bits(self) -> Tensor:
        """32 random bits for each element: a keyed hash of its position."""
        low_salt = scramble((self._salt + 1) & LOW_32)  # so that a second draw differs
        self._salt = (self._salt >> 32 << 32) | low_salt
        low = self._halves[0] ^ (self._salt & LOW_32)
        high = self._halves[1] ^ (self._salt >> 32)
        position = torch.arange(math.prod(self.shape), device=self.device).view(self.shape)
        return scramble(scramble(position ^ low) ^ high)

    def uniform(self, dtype: torch.dtype | None = None) -> Tensor:
        """In [0, 1), with no more bits than the dtype holds, so that none rounds up to 1."""
        dtype = dtype or self.dtype
        bits = _MANTISSA_BITS[dtype]
        return (self.bits() >> (32 - bits)).to(self.working(dtype)).mul(2.0**-bits).to(dtype)

    def normal(self) -> Tensor:
        dtype = self.working(self.dtype)
        radius = (-2 * torch.log(1 - self.uniform(dtype))).sqrt()
        return (radius * torch.cos(2 * math.pi * self.uniform(dtype))).to(self.dtype)

    def bernoulli(self, chance: Tensor | float) -> Tensor:
        return self.uniform(torch.float32) < chance

    def integers(self) -> Tensor:
        low = self.given.get("low", 0)
        high = self.given["high"]
        wide = (self.bits() >> 1) << 32 | self.bits()
        return (wide % (high - low) + low).to(self.dtype)

    def permutation(self) -> Tensor:
        self.shape = (self.given["n"],)
        return self.bits().argsort(stable=True).to(self.dtype)

    def dropout(self) -> tuple[Tensor, Tensor]:
        keep = 1 - self.given["p"]
        mask = self.bernoulli(keep)
        return self.given["input"] * mask * (1 / keep if keep else 0.0), mask

    @staticmethod
    def working(dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, torch.float32)


# Each gets the call's stream, and its arguments by name.
_FORMULAS: dict[Any, Callable[[_Stream, dict[str, Any]], Any]] = {
    aten.rand.default: lambda s, a: s.uniform(),
    aten.rand_like.default: lambda s, a: s.uniform(),
    aten.uniform_.default: lambda s, a: s.uniform() * (a["to"] - a["from"]) + a["from"],
    aten.randn.default: lambda s, a: s.normal(),
    aten.randn.generator: lambda s, a: s.normal(),  # diffusers passes generator=None
    aten.randn_like.default: lambda s, a: s.normal(),
    aten.normal_.default: lambda s, a: s.normal() * a["std"] + a["mean"],
    aten.exponential_.default: lambda s, a: (
        # Half a step keeps it above 0, as Gumbel noise takes its logarithm.
        -torch.log1p(-s.uniform(s.working(s.dtype)).clamp(min=2.0**-25)) / a["lambd"]
    ).clamp(min=torch.finfo(s.dtype).tiny),
    aten.bernoulli.default: lambda s, a: s.bernoulli(a["self"]).to(s.dtype),
    aten.bernoulli.p: lambda s, a: s.bernoulli(a["p"]).to(s.dtype),
    aten.bernoulli_.float: lambda s, a: s.bernoulli(a["p"]),
    aten.bernoulli_.Tensor: lambda s, a: s.bernoulli(a["p"]),
    aten.native_dropout.default: lambda s, a: s.dropout(),
    aten.randint.default: lambda s, a: s.integers(),
    aten.randint.low: lambda s, a: s.integers(),
    aten.randint_like.default: lambda s, a: s.integers(),
    aten.randint_like.low_dtype: lambda s, a: s.integers(),
    aten.randperm.default: lambda s, a: s.permutation(),
}


def draws_numbers(op: Any, given: dict[str, Any]) -> bool:
    """Whether this call of an operator that can draw random numbers does."""
    rates = [given[name] for name in ("dropout_p", "dropout") if name in given]
    switches = [given[name] for name in ("train", "training") if name in given]
    return all(rates) and all(switch is not False for switch in switches)


class KeyedRandom(_torch.DispatchMode):
    """Replaces common random operators with functions of a key.

    Each call takes a salt from the host's generator. Activation checkpointing rewinds that
    generator before it recomputes, so the recomputed call gets the same salt and the same numbers.
    Operators without a formula here, such as attention with dropout, stay as they are, and
    ``needs_generator`` becomes true. A graph cannot rewind for those, so their result is kept.
    """

    supports_higher_order_operators = True

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        low, high = map(_torch.unwrap_func_tensor, (key & LOW_32, key >> 32))
        self._halves = low, high
        self._unreplaced: dict[tuple[Any, int], Any] = {}

    @property
    def needs_generator(self) -> bool:
        return bool(self._unreplaced)

    def __enter__(self) -> KeyedRandom:
        with _torch.without_modes():
            self._outer_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(_SALT_SEED)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        with _torch.without_modes():
            torch.default_generator.set_state(self._outer_state)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        given = _torch.named_arguments(op, args, kwargs)
        if not draws_numbers(op, given):
            return op(*args, **kwargs)
        if torch.default_generator.initial_seed() != _SALT_SEED:
            raise TraceError("it seeds torch's generator itself")
        with _torch.without_modes():
            salt = int(torch.randint(2**62, (), device="cpu"))
        stream = _Stream(self._halves, salt, given)
        if op in _FORMULAS and not stream.dtype.is_complex and given.get("generator") is None:
            result = _FORMULAS[op](stream, given)
            if not op.overloadpacket.__name__.endswith("_"):
                return result
            return args[0].copy_(result)
        if (op, salt) not in self._unreplaced:
            result = op(*args, **kwargs)
            self._unreplaced[op, salt] = _copies(result)
            return result
        if _torch.is_mutating(op) or not _torch.in_backward_pass():
            raise TraceError(f"it rewinds the generator to draw the same numbers twice from {op}")
        return _copies(self._unreplaced[op, salt])


class Replay(Tracer):
    """Runs a step eagerly, also a compiled one; if ``keyed``, with a graph's random numbers."""

    looks_inside = True

    def __init__(self, keyed: bool) -> None:
        self._keyed = keyed

    def randomness(self, seed: Tensor, count: Tensor, stream: str, device: torch.device) -> Any:
        if self._keyed:
            return KeyedRandom(derive_key(seed, count, stream))
        return super().randomness(seed, count, stream, device)


def _copies(result: Any) -> Any:
    """Values that no later write reaches. Attention's integer seed is left where it lies."""

    def copy(tensor: Tensor) -> Tensor:
        if tensor.ndim or tensor.is_floating_point():
            return tensor.clone()
        return tensor.detach()

    return tree.map_tensors(copy, result)
