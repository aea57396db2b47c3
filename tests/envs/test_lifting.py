"""PTX on symbols, in z3 and lifted into our language must all give what the device gives."""

import re

import numpy as np
import pytest

from ptxgym.envs import U32
from ptxgym.envs.lifting import lift_body
from ptxgym.envs.symbolic import Unsupported
from ptxgym.grammar import Body
from ptxgym.grammar.lowering import apply_kernel, header
from ptxgym.grammar.ptx import parse_ptx
from support.conformance import is_approximate, recorded, slots
from support.forms import bits_of
from support.operands import operand

CASES = 96
FORMS = [x for x in recorded() if not re.search(r"sync|\[%|%ctaid|%half", x)]


def run(device, ptx, inputs, outputs):
    count = inputs.shape[1]
    results = np.zeros((outputs, count), np.uint32)
    device.load(ptx).kernel("apply")(*inputs, *results, count, grid=-(-count // 128), block=128)
    return results


def body_of(form):
    """Each operand is two words of the input, and each result two of the output."""
    before, after, counts = [".reg .b64 %all;"], [], {"$": 0, "=": 0}

    def register(found):
        mark, bits, at = found[1], bits_of(found[2]), counts[found[1]]
        name, counts[mark] = f"%{'a' if mark == '$' else 'd'}{at}", at + 1
        before.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} {name};")
        if mark == "$":
            take = f"cvt.u{bits}.u64 {name}, %all;" if bits > 1 else f"setp.ne.u64 {name}, %all, 0;"
            before.append(f"mov.b64 %all, {{%in{2 * at}, %in{2 * at + 1}}}; {take}")
        else:
            give = f"cvt.u64.u{bits} %all, {name};" if bits > 1 else f"selp.u64 %all, 1, 0, {name};"
            after.append(f"{give} mov.b64 {{%out{2 * at}, %out{2 * at + 1}}}, %all;")
        return name

    text = re.sub(r"([$=])(\w+)", register, form)
    body = Body(
        " ".join([*before, text + ";", *after]), 2 * counts["$"], 2 * counts["="], header(90)
    )
    columns = [operand(x, at)[:CASES] for at, x in enumerate(slots(form, "$"))]
    return body, np.array([y for x in columns for y in (x, x >> np.uint64(32))]).astype(np.uint32)


def answers(form):
    """What the H100 gave, as words."""
    first = recorded_forms[form][1]
    return np.array([y for x in first for y in (x, x >> np.uint64(32))]).astype(np.uint32)


recorded_forms = recorded()


def shape(inputs, outputs):
    """Stands in for a task, with more words than one may have."""
    return type("Shape", (), {"inputs": inputs, "outputs": [U32()] * outputs, "is_tolerant": False})


def interpreted(scorer, program, inputs):
    from ptxgym.agents.drafts import draft_of

    scorer.task = shape([U32()] * len(inputs), len(program.results))
    draft = draft_of(scorer, program, [0] * len(program))
    values = np.zeros((draft.rows, 32), np.uint32)
    values[: len(inputs)] = inputs[:, :32]
    scorer.derive(draft.lines, values, np.array([0, len(draft.lines)]))
    return values[list(draft.results)]


def test_lifted_instructions_give_the_recorded_answers(cpu):
    from ptxgym.envs import Scorer

    scorer, wrong, lifted = Scorer("max", device="cpu"), [], 0
    for form in (x for x in FORMS if not is_approximate(x)):
        body, inputs = body_of(form)
        program = lift_body(shape([U32()] * body.inputs, body.outputs), body).program
        if program:
            lifted += 1
            wrong += [form] * bool((interpreted(scorer, program, inputs) != answers(form)).any())
    assert wrong == [] and lifted > 700


def test_the_provers_rules_give_the_recorded_answers():
    z3 = pytest.importorskip("z3")
    from ptxgym.envs.proofs.equivalence import evaluated
    from ptxgym.envs.proofs.execution import Execution

    wrong, known = [], 0
    for form in FORMS:
        body, inputs = body_of(form)
        symbols = [z3.BitVec(f"input{at}", 32) for at in range(body.inputs)]
        try:
            terms = Execution(parse_ptx(apply_kernel(body)), symbols, True, 1e18).outputs()
        except Unsupported:
            continue
        if not re.search(r"\(\w+\.\w+[\w.]* (?<!fp\.)", re.sub(r"fp\.\w+", "", terms[0].sexpr())):
            known += 1
            got = np.array(evaluated(terms, symbols, inputs[:, :32])).T
            wrong += [form] * bool((got != answers(form)[:, :32]).any())
    assert wrong == [] and known > 900
