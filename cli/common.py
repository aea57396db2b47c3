"""What the subcommands share."""

import argparse
from typing import Any, NamedTuple

BAD_INPUT, INTERRUPTED = 2, 130


class Result(NamedTuple):
    text: str
    fields: dict[str, Any]  # what --json prints
    status: int = 0


def whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace("-", ",").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 784,128,10") from None


def add_device(parser: argparse.ArgumentParser, default: str | None = "auto") -> None:
    parser.add_argument("--device", default=default, help="auto, cpu, cuda or cuda:N")


def add_json(parser: argparse.ArgumentParser, default: Any = False) -> None:
    parser.add_argument(
        "--json", action="store_true", default=default, help="print one JSON object"
    )
