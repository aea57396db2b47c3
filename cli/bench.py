"""Time the product beside its peers."""

import argparse
from pathlib import Path

from .common import Result, add_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=["discovery", "mlp-train", "cpu"])
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    add_device(parser, default=None)


def run(arguments: argparse.Namespace) -> Result:
    from ..benchmarks import RESULTS, run_suite, table

    results = run_suite(arguments.suite, arguments.device)
    if arguments.out:
        RESULTS.write_json(arguments.out, results)
    return Result(f"{results['device']}\n\n{table(results)}", RESULTS.stamp(results))
