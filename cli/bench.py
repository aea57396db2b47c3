"""Time the product beside its peers."""

import argparse
import importlib
from pathlib import Path

from .common import Result, add_device

_SUITES = ["discovery", "functions", "kernels", "mlp-train", "mlp-infer", "gemm", "conv", "resnet"]
_SUITES += ["resnet-devices", "fusion", "kernelbench", "models", "learning", "particles", "slice"]
_SUITES += ["cpu"]
_SUMMED_UP = ("kernelbench", "models", "learning")
_PASSED = {"folder": ("kernelbench", "learning"), "only": _SUMMED_UP}
_PASSED |= {"limit": ("kernelbench", "models")}
_PLOTTED = ("mlp-infer", "learning")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=_SUITES)
    add(
        "folder",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="for kernelbench: your checkout of it. For learning: your own policies",
    )
    add(
        "--only",
        nargs="+",
        metavar="CASE",
        help="as in level1 or level2-17; for models bert-1x128; for learning softmax-2000",
    )
    add(
        "--limit",
        type=float,
        metavar="S",
        help="of one step, for kernelbench (default 600) and models (900)",
    )
    add("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    add("--tiles", action="store_true", help="for gemm: every tile, side by side")
    add("--plot", type=Path, metavar="FILE", help="for mlp-infer and learning (default SUITE.png)")
    add_device(parser, default=None)


def run(arguments: argparse.Namespace) -> Result:
    from ..benchmarks import RESULTS, run_suite, table
    from ..files import check_figure_path, check_writable

    own = {x: y for x in _PASSED if (y := getattr(arguments, x)) is not None}
    for option, suites in {"tiles": ("gemm",), "plot": _PLOTTED, **_PASSED}.items():
        if getattr(arguments, option) and arguments.suite not in suites:
            name = "DIR" if option == "folder" else f"--{option}"
            raise ValueError(f"{name} is for the suite {' or '.join(suites)}")
    if arguments.suite == "kernelbench" and "folder" not in own:
        raise ValueError("kernelbench needs DIR, a checkout of ScalingIntelligence/KernelBench")
    picture = arguments.plot or Path(f"{arguments.suite}.png")
    if arguments.suite in _PLOTTED:
        check_figure_path(picture)
    if arguments.out:
        check_writable(arguments.out)
    results = run_suite(arguments.suite + "-tiles" * arguments.tiles, arguments.device, **own)
    if arguments.out:
        RESULTS.write_json(arguments.out, results)
    text = f"{results['device']}\n\n{table(results)}"
    suite = importlib.import_module(
        f"..benchmarks.suites.{arguments.suite.replace('-', '_')}", __package__
    )
    if arguments.suite in _SUMMED_UP:
        text += f"\n\n{suite.summary(results)}"
    if arguments.suite in _PLOTTED:
        suite.plot(results, picture)
        text += f"\n\nplot saved in {picture}"
    return Result(text, RESULTS.stamp(results))
