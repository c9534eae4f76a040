"""Moving a run between a ``torch.optim`` optimizer and a state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from purestep._module.gathering import placement_of
from purestep._module.layout import ModuleLayout, held
from purestep._module.lock import LOCK
from purestep._values import checks, tree
from purestep._values.state import TrainState, frozen_names, is_accumulating, require_state
from purestep._values.transform_state import TransformState, is_transform_state
from purestep.optim._hyperparams import _transform_states
from purestep.optim._interop import handover, paired_moments
from purestep.optim._interop.inventory import UnstorableError

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def import_state(
    state: TrainState,
    model: nn.Module,
    torch_optimizer: torch.optim.Optimizer,
    *,
    group: str | None = None,
    updates: int | None = None,
) -> TrainState:
    """A state with copies of the moments and counts of a torch optimizer over ``model``.

    Call ``init`` once the model has its trained weights. Schedules go on from the optimizer's
    count. SGD and Muon keep none, so tell their schedules the number of ``updates``. The state
    keeps its own hyperparameters, and a warning lists those that differ. Where two phases train one
    parameter, ``group`` names the phase.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> model(torch.ones(2)).backward(), optimizer.step()
    (None, None)
    >>> state = optim.import_state(ps.init_state(model, optim.adamw()), model, optimizer)
    >>> state.opt_state.counts
    tensor([1, 1])
    """
    count = None
    if updates is not None:
        count = checks.whole_number("updates", updates, least=0)
    with LOCK, torch.no_grad():  # another thread's step may have the model
        pairing = _Pairing("import_state", state, model, torch_optimizer, group)
        if count is None:
            count = pairing.count()
        new = {id(part): pairing.imported(part, names, count) for part, names in pairing.holders()}
        clocks = [part for part in pairing.related() if part.hyper.count is not None]
        notices = []
        if count is not None:
            for part in clocks:
                own = new.get(id(part), part)
                counted = torch.full_like(part.hyper.count, count)  # type: ignore[arg-type]
                hyper = dataclasses.replace(own.hyper, count=counted)
                new[id(part)] = dataclasses.replace(own, hyper=hyper)
        elif clocks:
            notices.append(
                "It has no count of steps, so the state's schedules stay where they are. "
                "Pass updates=, the number of its steps so far."
            )
        pairing.tell(*notices, *pairing.left_behind())
    parts, structure = tree.flatten(state.opt_state, is_transform_state)
    return state.replace(opt_state=structure.unflatten(new.get(id(part), part) for part in parts))


def export_state(
    state: TrainState, model: nn.Module, torch_optimizer: Optimizer, *, group: str | None = None
) -> Optimizer:
    """Puts copies of a state's moments and counts into a torch optimizer over ``model``.

    It returns that optimizer. The weights go separately: make ``model`` with `to_module`. The
    optimizer keeps its own hyperparameters, and a warning lists those that differ. Where two phases
    train one parameter, ``group`` names the phase.

    >>> init, step = ps.make_step(model := nn.Linear(2, 1), lambda m, x: m(x).sum(), optim.adamw())
    >>> state, _ = step(init(), torch.ones(1, 2))
    >>> model = ps.to_module(model, state)
    >>> optimizer = optim.export_state(state, model, torch.optim.AdamW(model.parameters()))
    >>> optimizer.state[model.bias]["step"]
    tensor(1.)
    """
    with LOCK, torch.no_grad():
        pairing = _Pairing("export_state", state, model, torch_optimizer, group)
        # Every check comes before the first write.
        writes = [pairing.exporter(part, names) for part, names in pairing.holders()]
        pairing.tell(*pairing.unscheduled())
        with pairing.refusing():
            for write in writes:
                write()
    return torch_optimizer


def _is_within(inner: str, outer: str) -> bool:
    return not outer or f"{inner}/".startswith(f"{outer}/")


class _Pairing:
    """Which transform of a state trains each of a torch optimizer's parameters."""

    def __init__(
        self, caller: str, state: TrainState, model: nn.Module, optimizer: Any, group: str | None
    ) -> None:
        require_state(state, f"{caller}(state, model, torch_optimizer)")
        if placement_of(state):
            raise ValueError(
                f"{caller} needs full moments, but this state is sharded over a mesh. Call it in "
                "one process, and carry the state over with ps.save and ps.load."
            )
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"{caller} takes an optimizer such as torch.optim.AdamW(model.parameters()), but "
                f"got {optimizer!r:.60}. Load a state_dict into one first."
            )
        if is_accumulating(state):
            raise ValueError(
                "This state has gradients that wait for the end of an accumulation, which "
                f"{caller} would lose. Apply them first: state, _ = step.flush(state)."
            )

        self._state = state
        self._optimizer = optimizer
        self.title = type(optimizer).__name__
        self._caller = caller

        layout = ModuleLayout(model)
        layout.check_state(state.params, state.buffers)
        names = {param: name for name, param in held(layout.params).items()}
        groups = {param: one for one in optimizer.param_groups for param in one["params"]}
        strangers = [tree.describe(param) for param in groups if param not in names]
        if strangers:
            raise ValueError(
                f"This {self.title} has parameters that are not the model's: "
                f"{tree.listing(strangers, 3)}. Pass the very model that it was built over."
            )
        self._params = {names[param]: param for param in groups}
        self._groups = {names[param]: one for param, one in groups.items()}

        everywhere = list(_transform_states(state.opt_state))
        self._parts = [(k, p) for k, p in everywhere if group is None or f"/{group}/" in f"/{k}/"]
        if group is not None and not self._parts:
            keys = tree.listing(dict.fromkeys(repr(key) for key, _ in everywhere if key)) or "none"
            raise ValueError(f"This state has no group {group!r}. Its groups are: {keys}.")
        holders = {name: self._holder(name) for name in self._params}
        self._holders = {name: holder for name, holder in holders.items() if holder}
        if not self._holders:
            raise ValueError(
                f"No built-in optimizer or from_torch in this state trains any of this "
                f"{self.title}'s parameters: {tree.listing(self._params)}."
            )

    def _holder(self, name: str) -> tuple[str, TransformState] | None:
        """The transform that keeps a parameter's moments, with its group's key."""
        having = [(key, part) for key, part in self._parts if name in part.slots]
        keeping = [(key, part) for key, part in having if part.slots[name]]
        if len(keeping) > 1:
            raise ValueError(
                f"{len(keeping)} transforms in this state keep moments for {name}, and a torch "
                "optimizer matches only one. If they are in different phases, name one with "
                f"group=. Otherwise make the step with optim.from_torch({self.title}, ...)."
            )
        return next(iter(keeping or having), None)

    def holders(self) -> list[tuple[TransformState, list[str]]]:
        found: dict[TransformState, list[str]] = {}
        for name, (_, part) in self._holders.items():
            found.setdefault(part, []).append(name)
        return list(found.items())

    def related(self) -> list[TransformState]:
        """The transforms in a chain with the holders, such as clipping or a scheduled factor."""
        keys = {key for key, _ in self._holders.values()}
        others = [key for key, part in self._parts if key not in keys and any(part.slots.values())]
        return [
            part
            for key, part in self._parts
            if any(_is_within(own, key) or _is_within(key, own) for own in keys)
            and key not in others
        ]

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except UnstorableError as error:
            raise ValueError(
                f"{self._caller} cannot match this {self.title} with the state: {error}."
            ) from None

    def _keys(self, part: TransformState, name: str) -> dict[str, str]:
        own = self._optimizer, self._groups[name], name, self._params[name], part.slots[name]
        keys = paired_moments.paired_keys(*own)
        paired_moments.check_momentum(self._optimizer, name, self._hyperparams(name))
        return keys

    def count(self) -> int | None:
        """The optimizer's number of steps, if it has one."""
        owns = [self._optimizer.state.get(param, {}) for param in self._params.values()]
        holders = (*owns, *self._optimizer.param_groups)
        counts = [int(own["step"]) for own in holders if "step" in own]
        return max(counts, default=None)

    def imported(self, part: TransformState, names: list[str], total: int | None) -> TransformState:
        """A transform's state with torch's moments and counts for these parameters."""
        if handover.is_wrapped(part):
            with self.refusing():
                params = {name: self._params[name] for name in names}
                return handover.imported(part, self._optimizer, params)
        slots = dict(part.slots)
        counts = _counts_of(part)
        for name in names:
            own = self._optimizer.state.get(self._params[name], {})
            fill = self._groups[name].get("initial_accumulator_value", 0.0)
            keys = self._keys(part, name)
            slots[name] = {
                key: paired_moments.imported(f"{key} of {name}", like, own.get(keys[key]), fill)
                for key, like in part.slots[name].items()
            }
            is_started = own.get("momentum_buffer") is not None
            counts[name] = int(own.get("step", (total or 1) if is_started else 0))
        vector = None if part.counts is None else part.counts.new_tensor([*counts.values()])
        return dataclasses.replace(part, slots=slots, counts=vector)

    def exporter(self, part: TransformState, names: list[str]) -> Callable[[], None]:
        """Checks that torch can take a transform's state, and gives the function that writes it."""
        if handover.is_wrapped(part):
            with self.refusing():
                params = {name: self._params[name] for name in names}
                return handover.exporter(part, self._optimizer, params, self._state.params)
        states = {}
        counts = _counts_of(part)
        for name in names:
            param = self._params[name]
            keys = self._keys(part, name)
            own = {keys[k]: paired_moments.exported(v, param) for k, v in part.slots[name].items()}
            count = self._uncounted() if part.counts is None else counts[name]
            own |= paired_moments.exported_count(self._optimizer, self._groups[name], param, count)
            # torch makes a state on the first gradient, except in Adagrad's constructor.
            is_kept = count or part.counts is None or "sum" in own
            states[param] = own if is_kept else {}
        return functools.partial(handover.put_states, self._optimizer, states)

    def _uncounted(self) -> int:
        """For an optimizer whose formula needs no count, such as RMSprop."""
        clocks = [int(part.hyper.count) for part in self.related() if part.hyper.count is not None]
        return max(clocks, default=int(self._state.step))

    def _hyperparams(self, name: str) -> dict[str, Tensor | None]:
        """Those that apply to a parameter. One that follows a schedule is None."""
        key, holder = self._holders[name]
        near = [part for at, part in self._parts if _is_within(key, at) or name in part.slots]
        values: dict[str, Tensor | None] = {}
        for part in (holder, *(part for part in near if name in part.slots or not part.slots)):
            values = {**part.hyper.constants, **dict.fromkeys(part.hyper.scheduled), **values}
        return values

    def tell(self, *notices: str) -> None:
        """Warns once, of these and of all that differs between the two sides."""
        differences: dict[str, list[str]] = {}
        for name in self._holders:
            theirs = paired_moments.numbers_of(self._groups[name])
            for key, value in self._hyperparams(name).items():
                ours = None if value is None or key not in theirs else float(value)
                if ours is not None and not math.isclose(ours, theirs[key], rel_tol=1e-6):
                    text = f"{key} is {theirs[key]:.7g} there but {ours:.7g} in the state"
                    differences.setdefault(text, []).append(name)
        found = [f"{text}, for {tree.listing(names, 3)}" for text, names in differences.items()]
        told = list(notices)
        if found:
            told.append(
                f"It has other hyperparameters, and each side keeps its own: {'; '.join(found)}."
            )
        lacking = [n for part, _ in self.holders() for n in part.slots if n not in self._params]
        if lacking:
            told.append(f"The state also trains {tree.listing(lacking)}, which it does not have.")
        frozen = frozen_names(self._state)
        alone = [name for name in self._params if name not in (*self._holders, *frozen)]
        if alone:
            told.append(f"The state has no optimizer's moments for its {tree.listing(alone)}.")
        if told:
            checks.warn(f"{self._caller} with a torch {self.title}: " + " ".join(told))

    def left_behind(self) -> Iterator[str]:
        """What an import does not bring along."""
        weights = self._state.params
        stepped = self._optimizer.state
        moved = [n for n in self._holders if not _is_copy(weights[n], self._params[n])]
        if moved:
            yield (
                f"The state's weights are not the model's, as in {tree.listing(moved, 3)}. "
                "Call init() after the model has its trained weights."
            )
        frozen = [name for name in frozen_names(self._state) if name in self._params]
        states = {name: stepped.get(self._params[name]) for name in frozen}
        lost = [name for name, own in states.items() if own and own.get("step", 1)]
        if lost:
            yield f"The moments of the frozen {tree.listing(lost)} are dropped."

    def unscheduled(self) -> Iterator[str]:
        """What an export does not bring along."""
        keys = {
            key: None
            for name in self._holders
            for key, value in self._hyperparams(name).items()
            if value is None and not (key == "lr" and "initial_lr" in self._groups[name])
        }
        if keys:
            yield (
                f"{tree.listing(keys)} follows a schedule in the state, which stays behind. Give "
                f"the optimizer a scheduler that is at step {self._uncounted()}."
            )


def _counts_of(part: TransformState) -> dict[str, int]:
    if part.counts is None:
        counts = [0] * len(part.slots)
    else:
        counts = part.counts.tolist()
    return dict(zip(sorted(part.slots), counts, strict=True))


def _is_copy(weight: Tensor, param: Tensor) -> bool:
    return torch.equal(weight, param.to(weight))
