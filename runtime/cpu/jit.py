"""From LLVM IR to machine code, and from machine code to addresses that can be called."""

import ctypes
import ctypes.util
import functools
import hashlib
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from ...files import cached_bytes
from ...grammar import ptx
from .native import support_library

# LLVM calls these where the processor has no instruction for them.
C_FUNCTIONS = ("memcpy", "memmove", "memset")
C_FUNCTIONS += tuple(
    name + f for name in ("fma", "floor", "ceil", "trunc", "rint") for f in ("", "f")
)
STACK_PROBE = "__chkstk"  # Windows wants one for frames larger than a page
_names = itertools.count()


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not list them; the processor's name implies them.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def machine_for(target: Target, is_quick: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=0 if is_quick else 2, jit=True
    )


def optimise(
    text: str, machine: Any, target: Target, fully: bool = False, is_quick: bool = False
) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    if fully:
        passes = builder.getModulePassManager()
    else:  # A kernel is already in vector form, so it needs tidying and no more.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        if not is_quick:
            passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module


def machine_code(text: str, target: Target, is_quick: bool = False, fully: bool = False) -> bytes:
    """A quick compile takes half the time, and its code keeps most values on the stack."""
    machine = machine_for(target, is_quick)
    return machine.emit_object(optimise(text, machine, target, fully, is_quick))


@functools.cache
def fingerprint() -> bytes:
    """Changes whenever cached code would differ: with the compiler, with LLVM or with the host."""
    here = Path(__file__).parent
    sources = [*here.rglob("*.py"), *Path(ptx.__file__).parent.glob("*.py")]
    digest = hashlib.sha256(repr((llvmlite.__version__, host())).encode())
    for source in [*sorted(sources), here.parent / "parameters.py", here.parent / "hard_data.py"]:
        digest.update(source.read_bytes())
    return digest.digest()


def _c_functions() -> dict[str, int]:
    windows = sys.platform == "win32"
    library = ctypes.CDLL("ucrtbase" if windows else ctypes.util.find_library("m"))
    functions = {name: getattr(library, name) for name in C_FUNCTIONS}
    if windows:
        functions[STACK_PROBE] = getattr(ctypes.CDLL("ntdll"), STACK_PROBE)
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}


def _link(jit: Any, code: bytes, imports: dict[str, int], exports: Sequence[str]) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(jit, f"ptxgym{next(_names)}")


class Support(NamedTuple):
    jit: Any
    library: Any
    symbols: dict[str, int]


@functools.cache
def support() -> Support:
    """The scheduler and its helpers, loaded once in a process."""

    def build() -> bytes:
        unit = support_library()
        return (
            " ".join(unit.functions).encode() + b"\n" + machine_code(str(unit), host(), fully=True)
        )

    listed, _, code = cached_bytes("cpu-support", fingerprint(), build).partition(b"\n")
    names, symbols = listed.decode().split(), _c_functions()
    # The older linker may put sections further apart than Arm's instructions reach (numba 8567).
    jit = llvm.create_lljit_compiler(machine_for(host()), use_jit_link=sys.platform != "win32")
    library = _link(jit, code, symbols, names)
    return Support(jit, library, symbols | {name: library[name] for name in names})


def link(code: bytes, exports: Sequence[str]) -> Any:
    """Returns a mapping from names to addresses. The code lives as long as the mapping does."""
    return _link(support().jit, code, support().symbols, exports)
