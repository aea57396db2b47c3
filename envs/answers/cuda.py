"""Compiles an answer's CUDA C++, which may include CUDA's own headers and no other file."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...runtime.isolated import Isolated
from .quoting import quote
from .reply import AnswerError

HEADERS = """cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_pipeline.h cuda_pipeline_primitives.h mma.h
cooperative_groups.h cooperative_groups/reduce.h cooperative_groups/scan.h
cooperative_groups/memcpy_async.h cuda/pipeline cuda/barrier cuda/std/limits
math_constants.h""".split()
# NVRTC or the prelude already has what kernels use of these.
_BUILT_IN = """math.h cmath float.h cfloat limits.h climits stdint.h cstdint stddef.h cstddef
stdio.h cstdio stdlib.h cstdlib assert.h cassert algorithm cuda.h cuda_runtime.h cuda_runtime_api.h
device_launch_parameters.h vector_types.h""".split()
_CONSTANTS = {
    **dict.fromkeys(("INFINITY", "HUGE_VALF"), "__builtin_bit_cast(float, 0x7f800000)"),
    "HUGE_VAL": "((double)INFINITY)",
    "NAN": "__builtin_bit_cast(float, 0x7fffffff)",
    "M_E": math.e,
    "M_LOG2E": 1 / math.log(2),
    "M_LOG10E": 1 / math.log(10),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_SQRT2": 2**0.5,
    "M_SQRT1_2": 0.5**0.5,
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.pi**0.5,
    "FLT_MAX": "0x1.fffffep127f",
    "FLT_MIN": "0x1p-126f",
    "FLT_EPSILON": "0x1p-23f",
    "DBL_MAX": "0x1.fffffffffffffp1023",
    "DBL_MIN": "0x1p-1022",
    "DBL_EPSILON": "0x1p-52",
    **dict.fromkeys(("INT_MAX", "INT32_MAX"), "0x7fffffff"),
    **dict.fromkeys(("INT_MIN", "INT32_MIN"), "(-0x7fffffff - 1)"),
    **dict.fromkeys(("UINT_MAX", "UINT32_MAX"), "0xffffffffu"),
    **dict.fromkeys(("LLONG_MAX", "INT64_MAX"), "0x7fffffffffffffffll"),
}
_FILE = "answer.cu"
_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]*)[>"]')
# No macro can make a directive. So if these words never stand whole, however a directive is hidden
# or its lines are spliced, nothing can name a file. As identifiers they are only renamed.
_SPLICES = r"(?:(?:\\|\?\?/)\s*)*"
_WORDS = ("include_next", "include", "import", "embed", "__has_include")
_READS_A_FILE = re.compile(rf"\b({'|'.join(map(_SPLICES.join, _WORDS))})\b", re.ASCII)
_ERROR = re.compile(r"(?m)^(.*?)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)")
_MOST_ERRORS, _MAX_PTX_CHARACTERS = 3, 2 << 20


class Translation(NamedTuple):
    ptx: str
    entries: dict[str, str]  # the mangled name of each kernel
    origins: dict[int, int]  # the answer's line for each of the PTX


def _sealed(code: str) -> str:
    """The headers come first, where no macro of the answer can change what they include."""
    headers = dict.fromkeys(_INCLUDE.findall(code))
    for found in _INCLUDE.finditer(code):
        if found[1] not in (*HEADERS, *_BUILT_IN):
            raise AnswerError(
                f"{found[1][:100]} cannot be included. Write device code only; its headers are "
                f"math.h, {', '.join(HEADERS)}",
                code.count("\n", 0, found.start()) + 1,
            )
    lines = [f"#include <{name}>" for name in headers if name in HEADERS]
    lines.append(Path(__file__).with_name("prelude.cuh").read_text("utf-8"))
    lines += [
        f"#ifndef {name}\n#define {name} {value}\n#endif" for name, value in _CONSTANTS.items()
    ]
    own = _READS_A_FILE.sub(r"\1_", _INCLUDE.sub("", code).replace("\0", " "))
    return "\n".join([*lines, f'#line 1 "{_FILE}"', own, ""])


def _complaint(log: str, code: str) -> str:
    """Only the answer's own lines are quoted."""
    errors = []
    for file, line, message in _ERROR.findall(log)[:_MOST_ERRORS]:
        if "-default-device" in message:
            message = "this is host code, which is never run: keep to __global__ and __device__"
        if file.endswith(_FILE):
            errors.append(f"line {line}: {message[:300]}, in {quote(code, int(line))}")
        else:
            errors.append(
                f"{'in a launch comment' if 'name_map' in file else 'in a header'}: {message[:300]}"
            )
    return "; ".join(errors) or " ".join(log.split())[:300] or "NVRTC refused it"


def _without_locations(ptx: str) -> tuple[str, dict[int, int]]:
    """Code from a header counts as the line of the answer that called it."""
    own = re.search(rf'(?m)^\s*\.file\s+(\d+) ".*{re.escape(_FILE)}"', ptx)
    lines, origins, line = [], {}, 0
    for text in ptx.split("\n"):
        if location := re.match(r"\s*\.loc\s+(\d+) (\d+)", text):
            line = int(location[2]) or line if own and location[1] == own[1] else line
        elif not re.match(r"\s*\.file\s", text):
            lines.append(text)
            origins[len(lines)] = line
    return re.sub(r"\.section\s+\.debug_str\s*\{[^}]*\}", "", "\n".join(lines)), origins


def translated(code: str, kernels: Sequence[str], arch: int, worker: Isolated) -> Translation:
    names = list(dict.fromkeys(kernels))
    target = "90a" if arch == 90 and re.search("wgmma|setmaxnreg", code) else str(arch)
    compiled = worker.compile(_sealed(code), target, [_READS_A_FILE.sub(r"\1_", x) for x in names])
    if not compiled.ptx:
        raise AnswerError(_complaint(compiled.log, code))
    if len(compiled.ptx) > _MAX_PTX_CHARACTERS:
        raise AnswerError(f"it compiles to more than {_MAX_PTX_CHARACTERS:,} characters of PTX")
    ptx, origins = _without_locations(compiled.ptx)
    return Translation(ptx, dict(zip(names, compiled.entries, strict=True)), origins)
