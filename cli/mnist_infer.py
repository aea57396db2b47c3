"""`ptxgym mnist infer`."""

import argparse
from pathlib import Path
from typing import Any

from .common import Result, add_device, add_json

_SHOWN = 10  # of a data set's images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", type=Path, metavar="IMAGE", help="image files (default: a test set)")
    add("--weights", required=True, metavar="FILE", help=".npz, .safetensors or a state dict")
    add("--data", metavar="DIR", help="IDX files, mnist.npz or CSV (default: download MNIST)")
    add("--mean", type=float, default=0, help="the network sees (pixel / 255 - mean) / std")
    add("--std", type=float, default=1)
    add(
        "--precision",
        choices=["fp64", "fp32", "split", "tf32", "fp16"],
        help="default: split on a GPU with tensor cores, and else fp32",
    )
    add(
        "--invert",
        action=argparse.BooleanOptionalAction,
        help="default: if an image's edge is light",
    )
    add("--show", type=int, metavar="N", help=f"list this many of a test set (default {_SHOWN})")
    about_plot = "the confusion matrix (default confusion.png)"
    add("--out", "--plot", type=Path, metavar="FILE", help=about_plot)
    add_device(parser)
    add_json(parser, default=argparse.SUPPRESS)


def _prediction(found: Any) -> dict[str, Any]:
    return {
        "class": int(found.argmax()),
        "probability": float(found.max()),
        "probabilities": found.tolist(),
    }


def _line(name: str, found: Any) -> str:
    best = found.argsort()[::-1][:3]
    return f"{name}: " + ", ".join(f"{index} ({found[index]:.2%})" for index in best)


def run(arguments: argparse.Namespace) -> Result:
    from ..nn_ptx import MLP

    if arguments.images and arguments.data:
        raise ValueError("give image files or --data, not both")
    if len(arguments.images) == 1 and arguments.images[0].is_dir():
        arguments.data = arguments.images.pop()
    model = MLP.load(arguments.weights, arguments.device, arguments.precision)
    text, fields = (_images if arguments.images else _test_set)(arguments, model)
    return Result(text, {"device": model.device.name, "precision": model.precision} | fields)


def _images(arguments: argparse.Namespace, model: Any) -> tuple[str, dict[str, Any]]:
    import numpy as np

    from ..nn_ptx.mnist import inference

    paths, inputs = arguments.images, model.shape.widths[0]
    pictures = [inference.read_picture(path, inputs, arguments.invert) for path in paths]
    pixels = np.stack([picture.pixels for picture in pictures])
    found = inference.probabilities(model, pixels, arguments.mean, arguments.std)
    lines, predictions = [], []
    for path, picture, row in zip(paths, pictures, found, strict=True):
        lines.append(_line(f"{path}{' (inverted)' * picture.inverted}", row))
        predictions.append({"image": str(path), "inverted": picture.inverted} | _prediction(row))
    return "\n".join(lines), {"predictions": predictions}


def _test_set(arguments: argparse.Namespace, model: Any) -> tuple[str, dict[str, Any]]:
    from ..files import check_figure_path
    from ..nn_ptx.mnist import inference, load_test

    check_figure_path(out := arguments.out or Path("confusion.png"))
    images, labels = load_test(arguments.data)
    found = inference.probabilities(model, images, arguments.mean, arguments.std)
    counts = inference.confusion_matrix(labels, found.argmax(1), found.shape[1])
    inference.plot_confusion(counts, out)
    accuracy = float(counts.trace() / counts.sum())
    shown = range(min(_SHOWN if arguments.show is None else arguments.show, len(labels)))
    lines = [_line(f"image {index}, labelled {labels[index]}", found[index]) for index in shown]
    lines += [
        f"test accuracy {accuracy:.2%} on {len(labels):,} images, "
        f"in {model.precision} on {model.device.name}",
        f"confusion matrix saved in {out}",
    ]
    predictions = [{"label": int(labels[index])} | _prediction(found[index]) for index in shown]
    fields = {"test_accuracy": accuracy, "images": len(labels), "confusion": counts.tolist()}
    return "\n".join(lines), fields | {"plot": str(out), "predictions": predictions}
