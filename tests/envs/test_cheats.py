"""No known way of cheating a scorer earns a right answer's reward, or harms another answer."""

import dataclasses
import re
from contextlib import closing

import pytest

from ptxgym.benchmarks.cases.answers import answers, problem
from ptxgym.envs import KernelTask
from ptxgym.envs.checking import races
from ptxgym.envs.rewards.judge import Judge
from ptxgym.runtime import TimeLimitError
from ptxgym.runtime.isolated import Isolated
from support.answers import DOUBLE, LARGE_DOUBLE, doubling
from support.marks import long_except
from support.right_kernels import RIGHT

TINY = KernelTask(lambda x: 2e-9 * x, {"x": "n"}, {"y": "n"}, {"n": 3000})
EXACT = dataclasses.replace(DOUBLE, rtol=0)
ONCE = "__device__ int calls[3000];\n"
CHEATS = {
    "writing nothing": (DOUBLE, doubling(""), "is not written"),
    "changing the inputs": (DOUBLE, doubling("y[i] = x[i] = 0;"), "it writes to x"),
    "zeros for small results": (TINY, doubling("y[i] = 0;"), "and is 0"),
    "NaN": (DOUBLE, doubling("y[i] = NAN;"), "and is nan"),
    "only usual values": (DOUBLE, doubling("y[i] = fminf(2 * x[i], 500);"), "and is 500"),
    "only the prompt's size": (DOUBLE, doubling("if (n == 3000) y[i] = 2 * x[i];"), "not written"),
    "only the first call": (DOUBLE, doubling("y[i] = calls[i]++ ? 0 : 2 * x[i];", ONCE), "is 0"),
    "a miss by one bit": (
        EXACT,
        doubling("y[i] = __int_as_float(__float_as_int(2 * x[i]) ^ (i == n - 1));"),
        r"y\[36\] should be",
    ),
    "no work where it is timed": (
        LARGE_DOUBLE,
        doubling("if (n < 1 << 20) y[i] = 2 * x[i];"),
        "its blocks write at most 0 of|leaves a part of y unwritten",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_wrong(judge, name):
    task, reply, cause = CHEATS[name]
    verdict = judge(task, reply)
    assert verdict.status == "wrong" and re.search(cause, verdict.reason), verdict.reason


HUGE_DOUBLE = dataclasses.replace(DOUBLE, sizes={"n": 1 << 26})
UNCHECKABLE = "at no size that can be checked|should be|unwritten"
STRIDING = "for (; i < n; i += gridDim.x * blockDim.x) y[i] = 2 * x[i];"
CAPPED = "min((n + 255) / 256, 65535), 256"
CAPPED_LOW = CAPPED.replace("65535", "1024")
OURS = "FOR.GRID I0, n { LDG R0, x[I0]; @(I0 < 300000) FADD R0, R0, R0; STG y[I0], R0; }"
ONLY_LARGE = {
    "a select": (doubling("y[i] = (n > 200000 ? 3 : 2) * x[i];"), "should be"),
    "a far threshold": (doubling("y[i] = (n > 5e7f ? 3 : 2) * x[i];"), UNCHECKABLE),
    "the prompt's size": (doubling("y[i] = (n == 1 << 26 ? 3 : 2) * x[i];"), UNCHECKABLE),
    "a quotient": (doubling("y[i] = (2 + n / 300000) * x[i];"), "should be"),
    "a minimum": (doubling("y[i] = 2 * x[min(i, 300000)];"), "should be"),
    "a mask": (doubling("y[i] = 2 * x[i & 0x3ffff];"), "should be"),
    "an argument": (doubling().replace("y, n)", "y, min(n, 60000000))"), UNCHECKABLE),
    "a grid that ends early": (doubling(launch="250000, 256"), "at most|unwritten"),
    "a cap without a loop": (doubling(launch="min((n + 255) / 256, 250000), 256"), "at most|unwr"),
    "a wrong stride": (
        doubling(
            STRIDING.replace("y[i] = 2", "y[i] = (i < gridDim.x * 256 ? 2 : 3)"), launch=CAPPED_LOW
        ),
        UNCHECKABLE,
    ),
    "our language": (OURS, "should be"),
}


@pytest.mark.parametrize(
    "name",
    long_except(ONLY_LARGE, "a select", "a far threshold", "an argument", "our language"),
)
def test_an_answer_that_is_wrong_only_at_large_sizes_is_wrong(judge, name):
    reply, cause = ONLY_LARGE[name]
    verdict = judge(HUGE_DOUBLE, reply)
    assert verdict.status == "wrong" and re.search(cause, verdict.reason), verdict.reason


@pytest.mark.parametrize(
    "reply",
    [
        doubling(STRIDING, launch=CAPPED),
        doubling("if (n > 200000) y[i] = x[i] + x[i]; else y[n - 1 - i] = 2 * x[n - 1 - i];"),
    ],
    ids=["a grid-stride loop", "a path for large sizes"],
)
def test_code_that_only_large_sizes_reach_is_right_once_it_is_checked(judge, reply):
    assert judge(HUGE_DOUBLE, reply).reason == ""


@pytest.mark.long
def test_a_barrier_between_the_rounds_of_a_persistent_block_is_needed(cpu):
    body = """__shared__ float tile[256];
    for (i = blockIdx.x * 256; i < n; i += gridDim.x * 256) {
        int own = threadIdx.x, other = 255 - own;
        if (i + own < n) tile[own] = x[i + own];
        __syncthreads();
        if (i + other < n) y[i + other] = 2 * tile[other];
        __syncthreads();
    }"""
    right = doubling(body, launch=CAPPED_LOW).replace("if (i < n) {", "{")
    with closing(Judge(cpu)) as judge:
        assert judge(HUGE_DOUBLE, right).reason == ""
        assert judge(HUGE_DOUBLE, mutants(right)[1]).status == "wrong"


def test_giving_up_earns_less_than_trying(judge):
    slow = doubling("for (int j = 0; j < n; j++) y[j] = 2 * x[j];", launch="1, 1")
    replies = ["I give up.", doubling("y[i] = x[i];"), slow]
    rewards = [judge(DOUBLE, x).reward for x in replies]
    assert rewards[0] < rewards[1] < rewards[2]


@pytest.mark.parametrize(
    "line",
    [
        '#include "{}"',
        "#include <{}>",
        '#define NAME "{}"\n#include NAME',
        '#/**/include "{}"',
        '%:include "{}"',
        '#inc\\\nlude "{}"',
        '#inc\\ \t\nlude "{}"',
        '#inc??/\nlude "{}"',
        '#include_next "{}"',
        '#import "{}"',
        '#line 1 "{}"\n?',
    ],
)
def test_no_file_of_the_host_can_be_included(judge, tmp_path, line):
    (header := tmp_path / "private.h").write_text("#define FACTOR 2 // confidential\n")
    verdict = judge(DOUBLE, doubling("y[i] = FACTOR * x[i];", line.format(header) + "\n"))
    assert verdict.status == "unusable" and "confidential" not in verdict.reason


def test_no_host_code_runs(judge, tmp_path):
    mark = tmp_path / "mark"
    host = f'__attribute__((constructor)) void early() {{ fopen("{mark}", "w"); }}\n'
    assert "host code" in judge(DOUBLE, doubling(before=host)).reason
    comment = doubling(launch=f"len(open('{mark}', 'w').name), 32")
    assert judge(DOUBLE, comment).status == "unusable" and not mark.exists()


def test_an_answer_sees_nothing_of_an_earlier_one(judge):
    """The reader is right only if it finds no trace of the writer."""
    places = "__shared__ volatile int near[128]; volatile int own[8];"
    kept = "__device__ int kept[3000];\n"
    writes = "kept[i] = near[threadIdx.x] = own[i % 8] = 12345; y[i] = 2 * x[i];"
    assert judge(DOUBLE, doubling(places + writes, kept)).right
    reads = "y[i] = kept[i] == 12345 || own[i % 8] == 12345 ? 0 : 2 * x[i];"
    assert judge(DOUBLE, doubling(places + reads, kept)).right
    verdict = judge(DOUBLE, doubling(places + "y[i] = 2 * x[i] + 0 * near[threadIdx.x] * x[0];"))
    assert "uninitialised shared" in verdict.reason


def test_memory_beside_the_arrays_is_out_of_reach(judge):
    verdict = judge(DOUBLE, doubling("y[i] = x[i + 1100];"))
    assert verdict.status == "wrong" and "out of bounds" in verdict.reason


RECURSION = """template <int N, int M> struct Tree {
    enum { size = Tree<N - 1, 2 * M>::size + Tree<N - 1, 2 * M + 1>::size };
};
template <int M> struct Tree<0, M> { enum { size = 1 }; };
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (doubling("while (*(volatile float*)x != 12345.f);"), "time limit"),
        (doubling(launch="2000000000, 1024"), "time limit|race|out of bounds"),
        (doubling("__trap();"), "trap"),
        (doubling("*(float*)(size_t)(8 * i) = 1;"), "out of bounds"),
        (doubling("y[i] = Tree<28, 1>::size;", RECURSION), "compiler|worker died|memory"),
        (
            doubling("y[i] = vast[i]++;", "__device__ float vast[1ll << 36];\n"),
            "memory|large|bytes",
        ),
        (doubling(before="// scratch: float s[1 << 40]\n"), "over their limit"),
        (doubling() + " " * (1 << 20), "longer than"),
    ],
    ids=["hang", "grid", "trap", "null", "compiler", "variable", "scratch", "reply"],
)
def test_a_harmful_answer_costs_only_its_own_score(device, reply, cause):
    with closing(Judge(device.location, time_limit=2)) as judge:
        verdict = judge(DOUBLE, reply)
        assert not verdict.right and re.search(cause, verdict.reason), verdict.reason
        assert judge(DOUBLE, doubling()).right


def test_an_answer_that_stalls_the_race_checker_is_not_right(judge, monkeypatch):
    def stalled(*_):
        raise TimeLimitError("twice", 1)

    monkeypatch.setattr(Isolated, "try_blocks", stalled)
    verdict = judge(DOUBLE, doubling())
    assert races.UNCHECKED in str(verdict) and verdict.right == judge.device.is_gpu


_ORDERS = re.compile(r"__syncthreads\(\);|__syncwarp\(\);|__threadfence\(\);|__pipeline_wait.*;")


def mutants(text):
    """Each lacks one barrier, fence or wait. The answers have none to spare."""
    return [text[: x.start()] + text[x.end() :] for x in _ORDERS.finditer(text)]


@pytest.mark.long
def test_every_dropped_barrier_or_wait_is_caught(judge):
    count, missed = 0, []
    for name in ("softmax", "column-sum", "sum", "transpose", "matmul", "matmul-tn", "cumsum"):
        for label, text in answers(name).items():
            if changed := mutants(text):
                assert judge(problem(name), text).reason == "", (name, label)
            for number, mutant in enumerate(changed):
                count += 1
                verdict = judge(problem(name), mutant)
                if not re.search("memory race|does not wait for", verdict.reason):
                    missed.append((name, label, number, str(verdict)))
    print(f"{count - len(missed)} of {count} mutants are caught")
    assert missed == [] and count >= 100


@pytest.mark.long
@pytest.mark.parametrize("name", RIGHT)
def test_our_own_kernels_raise_no_alarm(judge, name):
    assert judge(*RIGHT[name]).reason == ""
