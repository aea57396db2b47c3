"""Finds a perceptron's layers among named arrays, under the names that people give them."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_WRAPPERS = re.compile(r"(^|(?<=\.))((module|_orig_mod)\.)+")
_DOTTED = re.compile(r"(?P<layer>.*[._/]|)(?P<part>weight|bias)")  # fc1.weight, layers.0.bias
_SHORT = re.compile(r"(?P<part>w|b|weights?|bias|biases)[._]?(?P<layer>\d{1,9})", re.I)  # w1, b1
_MOST_FAMILIES = 6


class Layer(NamedTuple):
    name: str  # of its weight
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray


def layers_in_order(state: Mapping[str, Any]) -> list[Layer]:
    found: dict[str, dict[str, tuple[str, np.ndarray]]] = {}
    for given, values in state.items():
        name = _WRAPPERS.sub("", str(given))
        if not (match := _SHORT.fullmatch(name) or _DOTTED.fullmatch(name)):
            raise ValueError(
                f"unknown key {given!r}: a layer has fc1.weight and fc1.bias, or w1 and b1"
            )
        layer = "w" * (match.re is _SHORT) + match["layer"]
        parts, part = found.setdefault(layer, {}), match["part"][0].lower()
        if part in parts:
            raise ValueError(f"the keys {parts[part][0]!r} and {given!r} name the same array")
        parts[part] = name, _floats(name, values)
    if not found:
        raise ValueError("the weights are empty: they lack fc1.weight")
    for layer, parts in found.items():
        for part in {"w", "b"} - set(parts):
            short, other = _SHORT.fullmatch(layer), next(iter(parts.values()))[0]
            name = part + layer[1:] if short else layer + {"w": "weight", "b": "bias"}[part]
            raise ValueError(f"the weights lack {name}, which belongs with {other}")
    layers = [Layer(*parts["w"], parts["b"][1]) for parts in found.values()]
    return _chained(_families(_oriented(layers)))


def _floats(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values.detach().cpu().float() if hasattr(values, "detach") else values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array.astype(np.float32, copy=False)


def _oriented(layers: list[Layer]) -> list[Layer]:
    """PyTorch's names mean [outputs, inputs]. For `w1`, the bias or the other layers must tell."""
    transposed: list[bool | None] = []
    for name, weight, bias in layers:
        short = bool(_SHORT.fullmatch(name))
        if weight.ndim != 2:
            raise ValueError(f"{name} has shape {weight.shape}, so it is not a linear layer's")
        shapes = [(size,) for size in weight.shape[: 1 + short]]
        if bias.shape not in [x for size in shapes for x in (size, (1, *size), (*size, 1))]:
            raise ValueError(f"{name} {weight.shape} and its bias {bias.shape} do not chain")
        if short and weight.shape[0] == weight.shape[1] > 1:
            transposed.append(None if bias.ndim == 1 else len(bias) == 1)
        else:
            transposed.append(bias.size != len(weight))
    known = set(transposed) - {None}
    if None in transposed and len(known) != 1:
        raise ValueError(
            f"{layers[transposed.index(None)].name} is square, and nothing tells which way it is "
            "stored: name the layers fc1.weight and so on, as [outputs, inputs]"
        )
    return [
        Layer(name, weight.T if (True in known if flip is None else flip) else weight, bias.ravel())
        for (name, weight, bias), flip in zip(layers, transposed, strict=True)
    ]


def _families(layers: list[Layer]) -> list[list[Layer]]:
    """Layers whose names differ only in their numbers, each family in the order of those."""

    def numbers(layer: Layer) -> list[int]:
        return [int(x) for x in re.findall(r"\d{1,9}", layer.name)]

    families: dict[str, list[Layer]] = {}
    for layer in sorted(layers, key=numbers):
        families.setdefault(re.sub(r"\d+", "#", layer.name.lower()), []).append(layer)
    for pattern, family in families.items():
        # Activations take up indices in a Sequential, but nothing should lie between fc1 and fc3.
        if pattern.count("#") == 1 and not re.search(r"(^|\.)#\.", pattern):
            counted = [numbers(layer)[0] for layer in family]
            first = min(counted[0], 1) if len(families) == 1 else counted[0]
            for wanted, number in enumerate(counted, first):
                if wanted < number:
                    raise ValueError(f"the weights lack {pattern.replace('#', str(wanted))}")
    return list(families.values())


def _break_in(layers: list[Layer]) -> str:
    for before, after in itertools.pairwise(layers):
        if len(before.weight) != after.weight.shape[1]:
            return (
                f"{before.name} gives {len(before.weight)} values, "
                f"and {after.name} takes {after.weight.shape[1]}"
            )
    return ""


def _chained(families: list[list[Layer]]) -> list[Layer]:
    """Names such as `hidden` and `out` have no order, so the shapes must allow just one."""
    names = ", ".join(family[0].name for family in families)
    if len(families) > _MOST_FAMILIES:
        raise ValueError(f"the names do not tell the order of {names}: number them")
    orders = [list(itertools.chain(*order)) for order in itertools.permutations(families)]
    fitting = [order for order in orders if not _break_in(order)]
    if not fitting:
        raise ValueError(f"the layers do not chain: {_break_in(orders[0])}")
    if fitting[1:]:
        raise ValueError(f"neither names nor shapes tell the order of {names}: number them")
    return fitting[0]
