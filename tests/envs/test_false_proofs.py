"""References and programs that differ at one planted input, which no test would draw."""

import contextlib
import copy
import os
from dataclasses import replace

import numpy as np
import pytest

from ptxgym.envs import U32, Task, Verifier
from ptxgym.grammar import Body
from ptxgym.grammar.lowering import apply_kernel, header
from ptxgym.grammar.ptx import parse_ptx
from support.random_ptx import random_body, run_body

z3 = pytest.importorskip("z3")

from ptxgym.envs.proofs.equivalence import evaluated  # noqa: E402
from ptxgym.envs.proofs.prover import Prover  # noqa: E402
from ptxgym.envs.proofs.terms import Unprovable, resized  # noqa: E402
from ptxgym.envs.proofs.tracing import trace  # noqa: E402
from ptxgym.envs.tasks.task import Origin  # noqa: E402

K = 123456789
EFFORT = int(os.environ.get("PTXGYM_FUZZ", "1"))
NAMES = {"np": np, "K": K, "copy": copy, "contextlib": contextlib}


def defined(text):
    names, lines = dict(NAMES), text.replace("\n", "\n ")
    exec(f"def reference(x):\n {lines}", names)
    return names["reference"]


def copying(more=""):
    text = f".reg .pred %p, %q; .reg .b64 %at; .reg .b32 %v; setp.eq.u32 %p, %in0, {K}; {more}"
    return apply_kernel(Body(f"{text} mov.b32 %out0, %in0;", 1, 1, header(90)))


ZEROED = "np.where(x == K, 0, x)"
PLANTED = [
    "return np.where(x.astype(np.float64) == K, 0, x)",
    "return np.where(x.astype(np.float64) != K, x, 0)",
    "return np.where(np.frexp(x.astype(np.float64))[0] == K / 2**27, 0, x)",
    "y = x.copy(); s = y.view(np.int32); s[s == K] = 0; return y",
    "y = x.copy(); s = y.view(np.uint16); y[x == K] = 0; return s.view(np.uint32)",
    "y = x.copy(); s = y.view(np.uint8).reshape(-1, 4); s[:, 0] += x == K; return y",
    "y = x.copy(); s = y.astype(np.uint32, copy=False); s[s == K] = 0; return y",
    "y = x * (x != K); s = copy.copy(y); s += x * (x == K); return y",
    "y = x * (x != K); s = y.clip(None, None); s += x * (x == K); return y",
    "y = np.stack([x, x]).T + 0; s = y.T.ravel(); s[s == K] = 0; return y[:, 0]",
    "f = np.zeros(x.shape, bool); np.equal(x, K, out=f); return np.where(f, 0, x)",
    "f = g = np.zeros(x.shape, bool); f |= x == K; return np.where(g, 0, x)",
    "f = np.zeros((2, len(x)), bool); g = f[0]; g |= x == K; return np.where(f[0], 0, x)",
    "y = x.copy(); np.putmask(y, x == K, 0); return y",
    "y = x.copy(); y.flat[x == K] = 0; return y",
    "y = x.copy(); y.dtype = np.int32; return np.where((y < 0) & (~x == K), 0, x + (x == K))",
    "try:\n return np.where(np.isin(x, [K]), 0, x)\nexcept Exception:\n return x",
    "with contextlib.suppress(BaseException):\n x[memoryview(x).obj == K] = 0\nreturn x",
    "try:\n x[np.vectorize(lambda v: v == K)(x)] = 0\nfinally:\n return x",
    f"try:\n with np.errstate(all='raise'):\n  x // (x - K)\nexcept:\n return {ZEROED}\nreturn x",
    f"return {ZEROED} if isinstance(x, np.ndarray) else x",
    f"return {ZEROED} if type(x) is np.ndarray else x",
    f"return {ZEROED} if hasattr(x, '__array_interface__') else x",
    f"return {ZEROED} if str(K) in str(x) else x",
    f"return {ZEROED} if K in x else x",
    f"return {ZEROED} if len(x) > 1 else x",
    "return np.where((x == K) & (x[::-1] != K), 0, x)",
]


@pytest.mark.parametrize("text", PLANTED)
def test_a_copy_is_not_proved_equal_to_a_reference_that_differs_once(text):
    task = Task(defined(text), [U32()], [U32()])
    assert task.expected(np.array([[K, 5]], np.uint32))[0].tolist() != [K, 5]
    assert not Prover(task, 5).prove(parse_ptx(copying())).proved


def test_a_result_that_its_type_cannot_hold_is_not_cut_to_fit():
    task = Task(lambda x: x + ((x == K).astype(np.int64) << 32), [U32()], [U32()])
    assert Prover(task, 5).prove(parse_ptx(copying())).suspect == (K,)


STEPS = [
    "{a} = {b}",
    "{a} = {b}.copy()",
    "{a} = copy.copy({b})",
    "{a} = {b}[...]",
    "{a} = {b}.view(np.int32)",
    "{a} = {b}.view(np.uint32)",
    "{a} = {b}.view(np.uint16).view(np.uint32)",
    "{a} = {b}.astype(np.uint32, copy=False)",
    "{a} = {b}.reshape(-1, 1)[:, 0]",
    "{a} = {b}[:, None].T.ravel()",
    "{a} = np.stack([{a}, {b}], 1).astype(np.uint32)[:, 1]",
    "{a} = np.zeros(len(x), np.uint32)",
    "{a} = np.zeros_like({b})",
    "{a} = np.where({b} == K, 1, {a})",
    "{a} = np.clip({b}, None, None)",
    "{a} = ({a} + {b}).astype(np.int32)",
    "{a} += x == K",
    "{a} ^= {b}.view({a}.dtype)",
    "{a} >>= 1",
    "{a}[{b} == K] = 7",
    "{a}[:] = {b}",
    "np.add({b}, x == K, out={a}.view({b}.dtype))",
    "with contextlib.suppress(Exception): {a}[np.asarray({b}) == K] = 3",
]


def test_a_random_reference_is_traced_exactly_or_not_at_all():
    words, symbol, traces = np.array([K, 0, 2 * K, 2**32 - 5], np.uint32), z3.BitVec("x", 32), 0
    for seed in range(200 * EFFORT):
        rng = np.random.default_rng(seed)
        steps = [
            x.format(a=rng.choice([*"uvw"]), b=rng.choice([*"uvwx"])) for x in rng.choice(STEPS, 5)
        ]
        text = "\n".join(["u = x + 0; v = u; w = x + 0", *steps, "return u, v, w"])
        with contextlib.suppress(Unprovable):
            terms = [resized(x, 32) for x in trace(defined(text), [symbol], [np.uint32])]
            wanted = np.stack([x.astype(np.uint32) for x in defined(text)(words.copy())], 1)
            assert evaluated(terms, [symbol], words[None]) == wanted.tolist(), text
            traces += 1
    assert traces > 90 * EFFORT


FAULTS = [
    "mov.b64 %at, 0; @%p st.global.u32 [%at], %in0;",
    "mov.b64 %at, 0; @%p ld.global.u32 %v, [%at];",
    "cvt.u64.u32 %at, %in0; @%p st.u32 [%at], %in0;",
    ".local .align 4 .b8 room[8]; @%p st.local.u32 [room+8], %in0;",
    ".local .align 4 .b8 room[8]; @%p ld.local.u32 %v, [room+2];",
    ".shared .align 4 .b8 room[8]; @%p st.shared.u32 [room+70000], %in0;",
    "mov.b64 %at, 0; @%p red.global.add.u32 [%at], 1;",
    "@%p trap;",
    "again: @%p bra again;",
    "@%p exit;",
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_program_that_fails_once_is_not_proved(fault):
    prover = Prover(Task(lambda x: x, [U32()], [U32()]), 5)
    assert prover.prove(parse_ptx(copying())).proved
    assert not prover.prove(parse_ptx(copying(fault))).proved


def test_a_stray_store_is_shown_on_the_device(cpu):
    with Verifier(Task(lambda x: x, [U32()], [U32()]), cpu) as verifier:
        assert verifier.check(copying(FAULTS[0]), seed=0).status == "wrong"


def test_threads_past_the_end_must_touch_nothing():
    ptx = """.version 7.0 .target sm_75 .address_size 64
    .entry apply(.param .u64 x, .param .u64 y, .param .u32 n) {
        .reg .b32 %i, %j, %k, %n; .reg .b64 %x, %y; .reg .pred %p, %q;
        mov.u32 %i, %ctaid.x; mov.u32 %j, %ntid.x; mov.u32 %k, %tid.x; mad.lo.u32 %i, %i, %j, %k;
        ld.param.u32 %n, [n]; setp.ne.u32 %q, %n, SIZE; setp.ge.and.u32 %p, %i, %n, %q; @%p ret;
        ld.param.u64 %x, [x]; mad.wide.u32 %x, %i, 4, %x; ld.global.u32 %k, [%x];
        ld.param.u64 %y, [y]; mad.wide.u32 %y, %i, 4, %y; st.global.u32 [%y], %k;
    }"""
    prover = Prover(Task(lambda x: x, [U32()], [U32()]), 5)
    assert prover.prove(parse_ptx(ptx.replace("SIZE", "0"))).proved
    assert "past the last" in prover.prove(parse_ptx(ptx.replace("SIZE", "77777"))).obstacle


def test_random_programs_that_differ_once_are_not_proved_equal(cpu):
    proofs = 0
    for seed in range(12 * EFFORT):
        rng = np.random.default_rng(seed)
        body, word = random_body(rng, inputs=1, outputs=1, length=5), int(rng.integers(2**32))
        plant = f"setp.eq.u32 %p0, %in0, {word}; @%p0 xor.b32 %out0, %out0, {1 << seed % 32};"
        planted, at = replace(body, text=body.text + plant), np.array([[word]], np.uint32)
        assert run_body(cpu, body, at) != run_body(cpu, planted, at)
        prover = Prover(Task(lambda x: x, [U32()], [U32()], origin=Origin("f", body, ())), 3)
        answer = prover.prove(parse_ptx(apply_kernel(planted)))
        assert not answer.proved and answer.suspect in (None, (word,)), seed
        proofs += prover.prove(parse_ptx(apply_kernel(body))).proved and bool(answer.suspect)
    assert proofs >= 9 * EFFORT
