"""From a program to PTX."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from string import Template

from .program import Immediate, Predicate, Program, Register, SassError, Source, Statement
from .table import OLDEST_ARCH, Instruction, Kind

SCRATCH = ".reg .b32 %t<2>; .reg .b16 %h<2>; .reg .b64 %w; .reg .pred %test;"
# The oldest version of PTX that has all of a target's instructions in the table.
_VERSIONS = {60: "7.0", 61: "7.0", 70: "7.0", 75: "7.0", 80: "7.0", 86: "7.1", 87: "7.4"}
_VERSIONS |= {89: "8.1", 90: "7.8", 100: "8.6", 120: "8.7"}
# Instructions that PTX gained later than the first target that runs them, for users' own rows.
_LATER_INSTRUCTIONS = {
    r"\bcvt\S*\.f32\.bf16\b": "7.1",
    r"\.xorsign\b": "7.2",
    r"\b(bmsk|szext)\.": "7.6",
    r"\bmovmatrix\.": "7.8",
    r"\.[su]16x2\b|\b(min|max)\S*\.relu\b|\belect\.": "8.0",
    r"\.satfinite(\.relu)?\.(b?f16|tf32)|\.oob\b": "8.1",
    r"\blop3\.(and|or)\b": "8.2",
    r"\b(min|max)\S*\.f32\s([^,;]*,){3}": "8.8",  # with three sources
}


@dataclass(frozen=True)
class Body:
    """PTX that reads the words `%in0`, `%in1`, ... and writes `%out0`, ... It needs a scope."""

    text: str
    inputs: int
    outputs: int
    header: str  # `.version` and `.target`, and anything that the text needs outside a kernel


def _target(arch: int) -> int:
    return max(x for x in _VERSIONS if x <= max(arch, OLDEST_ARCH))


def header(arch: int, version: str = "", is_specific: bool = False) -> str:
    """The oldest version that knows the architecture, so that old drivers load it."""
    target = _target(arch)
    name = f"sm_{target}a" if is_specific else f"sm_{target}"
    return f".version {version or _VERSIONS[target]}\n.target {name}\n.address_size 64\n"


def header_for(rows: Collection[Instruction]) -> str:
    """The oldest target and version that have all these instructions."""
    arch = max((row.arch for row in rows), default=OLDEST_ARCH)
    ptx = " ".join(row.ptx + row.immediate_ptx for row in rows)
    later = [version for form, version in _LATER_INSTRUCTIONS.items() if re.search(form, ptx)]
    return header(arch, max([_VERSIONS[_target(arch)], *later]))


def common_header(*headers: str) -> str:
    """The newest version and the newest target among those of several modules."""
    text = re.sub(r"//.*", "", "\n".join(headers))
    version = max(re.findall(r"\.version\s+(\d+)\.(\d+)", text), key=lambda x: [*map(int, x)])
    target = max(re.findall(r"\.target\s+(\w+)", text), key=lambda name: (len(name), name))
    return f".version {'.'.join(version)}\n.target {target}\n.address_size 64\n"


def lower_body(program: Program, inputs: int, outputs: int) -> Body:
    """A program as PTX statements, to be placed inside a kernel."""
    results = program.outputs(outputs)
    written: set[Source] = {Register(index) for index in range(inputs)}
    lines = [f"mov.b32 %R{index}, %in{index};" for index in range(inputs)]
    for statement in program.statements:
        for source in (*statement.sources, *filter(None, [statement.guard])):
            if _needs_value(source) and _plain(source) not in written:
                raise SassError(f"{_plain(source)} is read before it holds a value", statement.line)
        first_write = statement.result not in written
        lines += [f"// {statement}", *_statement(statement, first_write)]
        written.add(statement.result)
    for index, result in enumerate(results):
        if result not in written:
            raise SassError(f"the result {result} holds no value")
        lines.append(f"mov.b32 %out{index}, %{result};")
    count = 1 + max(x.index for x in written if isinstance(x, Register))
    declarations = [f".reg .b32 %R<{count}>, %k<4>, %new; .reg .pred %P<7>, %q<2>;", SCRATCH]
    rows = [statement.instruction for statement in program.statements]
    return Body("\n".join(declarations + lines), inputs, outputs, header_for(rows))


def _needs_value(source: Source) -> bool:
    return not isinstance(source, Immediate) and source.index is not None


def _plain(source: Source) -> Source:
    return replace(source, negated=False) if isinstance(source, Predicate) else source


def _statement(statement: Statement, first_write: bool) -> list[str]:
    row, lines = statement.instruction, []

    def name(source: Source, kind: Kind, spare: str) -> str:
        """Immediates go through registers, which ptxas folds, so that snippets see one form."""
        if isinstance(source, Immediate):
            if kind == Kind.TABLE and row.immediate_ptx:
                return f"{source.bits:#04x}"
            lines.append(f"mov.b32 {spare}, {source.bits:#010x};")
        elif isinstance(source, Predicate) and source.index is None:
            lines.append(f"mov.pred {spare}, {int(not source.negated)};")
        elif isinstance(source, Predicate) and source.negated:
            lines.append(f"not.pred {spare}, %P{source.index};")
        else:
            return f"%{source}"
        return spare

    operands = {
        placeholder: name(source, kind, "%q0" if kind == Kind.PREDICATE else f"%k{index}")
        for index, (placeholder, source, kind) in enumerate(
            zip(row.placeholders, statement.sources, row.sources, strict=True)
        )
    }
    target = f"%{statement.result}"
    type_, spare = ("pred", "%q1") if row.result == Kind.PREDICATE else ("b32", "%new")
    # A snippet may write its result before it has read all its sources.
    direct = statement.guard is None and first_write
    snippet = Template(row.immediate_ptx or row.ptx).substitute(
        operands, d=target if direct else spare
    )
    lines += [f"{part.strip()};" for part in snippet.split(";") if part.strip()]
    if statement.guard:
        lines += [f"mov.{type_} {target}, 0;"] * first_write
        guard = name(statement.guard, Kind.PREDICATE, "%q0")
        lines.append(f"@{guard} mov.{type_} {target}, {spare};")
    elif not direct:
        lines.append(f"mov.{type_} {target}, {spare};")
    return lines


def apply_kernel(body: Body) -> str:
    """The module whose entry `apply(input pointers, output pointers, n)` runs a body n times."""
    inputs = [f"in{index}" for index in range(body.inputs)]
    outputs = [f"out{index}" for index in range(body.outputs)]

    def locate(name: str) -> list[str]:
        return [f"ld.param.u64 %address, [{name}];", "add.u64 %address, %address, %offset;"]

    lines = [
        f".reg .b32 %in<{body.inputs}>, %out<{body.outputs}>, %i, %n, %threads, %thread;",
        ".reg .b64 %address, %offset;",
        ".reg .pred %beyond;",
        *("mov.u32 %i, %ctaid.x;", "mov.u32 %threads, %ntid.x;", "mov.u32 %thread, %tid.x;"),
        *("mad.lo.u32 %i, %i, %threads, %thread;", "ld.param.u32 %n, [n];"),
        *("setp.ge.u32 %beyond, %i, %n;", "@%beyond ret;", "mul.wide.u32 %offset, %i, 4;"),
        *(x for name in inputs for x in (*locate(name), f"ld.global.b32 %{name}, [%address];")),
        *("{", *(f"    {line}" for line in body.text.splitlines()), "}"),
        *(x for name in outputs for x in (*locate(name), f"st.global.b32 [%address], %{name};")),
        "ret;",
    ]
    parameters = ", ".join([*(f".param .u64 {name}" for name in inputs + outputs), ".param .u32 n"])
    indented = "".join(f"    {line}\n" for line in lines)
    return f"{body.header}\n.visible .entry apply({parameters})\n{{\n{indented}}}\n"


def lower(program: Program, inputs: int, outputs: int) -> str:
    """A program as a PTX module, whose kernel `apply` runs it on each element."""
    return apply_kernel(lower_body(program, inputs, outputs))
