"""Write the pages in reference/ from the docstrings of everything that purestep exports."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import purestep as ps

FOLDER = Path(__file__).with_name("reference")
INDEX = "README.md"  # the name that a browser of the repository shows under the folder
NOTE = (
    "`make api` writes this page from the docstrings. Examples assume `import torch`, "
    "`from torch import nn`, `import purestep as ps` and `from purestep import optim`."
)


class Subject(NamedTuple):
    """A page. ``names`` are attributes of ``ps``, and a module stands for all that it exports."""

    title: str
    guide: str
    names: str


SUBJECTS = {
    "step": Subject(
        "The step",
        "step.md",
        "make_step make_eval Context Mean Precision EMA Phase Window PurestepWarning",
    ),
    "stages": Subject(
        "A step of your own",
        "stages.md",
        "stages value_and_grad init_state randomness select all_finite",
    ),
    "state": Subject("The state", "tour.md", "TrainState to_module"),
    "compiling": Subject("Compiling", "compiling.md", "jit TraceError"),
    "transforms": Subject("Transforms of a step", "transforms.md", "vmap stack unstack scan"),
    "loop": Subject("The loop", "loop.md", "fit evaluate"),
    "outputs": Subject("Outputs", "outputs.md", "make_apply predict"),
    "checkpoints": Subject("Checkpoints", "checkpoints.md", "save load CheckpointError"),
    "optim": Subject("Optimizers", "optimizers.md", "optim"),
    "schedules": Subject("Schedules", "optimizers.md#schedules", "optim.schedules"),
    "curvature": Subject("Second-order methods", "curvature.md", "curvature GradientMaker"),
    "per-example": Subject("Per-example clipping", "per-example.md", "per_example"),
    "metrics": Subject("Metrics", "step.md#metrics", "metrics"),
    "augment": Subject("Augmentation", "step.md#augmentation", "augment"),
    "data": Subject("Data", "loop.md#data", "data"),
    "hooks": Subject("Hooks", "loop.md#hooks", "hooks"),
    "loggers": Subject("Loggers", "logging.md", "loggers"),
    "parallel": Subject("Several devices", "parallel.md", "parallel"),
    "debug": Subject("Debugging", "faq.md#the-loss-is-nan", "debug"),
    "testing": Subject("Testing", "testing.md", "testing"),
}


def signature(function: Any) -> str:
    """Without annotations, `self` and private parameters."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def paragraphs(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            parts = (entry.partition(": ") for entry in entries)
            yield "\n".join(f"- `{name}`: {prose(text)}" for name, _, text in parts)
        else:
            yield prose(paragraph)


def prose(text: str) -> str:
    parts = " ".join(text.split()).replace("``", "`").split("`")
    parts[::2] = (part.replace("*", r"\*").replace("<", r"\<") for part in parts[::2])
    return "`".join(parts)


def members(cls: type) -> Iterator[str]:
    """Overridden methods have no docstring: their base class explains them."""
    for name, member in vars(cls).items():
        is_method = inspect.isfunction(member)
        if (is_method or isinstance(member, property)) and name[0] != "_" and member.__doc__:
            yield f"- `.{name}{signature(member) if is_method else ''}`: {prose(member.__doc__)}"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"## `{name}`"
    is_class = inspect.isclass(value)
    if not is_class or dataclasses.is_dataclass(value) or inspect.isfunction(value.__init__):
        yield f"```text\n{name}{signature(value)}\n```"
    yield from paragraphs(inspect.cleandoc(value.__doc__))
    if is_class and (listed := "\n".join(members(value))):
        yield listed


def exports(prefix: str = "ps", module: ModuleType = ps) -> dict[str, Any]:
    """All that a module exports, by full name. Its modules are there, with their own exports."""
    found = {}
    for key in sorted(module.__all__, key=str.lower):
        value = found[f"{prefix}.{key}"] = getattr(module, key)
        if inspect.ismodule(value):
            found |= exports(f"{prefix}.{key}", value)
    return found


def contents(subject: Subject, public: dict[str, Any]) -> list[str]:
    """A page's exports in order. A module is followed by its own, but for its modules."""
    listed = []
    for name in (f"ps.{name}" for name in subject.names.split()):
        if name not in public:
            raise LookupError(f"SUBJECTS in docs/write_api.py has {name}, which is no export.")
        inside = (other for other in public if other.rpartition(".")[0] == name)
        listed += [name, *(other for other in inside if not inspect.ismodule(public[other]))]
    return listed


def links(names: list[str], public: dict[str, Any], file: str = "") -> str:
    return ", ".join(
        f"[`{name.rpartition('.')[2]}`]({file}#{name.replace('.', '').lower()})"
        for name in names
        if not inspect.ismodule(public[name])
    )


def page(subject: Subject, names: list[str], public: dict[str, Any]) -> Iterator[str]:
    yield f"# Reference: {subject.title[0].lower()}{subject.title[1:]}"
    yield f"[All subjects]({INDEX}) · [Guide](../{subject.guide})"
    yield NOTE
    yield f"On this page: {links(names, public)}."
    for name in names:
        if inspect.ismodule(value := public[name]):
            yield from paragraphs(inspect.cleandoc(value.__doc__ or ""))
        else:
            yield from entry(name, value)


def index(listed: dict[str, list[str]], public: dict[str, Any]) -> Iterator[str]:
    yield "# API reference"
    yield NOTE
    rows = ["| Subject | In | Names |", "|---|---|---|"]
    for file, names in listed.items():
        homes = (name.rpartition(".")[0] for name in names if not inspect.ismodule(public[name]))
        where = ", ".join(f"`{home}`" for home in dict.fromkeys(homes))
        title = SUBJECTS[file].title
        rows.append(f"| [{title}]({file}.md) | {where} | {links(names, public, f'{file}.md')} |")
    yield "\n".join(rows)


def pages() -> dict[str, str]:
    """The text of each file in the folder, by name."""
    public = exports()
    listed = {file: contents(subject, public) for file, subject in SUBJECTS.items()}
    placed = [name for names in listed.values() for name in names]
    if odd := [name for name in public if placed.count(name) != 1]:
        raise LookupError(f"Give {', '.join(odd)} one subject, in SUBJECTS in docs/write_api.py.")
    blocks = {f"{file}.md": page(SUBJECTS[file], names, public) for file, names in listed.items()}
    blocks[INDEX] = index(listed, public)
    return {name: "\n\n".join(parts) + "\n" for name, parts in blocks.items()}


if __name__ == "__main__":
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in written.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
