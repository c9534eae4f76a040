"""Every export and its signature is in exports.txt, so that a change to one shows as a diff.

After a change that is meant: python tests/test_exports.py > tests/exports.txt
"""

import dataclasses
import difflib
import inspect
import sys
from pathlib import Path

import torch

import purestep as ps

CALLED_BY_SYNTAX = (
    *("__call__", "__iter__", "__len__", "__getitem__", "__contains__", "__or__"),
    *("__float__", "__format__", "__add__", "__radd__", "__mul__", "__rmul__"),
)
_OF_RANKS = ("data_rank", "data_size", "device", "rank", "size")
# Of these, only what the docs name is stable.
PROMISED = {
    "Sums": ("is_due",),
    "Proposal": ("replace", "state"),
    "Total": ("grads", "loss", "norm", "with_grads"),
    "DataParallel": (*_OF_RANKS, "exchange", "shard_optimizer", "sync_batch_norm"),
    "Mesh": _OF_RANKS,
}


class Shown(str):
    __repr__ = str.__str__


def shown(default):
    """A default, without an address or anything else that differs between processes."""
    if default is inspect.Parameter.empty:
        return default
    if isinstance(default, bool | int | float | str | tuple | torch.dtype | None):
        return Shown(repr(default))
    return Shown(f"<{getattr(default, '__name__', type(default).__name__)}>")


def signature(function, skip=0):
    """Names, kinds and defaults, without annotations and private parameters."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def is_ours(cls):
    return cls.__module__.startswith("purestep.")


def members(name, cls, example=None):
    """What a class has from purestep. Only an ``example`` shows what ``__init__`` sets."""
    found = dict.fromkeys(vars(example) if hasattr(example, "__dict__") else (), "")
    for base in filter(is_ours, reversed(cls.__mro__)):
        for key, member in vars(base).items():
            if isinstance(member, staticmethod | classmethod):
                found[key] = signature(getattr(cls, key))
            else:
                found[key] = signature(member, skip=1) if inspect.isfunction(member) else ""
    if dataclasses.is_dataclass(cls):
        found |= {field.name: "" for field in dataclasses.fields(cls)}
    public = [key for key in found if not key.startswith("_") or key in CALLED_BY_SYNTAX]
    return [f"{name}.{key}{found[key]}" for key in sorted(public)]


def described(name, cls, example):
    is_built = inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)
    bases = [base.__name__ for base in cls.__mro__[1:] if is_promised(base)]
    head = f"class {name}{signature(cls) if is_built else ''}"
    return [f"{head} extends {', '.join(bases)}" if bases else head, *members(name, cls, example)]


def is_promised(base):
    """A base that users may catch or test for."""
    if base.__module__ == "builtins":
        return base not in (object, BaseException, Exception)
    return any(base.__name__ in module.__all__ for _, module in modules("ps", ps))


def modules(name, module):
    yield name, module
    for key in sorted(module.__all__):
        if inspect.ismodule(inner := getattr(module, key)):
            yield from modules(f"{name}.{key}", inner)


def handed_out():
    """Objects that users get and touch, whether or not their classes are exported."""
    seen = {}

    class Maker(ps.GradientMaker):
        def gradients(self, objective, state):
            seen["Objective"], seen["Gradients"] = objective, objective()
            return seen["Gradients"]

    parts = torch.nn.Linear(1, 1), lambda model, batch: model(batch).sum(), ps.optim.sgd()
    (init, step), plan = ps.make_step(*parts), ps.stages.Plan(*parts, grads=Maker())
    state, batch = ps.stages.init(plan), torch.ones(2, 1)
    sums = ps.stages.accumulate(plan, state, ps.stages.differentiate(plan, state, batch), batch)
    total = ps.stages.precondition(plan, state, ps.stages.reduce(plan, state, sums))
    return seen | {
        "Sums": sums,
        "Total": total,
        "Proposal": ps.stages.optimize(plan, state, total),
        "Step": step,
        "Step.evaluate": step.evaluate,
        "Jitted": ps.jit(step),
        "Vmapped": ps.vmap(step),
        "DataParallel": ps.parallel.data_parallel(),
        "Mesh": ps.parallel.mesh(),
        "Estimate": ps.parallel.estimate(*parts, batch),
        "Batches": ps.data.batches(batch, 2),
        "FrozenMap": init().params,
        "LossScale": ps.Precision(torch.float16).init("cpu"),
    }


def listing():
    examples, lines = handed_out(), []
    run = ps.hooks.Run(ps.TrainState({}), None)
    for prefix, module in modules("ps", ps):
        lines.append(f"module {prefix}")
        for key in sorted(module.__all__):
            name, value = f"{prefix}.{key}", getattr(module, key)
            if inspect.isclass(value):
                lines += described(name, value, run if value is ps.hooks.Run else None)
            elif not inspect.ismodule(value):
                lines.append(f"{name}{signature(value) if callable(value) else ''}")
    for name, example in sorted(examples.items()):
        own = members(name, type(example), example)
        if name in PROMISED:
            own = [line for line in own if line.partition("(")[0].split(".")[1] in PROMISED[name]]
        carried = [f"{name}.{key}" for key in ("evaluate", "flush") if hasattr(example, key)]
        lines += [f"returned {name}", *own]
        lines += [line for line in carried if not any(o.startswith(line) for o in own)]
    return lines


def test_the_exports_are_those_on_record():
    recorded = Path(__file__).with_name("exports.txt").read_text("utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(recorded, listing(), "exports.txt", "now", n=0))
    assert not changes, f"{changes}\n\n{__doc__}"


def test_no_public_module_is_left_out():
    folder = Path(ps.__file__).parent
    files = [file.relative_to(folder).with_suffix("") for file in folder.rglob("*.py")]
    found = {".".join(("ps", *file.parts)) for file in files}
    public = {name.removesuffix(".__init__") for name in found}
    public = {name for name in public if "._" not in name and "ps.examples" not in name}
    assert public - {"ps.pickled"} == dict(modules("ps", ps)).keys()


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in listing())
