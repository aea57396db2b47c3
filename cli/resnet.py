"""Classify photos with ResNet-18 in PTX."""

import argparse
from pathlib import Path
from typing import Any

from .common import Result, add_device

_IMAGES_AT_ONCE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE")
    add("--weights", metavar="FILE", help="timm's or torchvision's (default: download timm's)")
    add(
        "--precision",
        choices=["fp64", "fp32", "split", "tf32", "fp16", "int8"],
        help="default: split on a GPU with tensor cores, and else fp32",
    )
    add(
        "--algorithm",
        metavar="NAME",
        help="for the layers that it can take (default on a GPU: guess)",
    )
    add(
        "--validate",
        action="store_true",
        help="compare every layer with PyTorch; exit 1 if one is off",
    )
    add("--profile", action="store_true", help="give each layer's time and algorithm")
    add_device(parser)


def _top_five(path: Path, probabilities: Any, names: list[str]) -> dict[str, Any]:
    best = probabilities.argsort()[::-1][:5].tolist()
    top = [{"class": i, "name": names[i], "probability": float(probabilities[i])} for i in best]
    return {"image": str(path), "top": top}


def run(arguments: argparse.Namespace) -> Result:
    import numpy as np

    from ..nn_ptx import resnet
    from ..ptx_kernels import softmax

    x = np.stack([resnet.read_photo(path) for path in arguments.images])
    state = resnet.read_weights(arguments.weights)
    network = resnet.ResNet18(state, arguments.device, arguments.precision, arguments.algorithm)
    probabilities, names = softmax(network(x), network.device), resnet.class_names(network.classes)
    if not np.isfinite(probabilities).all():
        raise ValueError(f"the network overflows {network.arithmetic} on these images")
    found = [_top_five(*pair, names) for pair in zip(arguments.images, probabilities, strict=True)]
    fields = {"device": network.device.name, "precision": network.precision, "predictions": found}
    lines, status = [], 0
    for prediction in found:
        lines.append(prediction["image"])
        lines += [f"  {best['probability']:7.2%}  {best['name']}" for best in prediction["top"]]
    lines.append(f"in {network.precision} on {network.device.name}")
    if not (arguments.validate or arguments.profile or network.precision == "int8"):
        return Result("\n".join(lines), fields)

    from ..benchmarks import resnet_reports
    from ..files import duration

    batch = x[:_IMAGES_AT_ONCE]
    if network.precision == "int8":
        fields["int8"] = report = resnet_reports.quantisation(network, state, x)
        ours, whole = report["weight_bytes"] / 1e6, report["float32_weight_bytes"] / 1e6
        lines += [
            f"\nthe weights take {ours:.1f} MB, which saves {whole - ours:.1f} of {whole:.1f} MB",
            f"against float32: the same top class for {report['same_top_class']:.0%} of images, "
            f"{report['shared_top_five']:.0%} of the top five, "
            f"and logits within {report['error']:.1%}",
        ]
    if arguments.validate:
        fields["validation"] = rows = resnet_reports.validate(network, state, batch)
        lines.append("\nerror against PyTorch in float64, over the layer's largest value")
        lines += [
            f"  {x['layer']:<22} {x['error']:.1e}{'' if x['right'] else '  too large'}"
            for x in rows
        ]
        status = int(not all(x["right"] for x in rows))
    if arguments.profile:
        fields["profile"] = rows = resnet_reports.profile(network, batch)
        lines.append(f"\ntime for a batch of {len(batch)}")
        lines += [f"  {x['layer']:<22} {duration(x['seconds']):>9}  {x['algorithm']}" for x in rows]
        lines.append(f"  {'all':<22} {duration(sum(x['seconds'] for x in rows)):>9}")
    return Result("\n".join(lines), fields, status)
