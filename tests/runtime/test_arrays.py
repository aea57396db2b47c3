import gc
import threading

import numpy as np
import pytest
import torch

from ptxgym.runtime import LaunchError, open_device
from support.kernels import HEADER

ADD_ONE = f"""{HEADER}
.entry add_one(.param .u64 x, .param .u64 y, .param .u32 n) {{
    .reg .pred %p; .reg .b32 %i, %n; .reg .b64 %x, %y; .reg .f32 %v;
    mov.u32 %i, %tid.x; ld.param.u32 %n, [n]; setp.ge.u32 %p, %i, %n; @%p ret;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y];
    mad.wide.u32 %x, %i, 4, %x; mad.wide.u32 %y, %i, 4, %y;
    ld.global.f32 %v, [%x]; add.f32 %v, %v, 1.0; st.global.f32 [%y], %v;
}}"""
BASE = np.arange(48, dtype=np.float32).reshape(6, 8)
LAYOUTS = {
    "dense": BASE,
    "strided": BASE[::2, 1::3],
    "reversed": BASE[::-1],
    "fortran": np.asfortranarray(BASE),
    "read-only": np.frombuffer(BASE.tobytes(), np.float32),
    "broadcast": np.broadcast_to(BASE[0], (3, 8)),
    "big-endian": BASE.astype(">f4"),
    "misaligned": np.frombuffer(b"\0" + BASE.tobytes(), np.float32, offset=1),
    "empty": BASE[:0],
    "scalar": np.array(3, np.float32),
}


@pytest.fixture
def add_one(device):
    kernel = device.load(ADD_ONE).kernel("add_one")
    return lambda x, y, n: kernel(x, y, n, grid=1, block=64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_arrives_in_c_order(device, add_one, layout):
    host = LAYOUTS[layout]
    np.testing.assert_array_equal(device.to_device(host).numpy(), host.astype("f"), strict=True)
    for x in (host, device.to_device(host)):
        y = device.zeros(host.shape)
        add_one(x, y, host.size)
        np.testing.assert_array_equal(y.numpy(), host + 1)


def test_a_strided_output_is_written_back(device, add_one):
    host, tensor = np.zeros((6, 8), np.float32), torch.zeros(6, 8, device=device.location)
    expected = host.copy()
    expected[::2, 1::2] = BASE.ravel()[:12].reshape(3, 4) + 1
    add_one(BASE, host[::2, 1::2], 12)
    add_one(BASE, tensor[::2, 1::2], 12)
    np.testing.assert_array_equal(host, expected)
    np.testing.assert_array_equal(tensor.cpu().numpy(), expected)


def test_numpy_input_and_numpy_output_are_copies(device):
    host = BASE.copy()
    array = device.to_device(host)
    host += 1
    array.numpy()[:] = 0
    np.testing.assert_array_equal(array.numpy(), BASE)


def test_pytorch_shares_memory_both_ways(device, add_one):
    array = device.to_device(BASE)
    tensor = torch.from_dlpack(array)
    assert tensor.data_ptr() == array.pointer == device.to_device(tensor).pointer
    tensor *= 2
    add_one(tensor, array, 48)
    del array
    gc.collect()
    device.zeros(48)
    np.testing.assert_array_equal(tensor.cpu().numpy(), 2 * BASE + 1)


def test_strided_tensors_and_those_with_gradients(device):
    tensor = torch.tensor(BASE, device=device.location, requires_grad=True)
    np.testing.assert_array_equal(device.to_device(tensor.T).numpy(), BASE.T)
    assert device.share(tensor).pointer == tensor.data_ptr()
    with pytest.raises(ValueError, match="C-ordered"):
        device.share(tensor.T)


def test_numpy_shares_memory_with_the_cpu_device(cpu):
    host = BASE.copy()
    array = cpu.share(host)
    assert np.shares_memory(np.from_dlpack(array), host)
    assert np.shares_memory(np.asarray(array), host)
    assert not hasattr(array, "__cuda_array_interface__")


def test_the_cuda_array_interface_shares(gpu):
    array = gpu.to_device(BASE)
    assert torch.as_tensor(array, device="cuda").data_ptr() == array.pointer


def test_work_on_a_side_stream_is_waited_for(gpu):
    kernel = gpu.load(ADD_ONE).kernel("add_one")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(64, device="cuda")
        torch.cuda._sleep(100_000_000)
        x += 5
        kernel(x, x, 64, grid=1, block=64)
        assert (x * 2).tolist() == [12] * 64


def test_an_array_of_another_device_is_refused(gpu, cpu):
    with pytest.raises(LaunchError, match="is on cpu"):
        gpu.load(ADD_ONE).kernel("add_one")(cpu.zeros(4), gpu.zeros(4), 4, grid=1, block=4)


def test_views_share_their_parent(device):
    array = device.to_device(BASE)
    array[2:4].reshape(-1)[3:5].write([-1, -2])
    assert array.numpy()[2, 2:6].tolist() == [18, -1, -2, 21]
    assert array[5].view(np.uint32).numpy().tolist() == BASE[5].view(np.uint32).tolist()
    with pytest.raises(IndexError):
        array[::2]


def test_a_read_only_array_cannot_be_written(cpu):
    frozen = LAYOUTS["read-only"]
    with pytest.raises(LaunchError, match="read-only"):
        cpu.load(ADD_ONE).kernel("add_one")(BASE, frozen, 48, grid=1, block=64)
    np.testing.assert_array_equal(frozen, BASE.ravel())


def test_arrays_pass_between_two_openings_and_between_threads(device, add_one):
    other, results = open_device(device.location), {}

    def work(number):
        y = other.zeros(48)
        for _ in range(20):
            add_one(other.to_device(BASE * number), y, 48)
        results[number] = y.numpy()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        np.testing.assert_array_equal(results[number], BASE.ravel() * number + 1)


def test_what_cannot_be_an_array_is_refused(device):
    with pytest.raises(TypeError, match="numbers"):
        device.to_device(["a"])
    with pytest.raises(MemoryError):
        device.empty(2**55)
