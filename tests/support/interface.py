"""The project's interface as plain data: its parameters, flags and environments."""

import argparse
import inspect
from dataclasses import replace

import gymnasium

import ptxgym.cli
from ptxgym.envs import KERNELS

_OPTIONS = {
    "Synthesis-v1": {"task": "abs", "device": "cpu"},
    "Kernel-v1": {"task": "matmul", "device": "cpu"},
    "Schedule-v0": {"task": replace(KERNELS["vector-add"], sizes={"n": 64}), "device": "cpu"},
    "Compile-v0": {},
    "CompileModel-v0": {},
}
_PLAIN = (type(None), bool, int, float, str, tuple)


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
    with gymnasium.make(f"ptxgym.envs:{name}", **_OPTIONS[name]) as env:
        tokens = getattr(env.unwrapped, "tokens", None) or getattr(env.unwrapped, "actions", ())
        spaces = {"actions": str(env.action_space), "observations": str(env.observation_space)}
        return spaces | {"tokens": list(map(str, tokens))}
