"""Fresh memory is usually zero, which hides an element that no kernel writes."""

import functools

import numpy as np
import torch

from ptxgym.nn_ptx import tensors
from ptxgym.nn_ptx.backend.running import host
from ptxgym.runtime import Device

BYTE = 0xFF  # NaN in each type of float, and -1 in the signed integers
_MOST_BYTES = 1 << 28  # Tests of the limits ask for more, and never touch it.


def _filled(x):
    torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).fill_(BYTE)
    return x


def poison_allocations(patch):
    """Those of the backend, of the layers on PyTorch's tensors, and of the devices."""
    allocator, allocate, empty = host.TorchHost.allocator, tensors.Call._allocate, Device.empty

    def poisoned_allocator(self, array):
        make = allocator(self, array)
        return lambda *layout: _filled(make(*layout))

    def poisoned_allocate(call, device, size, zeroed):
        if zeroed:
            return allocate(call, device, size, zeroed)
        memory = torch.full([size], BYTE, dtype=torch.uint8, device=call._place)
        return device.share(memory, wait=False)

    @functools.wraps(empty)
    def poisoned_empty(device, *layout, **more):
        array = empty(device, *layout, **more)
        # The checking mode has a poison of its own, and reports a read of it.
        if 0 < array.nbytes <= _MOST_BYTES and not getattr(device, "_check", False):
            array.write(
                np.full(array.nbytes, BYTE, np.uint8).view(array.dtype).reshape(array.shape)
            )
        return array

    patch.setattr(host.TorchHost, "allocator", poisoned_allocator)
    patch.setattr(tensors.Call, "_allocate", poisoned_allocate)
    patch.setattr(Device, "empty", poisoned_empty)
