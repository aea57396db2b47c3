"""Train a slice detector on the PTX operator, or run one."""

import argparse
import dataclasses
import sys
import time
from pathlib import Path

from .common import Result, add_device, add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    train = actions.add_parser("train", help="train as a YAML file says")
    train.add_argument("config", type=Path, metavar="CONFIG.yaml")
    train.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    infer = actions.add_parser("infer", help="write classes, scores and boxes, and draw them")
    add = infer.add_argument
    add("checkpoint", type=Path, help="a checkpoint, a run's folder, or its YAML file")
    add("data", nargs="?", type=Path, help=".npz or .npy (default: 200 new generated volumes)")
    add("--out", type=Path, default="slices.json", metavar="FILE", help="default %(default)s")
    add("--plot", type=Path, metavar="FILE", help="default: beside --out, as .png")
    for action in (train, infer):
        add_device(action, default=None)
        add_json(action, default=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> Result:
    return (_train if arguments.action == "train" else _infer)(arguments)


def _described(scores: dict[str, float]) -> list[str]:
    styles = {"accuracy": "accuracy {:.1%}", "mean_iou": "mean IoU {:.3f}"}
    return [style.format(scores[name]) for name, style in styles.items() if name in scores]


def _train(arguments: argparse.Namespace) -> Result:
    from ..nn_ptx import slices
    from ..ptx_kernels.launching import shared_device

    config, start = slices.Config.read(arguments.config), time.monotonic()
    config, shown = dataclasses.replace(config, device=arguments.device or config.device), start

    def on_step(done: int, total: int, loss: float) -> None:
        nonlocal shown
        if time.monotonic() - shown > 5:
            shown = time.monotonic()
            line = f"step {done:,} of {total:,} | {shown - start:.0f} s | loss {loss:.4f}"
            print(line, file=sys.stderr)

    def on_epoch(found: dict[str, float]) -> None:
        parts = f"epoch {found['epoch']} of {config.epochs}", f"loss {found['loss']:.4f}"
        print(" | ".join([*parts, *_described(found)]), file=sys.stderr)

    history = slices.train(config, arguments.resume, on_step=on_step, on_epoch=on_epoch)
    seconds, name = time.monotonic() - start, shared_device(config.device).name
    text = (
        f"{', '.join(_described(history[-1]))} on held-out{'' if config.data else ' synthetic'} "
        f"volumes, after {seconds:.0f} s on {name}\ncheckpoints saved in {config.out}"
    )
    fields = {"device": name, "seconds": seconds, "synthetic": not config.data, "out": config.out}
    return Result(text, fields | history[-1] | {"history": history})


def _infer(arguments: argparse.Namespace) -> Result:
    import numpy as np

    from ..files import check_figure_path, check_writable
    from ..nn_ptx import slices
    from ..nn_ptx.slices.predictions import PREDICTIONS

    out, source, synthetic = arguments.out, arguments.checkpoint, not arguments.data
    check_writable(out, [".json"])
    check_figure_path(picture := arguments.plot or out.with_suffix(".png"))
    if source.suffix in (".yaml", ".yml"):
        source = slices.Config.read(source).out
    model = slices.load_detector(source, arguments.device or "auto")
    data = slices.generate(200, seed=[0, 4]) if synthetic else slices.read_volumes(arguments.data)
    found = slices.predict(model, data)
    if not np.isfinite(found.scores).all():
        raise ValueError("the detector overflows on these volumes")
    fields = {"synthetic": synthetic} | slices.score(found, data)
    PREDICTIONS.write_json(out, fields | {name: x.tolist() for name, x in found._asdict().items()})
    slices.draw(found, data, picture, "synthetic volumes" if synthetic else arguments.data.name)
    counted = f"{found.classes.size:,}{' synthetic' * synthetic} slices"
    text = f"{', '.join([counted, *_described(fields)])}\nsaved in {out} and {picture}"
    return Result(text, fields | {"out": str(out), "plot": str(picture)})
