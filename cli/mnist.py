"""Train a network on MNIST in hand-written PTX, race PyTorch, or classify images."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from . import mnist_infer
from .common import Result, add_device, add_json, whole_numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    train = actions.add_parser("train", help="train, and give the test accuracy")
    compare = actions.add_parser("compare", help="race PyTorch from the same weights and batches")
    mnist_infer.add_arguments(actions.add_parser("infer", help="classify a test set or images"))
    # The race uses PyTorch's first weights, and the loss of the report that it looks into.
    train.set_defaults(loss="cross-entropy", init="he", learning_rate=0.15)
    compare.set_defaults(loss="mse", init="pytorch", learning_rate=0.2, target_accuracy=0.97)
    for action in (train, compare):
        add, default = action.add_argument, "default %(default)s"
        add("--data", metavar="DIR", help="IDX files, mnist.npz or CSV (default: download MNIST)")
        add("--layers", type=whole_numbers, metavar="WIDTHS", help="default 784,128,10")
        add("--loss", choices=["cross-entropy", "mse"], help=default)
        add("--init", choices=["he", "pytorch"], help=f"the first weights ({default})")
        add("--learning-rate", "--lr", type=float, metavar="RATE", help=default)
        add("--batch-size", type=int, metavar="N", help="default 64")
        add("--epochs", type=int, metavar="N", help="default 15")
        add("--seed", type=int, metavar="N", help="default 0")
        add("--target-accuracy", type=float, metavar="SHARE", help=f"stop here ({default})")
        add("--max-batches", type=int, metavar="N", help="stop after this many")
        add("--form", choices=["auto", "fused", "two-kernel"], help="default auto")
        add_device(action)
        add_json(action, default=argparse.SUPPRESS)
    train.add_argument(
        "--out", type=Path, metavar="FILE", help="save the weights: .npz, .safetensors or .pth"
    )
    train.add_argument("--backend", choices=["ptx", "torch"], default="ptx", help="default ptx")
    plot: dict[str, Any] = {"type": Path, "default": "mnist-race.png", "metavar": "FILE"}
    compare.add_argument("--out", "--plot", help="the plot (default %(default)s)", **plot)
    compare.add_argument(
        "--default-mse", action="store_true", help="also run PyTorch with MSELoss() as it comes"
    )


def _show(side: str, point: Any) -> None:
    print(
        f"{side}: epoch {point.epochs:.2f} | {point.batches:,} batches | {point.seconds:.3g} s | "
        f"loss {point.loss:.4g} | test accuracy {point.test_accuracy:.2%}",
        file=sys.stderr,
    )


def run(arguments: argparse.Namespace) -> Result:
    from ..files import check_figure_path
    from ..nn_ptx import mnist
    from ..nn_ptx.weights import check_weights_path

    if arguments.action == "infer":
        return mnist_infer.run(arguments)
    given = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(mnist.Recipe)
    }
    recipe = mnist.Recipe(**{name: value for name, value in given.items() if value is not None})
    if arguments.action == "compare":
        check_figure_path(arguments.out)
    elif arguments.out:
        check_weights_path(arguments.out)
    data = mnist.load(arguments.data)
    if arguments.action == "compare":
        from ..benchmarks.mnist_race import race

        result = race(
            data, recipe, device=arguments.device, default_mse=arguments.default_mse, on_point=_show
        )
        result.plot(arguments.out)
        text = f"{result.device}\n\n{result}\n\nplot saved in {arguments.out}"
        return Result(text, result.as_json() | {"plot": str(arguments.out)})
    train, side = mnist.train, "PTX"
    if arguments.backend == "torch":
        from ..benchmarks.torch_training import train_in_torch

        if arguments.form:
            raise ValueError("--form chooses among the PTX kernels, so not with --backend torch")
        train, side = train_in_torch, "PyTorch"
    model, form, history = train(
        data, recipe, device=arguments.device, out=arguments.out, on_point=lambda x: _show(side, x)
    )
    last, saved = history[-1], arguments.out and str(arguments.out)
    text = (
        f"test accuracy {last.test_accuracy:.2%} after {last.batches:,} batches, "
        f"in {last.seconds:.3g} s on {model.device.name} "
        + (f"({form} form)" if side == "PTX" else "(in PyTorch)")
    )
    fields = {
        "device": model.device.name,
        "form": form,
        "recipe": dataclasses.asdict(recipe),
        "out": saved,
    }
    fields |= {**last._asdict(), "history": [point._asdict() for point in history]}
    return Result(text + f"\nweights saved in {saved}" * bool(saved), fields)
