"""A small task, and model-written answers to it in CUDA C++."""

import numpy as np

from ptxgym.envs import KernelTask


def centre(x):
    return x - x.mean(1, keepdims=True)


DOUBLE = KernelTask(lambda x: 2 * x, {"x": "n"}, {"y": "n"}, {"n": 3000}, name="double")
LARGE_DOUBLE = KernelTask(lambda x: 2 * x, {"x": "n"}, {"y": "n"}, {"n": 1 << 24}, name="double")
CENTRE = KernelTask(centre, {"x": "m n"}, {"y": "m n"}, {"m": 12, "n": 100}, name="centre")
HALF_MATMUL = KernelTask(
    np.matmul,
    {"a": "m k", "b": "k n"},
    {"c": "m n"},
    dict.fromkeys("mnk", 16),
    fixed=tuple("mnk"),
    rtol=0.01,
    atol=0.01,
    ranges=dict.fromkeys("ab", (-1, 1)),
)
SOFTMAX_PROBLEM = """import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(width))
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x.softmax(1) * self.gain + self.bias

batch_size = 4096
width = 2048

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width]
"""
SOFTMAX = """// launch: softmax<<<batch_size, 32>>>(x, gain, bias, out, width)
__global__ void softmax(const float* x, const float* gain, const float* bias, float* out, int n) {
    x += (size_t)blockIdx.x * n;
    float peak = -INFINITY, sum = 0;
    for (int j = threadIdx.x; j < n; j += 32) peak = fmaxf(peak, x[j]);
    for (int gap = 16; gap; gap /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
    for (int j = threadIdx.x; j < n; j += 32) sum += expf(x[j] - peak);
    for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    for (int j = threadIdx.x; j < n; j += 32)
        out[(size_t)blockIdx.x * n + j] = expf(x[j] - peak) / sum * gain[j] + bias[j];
}
"""


def doubling(body="y[i] = 2 * x[i];", before="", launch="(n + 127) / 128, 128"):
    """A reply to `DOUBLE`. The body is line 5 of its code, if nothing comes before."""
    return f"""Here is my kernel.

```cuda
{before}// launch: twice<<<{launch}>>>(x, y, n)
__global__ void twice(float* x, float* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {{
        {body}
    }}
}}
```
It should be fast."""
