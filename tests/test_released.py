"""Programs written against a release keep working. The fixture is 0.1.0's own interface."""

import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from ptxgym.files.old_paths import MOVED
from support import interface

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface_0.1.0.json").read_text())
BY_PLACE = ("positional_only", "positional_or_keyword")


def breaks(old, new):
    """The ways in which a call that suited the old parameters may not suit the new ones."""
    before, now = ({name: rest for name, *rest in x} for x in (old, new or ()))
    places = [[name for name, kind, _ in x if kind in BY_PLACE] for x in (old, new or ())]
    if new is None or places[1][: len(places[0])] != places[0]:
        yield "the order"
    kinds = {kind for kind, _ in now.values()}
    for name, (kind, default) in before.items():
        if kind not in kinds if kind.startswith("var_") else name not in now:
            yield f"{name} is gone"
        elif default is not None and now[name][1] != default:
            yield f"the default of {name}"
    for name, (kind, default) in now.items():
        if default is None and name not in before and not kind.startswith("var_"):
            yield f"{name} is required"


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, False),
        (lambda a, b=1, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_a_break_is_noticed(new, broken):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert any(breaks(old, interface.parameters(new))) == broken


def test_every_module_imports_with_its_exported_names_and_their_parameters():
    found = []
    for module, old in RELEASED["modules"].items():
        importlib.import_module(module)
        now = interface.exported(module, [name for name in old if "." not in name])
        found += [f"{module}.{name} is gone" for name in old if name not in now]
        # An enum's parameters are Python's own, and change with it.
        for name in (x for x in old if x in now and old[x] is not None and x != "Kind"):
            found += [f"{module}.{name}: {x}" for x in breaks(old[name], now[name])]
    assert not found, "\n".join(found)


def test_every_flag_takes_what_it_took():
    now = interface.flags()
    for name, old in RELEASED["flags"].items():
        assert now[name]["values"] == old["values"], name
        assert now[name]["required"] <= old["required"], name
        if now[name]["choices"]:
            assert old["choices"] and set(old["choices"]) <= set(now[name]["choices"]), name


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", RELEASED["environments"])
def test_an_environment_keeps_its_spaces_and_tokens(name):
    assert interface.environment(name) == RELEASED["environments"][name]


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_gives_the_very_thing_that_replaced_it(old):
    assert f"ptxgym.{old.partition(':')[0]}" in RELEASED["modules"]
    assert pkgutil.resolve_name(f"ptxgym.{old}") is pkgutil.resolve_name(f"ptxgym.{MOVED[old]}")


@pytest.mark.parametrize(
    "program",
    [
        "from ptxgym.envs.sources.tasks import SOURCE; from ptxgym.envs import baseline",
        "import ptxgym.envs as e; e.verifier.Verifier, e.kernels.task.KernelTask, e.suites.bits",
        "import ptxgym.runtime.cpu.compiler.kernel as k; k.emit_kernel",
        "from ptxgym import agents; import ptxgym.agents.train.folder; agents.search.Agent;"
        "assert callable(agents.train) and not hasattr(agents, 'nothing')",
    ],
)
def test_an_old_path_may_be_a_programs_first_import(program):
    subprocess.run([sys.executable, "-c", program], check=True)
