"""Measure the instruction costs of a card, for `train --costs`."""

import argparse
from pathlib import Path

from .common import Result, add_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("costs.json"), metavar="FILE", help="default costs.json"
    )
    add_device(parser, default="cuda")


def run(arguments: argparse.Namespace) -> Result:
    from ..envs.speed.calibration import COSTS, calibrate
    from ..files import check_writable
    from ..grammar import TABLE

    check_writable(arguments.out)
    found = calibrate(arguments.device)
    COSTS.write_json(arguments.out, found)
    lines = [f"{found['device']}, in cycles a warp", f"{'opcode':16} measured  table"]
    lines += [
        f"{row.name:16} {found['costs'].get(row.name, 'folded'):>8} {row.cost:6g}"
        for row in TABLE
        if row.arch <= found["arch"]
    ]
    return Result("\n".join([*lines, f"saved in {arguments.out}"]), COSTS.stamp(found))
