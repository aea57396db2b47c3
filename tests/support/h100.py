"""Compiles for an H100 on any machine. Nothing runs, so large tensors take no memory."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ptxgym.benchmarks.cases.fusion import CASES as FUSION_CASES
from ptxgym.compiler import Target
from ptxgym.compiler.executable import loading
from ptxgym.compiler.graph.types import Type
from ptxgym.nn_ptx.backend import Options, programs
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.nn_ptx.backend.operations import DTYPES
from ptxgym.nn_ptx.backend.running import host
from ptxgym.nn_ptx.backend.tracing.tracer import Layout

H100 = Target(90, 132, has_clusters=True)


def _untouched(_host, array):
    dtype = DTYPES[Type[array.type]]
    return lambda *real: torch.empty_strided(*real or (array.shape, array.strides), dtype=dtype)


def program_of(function, tensors, agent="ppo", **options):
    """Without Dynamo, for the target that `programs.target_of` gives."""
    return programs.compiled(function, [*map(Layout.of, tensors)], Options(agent=agent, **options))


def kernels_of(function, inputs, trains=False, **options):
    """With those of the backward pass if it `trains`."""
    return kernels_of_calls(function, [inputs], trains, **options)[0]


def kernels_of_calls(function, calls, trains=False, dynamic=False, **options):
    """For each call's inputs, the kernels that run."""
    torch.compiler.reset()
    options = {"strict": True, **options}
    compiled = torch.compile(function, backend="ptxgym", options=options, dynamic=dynamic)
    kernels = []
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(trains):
        patch.setattr(programs, "target_of", lambda _: H100)
        patch.setattr("ptxgym.nn_ptx.backend.attention.target_of", lambda _: H100)
        patch.setattr(loading, "load", lambda _: lambda *_: None)
        patch.setattr(host.TorchHost, "allocator", _untouched)
        for inputs in calls:
            with recording() as ran:
                result = compiled(*inputs)
                if trains:
                    result = result if isinstance(result, torch.Tensor) else result[0]
                    result.backward(torch.empty_like(result))
            kernels.append([kernel for program, _ in ran for kernel in program.kernels])
    return kernels


def _empty(*shape, dtype=torch.bfloat16, last=False):
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=layout)


def _fusion(name):
    function, shapes, dtype = FUSION_CASES[name]
    inputs = [_empty(*x, dtype=dtype) for x in shapes]
    if name == "cross-entropy":
        inputs[1] = _empty(*shapes[1], dtype=torch.int64)
    if name == "int4-gemv":
        inputs.insert(1, _empty(shapes[1][0], shapes[0][0] // 8, dtype=torch.int32))
    return kernels_of(function, inputs)


def _layer(make, *shape, trains=False, last=False, dtype=torch.bfloat16):
    def compile():
        with torch.device("meta"):
            model = make().to(dtype).train(trains)
        model = model.to_empty(device="cpu")
        model = model.to(memory_format=torch.channels_last) if last else model
        x = _empty(*shape, dtype=dtype, last=last).requires_grad_(trains)
        return kernels_of(model, [x], trains)

    return compile


def _convolutions():
    first = nn.Conv2d(64, 128, 3, 2, 1), nn.BatchNorm2d(128), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(128, 128, 1), nn.MaxPool2d(2))


def _encoder():
    return nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True)


def _decoding():
    def attend(query, keys, values):
        return functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)

    return kernels_of(attend, [_empty(1, 32, 1, 128), *(_empty(1, 8, 8192, 128) for _ in "kv")])


PLANS = {name: lambda name=name: _fusion(name) for name in FUSION_CASES}
PLANS |= {
    "linear-small-batch": _layer(lambda: nn.Linear(4096, 14336), 8, 4096),
    "linear-float32": _layer(lambda: nn.Linear(1024, 1000), 512, 1024, dtype=torch.float32),
    "linear-training": _layer(lambda: nn.Linear(768, 2304), 8192, 768, trains=True),
    "convolutions": _layer(_convolutions, 32, 64, 56, 56, last=True),
    "convolutions-training": _layer(_convolutions, 32, 64, 56, 56, trains=True),
    "transposed-convolution": _layer(lambda: nn.ConvTranspose2d(64, 32, 4, 2, 1), 8, 64, 64, 64),
    "encoder-training": _layer(_encoder, 32, 128, 768, trains=True),
    "decoding-attention": _decoding,
}
