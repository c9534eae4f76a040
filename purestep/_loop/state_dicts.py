"""The ``state_dict`` of a hook, a logger or a loader, on its way into a checkpoint."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from purestep._checkpoint import codec
from purestep._hosts import Hosts
from purestep._values import checks, tree


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class UserObjects:
    """Saves and loads some objects, each of which is given with the name of its class."""

    def __init__(self, hosts: Hosts, objects: Iterable[tuple[str, Stateful]]) -> None:
        self._hosts = hosts
        # Numbered within a class, so that adding a hook disturbs no other.
        self._named: dict[str, Stateful] = {}
        counts: collections.Counter[str] = collections.Counter()
        for kind, stateful in objects:
            self._named[f"{kind}/{counts[kind]}"] = stateful
            counts[kind] += 1

    def check(self) -> None:
        for name, stateful in self._named.items():
            check(_kind(name), stateful.state_dict)

    def state_dict(self, error: BaseException | None) -> dict[str, Any]:
        """Rank 0's values, and for each rank those in which it differs."""
        hosts = self._hosts
        own = {}
        for name, stateful in self._named.items():
            value = take(_kind(name), stateful.state_dict, error)
            if value is not None:
                own[name] = value
        if hosts.size == 1:
            return {"observers": own}

        digests = {name: codec.digest(value, name) for name, value in own.items()}
        first = hosts.gather(digests)[0]
        differing = {name: own[name] for name in own if digests[name] != first.get(name)}
        return {"observers": own, "observers_by_rank": hosts.gather(portable(differing))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        values = saved["observers"]
        by_rank = saved.get("observers_by_rank", [])
        if len(by_rank) == self._hosts.size:
            values = values | by_rank[self._hosts.rank]
        else:
            self._warn_of_lost_values(by_rank)
        for name, stateful in self._named.items():
            if name in values:
                stateful.load_state_dict(values[name])

    def _warn_of_lost_values(self, by_rank: list[dict[str, Any]]) -> None:
        kinds = {_kind(name) for own in by_rank for name in own if name in self._named}
        kinds.discard("Jitted")  # on other ranks a run has other bits in any case
        if kinds:
            checks.warn(
                f"{tree.listing(sorted(kinds))} kept other values on each of {len(by_rank)} ranks, "
                f"and all {self._hosts.size} now get rank 0's. To keep them, resume on "
                f"{len(by_rank)}."
            )


def _kind(name: str) -> str:
    return name.partition("/")[0]


def check(name: str, state_dict: Callable[[], Any]) -> None:
    """Raises if the value cannot be stored. Call it before the first step, so nothing is lost."""
    try:
        value = state_dict()
    except Exception as error:  # no more than a warning, as it may work once there are steps
        checks.warn(
            f"{name}.state_dict() raises before the first step, so an early checkpoint would "
            f"fail. Make it work from the start. {type(error).__name__}: {error}"
        )
    else:
        _encoded(name, value)


def take(name: str, state_dict: Callable[[], Any], error: BaseException | None) -> Any:
    """If an ``error`` is ending the run, a value that fails is None, so that the rest is saved."""
    try:
        value = state_dict()
        _encoded(name, value)
    except Exception:
        if error is None:
            raise
        error.add_note(f"The checkpoint lacks {name}.state_dict(), which could not be saved.")
        return None
    return value


def portable(value: Any) -> Any:
    """As a checkpoint gives it back: on the host, and of types that can be sent to another rank."""
    encoded, tensors = _encoded("", value)
    return codec.decode(encoded, {key: tensor.detach().cpu() for key, tensor in tensors.items()})


def _encoded(name: str, value: Any) -> tuple[Any, dict[str, Tensor]]:
    where = f"{name}.state_dict()"
    tensors: dict[str, Tensor] = {}
    encoded = codec.encode(value, tensors, where)
    if any(tensor.layout is not torch.strided or tensor.is_meta for tensor in tensors.values()):
        raise TypeError(f"{where} holds a sparse or meta tensor. A checkpoint stores dense ones.")
    return encoded, tensors
