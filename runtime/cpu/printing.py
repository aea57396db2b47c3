"""A kernel's `printf`."""

import ctypes
import re
import struct
import sys

from .native.layout import LOCAL_WINDOW, SHARED_WINDOW, Launch
from .regions import TABLE

_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh?|ll?|z)?([diuoxXcfFeEgGaAsp%])")
_MAX_TEXT = 1 << 16


class _Memory:
    """Reads what one thread can see, and nothing else."""

    def __init__(self, launch: Launch, frame: int, shared: int) -> None:
        self._windows = [
            (LOCAL_WINDOW, launch.local_bytes, frame),
            (SHARED_WINDOW, launch.shared_bytes, shared),
            *((start, size, start) for start, size, _ in TABLE.rows[: TABLE.count].tolist()),
        ]

    def read(self, address: int, size: int) -> bytes:
        for start, length, host in self._windows:
            if 0 <= address - start < length:
                return ctypes.string_at(host + address - start, min(size, start + length - address))
        raise ValueError(f"{address:#x} is not an address of the device")

    def text(self, address: int) -> str:
        return self.read(address, _MAX_TEXT).partition(b"\0")[0].decode(errors="replace")


@ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_uint64] * 5)
def PRINT(launch: int, template: int, arguments: int, frame: int, shared: int) -> int:
    """Returns the number of arguments, or -1 if the format or an argument cannot be read."""
    memory, count = _Memory(Launch.from_address(launch), frame, shared), 0

    def convert(found: re.Match[str]) -> str:
        nonlocal arguments, count
        flags, length, kind = found[1], found[2] or "", found[3]
        if kind == "%":
            return "%"
        code = (
            "d" if kind in "fFeEgGaA" else "q" if kind in "sp" or length[:1] in ("l", "z") else "i"
        )
        code = code.upper() if kind in "uoxXp" else code
        size = struct.calcsize(code)
        arguments += -arguments % size
        (value,) = struct.unpack(code, memory.read(arguments, size))
        arguments, count = arguments + size, count + 1
        if kind in "saAp":
            text = memory.text(value) if kind == "s" else hex(value) if kind == "p" else value.hex()
            return f"%{flags}s" % text
        return f"%{flags}{kind}" % (value & 0xFF if kind == "c" else value)

    try:
        sys.stdout.write(_CONVERSION.sub(convert, memory.text(template)))
    except (ValueError, struct.error):
        return -1
    return count
