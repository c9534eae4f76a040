"""MkDocs hooks: the repository's own pages in the site, and the API under its public names."""

import functools
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
ROOT_PAGES = ("CONTRIBUTING.md", "CHANGELOG.md")
# A line that names a private module brings its own heading, and is left as it is.
DIRECTIVE = re.compile(r"^::: purestep\.(?!_)([\w.]+)$", re.MULTILINE)
INTRODUCTION = """::: purestep.{name}
    options:
      members: false
      show_root_heading: false
      show_root_toc_entry: false
"""
ENTRY = """::: purestep.{name}
    options:
      heading: ps.{name}
      toc_label: {label}
"""


def on_pre_build(config: MkDocsConfig) -> None:
    load_package.cache_clear()  # `mkdocs serve` builds again when the source changes


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that lie above docs/. In the site they are at its top, beside index.md."""
    for name in ROOT_PAGES:
        text = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    for name in ROOT_PAGES:
        markdown = markdown.replace(f"../{name}", name)
    return DIRECTIVE.sub(lambda match: entries(load_package(), match[1]), markdown)


@functools.cache
def load_package() -> griffe.Module:
    """Reads the source without importing it."""
    return griffe.load("purestep", search_paths=[ROOT])


def entries(package: griffe.Module, name: str) -> str:
    """One export's entry. For a module, its docstring and an entry for each of its exports."""
    if not package[name].is_module:
        return ENTRY.format(name=name, label=name.rpartition(".")[2])
    parts = [INTRODUCTION.format(name=name)]
    for export in sorted(package[name].exports, key=str.lower):
        # An inner module, such as optim.schedules, has a page of its own.
        if not package[name][export].is_module:
            parts.append(entries(package, f"{name}.{export}"))
    return "\n".join(parts)
