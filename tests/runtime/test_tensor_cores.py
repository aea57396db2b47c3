import numpy as np
import pytest

from ptxgym.runtime import LaunchError
from support import tensor_cores
from support.conformance import digest
from support.kernels import HEADER, run


def test_every_form_gives_the_recorded_gpus_bits(device):
    if device.arch != 90:
        pytest.skip("other tensor cores round differently")
    recorded = tensor_cores.DIGESTS.read_json(tensor_cores.FIXTURE)["digests"]
    assert len(recorded) == 30
    assert {name: digest(x) for name, x in tensor_cores.answers(device).items()} == recorded


def test_mma_follows_the_layout_in_the_isa(device):
    words = tensor_cores.registers("f16", "normal")
    found = tensor_cores.multiply(device, "f16", 16, words).view(np.float32)
    # [warp, group, lane in group, ...]
    c = words[..., :4].view(np.float32).reshape(-1, 8, 4, 2, 2)
    a = words[..., 4:8].copy().view(np.float16).reshape(-1, 8, 4, 2, 2, 2).astype(float)
    b = words[..., 8:10].copy().view(np.float16).reshape(-1, 8, 4, 2, 2).astype(float)
    product = np.einsum("wgtkhe,wntke->wgnh", a, b).reshape(-1, 8, 4, 2, 2).swapaxes(3, 4)
    np.testing.assert_allclose(found.reshape(c.shape), c + product, atol=5e-6)


def test_half_a_warp_cannot_multiply(cpu):
    body = """setp.lt.u32 %p0, %t, 16; @%p0 ret;
    mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r2, %r3, %r4, %r5}, {%t, %t}, {%t},
        {%t, %t, %t, %t};"""
    with pytest.raises(LaunchError, match="needs the whole warp"):
        run(cpu, body)


def test_a_parameter_aligned_to_more_than_16_bytes_arrives(device):
    text = f"""{HEADER}
.entry k(.param .u32 first, .param .align 64 .b8 block[64], .param .u64 out) {{
    .reg .b32 %word; .reg .b64 %out;
    ld.param.u32 %word, [block+4]; ld.param.u64 %out, [out]; st.global.u32 [%out], %word;
}}"""
    out = device.zeros(1, np.uint32)
    device.load(text).kernel("k")(1, np.arange(7, 23, dtype="u4").tobytes(), out, grid=1, block=1)
    assert out.numpy().tolist() == [8]
