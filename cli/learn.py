"""Teach the compiler's agent a card, or score a policy of your own on the test models."""

import argparse
from pathlib import Path

from .common import Result, add_device, add_json

_POLICIES = ("schedules", "models")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(required=True, dest="step", metavar="STEP")

    def step(name: str, about: str) -> argparse.ArgumentParser:
        found = steps.add_parser(name, help=about, description=about)
        where = "where all three steps keep their files (default %(default)s)"
        found.add_argument(
            "--out", type=Path, default=Path("runs/learning"), metavar="DIR", help=where
        )
        add_json(found, argparse.SUPPRESS)
        return found

    collect = step("collect", "Time kernels. Once there is a policy, time its proposals.")
    add = collect.add_argument
    add("--tasks", type=int, metavar="N", help="only N generated graphs, and N models")
    add("--model-seconds", type=float, default=60, metavar="S", help="for a model (default 60)")
    add("--plans", type=int, default=16, metavar="N", help="of each graph (default 16)")
    add("--seconds", type=float, metavar="S", help="begin no graph after this time")
    add("--workers", type=int, metavar="N", help="processes in all (default: as many as fit)")
    add("--sharing", type=int, default=4, metavar="N", help="processes for a GPU (default 4)")
    add("--ray", metavar="ADDRESS", help="run on Ray: local, auto or HOST:PORT")
    add_device(collect)
    add = step("fit", "Fit the cost model to the timings.").add_argument
    add("--epochs", type=int, default=100, metavar="N", help="default %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--shipped", action="store_true", help="use the timings that come with the package")
    add = step("train", "Train both policies against the cost model. It needs no GPU.").add_argument
    add("--policy", choices=_POLICIES, help="only this one")
    add("--steps", type=int, metavar="N", help="of each (default 600,000 and 500,000)")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--tasks", type=int, metavar="N", help="only the first N graphs of each training split")
    about = "Score a policy for CompileModel-v0 on the test models, beside the baselines."
    evaluate = steps.add_parser("evaluate", help=about, description=about)
    add = evaluate.add_argument
    add("policy", metavar="MODULE:NAME", help="a function of an observation and a mask, or a model")
    add("--only", nargs="+", default=(), metavar="MODEL", help="as in t5-encoder")
    add("--record", type=Path, metavar="FILE", help="on a GPU: save the kernels' times")
    add_device(evaluate)
    add_json(evaluate, argparse.SUPPRESS)


def _collect(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.collect import collect

    names = "out", "device", "tasks", "plans", "seconds", "ray", "workers", "sharing"
    names += ("model_seconds",)
    found = collect(**{x: getattr(arguments, x) for x in names})
    lines = [f"{found['timings']:,} timings in {arguments.out}", *found["faults"]]
    lines += [f"{found['tasks_left']:,} graphs are left: run it again"] * bool(found["tasks_left"])
    return Result("\n".join(lines), found, int(bool(found["faults"])))


def _fit(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.fit import fit
    from ..envs.compiling.timings import SHIPPED_TIMINGS
    from ..files import markdown_table

    data = SHIPPED_TIMINGS.parent if arguments.shipped else None
    found = fit(arguments.out, arguments.epochs, arguments.seed, data)
    rows = [
        [kind, f"{x['error']:.1%}", *(f"{x[y]:.3f}" if y in x else "" for y in ("rule", "model"))]
        for kind, x in found["validation"].items()
    ]
    titles = ["Validation", "Median error", "The rule's share of the best", "The model's"]
    table = f"{markdown_table(titles, rows)}\n\n" if rows else ""
    return Result(f"{table}cost model for {found['device']} saved in {arguments.out}", found)


def _train(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.train import train
    from ..agents.scheduling.train_models import train_models

    options = {"seed": arguments.seed, "tasks": arguments.tasks}
    options |= {} if arguments.steps is None else {"steps": arguments.steps}
    trainers, found, lines = dict(zip(_POLICIES, (train, train_models), strict=True)), {}, []
    for name in [arguments.policy] if arguments.policy else _POLICIES:
        found[name] = own = trainers[name](arguments.out, **options)
        speed = f"{own['curve'][-1][1]:.3f} of the rule's speed by the cost model"
        lines.append(f"{name}: {speed}, after {own['steps']:,} steps")
    fields = found.pop("schedules", {}) | found
    return Result("\n".join([*lines, f"saved in {arguments.out}"]), fields)


def _evaluate(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.evaluate import AGENTS, evaluate
    from ..files import duration, markdown_table

    found = evaluate(arguments.policy, arguments.device, arguments.only, arguments.record)
    rows = [
        [x["case"], *(duration(x["seconds_by_agent"][y]) for y in AGENTS)] for x in found["rows"]
    ]
    rows.append(["Speed-up over the rule", *(f"{found['speedups'][x]:.3f}" for x in AGENTS)])
    rows.append(["Share timed on a card", *(f"{found['measured_share'][x]:.0%}" for x in AGENTS)])
    table = markdown_table(["Model", arguments.policy, *AGENTS[1:]], rows)
    return Result(f"{found['device']}\n\n{table}", found)


def run(arguments: argparse.Namespace) -> Result:
    steps = {"collect": _collect, "fit": _fit, "train": _train, "evaluate": _evaluate}
    return steps[arguments.step](arguments)
