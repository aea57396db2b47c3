"""The layers of ResNet-18, and their weights under timm's and torchvision's names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...files import FileError

PRETRAINED = "timm/resnet18.a1_in1k"
NORM_PARTS = ("running_mean", "running_var", "weight", "bias")


class Conv(NamedTuple):
    name: str
    norm: str  # the batch norm that follows it
    shape: tuple[int, int, int, int]
    stride: int


class Block(NamedTuple):
    first: Conv
    second: Conv
    shortcut: Conv | None


def _block(stage: int, index: int) -> Block:
    name, width, halves = f"layer{stage}.{index}", 32 << stage, stage > 1 and not index
    inputs = width // 2 if halves else width
    shortcut = Conv(f"{name}.downsample.0", f"{name}.downsample.1", (width, inputs, 1, 1), 2)
    return Block(
        Conv(f"{name}.conv1", f"{name}.bn1", (width, inputs, 3, 3), 1 + halves),
        Conv(f"{name}.conv2", f"{name}.bn2", (width, width, 3, 3), 1),
        shortcut if halves else None,
    )


STEM = Conv("conv1", "bn1", (64, 3, 7, 7), 2)
BLOCKS = [_block(stage, index) for stage in (1, 2, 3, 4) for index in (0, 1)]
CONVS = [STEM, *(conv for block in BLOCKS for conv in block if conv)]


def pretrained_path() -> Path:
    """Downloads the default weights once, into Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(PRETRAINED, "model.safetensors"))
    except Exception as error:  # Its HTTP library's errors have no common base with its own.
        raise FileError(
            f"cannot download {PRETRAINED} ({type(error).__name__}): supply it with --weights FILE"
        ) from None


def checked_weights(state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """As float32. The head may have any number of classes."""
    found = {
        re.sub(r"^((module|_orig_mod|model)\.)+", "", name): x
        for name, x in state.items()
        if not name.endswith("num_batches_tracked")
    }
    classes = (*np.shape(found.get("fc.bias")), 0)[0]
    wanted = {f"{conv.name}.weight": conv.shape for conv in CONVS}
    wanted |= {f"{conv.norm}.{part}": conv.shape[:1] for conv in CONVS for part in NORM_PARTS}
    wanted |= {"fc.bias": (classes,), "fc.weight": (classes, 512)}
    arrays = {}
    for name, shape in wanted.items():
        if name not in found:
            raise ValueError(f"the weights lack {name}, so they are not ResNet-18's")
        x = found.pop(name)
        arrays[name] = x = np.asarray(x.detach().cpu() if hasattr(x, "detach") else x, np.float32)
        if x.shape != shape:
            raise ValueError(f"{name} has shape {x.shape}, where ResNet-18's is {shape}")
        if not np.isfinite(x).all():
            raise ValueError(f"{name} holds NaN or infinity")
    for name in found:
        raise ValueError(f"the key {name!r} is not one of ResNet-18's")
    return arrays


def is_quantised(weight: np.ndarray) -> bool:
    """The first layer stays as it is: it is tiny, and all else would carry its error."""
    return weight.ndim > 1 and weight.shape != STEM.shape


def quantised(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bytes, and for each filter the step that they count."""
    steps = np.maximum(np.abs(weight).reshape(len(weight), -1).max(1) / 127, np.float32(1e-30))
    return np.rint(weight.T / steps).T.astype(np.int8), steps
