"""Keys from seeds, and the global generators that they seed."""

from __future__ import annotations

import ctypes
import functools
import operator
import random
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from purestep import _torch

Bits = TypeVar("Bits", int, Tensor)
LOW_32 = 2**32 - 1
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
        if device.index is None:
            index = torch.cuda.current_device()
        else:
            index = device.index
        return [torch.default_generator, torch.cuda.default_generators[index]]
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    return [torch.default_generator, _AcceleratorGenerator(device)]  # type: ignore[list-item]


class _AcceleratorGenerator:
    """The default generator of a device such as MPS, which has functions but no public object."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.get_state = module.get_rng_state
        self.set_state = module.set_rng_state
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


def seed_host(key: int) -> None:
    """Seed the host's three global generators."""
    torch.default_generator.manual_seed(key)
    _seed_python_and_numpy(key)


def _seed_python_and_numpy(key: int) -> None:
    # Other keys, or the three Mersenne Twisters could give related numbers.
    random.seed(key + 1)
    np.random.seed((key >> 32) ^ (key & LOW_32) ^ 1)


class SeededTorch:
    """A context that seeds torch's global generators, and puts them back afterwards.

    ``__exit__`` may run twice, or after any part of ``__enter__``.
    """

    _states: Sequence[Tensor] = ()

    def __init__(self, key: int, device: torch.device) -> None:
        self._key = key
        self._generators = _torch_generators(device)

    def __enter__(self) -> None:
        self._states = [generator.get_state() for generator in self._generators]
        try:
            self._seed()
        except BaseException:  # Ctrl-C
            self.__exit__()
            raise

    def _seed(self) -> None:
        for generator in self._generators:
            generator.manual_seed(self._key)

    def __exit__(self, *error: object) -> None:
        for generator, state in zip(self._generators, self._states, strict=False):
            generator.set_state(state)


@functools.lru_cache(maxsize=1)
def _twister_memory(bits: Any) -> memoryview:
    """The state of a ``np.random.MT19937``, through the ctypes interface that NumPy gives it."""
    memory = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    return memoryview(memory).cast("B")


class Seeded(SeededTorch):
    """The same, with the global generators of Python and NumPy too.

    NumPy's own functions to get and set a state take 80 µs, a fifth of a small model's step. So
    this copies the twister's bytes.
    """

    _saved: Sequence[Any] = ()

    def _seed(self) -> None:
        self._python = random.getstate()
        self._bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        saved: list[Any] = []
        self._saved = saved
        if type(self._bits) is np.random.MT19937:
            # Normals come in pairs, and only drawing one shows whether there is a spare. One call
            # of C saves all three, so that no interruption comes between the draw and its record.
            read = _twister_memory(self._bits).tobytes
            calls: Any = read, np.random.standard_normal, read
            saved.extend(map(operator.call, calls))
        else:
            saved.append(np.random.get_state(legacy=False))
        super()._seed()
        _seed_python_and_numpy(self._key)

    def __exit__(self, *error: object) -> None:
        if self._saved:
            random.setstate(self._python)
            self._restore_numpy()
        super().__exit__()

    def _restore_numpy(self) -> None:
        np.random.set_bit_generator(self._bits)  # type: ignore[attr-defined]  # drops any spare
        if len(self._saved) == 1:
            np.random.set_state(self._saved[0])
            return
        before, drawn, after = self._saved
        _twister_memory(self._bits)[:] = before
        if after == before:  # the draw took no bits, so it was a spare
            spare = {"has_gauss": 1, "gauss": drawn}
            np.random.set_state(np.random.get_state(legacy=False) | spare)  # type: ignore[operator]


def host_integer(count: Tensor) -> int:
    """The value of a counter that lives on the host."""
    if not _torch.is_observed():
        return int(count)
    with _torch.without_modes():  # it is no part of the computation that a mode looks at
        return int(count)
