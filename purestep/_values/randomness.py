"""Randomness as a function of the state, drawn through the ordinary global generators."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from purestep import _torch
from purestep._values.per_thread import PerThread
from purestep._values.state import TrainState
from purestep._values.tracing import PROCESS_LOCK, current_tracer

Bits = TypeVar("Bits", int, Tensor)
LOW_32 = 2**32 - 1
# Makes `randomness` give ``replacement(key)``, to draw as a graph would.
_replacement: PerThread[Callable[[Tensor], Any]] = PerThread()
replaced_by = _replacement.set_to
_NO_LOCK = contextlib.nullcontext()
_TWISTER_BYTES = 625 * 4  # 624 words and a position


def scramble(bits: Bits) -> Bits:
    """A bijection of 32-bit values in which each input bit flips about half of the output.

    The multipliers are below 2³¹, so the products fit a signed 64-bit integer on any backend.
    """
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & LOW_32
    return bits ^ (bits >> 15)


def derive_key(seed: Bits, count: Bits, stream: str) -> Bits:
    """A 63-bit key for one use of a seed."""
    low = scramble((seed & LOW_32) ^ zlib.crc32(stream.encode()))
    high = scramble((seed >> 32) ^ low)
    low = scramble(high ^ (count & LOW_32))
    high = scramble(low ^ (count >> 32) ^ (seed & LOW_32))
    return ((high >> 1) << 32) | low


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return [torch.default_generator, torch.cuda.default_generators[index]]
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    return [torch.default_generator, _AcceleratorGenerator(device)]  # type: ignore[list-item]


class _AcceleratorGenerator:
    """The default generator of a device such as MPS, which has functions but no public object."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.get_state, self.set_state = module.get_rng_state, module.set_rng_state
        self.manual_seed = module.manual_seed


def host_generator_states() -> tuple[Any, Any]:
    """The states of Python's and NumPy's global generators, in a form that compares with ==."""
    numpy_state: dict[str, Any] = dict(np.random.get_state(legacy=False))  # type: ignore[arg-type]
    numpy_state["state"] = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in numpy_state["state"].items()
    }
    return random.getstate(), numpy_state


def generator_states() -> tuple[Any, ...]:
    """The states of the host's three global generators."""
    return torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)


def set_generator_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextlib.contextmanager
def seeded_torch(key: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators, and put them back afterwards."""
    generators = _torch_generators(device)
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(key)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def seed_host(key: int) -> None:
    """Seed the host's three global generators."""
    torch.default_generator.manual_seed(key)
    _seed_python_and_numpy(key)


def _seed_python_and_numpy(key: int) -> None:
    # Other keys, or the three Mersenne Twisters could give related numbers.
    random.seed(key + 1)
    np.random.seed((key >> 32) ^ (key & LOW_32) ^ 1)


def _numpy_restorer() -> Callable[[], None]:
    """A function that puts NumPy's global generator back as it is now.

    get_state and set_state take longer than a small model's step, so the usual case copies bytes.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    address = bits.ctypes.state_address
    saved = ctypes.string_at(address, _TWISTER_BYTES)
    # Normals come in pairs. If drawing one moves nothing, it was the spare, which must go back.
    drawn = np.random.standard_normal()
    spare = (
        {"has_gauss": 1, "gauss": drawn} if ctypes.string_at(address, len(saved)) == saved else {}
    )

    def restore() -> None:
        np.random.seed(0)  # drops any newer spare
        ctypes.memmove(bits.ctypes.state_address, saved, len(saved))
        if spare:
            np.random.set_state(np.random.get_state(legacy=False) | spare)  # type: ignore[operator]

    return restore


@contextlib.contextmanager
def seeded(key: int, device: torch.device, lock: Any = _NO_LOCK) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, and put them back afterwards."""
    with lock, seeded_torch(key, device):
        python_state, restore_numpy = random.getstate(), _numpy_restorer()
        try:
            _seed_python_and_numpy(key)
            yield
        finally:
            random.setstate(python_state)
            restore_numpy()


def randomness(state: TrainState, stream: str = "") -> contextlib.AbstractContextManager[object]:
    """A context in which random numbers depend only on the seed, step, rank and ``stream``.

    Code inside uses the global generators as usual; they are as before when it ends. Give each
    use within one step its own ``stream``.

    >>> state = ps.init_state(nn.Linear(1, 1), optim.sgd(0.1))
    >>> def noise(state):
    ...     with ps.randomness(state, "noise"):
    ...         return torch.randn(3)
    >>> torch.equal(noise(state), noise(state))
    True
    """
    rank = state.ranks.rank if state.ranks else 0
    return keyed(state.seed, state.step, f"{stream}@{rank}" if rank else stream, state.device)


def keyed(
    seed: Tensor, step: Tensor, stream: str, device: torch.device
) -> contextlib.AbstractContextManager[object]:
    """`randomness` for any count, the same on all ranks."""
    # Under vmap one key serves all members, as vmap itself gives each its own numbers.
    seed, step = _torch.unwrap_func_tensor(seed), _torch.unwrap_func_tensor(step)
    if seed.ndim or step.ndim:
        members = torch.arange(seed.numel(), device="cpu")
        seed = (derive_key(seed.flatten(), members, "member") & LOW_32).sum()
        seed, step = (_torch.unwrap_func_tensor(value) for value in (seed, step.max()))
    tracer = current_tracer()
    if tracer is not None:
        return tracer.randomness(_torch.unwrap_func_tensor(derive_key(seed, step, stream)))
    if (replacement := _replacement.get()) is not None:
        return replacement(derive_key(seed, step, stream))
    return seeded(derive_key(host_integer(seed), host_integer(step), stream), device, PROCESS_LOCK)


def host_integer(count: Tensor) -> int:
    """The value of a counter that lives on the host."""
    if not _torch.is_observed():
        return int(count)
    with _torch.without_modes():  # it is no part of the computation that a mode looks at
        return int(count)
