"""The `ptxgym` command. Each subcommand imports what it needs only when it runs."""

import argparse
import codecs
import contextlib
import importlib
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from .common import BAD_INPUT, INTERRUPTED, add_json

_COMMANDS = (
    "train",
    "check",
    "compile",
    "sweep",
    "tasks",
    "pretrain",
    "learn",
    "calibrate",
    "mnist",
    "resnet",
)
_COMMANDS += ("slices", "simulate", "bench", "doctor", "completion")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(f"ptxgym {version('ptxgym')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ptxgym", description="An agent writes PTX, which is verified and timed.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        add_json(command)
        command.set_defaults(run=module.run, whole_parser=parser)
    return parser


def _is_bad_input(error: Exception) -> bool:
    from ..runtime import DeviceError, LaunchError
    from ..runtime.toolchain import ToolError

    return isinstance(
        error, ValueError | OSError | MemoryError | DeviceError | LaunchError | ToolError
    )


@contextlib.contextmanager
def _terminated_as_by_ctrl_c() -> Iterator[None]:
    """Schedulers and `docker stop` send SIGTERM, and a command should then save what it has."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _plainer(error: UnicodeError) -> tuple[str, int]:
    """For a code page that lacks a character."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("µ", "u")
    return text.encode("ascii", "backslashreplace").decode(), error.end


@_terminated_as_by_ctrl_c()
def main(argv: Sequence[str] | None = None) -> int:
    argv, out = sys.argv[1:] if argv is None else argv, sys.stdout
    codecs.register_error("plainer", _plainer)
    for stream in (out, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="plainer")
    try:
        arguments = _parser().parse_args(argv)
        # A task file may print, and with --json nothing but the result belongs on stdout.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else out):
            result = arguments.run(arguments)
        print(json.dumps(result.fields, indent=2) if arguments.json else result.text, flush=True)
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", [])
        print("; ".join(["ptxgym: interrupted", *notes]), file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as in `ptxgym tasks | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
        return 0
    except Exception as error:
        if not _is_bad_input(error):
            raise
        message = " ".join("; ".join([str(error), *getattr(error, "__notes__", [])]).split())[:1000]
        print(f"ptxgym: {message}", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": message}))
        return BAD_INPUT
    return result.status
