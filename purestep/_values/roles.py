"""What a state knows of its module: which parameters are frozen, and which buffers do not last."""

from __future__ import annotations

from collections.abc import Iterable

from purestep._values.state import TrainState


class Names(tuple[str, ...]):
    """Names of parameters or buffers, as part of a state's structure.

    A state that was built by hand, or that an earlier release pickled, has None in their place.
    That matches any, so that such a state still goes with one from ``init``.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return other is None or tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(None)


NonPersistent = Names  # as older pickles call it


def with_roles(
    state: TrainState, *, non_persistent: Iterable[str], frozen: Iterable[str]
) -> TrainState:
    state = state.replace()
    vars(state).update(_non_persistent=Names(sorted(non_persistent)), _frozen=Names(sorted(frozen)))
    return state


def non_persistent(state: object) -> Names | None:
    """The buffers that ``state_dict`` leaves out. None if the state does not know."""
    if not isinstance(state, TrainState):
        return None
    return state.replace()._non_persistent


def frozen_names(state: object) -> tuple[str, ...]:
    """The parameters that need no gradient. Their memory may be the module's: never write to it."""
    return (state.replace()._frozen if isinstance(state, TrainState) else None) or ()
