"""Print a script that completes commands in your shell."""

import argparse
import os
from pathlib import Path
from typing import Any

from .common import Result

_SHELLS = ("bash", "zsh", "fish")
_OWN_WORDS = {"compile": {"agent": ["ppo", "search", "rule", "random"]}}  # by command
_ANY_FILE = ("FILE", "IMAGE", "CONFIG.yaml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=_SHELLS, help="default: the one in $SHELL")


def _describe(parser: argparse.ArgumentParser, words: dict[str, list[str]]) -> None:
    """Tells shtab which arguments are files, and the names that others may take."""
    import shtab

    action: Any
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, command in action.choices.items():
                _describe(command, words | _OWN_WORDS.get(name, {}))
        elif action.dest in words:
            action.choices = words[action.dest]
        elif action.metavar == "DIR":
            action.complete = shtab.DIRECTORY
        elif action.metavar in _ANY_FILE or action.type is Path:
            action.complete = shtab.FILE


def run(arguments: argparse.Namespace) -> Result:
    import shtab

    from ..agents.common.catalogue import AGENTS, KERNEL_AGENTS
    from ..agents.common.settings import PARTS
    from ..envs.tasks.loading import LISTED

    shell = arguments.shell or Path(os.environ.get("SHELL", "")).name
    if shell not in _SHELLS:
        raise ValueError(f"name your shell: {', '.join(_SHELLS)}")
    tasks = [task.name for suite in LISTED.values() for task in suite]
    words = {"task": tasks, "tasks": [*LISTED, *tasks], "without": list(PARTS)}
    agents = list(AGENTS | KERNEL_AGENTS)
    words |= {"agent": agents, "agents": agents, "device": ["auto", "cpu", "cuda"]}
    _describe(arguments.whole_parser, words)
    script = shtab.complete(arguments.whole_parser, shell)
    if shell == "bash":  # A task may also be a file.
        script += "\ncompopt -o default ptxgym\n"
    return Result(script, {"shell": shell, "script": script})
