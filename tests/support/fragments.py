"""`wmma`, the other forms of `mma`, and vector arguments, with a GPU's answers to them.

On a Hopper GPU, `cd tests && python -m support.fragments` rewrites the fixture.
"""

import itertools
from pathlib import Path

import numpy as np

from ptxgym.runtime import open_device

from . import tensor_cores
from .conformance import digest
from .kernels import HEADER

FIXTURE = Path(__file__).parents[1] / "fixtures" / "gpu_fragments.json"
SIXTEEN = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]
BITS = {"f16": 16, "bf16": 16, "s8": 8, "u8": 8, "s4": 4, "u4": 4, "f64": 64}
HALVES = [f"{d}.f16.f16.{c}" for d, c in itertools.product(("f32", "f16"), repeat=2)]
OTHERS = ["f32.bf16.bf16.f32", "s32.s8.s8.s32", "s32.u8.u8.s32.satfinite"]
WMMA = [(x, y) for x in HALVES + OTHERS for y in SIXTEEN]
WMMA += [("f32.tf32.tf32.f32", (16, 16, 8)), ("f64.f64.f64.f64", (8, 8, 4))]
INTEGERS = ["s32.s8.s8.s32", "s32.u8.s8.s32", "s32.s8.u8.s32.satfinite", "s32.u8.u8.s32.satfinite"]
MMA = [(x, y) for x in INTEGERS for y in ((8, 8, 16), (16, 8, 16), (16, 8, 32))]
MMA += [("s32.s4.u4.s32", x) for x in ((8, 8, 32), (16, 8, 32), (16, 8, 64))]
MMA += [("f16.f16.f16.f16", (16, 8, k)) for k in (8, 16)] + [("f64.f64.f64.f64", (8, 8, 4))]
MMA += [("f64.f64.f64.f64", (16, 8, k)) for k in (4, 8)]
WARPS, SLOT = 8, 8192  # the bytes of each matrix

CALLS = """
.func (.reg .v2.b32 r) inner(.reg .v4.b32 x) {
    sub.u32 r.x, x.x, x.w; mul.lo.u32 r.y, x.y, x.z; ret;
}
.func (.param .align 8 .b8 r[8]) outer(.param .align 16 .b8 x[16]) {
    .reg .v4.b32 %v; .reg .v2.b32 %w;
    ld.param.v4.b32 %v, [x]; call (%w), inner, (%v); st.param.v2.b32 [r], %w; ret;
}
.entry k(.param .u64 words) {
    .reg .v4.b32 %v; .reg .v2.b32 %w; .reg .b32 %t; .reg .b64 %at;
    .param .align 16 .b8 given[16]; .param .align 8 .b8 taken[8];
    ld.param.u64 %at, [words]; mov.u32 %t, %tid.x; mad.wide.u32 %at, %t, 16, %at;
    ld.global.v4.b32 %v, [%at]; call (%w), inner, (%v); st.global.v2.b32 [%at], %w;
    mov.b32 %v.y, %w.x; st.param.v4.b32 [given], %v; call (taken), outer, (given);
    ld.param.v2.b32 %w, [taken]; st.global.v2.b32 [%at+8], %w;
}"""


def name_of(shape):
    return "m{}n{}k{}".format(*shape)


def matrices(types):
    """[warp, matrix, byte] for D, A, B and C. Some integer sums come near overflow."""
    rng, found = np.random.default_rng(0), np.zeros((WARPS, 4, SLOT), np.uint8)
    for n, type_ in enumerate(types.split(".")[1:4], 1):
        values = rng.standard_normal((WARPS, SLOT))
        values[WARPS // 2 :] *= 2.0 ** rng.integers(-14, 4, (WARPS // 2, SLOT))
        if type_ == "s32":
            values = (rng.integers(-99999, 99999, values.shape) + (values > 1) * 2**31).astype("u4")
        elif type_[0] in "su":
            values = rng.integers(256, size=values.shape, dtype=np.uint8)
        else:
            values = values.astype({"f16": "f2", "f64": "f8"}.get(type_, "f4"))
            values = (values.view("u4") >> 16).astype("u2") if type_ == "bf16" else values
        found[:, n] = values.view(np.uint8)[:, :SLOT]
    return found


def _run(device, types, shape, repeats_halves, body):
    """`body` takes D, A, B and C in registers. D's, A's and B's then follow D in its slot."""
    (m, n, k), bits, lists = shape, 64 if "f64" in types else 32, []
    for role, type_, size in zip(
        "dabc", types.split("."), (m * n, m * k, k * n, m * n), strict=False
    ):
        count = size * BITS.get(type_, 32) // 32 // bits
        count = 8 if repeats_halves and role in "ab" and type_ == "f16" else count
        lists.append([f"%{role}{i}" for i in range(count)])
    raw = [x for registers in lists[:3] for x in registers]
    loads = [
        f"ld.global.b{bits} {x}, [%mine+{SLOT * n + 256 * i}];"
        for n, registers in enumerate(lists)
        for i, x in enumerate(registers)
    ]
    stores = (
        f"st.global.b{bits} [%mine+{SLOT // 2 + 4 * bits * i}], {x};" for i, x in enumerate(raw)
    )
    header = ".version 7.8\n.target sm_90\n.address_size 64" if (m, bits) == (16, 64) else HEADER
    text = f"""{header}
.entry k(.param .u64 memory) {{
    .reg .b{bits} %a<8>, %b<8>, %c<8>, %d<8>; .reg .b32 %t; .reg .b64 %at, %mine;
    ld.param.u64 %at, [memory]; mov.u32 %t, %ctaid.x; mad.wide.u32 %at, %t, {4 * SLOT}, %at;
    mov.u32 %t, %tid.x; mad.wide.u32 %mine, %t, {bits // 8}, %at;
    {" ".join(loads)} bar.warp.sync -1;
    {body(*(f"{{{', '.join(x)}}}" for x in lists))}
    {" ".join(stores)}
}}"""
    memory = device.to_device(matrices(types))
    device.load(text).kernel("k")(memory, grid=WARPS, block=32)
    return memory.numpy()[:, 0]


def wmma(device, types, shape, layouts, stride=None):
    """`layouts` are those of A, B, and C and D."""
    d, a, b, c = types.split(".")[:4]
    form, apart = name_of(shape), f", {stride}" if stride else ""
    suffix = f"{d}.{c}" if a == "f16" else types

    def body(result, *operands):
        loads = zip("abc", (a, b, c), layouts, operands, strict=True)
        return " ".join(
            [
                *(
                    f"wmma.load.{role}.sync.aligned.{layout}.{form}.{type_} {x}, "
                    f"[%at+{n * SLOT}]{apart};"
                    for n, (role, type_, layout, x) in enumerate(loads, 1)
                ),
                f"wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{form}.{suffix}",
                f"{result}, {', '.join(operands)};",
                f"wmma.store.d.sync.aligned.{layouts[2]}.{form}.global.{d} [%at], {result}{apart};",
            ]
        )

    return _run(device, types, shape, True, body)


def mma(device, types, shape):
    form = f"mma.sync.aligned.{name_of(shape)}.row.col.{types}"
    return _run(device, types, shape, False, lambda *x: f"{form} {', '.join(x)};")


def vector_calls(device):
    words = device.to_device(np.random.default_rng(0).integers(2**32, size=(40, 4), dtype="u4"))
    device.load(HEADER + CALLS).kernel("k")(words, grid=1, block=40)
    return words.numpy()


def cases():
    found = {"vector calls": vector_calls}
    for types, shape in MMA:
        found[f"mma.{name_of(shape)}.{types}"] = lambda x, y=(types, shape): mma(x, *y)
    for (types, shape), (layouts, stride) in itertools.product(
        WMMA, [(("row", "col", "row"), 32), (("col", "row", "col"), 32)]
    ):
        name = f"wmma.{'.'.join(layouts)}.{name_of(shape)}.{types}"
        found[name] = lambda x, y=(types, shape, layouts, stride): wmma(x, *y)
    return found


if __name__ == "__main__":
    gpu = open_device("cuda")
    digests = {name: digest(case(gpu)) for name, case in cases().items()}
    tensor_cores.DIGESTS.write_json(FIXTURE, {"device": gpu.name, "digests": digests})
