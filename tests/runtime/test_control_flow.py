"""Divergence, barriers and collectives, against each thread's own sequential meaning."""

import random

import numpy as np
import pytest

from support.kernels import HEADER, POISON, run

THREADS = 70
MASK = 2**32 - 1
OPERATIONS = {"add.u32": np.add, "xor.b32": np.bitwise_xor, "mul.lo.u32": np.multiply}


def random_region(rng, name):
    """Blocks that jump anywhere until their fuel is spent, as PTX and as a Python function.

    %r2 to %r5 start out the same in all threads, and %r6 and %r7 do not.
    """
    blocks, text = [], ["mov.u32 %r8, 0;"]
    count = rng.randint(2, 7)
    for index in range(count):
        pool = rng.choice([range(2, 6), range(2, 8)])
        steps = [
            (rng.choice(list(OPERATIONS)), *rng.choices(pool, k=2), rng.randrange(1, 99, 2))
            for _ in range(rng.randint(0, 3))
        ]
        tested, bit, target = rng.choice(pool), 1 << rng.randrange(4), rng.randint(0, count)
        guarded, leaves = rng.random() < 0.3, rng.random() < 0.07
        blocks.append((steps, tested, bit, target, guarded, leaves))
        text += [f"{name}_{index}:", f"and.b32 %r9, %r{tested}, {bit}; setp.ne.u32 %p0, %r9, 0;"]
        for opcode, result, source, number in steps:
            text.append(f"{'@%p0 ' * guarded}{opcode} %r{result}, %r{source}, {number};")
        if rng.random() < 0.3:  # It makes a loop one that yields.
            text.append("ld.volatile.global.u32 %r9, [%mine];")
        if leaves:
            text.append("@%p0 st.global.u32 [%mine], %r7; @%p0 exit;")
        if target <= index:
            text.append("add.u32 %r8, %r8, 1; setp.lt.and.u32 %p0, %r8, 25, %p0;")
        text.append(f"@%p0 bra {name}_{target};")

    def meaning(r):
        index = fuel = 0
        while index < count:
            steps, tested, bit, target, guarded, leaves = blocks[index]
            taken = bool(r[tested] & bit)
            for opcode, result, source, number in steps if taken or not guarded else ():
                r[result] = int(OPERATIONS[opcode](r[source], number)) & MASK
            if leaves and taken:
                return False
            fuel += target <= index
            index = target if taken and (target > index or fuel < 25) else index + 1
        return True

    return "\n".join([*text, f"{name}_{count}:"]), meaning


@pytest.mark.parametrize("seed", range(60))
def test_random_control_flow(device, seed, request):
    if device.is_gpu and seed == 30:
        reason = "ptxas 13.0 gives the expected result with -O0, and another when it optimises"
        request.applymarker(pytest.mark.xfail(reason=reason))
    rng = random.Random(seed)
    regions = [random_region(rng, f"L{number}") for number in range(2)]
    body = f"""
        mov.u32 %r2, 3; mov.u32 %r3, 10; mov.u32 %r4, 5; mov.u32 %r5, 12; mov.u32 %r6, %t;
        shr.u32 %r7, %t, 3; mov.u32 %r10, 0;
    again:
        {regions[0][0]}
        and.b32 %r9, %r6, 2; setp.ne.u32 %p1, %r9, 0; vote.sync.ballot.b32 %r9, %p1, -1;
        add.u32 %r7, %r7, %r9;
        {regions[1][0]}
        add.u32 %r10, %r10, 1; setp.lt.u32 %p1, %r10, 3; @%p1 bra again;
        {" ".join(f"mad.lo.u32 %r7, %r7, 31, %r{k};" for k in range(2, 7))}
        st.global.u32 [%mine], %r7;"""
    registers = [[0, 0, 3, 10, 5, 12, t, t >> 3] for t in range(THREADS)]
    alive = range(THREADS)
    for _ in range(3):
        alive = [t for t in alive if regions[0][1](registers[t])]
        for t in alive:
            voters = (u for u in alive if u // 32 == t // 32 and registers[u][6] & 2)
            registers[t][7] = registers[t][7] + sum(1 << u % 32 for u in voters) & MASK
        alive = [t for t in alive if regions[1][1](registers[t])]
    for t in alive:
        for k in range(2, 7):
            registers[t][7] = registers[t][7] * 31 + registers[t][k] & MASK
    assert run(device, body, block=THREADS).tolist() == [r[7] for r in registers]


def test_a_shuffle_joins_lanes_in_different_branches(device):
    body = """
        and.b32 %r2, %t, 1; setp.eq.u32 %p0, %r2, 0; @%p0 bra even;
        add.u32 %r3, %t, 100; shfl.sync.bfly.b32 %r4, %r3, 1, 31, -1;
        st.global.u32 [%mine], %r4; ret;
    even:
        add.u32 %r5, %t, 200; shfl.sync.bfly.b32 %r6, %r5, 1, 31, -1;
        add.u32 %r6, %r6, 1000; st.global.u32 [%mine], %r6;"""
    assert run(device, body).tolist() == [t + 199 if t % 2 else t + 1101 for t in range(32)]


def test_lanes_meet_again_after_a_branch(cpu):
    body = """
        setp.lt.u32 %p0, %t, 5; @%p0 bra cold;
    join:
        activemask.b32 %r3; st.global.u32 [%mine], %r3; ret;
    cold:
        add.u32 %r2, %t, 1; bra join;"""
    assert set(run(cpu, body, block=20).tolist()) == {2**20 - 1}


def test_an_indexed_branch(device):
    body = """
        rem.u32 %r2, %t, 3;
    table: .branchtargets a, b, c;
        brx.idx %r2, table;
    a:  st.global.u32 [%mine], 10; ret;
    b:  st.global.u32 [%mine], 20;
    c:  ret;"""
    assert run(device, body).tolist() == [(10, 20, POISON)[t % 3] for t in range(32)]


def test_named_barriers_pass_data_from_one_warp_to_another(any_device):
    body = """
        .shared .align 4 .b8 box[128];
        and.b32 %r2, %t, 31; mov.u32 %r3, box; mad.lo.u32 %r3, %r2, 4, %r3;
        setp.lt.u32 %p0, %t, 32; mov.u32 %r4, 0; mov.u32 %r5, 0; @%p0 bra consume;
    produce:
        add.u32 %r6, %t, %r4; st.shared.u32 [%r3], %r6; bar.arrive 1, 64; bar.sync 2, 64;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 5; @%p1 bra produce;
        ret;
    consume:
        bar.sync 1, 64; ld.shared.u32 %r6, [%r3]; add.u32 %r5, %r5, %r6; bar.arrive 2, 64;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 5; @%p1 bra consume;
        st.global.u32 [%mine], %r5;"""
    assert run(any_device, body, block=64)[:32].tolist() == [5 * (t + 32) + 10 for t in range(32)]


def test_128_blocks_meet_at_a_barrier_made_of_atomics(any_device):
    body = """
        mov.u32 %r2, 0; mov.u32 %r3, %i; add.u32 %r4, %i, 64; and.b32 %r4, %r4, 8191;
        mad.wide.u32 %rd0, %r4, 4, %out; setp.ne.u32 %p0, %t, 0;
    round:
        and.b32 %r5, %r2, 1; setp.eq.u32 %p2, %r5, 0;
        @%p2 st.global.u32 [%mine], %r3;
        @!%p2 ld.volatile.global.u32 %r3, [%rd0];
        add.u32 %r2, %r2, 1; bar.sync 0; @%p0 bra passed;
        membar.gl; red.global.add.u32 [arrivals], 1; mul.lo.u32 %r6, %r2, 128;
    spin:
        ld.acquire.gpu.global.u32 %r7, [arrivals]; setp.lt.u32 %p1, %r7, %r6; @%p1 bra spin;
    passed:
        bar.sync 0; setp.lt.u32 %p1, %r2, 10; @%p1 bra round;
        st.global.u32 [%mine], %r3;"""
    got = run(any_device, body, ".global .u32 arrivals;", grid=128, block=64)
    np.testing.assert_array_equal(got, (np.arange(8192) + 5 * 64) % 8192)


def test_three_dimensional_grids_and_blocks(device):
    names = ["%ctaid.z", "%ctaid.y", "%ctaid.x", "%tid.z", "%tid.y", "%tid.x"]
    steps = [
        f"mov.u32 %a, {name}; mov.u32 %n, {name.replace('%', '%n')};"
        "mad.lo.u32 %i, %i, %n, %a; mad.lo.u32 %v, %v, 10, %a;"
        for name in names
    ]
    text = f"""{HEADER}.entry k(.param .u64 out) {{
        .reg .b32 %a, %n, %i, %v; .reg .b64 %o; mov.u32 %i, 0; mov.u32 %v, 0; {" ".join(steps)}
        ld.param.u64 %o, [out]; mad.wide.u32 %o, %i, 4, %o; st.global.u32 [%o], %v; }}"""
    out = device.zeros((2, 3, 4, 3, 5, 7), np.uint32)
    device.load(text).kernel("k")(out, grid=(4, 3, 2), block=(7, 5, 3))
    expected = np.tensordot(10 ** np.arange(5, -1, -1), np.indices(out.shape), 1)
    np.testing.assert_array_equal(out.numpy(), expected)


def test_functions_with_register_parameters(device):
    before = """
        .func (.reg .u32 sum, .reg .u32 product) both(.reg .u32 a, .reg .u32 b) {
            .reg .pred large;
            add.u32 sum, a, b; mov.u32 product, 0; setp.gt.u32 large, a, 2; @large ret;
            mul.lo.u32 product, a, b; ret;
        }"""
    body = """
        call.uni (%r2, %r3), both, (%t, 3); setp.eq.u32 %p0, %t, 0;
        @%p0 call (%r2, %r3), both, (2, %r2);
        mad.lo.u32 %r2, %r2, 1000, %r3; st.global.u32 [%mine], %r2;"""
    assert run(device, body, before, block=4).tolist() == [5006, 4003, 5006, 6000]


def test_any_layout(device):
    text = (
        "\ufeff/* é\r\n */ .version\t7.0 .target sm_75\r\n.address_size 64 // .entry not(\r\n"
        ".global .align 4 .u32 grid[2][2] = {{1, 2}, {(1 << 4) + 010, -1}};\r\n"
        ".entry\tk\r\n(\r\n.param .u64 .ptr.global.align 4 out\r\n)\r\n{\r\n"
        ".reg.b32 x,y; .reg .b64 o; .reg .v2 .u32 pair;\tld.param.u64 o,[out];mov.u32 x,0x10U;\r\n"
        "{ .reg .b32 x; mov.u32 x,/* , */5; bra L; mov.u32 x, 6; L: mov.u32 y, x; }\r\n"
        "{ bra L; mov.u32 x, 0; L: } ld.global.u32 pair.y,\r\n[grid+2*4]; add.u32 pair.x,x,y;\r\n"
        "add.u64 o, o, 8; st.global.v2.u32 [o+-8], pair; }"
    )
    out = device.zeros(2, np.uint32)
    device.load(text).kernel("k")(out, grid=1, block=1)
    assert out.numpy().tolist() == [21, 24]


@pytest.mark.parametrize("block", [(32, 2), (16, 4), (8, 8), (4, 16), (5, 13)])
@pytest.mark.parametrize(("kind", "size"), [("u8", 1), ("u32", 4), ("u64", 8), ("v4.u32", 16)])
def test_rows_and_columns_of_shared_memory(any_device, block, kind, size):
    value = "{%a, %b, %c, %d}" if size == 16 else "%w"
    text = f"""{HEADER}.entry k(.param .u64 source, .param .u64 out) {{
        .reg .b32 %x, %y, %n, %i, %s, %a, %b, %c, %d; .reg .b64 %w, %p, %o;
        .shared .align 16 .b8 tile[2048];
        mov.u32 %x, %tid.x; mov.u32 %y, %tid.y; mov.u32 %n, %ntid.x; mad.lo.u32 %i, %y, %n, %x;
        ld.param.u64 %p, [source]; mad.wide.u32 %p, %i, {size}, %p; ld.global.{kind} {value}, [%p];
        mov.u32 %s, tile; mad.lo.u32 %n, %i, {size}, %s; st.shared.{kind} [%n], {value}; bar.sync 0;
        ld.param.u64 %o, [out]; mad.wide.u32 %o, %i, {2 * size}, %o;
        mad.lo.u32 %n, %y, {size}, %s; ld.shared.{kind} {value}, [%n+{size}];
        st.global.{kind} [%o], {value};
        mad.lo.u32 %n, %x, {size}, %s; ld.shared.{kind} {value}, [%n];
        st.global.{kind} [%o+{size}], {value}; }}"""
    source = np.random.default_rng(0).integers(0, 256, (block[0] * block[1], size), np.uint8)
    out = any_device.zeros((block[1], block[0], 2, size), np.uint8)
    any_device.load(text).kernel("k")(any_device.to_device(source), out, grid=1, block=block)
    y, x = np.indices(block[::-1])
    np.testing.assert_array_equal(out.numpy(), np.stack([source[y + 1], source[x]], axis=2))


def test_variables_inside_a_kernel_and_operands_with_offsets(device):
    body = """
        .global .u32 table[2] = {5, 6};
        { .const .u32 table = 70; ld.const.u32 %r3, [table]; }
        mov.u64 %rd0, table[1]; ld.global.u32 %r2, [%rd0];
        add.u32 %r2, %r2, %r3+100; st.global.u32 [%mine], %r2;"""
    assert run(device, body, block=1) == [176]
