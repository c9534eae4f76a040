"""English that comes with Python: the language reference, and the standard library's docstrings."""

import ast
import random
import re
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

ALPHABET = 128
_PACKAGES = "asyncio collections concurrent email http importlib json logging unittest urllib xml"
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def _docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = (path for name in _PACKAGES.split() for path in (library / name).rglob("*.py"))
    for path in (*library.glob("*.py"), *packages):
        with tokenize.open(path) as source:
            nodes = [ast.parse(source.read())]
        for node in nodes:  # grows meanwhile
            nodes += [child for child in node.body if isinstance(child, _DOCUMENTED)]
            yield ast.get_docstring(node) or ""


def texts(held_out: int) -> tuple[Tensor, Tensor]:
    """ASCII codes to train on, and about ``held_out`` others. No paragraph occurs twice."""
    parts = (part for text in (*topics.values(), *_docstrings()) for part in text.split("\n\n"))
    plain = (" ".join(part.encode("ascii", "ignore").decode().split()) for part in parts)
    # Four words in a row tell prose from most tables and code.
    paragraphs = sorted({part for part in plain if re.search(r"([a-z]+ ){4}", part)})
    random.Random(0).shuffle(paragraphs)
    text = "\n".join(paragraphs).encode()
    codes = torch.tensor(list(text))
    cut = text.index(b"\n", held_out)
    return codes[cut:], codes[:cut]
