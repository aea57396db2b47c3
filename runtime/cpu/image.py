"""A compiled module, as the disk cache keeps it."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

from ...files import cached_bytes, is_cached
from ...grammar.ptx import PtxError, parse_ptx
from ..parameters import Parameter, Signature
from .codegen import CompiledKernel, emit_kernel
from .compiler.flatten import Flattener
from .compiler.variables import ModuleData, lay_out
from .ir import Unit
from .jit import fingerprint, host, machine_code
from .native.layout import MOST_CLUSTER

MAX_STATIC_SHARED_BYTES = 48 << 10
# Quick code takes up to 28 bytes of a thread's 8 MB of stack for each character of PTX.
_LONGEST_QUICK = 200_000


@dataclass
class Image:
    signatures: list[Signature]
    kernels: dict[str, CompiledKernel]
    data: ModuleData


def translate(ptx: str, counts: bool = False) -> tuple[Image, dict[str, Unit]]:
    """Checks a module, and writes the LLVM IR of each kernel."""
    module = parse_ptx(ptx)
    if module.address_size != 64:
        raise PtxError("only .address_size 64 is supported")
    data, symbols = lay_out(module)
    image, called = Image([], {}, data), set()
    units = {entry.name: Unit() for entry in module.entries}
    for entry in module.entries:
        flattener, signature = Flattener(module, symbols), Signature.of(entry)
        kernel = flattener.flatten(entry)
        kernel.row_threads = (*signature.required_block, 0)[0]
        if kernel.static_shared_bytes > MAX_STATIC_SHARED_BYTES:
            cause = (
                f"{entry.name} has more than {MAX_STATIC_SHARED_BYTES:,} bytes of static .shared"
            )
            raise PtxError(cause, entry.line)
        if math.prod(signature.cluster) not in range(1, MOST_CLUSTER + 1):
            raise PtxError(f"{entry.name}: a cluster has 1 to {MOST_CLUSTER} blocks", entry.line)
        image.signatures.append(signature)
        image.kernels[entry.name] = emit_kernel(units[entry.name], kernel, signature.size, counts)
        called |= flattener.inlined
    for function in module.functions.values():
        if function.body and function.name not in called:  # Checked like the rest, then dropped.
            emit_kernel(Unit(), Flattener(module, symbols).flatten(function), 0)
    return image, units


def build_image(ptx: str, counts: bool, is_quick: bool) -> tuple[Image, Callable[[str], bytes]]:
    """Also returns a function that gives a kernel's machine code, which is made on first use."""
    key = fingerprint() + bytes([counts]) + ptx.encode(errors="replace")
    translated = functools.cache(lambda: translate(ptx, counts))

    def code(name: str) -> bytes:
        optimised = name.encode() + key
        quickly = is_quick and len(ptx) <= _LONGEST_QUICK and not is_cached("cpu", optimised)
        return cached_bytes(
            "cpu",
            b"quick " + optimised if quickly else optimised,
            lambda: machine_code(str(translated()[1][name]), host(), quickly),
        )

    fields = json.loads(
        cached_bytes("cpu", key, lambda: json.dumps(asdict(translated()[0])).encode())
    )
    signatures = [
        Signature(
            found["name"],
            tuple(Parameter(**parameter) for parameter in found["parameters"]),
            found["max_threads"],
            tuple(found["required_block"]),
            tuple(found["cluster"]),
        )
        for found in fields["signatures"]
    ]
    kernels = {name: CompiledKernel(**kernel) for name, kernel in fields["kernels"].items()}
    return Image(signatures, kernels, ModuleData(**fields["data"])), code
