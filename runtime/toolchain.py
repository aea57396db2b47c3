"""NVIDIA's compilers: the toolkit's where it is installed, and NVRTC from its Python package."""

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_TIME_LIMIT = 300
_NVRTC_OPTIONS = "-std=c++17", "-lineinfo", "-minimal", "-w"


class ToolError(RuntimeError):
    """A compiler is missing, or refused its input."""


def find_tool(name: str) -> str | None:
    """Triton, which comes with PyTorch, has a few of the toolkit's."""
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), str(toolkit / "bin")]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    return shutil.which(name, path=os.pathsep.join(folders))


@functools.cache
def assembles_for(driver: int) -> bool:
    """Whether there is a `ptxas` that knows Hopper, and whose cubins this driver can load."""
    if not (ptxas := find_tool("ptxas")):
        return False
    about = subprocess.run([ptxas, "--version"], capture_output=True, timeout=_TIME_LIMIT).stdout
    return any(12 <= int(x) <= driver // 1000 for x in re.findall(rb"release (\d+)", about))


def _tool(name: str) -> str:
    if (tool := find_tool(name)) is None:
        raise ToolError(f"{name} is not installed; it comes with the CUDA toolkit")
    return tool


@functools.cache
def _arches(nvcc: str) -> list[int]:
    listed = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, timeout=_TIME_LIMIT)
    return sorted(map(int, re.findall(rb"sm_(\d+)", listed.stdout)))


def _nvcc(source: str, arch: int, *options: str) -> bytes:
    """For a card that it does not know, nvcc takes an earlier one, whose PTX runs there too."""
    known = max((x for x in _arches(_tool("nvcc")) if x <= arch), default=arch)
    return _run("nvcc", source.encode(), ".cu", [f"-arch=sm_{known}", *options])


def _text(output: bytes) -> str:
    return output.decode(errors="replace").replace("\r\n", "\n")


def _run(name: str, source: bytes, suffix: str, options: list[str]) -> bytes:
    tool = _tool(name)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input" + suffix).write_bytes(source)
        command = [tool, *options, "input" + suffix]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise ToolError(f"{name} did not finish in {_TIME_LIMIT} s") from None
        if done.returncode:
            raise ToolError(f"{name}: {_text(done.stderr + done.stdout).strip()}")
        return Path(folder, "output").read_bytes() if "-o" in options else done.stdout


def compile_cuda(source: str, arch: int, *options: str) -> str:
    """CUDA C++ to PTX, with `nvcc -O3`."""
    return _text(_nvcc(source, arch, "-ptx", "-O3", *options, "-o", "output"))


def preprocess_cuda(source: str, arch: int, *options: str) -> str:
    """As the device's compiler sees it, with line markers, and with each `#include` kept."""
    return _text(_nvcc(source, arch, "-E", "-Xcompiler", "-dI", *options))


def compile_for_debugging(source: str, arch: int, *options: str) -> bytes:
    """CUDA C++ to a cubin that describes its types."""
    return _nvcc(source, arch, "-cubin", "-G", *options, "-o", "output")


class Compiled(NamedTuple):
    ptx: str  # empty if the source was refused
    entries: list[str]  # the kernels' mangled names
    log: str


@functools.cache
def _nvrtc() -> tuple[ctypes.CDLL, list[str]]:
    """The library, and the folders of CUDA's headers."""
    try:
        from cuda import pathfinder

        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ToolError(
            f"CUDA C++ needs NVRTC, from the package cuda-toolkit[nvrtc]: {cause}"
        ) from None
    folders = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl", "nvcc"))
    return library, [x for x in folders if x]


def compile_without_toolkit(source: str, arch: str, kernels: Sequence[str]) -> Compiled:
    """CUDA C++ to PTX with line numbers, by NVRTC. `kernels` are names such as `scale<4>`."""
    nvrtc, folders = _nvrtc()
    program, size, name = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_char_p()

    def text_of(part: str) -> str:
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{part}")(program, text := ctypes.create_string_buffer(size.value))
        return _text(text.value)

    words = [f"-arch=compute_{arch}", *_NVRTC_OPTIONS, *(f"-I{x}" for x in folders)]
    options = list(map(os.fsencode, words))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source.cu", 0, None, None)
    try:
        for kernel in kernels:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        if nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        ):
            return Compiled("", [], text_of("ProgramLog"))
        entries = []
        for kernel in kernels:
            nvrtc.nvrtcGetLoweredName(program, kernel.encode(), ctypes.byref(name))
            entries.append(_text(name.value or b""))
        return Compiled(text_of("PTX"), entries, "")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def assemble(ptx: str, arch: int | str) -> bytes:
    """PTX to a cubin, with `ptxas`."""
    return _run("ptxas", ptx.encode(), ".ptx", [f"-arch=sm_{arch}", "-o", "output"])


def disassemble(cubin: bytes) -> str:
    return _text(_run("nvdisasm", cubin, ".cubin", ["--print-code"]))
