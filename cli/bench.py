"""Time the product beside its peers."""

import argparse
from pathlib import Path

from .common import Result, add_device

_SUITES = ["discovery", "functions", "kernels", "mlp-train", "mlp-infer", "gemm", "conv", "resnet"]
_SUITES += ["resnet-devices", "fusion", "particles", "slice", "cpu"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=_SUITES)
    add("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    add("--tiles", action="store_true", help="for gemm: every tile, side by side")
    add("--plot", type=Path, metavar="FILE", help="for mlp-infer (default mlp-infer.png)")
    add_device(parser, default=None)


def run(arguments: argparse.Namespace) -> Result:
    from ..benchmarks import RESULTS, run_suite, table
    from ..files import check_figure_path, check_writable

    for option, suite in (("tiles", "gemm"), ("plot", "mlp-infer")):
        if getattr(arguments, option) and arguments.suite != suite:
            raise ValueError(f"--{option} is for the suite {suite}")
    picture = arguments.plot or Path("mlp-infer.png")
    if arguments.suite == "mlp-infer":
        check_figure_path(picture)
    if arguments.out:
        check_writable(arguments.out)
    results = run_suite(arguments.suite + "-tiles" * arguments.tiles, arguments.device)
    if arguments.out:
        RESULTS.write_json(arguments.out, results)
    text = f"{results['device']}\n\n{table(results)}"
    if arguments.suite == "mlp-infer":
        from ..benchmarks.mlp_infer import plot

        plot(results, picture)
        text += f"\n\nplot saved in {picture}"
    return Result(text, RESULTS.stamp(results))
