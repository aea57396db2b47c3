"""NVIDIA's compilers, where they are installed. Only CUDA sources and estimates need them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_TIME_LIMIT = 300


class ToolError(RuntimeError):
    """A compiler is missing, or refused its input."""


def find_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin")


def _run(name: str, source: bytes, suffix: str, options: list[str]) -> bytes:
    tool = find_tool(name)
    if tool is None:
        raise ToolError(f"{name} is not installed; it comes with the CUDA toolkit")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input" + suffix).write_bytes(source)
        command = [tool, *options, "input" + suffix]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise ToolError(f"{name} did not finish in {_TIME_LIMIT} s") from None
        if done.returncode:
            raise ToolError(
                f"{name}: {(done.stderr + done.stdout).decode(errors='replace').strip()}"
            )
        return Path(folder, "output").read_bytes() if "-o" in options else done.stdout


def compile_cuda(source: str, arch: int, *options: str) -> str:
    """CUDA C++ to PTX, with `nvcc -O3`."""
    flags = ["-ptx", "-O3", f"-arch=sm_{arch}", *options, "-o", "output"]
    return _run("nvcc", source.encode(), ".cu", flags).decode()


def preprocess_cuda(source: str, arch: int, *options: str) -> str:
    """As the device's compiler sees it, with line markers, and with each `#include` kept."""
    flags = ["-E", f"-arch=sm_{arch}", "-Xcompiler", "-dI", *options]
    return _run("nvcc", source.encode(), ".cu", flags).decode(errors="replace")


def compile_for_debugging(source: str, arch: int, *options: str) -> bytes:
    """CUDA C++ to a cubin that describes its types."""
    return _run(
        "nvcc",
        source.encode(),
        ".cu",
        ["-cubin", "-G", f"-arch=sm_{arch}", *options, "-o", "output"],
    )


def assemble(ptx: str, arch: int | str) -> bytes:
    """PTX to a cubin, with `ptxas`."""
    return _run("ptxas", ptx.encode(), ".ptx", [f"-arch=sm_{arch}", "-o", "output"])


def disassemble(cubin: bytes) -> str:
    return _run("nvdisasm", cubin, ".cubin", ["--print-code"]).decode()
