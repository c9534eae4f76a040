"""Which of a state's buffers its module leaves out of its ``state_dict``."""

from __future__ import annotations

from collections.abc import Iterable

from purestep._values.state import TrainState


class NonPersistent(tuple[str, ...]):
    """Their names, as part of a state's structure.

    A state that was built by hand, or that an earlier release pickled, has None in its place.
    That matches any, so that such a state still goes with one from ``init``.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return other is None or tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(None)


def with_non_persistent(state: TrainState, names: Iterable[str]) -> TrainState:
    state = state.replace()
    vars(state)["_non_persistent"] = NonPersistent(sorted(names))
    return state


def non_persistent(state: object) -> NonPersistent | None:
    """None if the state does not know."""
    return state.replace()._non_persistent if isinstance(state, TrainState) else None
