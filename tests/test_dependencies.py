"""A plain install has all that the package imports, which the tests' own extras would hide."""

import ast
import re
import sys
import tomllib

import pytest
import torch

import purestep as ps
from kit import TESTS, batch, momentum_step, python
from purestep._torch.releases import RELEASES

ROOT = TESTS.parent


def imported_on_loading(file):
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield statement.module


def test_what_a_module_imports_on_loading_is_a_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    files = (ROOT / "purestep").rglob("*.py")
    imported = {name.partition(".")[0] for file in files for name in imported_on_loading(file)}
    assert "torch" in imported
    assert imported - sys.stdlib_module_names - declared == {"purestep"}


def test_the_releases_of_torch_that_an_error_names_are_the_required_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert RELEASES in project["dependencies"]


def test_importing_on_a_torch_that_lacks_a_call_names_the_releases_that_work():
    script = "import torch; del torch._C._DisableFuncTorch; import purestep"
    assert RELEASES in python("-c", script, check=False).stderr.splitlines()[-1]


def test_so_do_a_step_and_compiling(monkeypatch):
    init, step = momentum_step()
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_is_cow_tensor")
        with pytest.raises(AttributeError, match=RELEASES):
            step(init(), batch())
    ps.jit(step, backend="eager")(init(), batch())  # torch's own compiler needs the call to load
    monkeypatch.delattr("torch.fx._lazy_graph_module._use_lazy_graph_module")
    with pytest.warns(ps.PurestepWarning, match=RELEASES):
        ps.jit(step, backend="eager")(init(), batch())
