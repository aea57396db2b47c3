"""Runs `corpus.cu`. On a GPU, `cd tests && python -m support.corpus` records its answers."""

import re
from pathlib import Path

import numpy as np

from ptxgym.runtime import open_device
from ptxgym.runtime.toolchain import compile_cuda

from .conformance import ANSWERS, digest
from .operands import noise

SOURCE = Path(__file__).with_suffix(".cu").read_text()
KERNELS = re.findall(r"^KERNEL\((\w+)\)", SOURCE, re.MULTILINE)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "gpu_corpus.json"


def load(device, *options):
    return device.load(compile_cuda(SOURCE, 80, "-lineinfo", *options))


def answer(module, name):
    out = module.device.zeros(4096, np.uint32)
    module.kernel(name)(noise("corpus").astype(np.uint32), out, grid=3, block=96, shared=256)
    return digest(out.numpy())


if __name__ == "__main__":
    module = load(open_device("cuda"))
    digests = {name: answer(module, name) for name in KERNELS}
    ANSWERS.write_json(FIXTURE, {"device": module.device.name, "digests": digests})
