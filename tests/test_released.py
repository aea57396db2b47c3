"""Programs written from the manual keep working.

The fixture holds what the manual showed at commit c4cc339, less what CHANGELOG.md names.
"""

import json
import pkgutil
from pathlib import Path

import pytest

from support import interface

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface.json").read_text())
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


def test_every_name_imports_and_takes_the_parameters_that_it_took():
    broken = []
    for name, old in RELEASED["names"].items():
        value = pkgutil.resolve_name(f"ptxgym.{name}")
        if old is not None:
            broken += [f"{name}: {how}" for how in breaks(old, interface.parameters(value))]
    assert not broken, "\n".join(broken)


def test_every_flag_takes_what_it_took():
    now = interface.flags()
    for name, old in RELEASED["flags"].items():
        assert now[name]["values"] == old["values"], name
        assert now[name]["required"] <= old["required"], name
        if now[name]["choices"]:
            assert old["choices"] and set(old["choices"]) <= set(now[name]["choices"]), name


@pytest.mark.parametrize("name", RELEASED["environments"])
def test_an_environment_keeps_its_spaces_and_tokens(name):
    assert interface.environment(name) == RELEASED["environments"][name]
