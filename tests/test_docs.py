"""The code in the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest
import torch

import purestep as ps
from kit import TESTS

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODULES = [module.name for module in pkgutil.walk_packages(ps.__path__, "purestep.")]
PUBLIC = [
    ps,
    ps.optim.schedules,
    *(value for name in ps.__all__ if hasattr(value := getattr(ps, name), "__all__")),
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ps.jit.__kwdefaults__, "backend", "eager")
    scope = {"__name__": "page"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), scope)


def test_docstring_examples(tmp_path):
    scope = {"ps": ps, "optim": ps.optim, "torch": torch, "nn": torch.nn, "folder": tmp_path}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=scope) for name in MODULES]
    assert (
        sum(result.failed for result in results) == 0
        and sum(result.attempted for result in results) > 100
    )


def test_every_export_has_a_docstring():
    assert [
        name for module in PUBLIC for name in module.__all__ if not getattr(module, name).__doc__
    ] == []


def test_the_api_reference_is_current():
    writer = runpy.run_path(str(TESTS.parent / "docs" / "write_api.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "Run: make api"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
