"""Time the product beside its peers."""

import argparse
from pathlib import Path

from ..benchmarks.catalogue import SUITES, module_of
from .common import Result, add_device

_PASSED_ON = ("folder", "only", "limit", "seed", "tiles", "measurements")


def _suites_with(option: str) -> list[str]:
    if option == "plot":
        return [name for name, suite in SUITES.items() if suite.has_plot]
    return [name for name, suite in SUITES.items() if option in suite.options]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=list(SUITES))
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
    add("--seed", type=int, help="for operations: it draws layers and attention (default 0)")
    add("--measurements", type=int, metavar="N", help="for agents: of its search (default 8)")
    add("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    add("--tiles", action="store_true", default=None, help="for gemm: every tile, side by side")
    add("--plot", type=Path, metavar="FILE", help="for mlp-infer and learning (default SUITE.png)")
    add_device(parser, default=None)


def run(arguments: argparse.Namespace) -> Result:
    from ..benchmarks.harness.results import RESULTS, report, run_suite
    from ..files import check_figure_path, check_writable

    name = arguments.suite
    given = {option: value for option, value in vars(arguments).items() if value is not None}
    for option in (*_PASSED_ON, "plot"):
        if option in given and name not in (suites := _suites_with(option)):
            flag = "DIR" if option == "folder" else f"--{option}"
            raise ValueError(f"{flag} is for the suite {' or '.join(suites)}")
    options = {option: given[option] for option in _PASSED_ON if option in given}
    picture = arguments.plot or Path(f"{name}.png")
    if SUITES[name].has_plot:
        check_figure_path(picture)
    if arguments.out:
        check_writable(arguments.out)
    results = run_suite(name, arguments.device, **options)
    if arguments.out:
        RESULTS.write_json(arguments.out, results)
    text = f"{results['device']}\n\n{report(name, results)}"
    if SUITES[name].has_plot:
        module_of(name).plot(results, picture)
        text += f"\n\nplot saved in {picture}"
    return Result(text, RESULTS.stamp(results))
