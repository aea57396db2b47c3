"""Layers that a seed draws from timm's and transformers' models, to be timed with their gradients.

Half are convolutions, and a third are in float32 with TF32 allowed. The models are never run: they
only give their shapes, on the meta device.
"""

import functools
import importlib
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .operations import Made, Maker

COUNT, _BATCH, _MANY_LAYERS = 100, 32, 20
_TOKENS = (32, 128), (8, 512), (4, 1024), (1, 2048)
_LANGUAGE_MODELS = """
    albert bert bloom deberta-v2 distilbert electra falcon gemma2 gpt_neox llama mistral olmo opt
    phi qwen2 roberta stablelm starcoder2
"""


def _used_layers(model: nn.Module, kind: type, given: Tensor) -> list[tuple[Any, torch.Size]]:
    used = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        used.append((layer, inputs[0].shape))

    for layer in model.modules():
        if isinstance(layer, kind):
            layer.register_forward_pre_hook(note)
    model.eval()(given)
    return used


def _of_timm(rng: random.Random, kind: type) -> list[tuple[Any, torch.Size]]:
    timm = importlib.import_module("timm")
    model = timm.create_model(rng.choice(timm.list_models()))
    return _used_layers(model, kind, torch.empty(_BATCH, *model.default_cfg["input_size"]))


def _of_transformers(rng: random.Random) -> list[tuple[Any, torch.Size]]:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(rng.choice(_LANGUAGE_MODELS.split()))
    layers = transformers.AutoModel.from_config(config).modules()
    tokens = rng.choice(_TOKENS)
    return [(x, torch.Size((*tokens, x.in_features))) for x in layers if isinstance(x, nn.Linear)]


@functools.cache
def _drawn(seed: int, number: int) -> tuple[Any, torch.Size]:
    rng = random.Random(f"{seed} {number}")
    while True:
        try:
            with torch.device("meta"), torch.no_grad():
                if number % 4 == 3:
                    layers = _of_transformers(rng)
                else:
                    layers = _of_timm(rng, nn.Linear if number % 2 else nn.Conv2d)
        except (NotImplementedError, RuntimeError):  # It looks at its numbers, so draw another.
            continue
        if rng.randrange(_MANY_LAYERS) < len(layers):  # A model's only convolution is a rare one.
            return rng.choice(layers)


def _made(seed: int, number: int) -> Made:
    layer, shape = _drawn(seed, number)
    dtype = torch.float32 if number % 3 == 0 else torch.bfloat16
    shapes = shape, *(x.shape for x in (layer.weight, layer.bias) if x is not None)
    inputs = [torch.randn(x, dtype=dtype) for x in shapes]
    if isinstance(layer, nn.Linear):
        return functional.linear, *inputs
    if dtype is torch.bfloat16:  # as under autocast, where people also put the channels last
        inputs[:2] = (x.contiguous(memory_format=torch.channels_last) for x in inputs[:2])
    settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    return functools.partial(functional.conv2d, **settings), *inputs


def drawn(seed: int) -> dict[str, Maker]:
    return {f"layer-{number}+": functools.partial(_made, seed, number) for number in range(COUNT)}
