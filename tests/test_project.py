"""The shape of the project: its floors, its packages and its docs."""

import ast
import importlib.util
import re
import tomllib
from pathlib import Path

import pytest

from ptxgym.benchmarks.tables import refreshed

ROOT = Path(__file__).parents[1]
FLOORS = {"files": 0, "grammar": 0, "runtime": 1, "ptx_kernels": 2, "envs": 3, "nn_ptx": 3}
FLOORS |= {"attention_sim": 3, "agents": 4, "benchmarks": 5, "cli": 6}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imported_folders(path, source):
    package = ".".join(["ptxgym", *path.parent.parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("ptxgym."))


def against_the_order(path, source):
    own = path.parts[0]
    return [x for x in imported_folders(path, source) if x != own and FLOORS[x] >= FLOORS[own]]


def test_imports_go_downward_only():
    sources = [path for folder in FLOORS for path in (ROOT / folder).rglob("*.py")]
    found = {path: against_the_order(path.relative_to(ROOT), path.read_text()) for path in sources}
    assert {path: folders for path, folders in found.items() if folders} == {}


@pytest.mark.parametrize(
    "line", ["from ..files import x", "from .. import envs", "import ptxgym.cli"]
)
def test_the_order_check_can_fail(line):
    assert against_the_order(Path("grammar/x.py"), line)


def test_the_package_list_matches_the_tree():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    packages = [
        path.parent.relative_to(ROOT) for x in folders for path in (ROOT / x).rglob("__init__.py")
    ]
    assert folders == set(FLOORS) == set(settings["pyright"]["include"])
    assert settings["setuptools"]["package-dir"] == {f"ptxgym.{x}": x for x in folders}
    assert set(settings["setuptools"]["packages"]) == {
        ".".join(["ptxgym", *x.parts]) for x in packages
    }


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
