"""The shape of the project: its imports, its packages and its docs."""

import graphlib
import re
import tomllib
from pathlib import Path

import grimp
import pytest

from ptxgym.benchmarks.tables import refreshed
from support import api

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
FOLDERS = {path.parent.name for path in ROOT.glob("*/__init__.py")}
PACKAGES = [x.parent.relative_to(ROOT) for y in FOLDERS for x in (ROOT / y).rglob("__init__.py")]
MOST_ENTRIES = 16
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_no_modules_import_in_a_circle():
    """`make lint` checks the order of folders, but not a module that imports its own package."""
    tops = [f"ptxgym.{x}" for x in FOLDERS]
    graph = grimp.build_graph(*tops, exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "ptxgym.envs.lifting.traces" in imports["ptxgym.envs.lifting.lift"]  # in a function
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    "package", sorted(x for x in PACKAGES if x.parts[0] in ("envs", "agents", "compiler")), ids=str
)
def test_a_folder_is_small(package):
    entries = [*(ROOT / package).glob("*.py"), *(ROOT / package).glob("*/__init__.py")]
    assert len(entries) <= MOST_ENTRIES


def test_the_settings_match_the_tree():
    tops, linter = {f"ptxgym.{x}": x for x in FOLDERS}, SETTINGS["importlinter"]
    assert set(SETTINGS["pyright"]["include"]) == FOLDERS
    assert SETTINGS["setuptools"]["package-dir"] == tops
    assert set(linter["root_packages"]) == set(linter["contracts"][-1]["ancestors"]) == set(tops)
    assert set(" | ".join(linter["contracts"][0]["layers"]).split(" | ")) == set(tops)
    listed = set(SETTINGS["setuptools"]["packages"])
    assert listed == {".".join(["ptxgym", *x.parts]) for x in PACKAGES}


@pytest.mark.parametrize(
    "page", [x for x in PAGES if "```python" in x.read_text("utf-8")], ids=lambda x: x.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))), names)
    assert {"task", "report", "env", "x", "losses"} & set(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_fresh_tables_and_live_links(page):
    text = page.read_text(encoding="utf-8")
    assert refreshed(text) == text, "run `make docs`"
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for name, anchor in re.findall(r"\]\(([\w/-]*\.md)?#([^)]+)\)", text):
        headings = re.findall(
            r"(?m)^#+ (.*)", (page.parent / name if name else page).read_text("utf-8")
        )
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_interface_page_follows_the_docstrings():
    assert api.refreshed() == api.PAGE.read_text("utf-8"), "run `make docs`"


def test_the_manual_and_the_notebooks_import_only_what_is_public():
    listed = api.PAGE.read_text("utf-8")
    text = "".join(page.read_text("utf-8") for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")])
    imports = re.findall(r"from ptxgym\.([\w.]+) import ([\w, ]+)", text)
    assert imports
    for module, name in ((x, name) for x, names in imports for name in names.split(", ")):
        public = f"{module}.{name}" in api.PACKAGES or f"`{module}.{name}" in listed
        assert public or module in api.PACKAGES and f"| `{name}" in listed, (module, name)
