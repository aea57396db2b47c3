"""Random integer PTX with branches, loops, a local array and a table, for differential tests."""

import numpy as np

from ptxgym.envs import S32, U32
from ptxgym.grammar import Body
from ptxgym.grammar.lowering import apply_kernel, header

_BINARY = "add.s sub.s mul.lo.s mul.hi.u mul.hi.s min.u max.s and.b or.b xor.b div.u rem.s".split()
_RELATIONS = "eq.s ne.s lt.s ge.s lt.u hi.u".split()
_WORDS = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 255, 256, 0x7FFF, 0x8000, -1, -2, -128, 2**31]
_COUNT = 4  # registers of each width


def random_types(rng, count=2):
    ranges = [
        U32(),
        U32(),
        U32(0, 255),
        U32(3, 9),
        S32(-5, 5),
        S32(-40000, 70),
        U32(2**31 - 2, 2**31 + 9),
    ]
    return [ranges[at] for at in rng.integers(len(ranges), size=count)]


def random_body(rng, inputs=2, outputs=2, length=10):
    def pick(options):
        return options[rng.integers(len(options))]

    def register(bits):
        return f"%r{bits}_{rng.integers(_COUNT)}"

    def source(bits):
        number = pick(_WORDS) if rng.random() < 0.8 else int(rng.integers(2**63))
        return register(bits) if rng.random() < 0.7 else str(number % (1 << bits))

    def test():
        bits = pick((16, 32, 32, 64))
        return (
            f"setp.{pick(_RELATIONS)}{bits} %p{rng.integers(2)}, {register(bits)}, {source(bits)};"
        )

    def statement(depth):
        bits, other, guard = pick((16, 32, 32, 64)), pick((16, 32, 64)), f"%p{rng.integers(2)}"
        d, a, b, word = register(bits), register(bits), source(bits), register(32)
        label, sign = f"L{rng.integers(2**60)}", pick("us")
        plain = [
            *[lambda: f"{pick(_BINARY[: 10 if bits == 64 else None])}{bits} {d}, {a}, {b};"] * 5,
            lambda: f"{pick(('shl.b', 'shr.u', 'shr.s'))}{bits} {d}, {a}, {source(32)};",
            lambda: f"cvt.{pick('us')}{bits}.{sign}{other} {d}, {register(other)};",
            lambda: f"cvt.{sign}32.{sign}8 {word}, {register(32)};",
            lambda: f"mad.wide.{sign}32 {register(64)}, {word}, {source(32)}, {source(64)};",
            lambda: f"bfe.{sign}32 {word}, {register(32)}, {source(32)}, {rng.integers(34)};",
            lambda: f"{pick(('popc', 'clz'))}.b{max(bits, 32)} {word}, {register(max(bits, 32))};",
            lambda: f"add.cc.u32 {word}, {word}, {source(32)}; subc.u32 {register(32)}, {word}, 5;",
            lambda: f"{test()} selp.b{bits} {d}, {a}, {b}, {guard};",
            lambda: f"{test()} {pick(('and', 'or', 'xor'))}.pred {guard}, %p0, %p1;",
            lambda: f"{test()} @!{guard} not.b{bits} {d}, {a};",
            lambda: f"{indexed('table', 7, 2)} ld.const.{sign}16 {word}, [%at];",
            lambda: f"{indexed('room', 3, 4)} st.local.u32 [%at], {word};",
            lambda: f"{indexed('room', 1, 8)} ld.local.{sign}8 {word}, [%at+{rng.integers(8)}];",
        ]
        nested = [
            lambda: f"{test()} @{guard} bra {label}; {block(2, depth + 1)} {label}:",
            lambda: f"{test()} @{guard} bra done;",
            lambda: (
                f"and.b32 %n{depth}, {word}, 3; {label}: {block(1, depth + 1)} "
                f"sub.s32 %n{depth}, %n{depth}, 1; setp.ne.s32 %more, %n{depth}, -1; "
                f"@%more bra {label};"
            ),
        ]
        return pick(plain + nested * (depth < 2))()

    def indexed(name, mask, size):
        index = f"and.b32 %i, {register(32)}, {mask};"
        return f"{index} mov.u64 %at, {name}; mad.wide.u32 %at, %i, {size}, %at;"

    def block(count, depth):
        return "\n".join(statement(depth) for _ in range(count))

    lines = [f".reg .b{bits} %r{bits}_<{_COUNT}>;" for bits in (16, 32, 64)]
    lines += [".reg .pred %p<2>, %more; .reg .b32 %i, %j, %n<2>; .reg .b64 %at;"]
    lines += [".local .align 8 .b8 room[16]; setp.lt.u32 %p0, %in0, 7; not.pred %p1, %p0;"]
    for at in range(_COUNT):
        x, y = f"%in{at % inputs}", f"%in{at // 2 % inputs}"
        lines += [
            f"mov.b32 %r32_{at}, {x}; cvt.u16.u32 %r16_{at}, {y}; mov.b64 %r64_{at}, {{{x}, {y}}};"
        ]
        lines += [f"st.local.u32 [room+{4 * at}], {x};"]
    lines += [block(length, 0), "done:"]
    for at in range(outputs):
        lines += [f"mov.b64 {{%i, %j}}, {register(64)}; cvt.s32.s16 %out{at}, {register(16)};"]
        lines += [
            f"xor.b32 %i, %i, {register(32)}; sub.s32 %i, %i, %j; add.s32 %out{at}, %out{at}, %i;"
        ]
    table = (
        f".const .align 2 .u16 table[8] = {{{', '.join(map(str, rng.integers(2**16, size=8)))}}};\n"
    )
    return Body("\n".join(lines), inputs, outputs, header(90) + table)


def run_body(device, body, inputs):
    count = inputs.shape[1]
    results = np.zeros((body.outputs, count), np.uint32)
    kernel = device.load(apply_kernel(body)).kernel("apply")
    kernel(*np.ascontiguousarray(inputs), *results, count, grid=-(-count // 128), block=128)
    return results
