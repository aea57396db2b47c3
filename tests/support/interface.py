"""The project's interface as plain data: its modules, exported names, flags and environments.

`python -m support.interface FILE` records that of the ptxgym which Python finds.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import gymnasium

import ptxgym.cli

_SAMPLE_TASKS = {"Synthesis": "abs", "Kernel": "matmul", "Schedule": "vector-add"}
_PLAIN = (type(None), bool, int, float, str, tuple)


def module_names():
    folders = Path(ptxgym.cli.__file__).parents[1].glob("*/__init__.py")
    for top in sorted(f"ptxgym.{path.parent.name}" for path in folders):
        inside = pkgutil.walk_packages(importlib.import_module(top).__path__, f"{top}.")
        yield from [top, *(x.name for x in inside if not x.name.endswith("__main__"))]


def parameters(function):
    """Each as its name, kind and default. A default that is no plain value is only "given"."""

    def default(value):
        plain = isinstance(value, _PLAIN) and len(repr(value)) < 60
        return None if value is inspect.Parameter.empty else repr(value) if plain else "given"

    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # It inherits a built-in's constructor.
        return []
    return [[x.name, x.kind.name.lower(), default(x.default)] for x in found]


def members(class_):
    """The public ones that this project defines."""
    ours = [x for x in class_.__mro__ if x.__module__.startswith("ptxgym.")]
    names = {name for x in ours for name in vars(x) if name[0] != "_" or name == "__call__"}
    names |= (
        {x.name for x in dataclasses.fields(class_)} if dataclasses.is_dataclass(class_) else set()
    )
    return sorted(names)


def described(name, value):
    """Its parameters, or None if it cannot be called, and then those of each of its members."""
    is_ours = callable(value) and getattr(value, "__module__", "").startswith("ptxgym.")
    yield name, parameters(value) if is_ours else None
    for member in members(value) if is_ours and isinstance(value, type) else ():
        found = getattr(value, member, None)
        yield (
            f"{name}.{member}",
            parameters(found) if inspect.isroutine(found) and callable(found) else None,
        )


def exported(module_name, names=None):
    module = importlib.import_module(module_name)
    names = getattr(module, "__all__", ()) if names is None else names
    return {key: x for name in names for key, x in described(name, getattr(module, name))}


def flags(parser=None):
    parser, found = parser or ptxgym.cli._parser(), {}
    for place, action in enumerate(x for x in parser._actions if not x.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= flags(command)
        else:
            found[f"{parser.prog} #{place}"] = _flag(action)
    for action in parser._actions:
        found |= {f"{parser.prog} {name}": _flag(action) for name in action.option_strings}
    return found


def _flag(action):
    choices = action.choices and list(map(str, action.choices))
    return {"values": action.nargs, "required": action.required, "choices": choices}


def environment(name):
    env = gymnasium.make(f"ptxgym.envs:{name}", task=_SAMPLE_TASKS[name[:-3]], device="cpu")
    tokens = getattr(env.unwrapped, "tokens", None) or env.unwrapped.actions
    with env:
        spaces = {"actions": str(env.action_space), "observations": str(env.observation_space)}
        return spaces | {"tokens": list(map(str, tokens))}


def recorded():
    modules = {name: exported(name) for name in module_names()}
    ours = [name for name, x in gymnasium.registry.items() if "ptxgym" in str(x.entry_point)]
    return {"modules": modules, "flags": flags(), "environments": {x: environment(x) for x in ours}}


def one_entry_a_line(value, depth):
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value)
    entries = (f"{json.dumps(key)}: {one_entry_a_line(x, depth - 1)}" for key, x in value.items())
    return "{\n" + ",\n".join(entries) + "\n}"


if __name__ == "__main__":
    parts = recorded()
    text = ",\n".join(
        f'"{name}": {one_entry_a_line(x, 1 if name == "flags" else 2)}' for name, x in parts.items()
    )
    Path(sys.argv[1]).write_text(f"{{\n{text}\n}}\n")
