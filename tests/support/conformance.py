"""Runs instruction forms on a device, and records a GPU's answers to them.

On a GPU with the CUDA toolkit, `cd tests && python -m support.conformance` rewrites the fixture.
For each form it keeps the first answers in full, and a digest of all of them.
"""

import hashlib
import re
import sys
from pathlib import Path

import numpy as np

from ptxgym.files import Format
from ptxgym.runtime import open_device
from ptxgym.runtime.toolchain import ToolError, assemble

from .forms import bits_of, candidate_forms
from .operands import CASES, operand

FIXTURE = Path(__file__).parents[1] / "fixtures" / "gpu_answers.npz"
ANSWERS = Format("ptxgym-gpu-answers", 1)
KEPT, KEPT_APPROXIMATE = 32, 1024
_SLOT = re.compile(r"([$=])(\w+)")
_HEAD = """.version 8.1
.target sm_90
.address_size 64
.entry forms(.param .u64 operands, .param .u64 results, .param .u64 cells) {
.reg .b64 %in, %out, %global, %offset; .reg .b32 %i, %shared, %half, %word; .reg .pred %low;
.shared .align 8 .b8 cells_shared[1024];
mov.u32 %i, %ctaid.x; mov.u32 %word, %tid.x; mad.lo.u32 %i, %i, 128, %word;
mov.u32 %shared, cells_shared; mad.lo.u32 %shared, %word, 8, %shared; mul.wide.u32 %offset, %i, 8;
mov.u32 %word, %laneid; setp.lt.u32 %low, %word, 16; selp.b32 %half, 0xffff, 0xffff0000, %low;
ld.param.u64 %in, [operands]; ld.param.u64 %out, [results]; ld.param.u64 %global, [cells];
add.u64 %in, %in, %offset; add.u64 %out, %out, %offset; add.u64 %global, %global, %offset;
"""


def slots(form, mark):
    return [type_ for found, type_ in _SLOT.findall(form) if found == mark]


def is_approximate(form):
    return ".approx" in form or ".full" in form


def _line(form, columns, first_result):
    """One form on one line. Every operand and result is a row of 64-bit words."""
    before, after, counts = [], [], {"$": 0, "=": 0}

    def register(found):
        mark, type_ = found.groups()
        bits, number = bits_of(type_), counts[mark]
        name, counts[mark] = f"%{'a' if mark == '$' else 'd'}{number}", number + 1
        before.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} {name};")
        row = (
            columns.setdefault((type_, number), len(columns))
            if mark == "$"
            else first_result + number
        )
        place, stored = f"[{'%in' if mark == '$' else '%out'}+{8 * CASES * row}]", (name, bits)
        if bits == 1:
            stored = ("%word", 32)
        if mark == "$":
            before.append(f"ld.global.b{stored[1]} {stored[0]}, {place};")
            before.append(f"setp.ne.b32 {name}, %word, 0;" * (bits == 1))
        else:
            after.append(f"selp.b32 %word, 1, 0, {name};" * (bits == 1))
            after.append(f"st.global.b{stored[1]} {place}, {stored[0]};")
        return name

    body = _SLOT.sub(register, form)
    return f"{{ {' '.join(before)} {body}; {' '.join(after)} }}"


def kernel_for(forms):
    columns, lines, starts = {}, [], [0]
    for form in forms:
        lines.append(_line(form, columns, starts[-1]))
        starts.append(starts[-1] + len(slots(form, "=")))
    return _HEAD + "\n".join(lines) + "\nret;\n}\n", list(columns), starts


def run_forms(device, forms):
    """For each form, its results as an array of [result, case]."""
    ptx, columns, starts = kernel_for(forms)
    operands = device.to_device(np.stack([operand(*column) for column in columns]))
    results, cells = device.zeros((starts[-1], CASES), np.uint64), device.zeros(CASES, np.uint64)
    device.load(ptx).kernel("forms")(operands, results, cells, grid=CASES // 128, block=128)
    return np.split(results.numpy(), starts[1:-1])


def digest(results):
    return hashlib.sha256(results.astype("<u8").tobytes()).hexdigest()[:12]


def _accepted(forms):
    """The forms that ptxas takes."""
    try:
        assemble(kernel_for(forms)[0], 90)
    except ToolError as error:
        lines = {
            int(n) - _HEAD.count("\n") - 1
            for n in re.findall(r"line (\d+); (?:err|fat)", str(error))
        }
        if not lines:
            raise
        return _accepted([form for index, form in enumerate(forms) if index not in lines])
    return forms


def batches(forms, size=32):
    return [forms[start : start + size] for start in range(0, len(forms), size)]


def accepted_forms():
    return [form for batch in batches(candidate_forms(), 256) for form in _accepted(batch)]


def record(device):
    """Writes the fixture, and returns all the answers."""
    forms = accepted_forms()
    answers = [results for batch in batches(forms) for results in run_forms(device, batch)]
    kept = [
        results[:, : KEPT_APPROXIMATE if is_approximate(form) else KEPT].ravel()
        for form, results in zip(forms, answers, strict=True)
    ]
    fields = {"device": device.name, "digests": dict(zip(forms, map(digest, answers), strict=True))}
    ANSWERS.write_arrays(FIXTURE, fields, {"answers": np.concatenate(kept)})
    print(f"recorded {len(forms)} forms on {device.name}", file=sys.stderr)
    return dict(zip(forms, answers, strict=True))


def recorded():
    """For each form, its digest and its first answers."""
    fields, arrays = ANSWERS.read_arrays(FIXTURE)
    found, start = {}, 0
    for form, expected in fields["digests"].items():
        shape = len(slots(form, "=")), KEPT_APPROXIMATE if is_approximate(form) else KEPT
        found[form] = (
            expected,
            arrays["answers"][start : start + shape[0] * shape[1]].reshape(shape),
        )
        start += shape[0] * shape[1]
    return found


if __name__ == "__main__":
    record(open_device("cuda"))
