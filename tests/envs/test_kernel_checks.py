"""The check of whole kernels passes the right ones, and no others."""

import dataclasses
import os
import re
from contextlib import closing

import numpy as np
import pytest

from ptxgym.envs import KERNELS, KernelVerifier, TaskError
from ptxgym.envs.kernels import drafts
from ptxgym.envs.kernels.sampling import random_drafts
from ptxgym.envs.kernels.stopwatch import Stopwatch
from ptxgym.grammar.kernels import Loop, Place, check, lower_kernel, parse_kernel
from ptxgym.grammar.kernels.program import without_dead_code
from ptxgym.grammar.program import SassError
from ptxgym.runtime.comparison import Comparison, Tolerance, count_terms
from ptxgym.runtime.hard_data import hard_cases
from support.marks import long_except
from support.right_kernels import (
    LOG,
    PEAK,
    RIGHT,
    RMS_NORM,
    SOFTMAX,
    each,
    on_each,
    on_rows,
    over_row,
    rows,
)

ROUNDS = int(os.environ.get("PTXGYM_FUZZ", 1))
COPY = on_each("")


def verdicts(task, device, *texts):
    with closing(KernelVerifier(task, device)) as verifier:
        return [verifier.check(text) for text in texts]


WRONG = {
    "max": [RIGHT["max"][1].replace("-INF", start) for start in ("0.0", "-1e4", "-1e8")],
    "softmax": [SOFTMAX.replace(PEAK, "MOV R0, 0.0;"), SOFTMAX.replace("-INF", "0.0")],
    "rms norm": [RMS_NORM.replace("1e-5", epsilon) for epsilon in ("0.0", "1e-6", "1.01e-5")],
    "clip": [COPY, on_each("FMAX R0, R0, -50;")],
    "log": [on_each(f"FABS R0, R0; {LOG}"), on_each(f"FMAX R0, R0, 0.0; {LOG}")],
    "exp": [RIGHT["exp"][1].replace("MOV R1, R0;", "FMIN R1, R0, 88;")],
    "masked": [RIGHT["masked"][1].replace(*x) for x in (("@(I1 < 2)", ""), ("-INF", "-3e38"))],
    "matvec": [RIGHT["matvec"][1].replace("0.0", "1e-12")],
}


@pytest.mark.parametrize(
    "name", long_except(RIGHT, "max", "plain softmax", "layer norm", "log", "gelu", "gate")
)
def test_right_kernels_pass_and_nearly_right_ones_do_not(device, name):
    task, text = RIGHT[name]
    ptx = lower_kernel(parse_kernel(text), task.shapes, task.sizes)
    found = verdicts(task, device, *[text] * ROUNDS, ptx.ptx, *WRONG.get(name, ()))
    assert [x.reason for x in found[: ROUNDS + 1]] == [""] * (ROUNDS + 1)
    assert all(x.status == "wrong" and "should be" in x.reason for x in found[ROUNDS + 1 :])
    assert found[0].evidence.provisional == ("MUFU" in text and not device.is_gpu)
    assert Stopwatch(task, device).seconds(ptx)


@pytest.mark.parametrize("name", ["matvec", "softmax", "layer norm"])
def test_long_rows_may_drift_as_a_float32_sum_does(device, name):
    task, text = RIGHT[name]
    task = dataclasses.replace(task, sizes={"m": 3, "k": 4096}, fixed=("m", "k"))
    assert [x.reason for x in verdicts(task, device, *[text] * ROUNDS)] == [""] * ROUNDS


def test_a_task_says_which_inputs_count(device):
    clip, unshifted = RIGHT["clip"][0], WRONG["softmax"][0]
    narrow = dataclasses.replace(clip, ranges={"x": (-50, 50)})
    wider = dataclasses.replace(clip, ranges={"x": (-50, 50.01)})
    assert [verdicts(x, device, COPY)[0].right for x in (narrow, wider)] == [True, False]
    task, relu = each(lambda x: np.maximum(x, 0)), on_each("FMAX R0, R0, 0.0;")
    assert verdicts(task, device, relu)[0].right
    assert "should be nan" in verdicts(dataclasses.replace(task, nan=True), device, relu)[0].reason
    task = RIGHT["plain softmax"][0]
    assert verdicts(task, device, unshifted)[0].right  # Its own reference overflows there.
    found = verdicts(dataclasses.replace(task, overflow=True), device, unshifted, SOFTMAX)
    assert [x.right for x in found] == [False, True]
    for ranges in ({"z": (0, 1)}, {"x": (1, 0)}, {"x": 3}, {"x": (0, np.nan)}, [(0, 1)]):
        with pytest.raises(TaskError, match="range"):
            dataclasses.replace(clip, ranges=ranges)


def test_a_zero_that_float64s_own_overflow_made_is_not_held_against_a_kernel():
    x, tolerance = np.float32([711, 700]), Tolerance(1e-4, overflow=True)
    found = Comparison(
        lambda x: np.exp(x) / np.exp(x).sum(), [x], tolerance, np.random.default_rng(0)
    )
    assert not found.wrong(0, np.float32([1, 1.67e-5])).any()
    assert found.wrong(0, np.float32([1, np.nan]))[1]


def test_a_reference_may_refuse_hard_data_or_drop_the_array_type(device):
    def total(x):
        if not np.asarray(x).any():
            raise ValueError("all zeros")
        return np.einsum("mk->m", np.array(x))

    text = on_rows("MOV R0, 0.0;" + over_row("FADD R0, R0, R1;") + "STG y[I0], R0;")
    found = verdicts(rows(total, "m"), device, text, text.replace("0.0", "1e-9"))
    assert [x.right for x in found] == [True, False]


def test_an_allowance_follows_each_results_own_rounding():
    rng, x = np.random.default_rng(0), np.float32([[1e6, -1e6, 1], [1e-6, 1e-6, 1e-6], [2, 2, 0]])
    assert count_terms(lambda x: x.sum(1), [x]) == 3 and count_terms(np.exp, [x / 1e6]) == 1
    sums = Comparison(lambda x: x.sum(1), [x], Tolerance(2e-5, terms=3), rng)
    assert sums.wrong(0, np.float32([1.1, 3.001e-6, 4])).tolist() == [False, True, False]
    places = Comparison(lambda x: x.argmax(1), [x], Tolerance(2e-5, terms=3), rng)
    assert places.wrong(0, np.float32([0, 2, 1])).tolist() == [False, True, True]  # ties are exact


@pytest.mark.parametrize("limits", [(0, np.inf), (-np.inf, -3), (0.1, 0.3), (2, 2), (-1e30, 1e30)])
def test_hard_data_stays_in_range(limits):
    for case in hard_cases(np.random.default_rng(0), [(4, 5), ()], [limits] * 2):
        assert [(x.shape, x.dtype) for x in case] == [((4, 5), np.float32), ((), np.float32)]
        assert all(limits[0] <= float(x.min()) and float(x.max()) <= limits[1] for x in case)


def interpreted(task, kernel, inputs, sizes):
    """In float64, and with none of the product's lowering."""
    arrays = dict(zip(task.inputs, inputs, strict=True))
    arrays["y"], registers = np.full(task.shape("y", sizes), 12345.0), {}
    steps = {"MOV": np.positive, "FADD": np.add, "FSUB": np.subtract, "FMUL": np.multiply}
    steps |= {"FMAX": np.fmax, "FMIN": np.fmin, "FABS": abs, "FFMA": lambda a, b, c: a * b + c}
    steps |= {"MUFU.EX2": np.exp2, "MUFU.LG2": np.log2, "MUFU.RCP": np.reciprocal}
    steps |= {"MUFU.RSQ": lambda a: 1 / np.sqrt(a)}

    def run(body, at):
        for item in body:
            if isinstance(item, Loop):
                for value in range(item.count(sizes)):
                    run(item.body, at | {item.index: value})
            elif all(x.given(at).constant < limit.given(at).constant for x, limit in item.guards):
                first, *rest = item.operands
                if element := item.element:
                    place = tuple(x.given(at).constant for x in element.subscripts)
                if item.opcode == "LDG":
                    registers[first] = np.float64(arrays[element.name][place])
                elif item.opcode == "STG":
                    arrays["y"][place] = registers[rest[0]]
                else:
                    values = (registers[x] if isinstance(x, Place) else np.float64(x) for x in rest)
                    registers[first] = steps[item.opcode](*values)

    with np.errstate(all="ignore"):
        run(kernel.body, dict(sizes))
    return arrays["y"]


def test_a_loop_whose_result_nothing_reads_afterwards_is_dead():
    text = "FOR.GRID I0, n { LDG R0, x[I0]; FADD R1, R0, R0; %s STG y[I0], R1; }"
    loop = "FOR I1, n { LDG R2, x[I1]; FMIN R0, R2, R0; }"
    assert without_dead_code(parse_kernel(text % loop)) == parse_kernel(text % "")


def test_dead_code_changes_no_result(monkeypatch):
    monkeypatch.setattr(drafts, "without_dead_code", lambda kernel: kernel)
    task, rng, shortened = KERNELS["matvec"], np.random.default_rng(0), 0
    sizes = task.other_sizes(3, 4)
    inputs = task.draw(rng, sizes)
    for draft in random_drafts(drafts.Rules(task, 12), rng, 300):
        whole = draft.kernel([rng.choice(draft.visible)])
        short = without_dead_code(whole)
        check(short, task.shapes, sizes)
        results = (interpreted(task, kernel, inputs, sizes) for kernel in (whole, short))
        np.testing.assert_array_equal(*results)
        shortened += short != whole
    assert shortened > 100


def alters_the_result(task, right, changed):
    sizes, rng = task.other_sizes(3, 4), np.random.default_rng(0)
    for scale in (1e-3, 1, 30, 3000):
        (normal, *others) = (x * scale for x in task.draw(rng, sizes))
        for first in (normal, abs(normal), -abs(normal)):
            old, new = (interpreted(task, x, [first, *others], sizes) for x in (right, changed))
            if not np.allclose(old, new, rtol=2e-3, atol=1e-4 * min(scale, 1), equal_nan=True):
                return True
    return False


KINDS = (
    ["FADD", "FSUB", "FMUL", "FMAX", "FMIN"],
    ["MOV", "FABS", "MUFU.EX2", "MUFU.LG2", "MUFU.RCP", "MUFU.RSQ"],
    ["R0", "R1", "R2", "R3"],
    ["I0", "I1", "0"],
    ["m", "k", "1"],
)


def mutants(text):
    for found in re.finditer(r"-?[\w.]+(e-\d)?", text):
        others = next(
            (kind for kind in KINDS if found[0] in kind[: len(kind) - kind[-1].isdigit()]), []
        )
        if re.fullmatch(r"-?(INF|\d+(\.\d+)?(e-\d)?)", found[0]):
            others = ["0.0", "1.0", "-1e3", "INF", f"{float(found[0]) * 1.01:.9g}".upper()]
        yield from (
            text[: found.start()] + x + text[found.end() :] for x in others if x != found[0]
        )


MUTATED = ["max", "softmax", "rms norm", "layer norm", "clip", "log", "gelu", "softplus"]
MUTATED += ["masked", "matvec"]


@pytest.mark.parametrize("name", long_except(MUTATED, "softmax", "masked"))
def test_every_one_token_change_that_alters_the_result_is_rejected(cpu, name):
    """Twenty for each of ten kernels."""
    (task, text), chosen = RIGHT[name], []
    for changed in np.random.default_rng(0).permutation(sorted(set(mutants(text)))).tolist():
        try:
            for sizes in (task.sizes, task.other_sizes(3, 4), task.other_sizes(4, 3)):
                check(kernel := parse_kernel(changed), task.shapes, sizes)
        except SassError:
            continue
        if alters_the_result(task, parse_kernel(text), kernel):
            chosen.append(changed)
        if len(chosen) == 20 * ROUNDS:
            break
    assert len(chosen) >= 20
    found = zip(chosen, verdicts(task, cpu, *chosen), strict=True)
    assert [changed for changed, verdict in found if verdict.status != "wrong"] == []


def test_a_dimension_in_a_subscript_is_checked_for_bounds():
    task, text = RIGHT["gate"]
    with pytest.raises(SassError, match="out of bounds"):
        lower_kernel(parse_kernel(text.replace("+ d", "+ d + 1")), task.shapes, task.sizes)
    with pytest.raises(SassError, match="unknown dimension"):
        lower_kernel(parse_kernel(text.replace("+ d", "+ e")), task.shapes, task.sizes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FADDD R0, R0, R0;", r"expected .*'FOR' or .*an opcode.*\(did you mean FADD\?\)"),
        ("FOR I0 m {", "expected ',', found 'm'"),
        ("LDG R0, x[;", "a whole number or an index such as I0 or the name of an array"),
        ("MOV R0, 1.0", "expected ';', found the end"),
    ],
)
def test_syntax_errors_are_in_plain_words(text, message):
    with pytest.raises(SassError, match=message):
        parse_kernel(text)
