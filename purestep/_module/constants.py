"""Telling an attribute that every call would set alike from one that remembers the calls before.

Each call starts from the same attributes, so a counter, too, ends every call with the same value.
Only the model's code tells the two apart.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_DESCRIPTIONS = (str, torch.dtype, torch.device, torch.Size)  # nobody counts in these


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, (int, float, torch.SymInt, *_DESCRIPTIONS))


def remembers(modules: Iterable[nn.Module], key: str, was_unset: bool, value: object) -> bool:
    """Whether a call might go another way for finding the constant that an earlier one set."""
    if was_unset and isinstance(value, _DESCRIPTIONS):
        return False
    uses = [_uses(code, key) for code in _code_of(modules)]
    if not any("s" in use for use in uses):
        return True  # set by code elsewhere
    if not any(re.search("(^|j)[nr]", use) for use in uses):
        return False  # never read, or only just after it is set
    # As in `if self.width is None: self.width = ...`. A flag would guard other work as well.
    is_lazy = was_unset and not isinstance(value, bool)
    return not (is_lazy and all(re.fullmatch("j*nj*s[^s]*|[^s]*", use) for use in uses))


def _code_of(modules: Iterable[nn.Module]) -> Iterator[types.CodeType]:
    kinds = {kind for module in modules for kind in type(module).__mro__} - {nn.Module, object}
    members: list[Any] = [
        value for kind in kinds for name, value in vars(kind).items() if name != "__init__"
    ]
    members += [value for module in modules for value in vars(module).values()]
    members = [member.fget if isinstance(member, property) else member for member in members]
    functions = (inspect.unwrap(f) for f in members if isinstance(f, types.FunctionType))
    waiting = [f.__code__ for f in functions if isinstance(f, types.FunctionType)]
    while waiting:
        yield (code := waiting.pop())
        waiting += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


def _uses(code: types.CodeType, key: str) -> str:
    """In order: s where it sets the attribute, n tests it for None, r reads it, and j branches."""
    if key not in code.co_names and key not in code.co_consts:
        return ""
    letters = ""
    for op, following in itertools.pairwise(dis.get_instructions(code)):
        letters += "j" * op.is_jump_target
        if op.opname == "STORE_ATTR" and op.argval == key:
            letters += "s"
        elif op.opname in ("LOAD_ATTR", "LOAD_CONST") and op.argval == key:
            letters += "n" if following.opname.endswith("_NONE") else "r"
    return letters
