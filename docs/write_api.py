"""Write api.md from the docstrings of everything that purestep exports."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import purestep as ps

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

`make api` writes this page from the docstrings. Examples assume `import torch`, \
`from torch import nn`, `import purestep as ps` and `from purestep import optim`."""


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
    yield f"### `{name}`"
    is_class = inspect.isclass(value)
    if not is_class or dataclasses.is_dataclass(value) or inspect.isfunction(value.__init__):
        yield f"```text\n{name}{signature(value)}\n```"
    yield from paragraphs(inspect.cleandoc(value.__doc__))
    if is_class and (listed := "\n".join(members(value))):
        yield listed


def modules(name: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield name, module
    for key in module.__all__:
        if inspect.ismodule(inner := getattr(module, key)):
            yield from modules(f"{name}.{key}", inner)


def page() -> str:
    public = dict(modules("ps", ps))
    blocks = [HEAD, " · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in public)]
    for name, module in public.items():
        blocks += [f"## `{name}`", *paragraphs(inspect.cleandoc(module.__doc__ or ""))]
        for key in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(value := getattr(module, key)):
                blocks += entry(f"{name}.{key}", value)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
