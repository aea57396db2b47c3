"""Tensor-core instructions on seeded registers, and a GPU's answers to them.

On a Hopper GPU, `cd tests && python -m support.tensor_cores` rewrites the fixture.
"""

from pathlib import Path

import numpy as np

from ptxgym.files import Format
from ptxgym.runtime import open_device

from .conformance import digest
from .kernels import HEADER

FIXTURE = Path(__file__).parents[1] / "fixtures" / "gpu_tensor_cores.json"
DIGESTS = Format("ptxgym-gpu-tensor-cores", 1)
PRODUCTS = [("f16", 8), ("f16", 16), ("bf16", 8), ("bf16", 16), ("tf32", 4), ("tf32", 8)]
LOADS = [(count, trans) for count in (1, 2, 4) for trans in ("", ".trans")]
SPREADS = ("normal", "wide", "tiny", "bits")
WARPS = 64


def _listed(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def _run(device, body, words):
    """Each thread has twelve words in %r0 to %r11, and leaves four in %r0 to %r3."""
    text = f"""{HEADER}
.entry k(.param .u64 words) {{
    .reg .b32 %r<12>, %t, %i, %at; .reg .b64 %mine; .shared .align 16 .b8 rows[512];
    mov.u32 %t, %tid.x; mov.u32 %i, %ctaid.x; mad.lo.u32 %i, %i, 32, %t;
    ld.param.u64 %mine, [words]; mad.wide.u32 %mine, %i, 48, %mine;
    {"".join(f"ld.global.v4.b32 {_listed(i, 4)}, [%mine+{4 * i}];" for i in (0, 4, 8))}
    {body}
    st.global.v4.b32 [%mine], {_listed(0, 4)};
}}"""
    memory = device.to_device(words)
    device.load(text).kernel("k")(memory, grid=len(words), block=32)
    return memory.numpy()[..., :4]


def registers(type_, spread):
    """[warp, lane, word]: four words of C, four of A and four of B."""
    rng, shape = np.random.default_rng(SPREADS.index(spread)), (WARPS, 32, 20)
    if spread == "bits":
        return rng.integers(2**32, size=(WARPS, 32, 12), dtype=np.uint32)
    values = rng.standard_normal(shape) * (rng.random(shape) > 0.1)
    if spread == "wide":
        values *= 2.0 ** rng.integers(-12, 12, shape)
    if spread == "tiny":
        values[..., 4:] *= 2.0 ** (-15 if type_ == "f16" else -66)
        values[..., :4] *= 2.0 ** (-30 if type_ == "f16" else -130)
    singles = values.astype(np.float32).view(np.uint32)
    if type_ == "tf32":
        return singles[..., :12].copy()
    halves = values.astype(np.float16) if type_ == "f16" else (singles >> 16).astype(np.uint16)
    return np.concatenate([singles[..., :4], halves[..., 4:].copy().view(np.uint32)], axis=-1)


def multiply(device, type_, depth, words):
    steps = depth // (4 if type_ == "tf32" else 8)
    operands = ", ".join([_listed(0, 4), _listed(4, 2 * steps), _listed(8, steps), _listed(0, 4)])
    form = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{type_}.{type_}.f32"
    return _run(device, f"{form} {operands};", words)


def load_matrices(device, count, trans):
    body = f"""mov.u32 %at, rows; mad.lo.u32 %i, %t, 16, %at;
    st.shared.v4.b32 [%i], {_listed(4, 4)}; bar.sync 0;
    mul.lo.u32 %i, %t, 11; and.b32 %i, %i, 31; mad.lo.u32 %at, %i, 16, %at;
    ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {_listed(0, count)}, [%at];"""
    return _run(device, body, registers("f16", "bits"))


def answers(device):
    found = {f"ldmatrix.x{n}{trans}": load_matrices(device, n, trans) for n, trans in LOADS}
    for type_, depth in PRODUCTS:
        words = np.concatenate([registers(type_, spread) for spread in SPREADS])
        results = np.split(multiply(device, type_, depth, words), len(SPREADS))
        found |= {f"mma.{type_}.k{depth}/{x}": y for x, y in zip(SPREADS, results, strict=True)}
    return found


if __name__ == "__main__":
    gpu = open_device("cuda")
    digests = {name: digest(results) for name, results in answers(gpu).items()}
    DIGESTS.write_json(FIXTURE, {"device": gpu.name, "digests": digests})
