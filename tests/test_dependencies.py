"""A plain install has all that the package imports, which the tests' own extras would hide."""

import ast
import re
import sys
import tomllib

from kit import TESTS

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
