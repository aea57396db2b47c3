import subprocess
import sys

import numpy as np
import pytest

from ptxgym.runtime import DeviceError, LaunchError, PtxError, open_device
from ptxgym.runtime.cuda import has_driver
from support.kernels import HEADER, POISON, line_of, module, run

ECHO = f"""{HEADER}
.entry echo(.param .u8 small, .param .u64 out, .param .f32 real, .param .s32 whole,
            .param .align 8 .b8 record[16]) .maxntid 64 {{
    .reg .b32 %r<4>; .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [out]; ld.param.u8 %r0, [small]; ld.param.b32 %r1, [real];
    ld.param.s32 %r2, [whole]; mov.u64 %rd1, record; ld.param.b32 %r3, [%rd1+12];
    st.global.v4.b32 [%rd0], {{%r0, %r1, %r2, %r3}};
}}"""
RECORD = np.arange(4, dtype=np.int32).tobytes()


@pytest.mark.parametrize(
    "scalars", [(200, 1.5, -7), (np.uint8(200), np.float32(1.5), np.int32(-7))]
)
def test_arguments_arrive(device, scalars):
    out = device.zeros(4, np.int32)
    device.load(ECHO).kernel("echo")(scalars[0], out, *scalars[1:], RECORD, grid=1, block=1)
    assert out.numpy().tolist() == [200, 0x3FC00000, -7, 3]


@pytest.mark.parametrize(
    ("position", "value", "cause"),
    [
        (0, 256, "out of its range"),
        (1, np.uint32(0), "uint32 does not fit"),
        (1, "text", "neither a number nor an array"),
        (2, np.float64(1), "float64 does not fit"),
        (2, np.int32(1), "int32 does not fit"),
        (3, 1.0, "float does not fit"),
        (3, np.zeros(2), "64-bit pointer"),
        (4, b"short", "16 bytes"),
    ],
)
def test_an_argument_that_does_not_fit_is_named(device, position, value, cause):
    arguments = [1, device.zeros(4), 1.0, 1, RECORD]
    arguments[position] = value
    with pytest.raises(LaunchError, match=f"argument {position + 1}.*{cause}"):
        device.load(ECHO).kernel("echo")(*arguments, grid=1, block=1)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"grid": 1, "block": 65}, "65 threads"),
        ({"grid": 1, "block": 0}, "block"),
        ({"grid": (1, 65536), "block": 1}, "grid"),
        ({"grid": -1, "block": 1}, "grid"),
        ({"grid": 1.5, "block": 1}, "whole numbers"),
        ({"grid": 1, "block": 1, "shared": 1 << 20}, "shared"),
    ],
)
def test_a_bad_shape_is_refused(device, shape, cause):
    with pytest.raises(LaunchError, match=cause):
        device.load(ECHO).kernel("echo")(1, device.zeros(4), 1.0, 1, RECORD, **shape)


def test_a_missing_argument_or_kernel_is_named(device):
    with pytest.raises(LaunchError, match=r"takes 5 arguments.*real \(.f32\)"):
        device.load(ECHO).kernel("echo")(1, grid=1, block=1)
    with pytest.raises(PtxError, match="it has echo"):
        device.load(ECHO).kernel("ohce")


def test_an_empty_grid_does_nothing(device):
    assert run(device, "st.global.u32 [%mine], 1;", grid=0, size=1) == [POISON]


def test_bad_ptx_gives_its_line(device):
    text = module("frobnicate.u32 %r1, %r2;")
    with pytest.raises(PtxError, match="frobnicate") as caught:
        device.load(text)
    assert caught.value.line == line_of(text, "frobnicate")


def test_module_variables_can_be_read_and_written(device):
    loaded = device.load(
        module(
            "ld.const.u32 %r2, [factor]; red.global.add.u32 [total], %r2;",
            ".const .u32 factor = 1; .global .u32 total = 100;",
        )
    )
    loaded.variable("factor").view(np.uint32).write(3)
    loaded.kernel("k")(0, grid=2, block=5)
    assert loaded.variable("total").view(np.uint32).numpy() == [130]


def test_large_dynamic_shared_memory(device):
    body = "st.shared.u32 [pool+59996], 7; ld.shared.u32 %r2, [pool+59996]; st.u32 [%mine], %r2;"
    assert run(device, body, ".extern .shared .align 4 .b8 pool[];", block=1, shared=60000) == [7]


def test_events_are_in_order(device):
    kernel, out = device.load(module("st.u32 [%mine], %i;")).kernel("k"), device.zeros(64)
    seconds = device.time(lambda: kernel(out, grid=2, block=32), repeats=3)
    assert len(seconds) == 3
    assert min(seconds) > 0


def test_an_unknown_device_is_refused():
    with pytest.raises(DeviceError, match="cuda:N"):
        open_device("gpu")


@pytest.mark.skipif(has_driver(), reason="needs a machine without a GPU")
def test_without_a_gpu(capsys):
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        open_device("cuda")
    assert open_device("auto").location == "cpu"
    assert "using the CPU device" in capsys.readouterr().err


def test_the_lower_floors_do_not_import_pytorch(device):
    script = (
        "import sys, ptxgym.grammar, ptxgym.ptx_kernels, ptxgym.runtime as r;"
        f"kept = r.open_device({device.location!r}).zeros(4); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
