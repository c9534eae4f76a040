"""The code in the docs and the docstrings runs, and the docs agree with the package."""

import doctest
import importlib
import inspect
import pkgutil
import re
import tomllib

import pytest
import torch

import purestep as ps
from kit import TESTS
from purestep.parallel._strategy import Strategy

ROOT = TESTS.parent
DOCS = ROOT / "docs"
API = DOCS / "reference/api"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
MODULES = [module.name for module in pkgutil.walk_packages(ps.__path__, "purestep.")]


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    """Without blocks of code, where a comment looks like a heading and a call like a link."""
    return FENCED.sub("", text_of(page))


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def table_under(heading):
    """The rows of the first table after a heading of architecture.md: each cell's `names`."""
    section = prose_of(DOCS / "internals/architecture.md").partition(f"# {heading}\n")[2]
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [[re.findall(r"`([\w.]+)/?`", cell) for cell in row.split("|")[1:-1]] for row in rows]


def exports(module=ps):
    """All that a module exports, by full name. Its modules are there, with their own exports."""
    found = {}
    for key in module.__all__:
        value = getattr(module, key)
        found[f"{module.__name__}.{key}"] = value
        if inspect.ismodule(value):
            found |= exports(value)
    return found


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=name_of)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ps.jit.__kwdefaults__, "backend", "eager")
    scope = {"__name__": "page"}
    for block in BLOCK.findall(text_of(page)):
        exec(compile(block, page.name, "exec"), scope)


def test_docstring_examples(tmp_path):
    scope = {"ps": ps, "optim": ps.optim, "torch": torch, "nn": torch.nn, "folder": tmp_path}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=scope) for name in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 100


def test_every_export_has_a_docstring():
    assert [name for name, value in exports().items() if not value.__doc__] == []


def test_every_export_has_one_place_in_the_api_reference():
    """A line `::: name` places one export, or a module with all its functions and classes."""
    public, placed = exports(), []
    for page in API.glob("*.md"):
        placed += re.findall(r"^::: (?!purestep\._)(.*)", text_of(page), re.MULTILINE)
    for name, value in public.items():
        if name.rpartition(".")[0] in placed and not inspect.ismodule(value):
            placed.append(name)
    assert sorted(placed) == sorted(public), "Give each export a line in docs/reference/api/"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_guide():
    readme = text_of(ROOT / "README.md")
    guides = [name_of(page) for page in DOCS.rglob("*.md") if page.parent != API]
    assert [name for name in guides if f"]({name})" not in readme] == []


def test_the_site_lists_every_page():
    listed = re.findall(r"\S+\.md$", text_of(ROOT / "mkdocs.yml"), re.MULTILINE)
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")]
    assert [name for name in pages if name not in listed] == []


def test_the_table_of_folders_is_the_import_contract():
    contracts = tomllib.loads(text_of(ROOT / "pyproject.toml"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    rows = [[name.removesuffix(".py") for name in row[0]] for row in table_under("The folders")]
    assert rows == [layer.split(" | ") for layer in layers]


def test_the_table_of_a_strategy_has_all_that_it_is_asked():
    listed = {name for row in table_under("What a strategy is asked") for name in row[0]}
    assert listed == {name for name in vars(Strategy) if not name.startswith("_")}
