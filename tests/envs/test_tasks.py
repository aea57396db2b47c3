import math
import struct

import numpy as np
import pytest

from ptxgym.envs import F32, S32, SUITES, U32, F16x2, Task, TaskError, find_task
from ptxgym.envs.checking.comparison import acceptable
from ptxgym.envs.elementwise.probes import FLIP, make_probes
from ptxgym.envs.tasks.inputs import all_inputs, edge_inputs, random_inputs


def signed(x, bits=32):
    return x - (x >> bits - 1 << bits)


def edit(x, old, new, limit=1):
    """Edits the bits as text, from the low end."""
    return int(f"{x:032b}"[::-1].replace(old, new, limit)[::-1], 2)


def trailing(x, digit):
    return 32 - len(f"{x:032b}".rstrip(digit))


def next_same_popcount(x):
    text = f"{x:032b}"
    at = text.rindex("01")
    return int(text[:at] + "10" + "".join(sorted(text[at + 2 :])), 2)


def swap_fields(x, m, k):
    bits = [x >> i & 1 for i in range(32)]
    for i in (i for i in range(32) if m >> i & 1):
        bits[i], bits[i + k] = bits[i + k], bits[i]
    return sum(bit << i for i, bit in enumerate(bits))


def pairs(values, order, code="e"):
    halves = [struct.unpack("H", struct.pack(code, values[i])[-2:])[0] for i in order]
    return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]


def nibbles(x):
    return [int(digit, 16) for digit in f"{x:08x}"[::-1]]


def less(values, offset):
    return [value - offset for value in values]


FP4 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
APART = [0, 4, 1, 5, 2, 6, 3, 7]
MEANINGS = {
    "clear-lowest-one": lambda x: edit(x, "1", "0"),
    "clear-trailing-ones": lambda x: edit(x, "1", "0", trailing(x, "1")),
    "isolate-lowest-one": lambda x: x - edit(x, "1", "0"),
    "mask-through-lowest-one": lambda x: 2 ** (trailing(x, "0") + 1) - 1,
    "fill-trailing-zeros": lambda x: edit(x, "0", "1", trailing(x, "0")),
    "set-lowest-zero": lambda x: edit(x, "0", "1"),
    "isolate-lowest-zero": lambda x: edit(x, "0", "1") - x,
    "mask-trailing-zeros": lambda x: 2 ** trailing(x, "0") - 1,
    "abs": lambda x: abs(signed(x)),
    "clz-equal": lambda x, y: 32 - x.bit_length() == 32 - y.bit_length(),
    "clz-less": lambda x, y: 32 - x.bit_length() < 32 - y.bit_length(),
    "clz-at-most": lambda x, y: 32 - x.bit_length() <= 32 - y.bit_length(),
    "sign": lambda x: (signed(x) > 0) - (signed(x) < 0),
    "floor-average": lambda x, y: (x + y) // 2,
    "ceil-average": lambda x, y: -(-(x + y) // 2),
    "max": max,
    "clear-lowest-run": lambda x: edit(x, "1", "0", trailing(x >> trailing(x, "0"), "1")),
    "is-power-of-two": lambda x: x.bit_count() == 1,
    "swap-fields": swap_fields,
    "next-same-popcount": next_same_popcount,
    "cycle-three": lambda x, a, b, c: {a: b, b: c, c: a}[x],
    "parity": lambda x: x.bit_count() % 2,
    "popcount": int.bit_count,
    "ceil-power-of-two": lambda x: min(2**k for k in range(32) if 2**k >= x),
    "high-product": lambda x, y: x * y // 2**32,
    "u4-pair-to-f16": lambda x: pairs(less(nibbles(x), 8), APART[:2]),
    "u4x8-to-f16": lambda x: pairs(less(nibbles(x), 8), APART),
    "u4x8-to-bf16": lambda x: pairs(less(nibbles(x), 8), APART, "f"),
    "u8x4-to-f16": lambda x: pairs(less(x.to_bytes(4, "little"), 128), [0, 2, 1, 3]),
    "u8x4-to-bf16": lambda x: pairs(less(x.to_bytes(4, "little"), 128), [0, 2, 1, 3], "f"),
    "s4x8-to-f16": lambda x: pairs([signed(n, 4) for n in nibbles(x)], range(8)),
    "s4x8-to-s8": lambda x: struct.unpack(
        "2I", struct.pack("8b", *(signed(n, 4) for n in nibbles(x)))
    ),
    "fp4x4-to-f16": lambda x: pairs([FP4[n] for n in nibbles(x)], range(4)),
    "e5m2x4-to-f16": lambda x: struct.unpack(
        "2I", b"".join(bytes([0, b]) for b in x.to_bytes(4, "little"))
    ),
    "small-int-to-f32": lambda x: struct.unpack("I", struct.pack("f", signed(x))),
}
ACTIVATIONS = {
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "softplus": lambda x: math.log1p(math.exp(x)),
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "erf": lambda x: 1 - math.erfc(x),
    "exp2-without-sfu": lambda x: 2**x,
}


def inputs_of(task):
    rng = np.random.default_rng(0)
    return np.hstack(
        [rng.permutation(edge_inputs(task, rng), axis=1)[:, :300], random_inputs(task, rng, 300)]
    )


@pytest.mark.parametrize("task", SUITES["bits"] + SUITES["quant"], ids=lambda task: task.name)
def test_exact_references_mean_what_they_say(task):
    words = inputs_of(find_task(task))
    expected = np.array([MEANINGS[task.name](*column) for column in words.T.tolist()], np.int64)
    np.testing.assert_array_equal(
        make_probes(task, words).targets.T, expected.reshape(len(expected), -1) % 2**32
    )


@pytest.mark.parametrize("task", SUITES["activations"], ids=lambda task: task.name)
def test_activations_mean_what_they_say(task):
    words = inputs_of(find_task(task))
    x = words[0].view(np.float32).tolist()
    assert (min(x), max(x)) == (-8, 8)
    np.testing.assert_allclose(
        task.expected(words)[0], list(map(ACTIVATIONS[task.name], x)), atol=1e-12
    )


def test_the_suites_are_whole():
    assert {name: len(tasks) for name, tasks in SUITES.items()} == {
        "bits": 25,
        "activations": 8,
        "quant": 10,
    }


@pytest.mark.parametrize("type_", [F32(-3, 3), F16x2(-3, 3)], ids=str)
@pytest.mark.parametrize(
    "tolerance", [{}, {"atol": 1e-3}, {"rtol": 1e-2}, {"atol": 1e-30}], ids=str
)
def test_the_screens_windows_agree_with_the_verifier(type_, tolerance):
    task = Task(lambda x: np.log(x) * x * x / (x - 2), [type_], [type_], **tolerance)
    words = inputs_of(task)
    probes, (expected,) = make_probes(task, words), task.expected(words)
    low, span, other_low, other_span = probes.windows[0]
    known = ~np.isnan(expected).reshape(len(low), -1).any(1)

    def key(x):
        return x ^ (x >> 31) * np.uint32(FLIP)

    for edge in (low - 1, low, low + span, low + span + 1):
        got = key(edge) & 0xFFFF0000 | probes.targets[0] & 0xFFFF if type_.shape else key(edge)
        screened = (key(got) - low <= span) & (key(got << 16) - other_low <= other_span)
        np.testing.assert_array_equal(
            screened[known], acceptable(task, type_, got, expected)[known]
        )


def test_every_input_of_a_small_domain_is_listed_once():
    task = Task(
        lambda x, y: x, [S32(-2, 1), F32(-3e-45, 1.5e-45)], [S32()], where=lambda x, y: x != 0
    )
    x, y = np.hstack(list(all_inputs(task, 7)))
    floats = [0, 1, 2**31, 2**31 + 1, 2**31 + 2]
    assert sorted(zip(x.view(np.int32), y, strict=True)) == [
        (i, f) for i in (-2, -1, 1) for f in floats
    ]


def test_an_unknown_task_suggests_the_nearest():
    with pytest.raises(TaskError, match="did you mean sigmoid"):
        find_task("sigmod")


def test_a_task_file_can_import_its_neighbours(tmp_path):
    (tmp_path / "gray_helper.py").write_text("def gray(x): return x ^ (x >> 1)")
    source = "from ptxgym.envs import *\r\nfrom gray_helper import gray\r\n"
    source += "task = Task(gray, [U32()], [U32()])"
    (tmp_path / "my task.py").write_bytes(source.encode("utf-8-sig"))
    task = find_task(tmp_path / "my task.py")
    assert (task.name, task.expected(np.array([[6]], np.uint32))) == ("my task", [[5]])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / 0", "line 3: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("x = 1", "must define"),
        ("task = Task(lambda x: x.nope, [U32()], [U32()])", "reference raised AttributeError"),
        ("task = Task(lambda x, y: x, [U32()], [U32()])", "missing 1 required"),
        ("task = Task(lambda x: x[:5], [U32()], [U32()])", r"shape \(5,\)"),
        ("task = Task(lambda x: 3, [U32()], [U32()])", r"shape \(\)"),
        ("task = Task(lambda x: None, [U32()], [U32()])", "NoneType"),
        ("task = Task(lambda x: (x, x), [U32()], [U32()])", "must return 1 arrays"),
        ("task = Task(lambda x: x / 2, [U32()], [U32()])", "type float64"),
        ("task = Task(lambda x: x, [U32()], [F32()])", "type uint32"),
        ("task = Task(lambda x: x.astype(int) * 2, [U32()], [U32()])", "cannot hold"),
        ("task = Task(np.sort, [U32()], [U32()])", "own inputs"),
        ("task = Task(np.log, [F32(-2, -1)], [F32()])", "NaN for every"),
        ("task = Task(np.exp, [F32(1, -1)], [F32()])", "is empty"),
        ("task = Task(np.exp, [F32(0.1, 0.1)], [F32()])", "is empty"),
        ("task = Task(np.abs, [U32(5, 4)], [U32()])", "is empty"),
        ("task = Task(np.abs, [U32()], [U32()], where=lambda x: x != x)", "is empty"),
        ("task = Task(np.abs, [U32], [U32()])", "list of types"),
        ("task = Task(np.abs, [F32()], [F32()], atol=-1)", "atol"),
    ],
)
def test_a_bad_task_file_is_refused_with_the_cause(tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(f"import numpy as np\nfrom ptxgym.envs import *\n{source}\n")
    with pytest.raises(TaskError, match=cause):
        find_task(tmp_path / "bad.py")


def test_a_sampler_supplies_what_chance_would_not():
    rare = {
        "where": lambda x: x % 1000003 == 7,
        "sample": lambda rng, n: rng.integers(99, size=n) * 1000003 + 7,
    }
    words = random_inputs(
        Task(lambda x: x, [U32()], [U32()], **rare), np.random.default_rng(0), 500
    )
    assert words.shape == (1, 500)
    assert (words % 1000003 == 7).all()
