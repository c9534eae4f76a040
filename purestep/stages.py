"""The stages of an update, for a step of your own. `make_step` is their composition.

>>> plan = ps.stages.Plan(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd(0.5))
>>> state, batch = ps.stages.init(plan), torch.ones(4, 2)
>>> found = ps.stages.differentiate(plan, state, batch)
>>> sums = ps.stages.accumulate(plan, state, found, batch)
>>> total = ps.stages.precondition(plan, state, ps.stages.reduce(plan, state, sums))
>>> state, outcome = ps.stages.commit(plan, state, ps.stages.optimize(plan, state, total))
>>> state, metrics = ps.stages.finish(plan, state, outcome)
>>> int(ps.stages.advance(plan, state, batch).step), float(metrics["lr"])
(1, 0.5)
"""

from purestep._step.plan import Plan, init
from purestep._step.stages import (
    accumulate,
    advance,
    commit,
    differentiate,
    finish,
    hold,
    optimize,
    precondition,
    reduce,
    waiting,
)

__all__ = [
    "Plan",
    "accumulate",
    "advance",
    "commit",
    "differentiate",
    "finish",
    "hold",
    "init",
    "optimize",
    "precondition",
    "reduce",
    "waiting",
]
