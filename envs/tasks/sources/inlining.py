"""Makes a body that needs nothing outside itself, so that it can stand in inline assembly.

PTX allows variables in any scope, but no function inside another. So calls are inlined as text.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ....grammar import Body
from ....grammar.lowering import common_header
from ...symbolic.values import Unsupported

_NAME = r"[A-Za-z_$%][\w$]*"
_FUNCTION = re.compile(
    rf"\.func\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?[^;{{]*([;{{])", re.DOTALL
)
_CALL = re.compile(
    rf"(?:@(!?)({_NAME})\s+)?\bcall(?:\.uni)?\s+(?:\(([^)]*)\)\s*,)?\s*({_NAME})"
    r"\s*(?:,\s*\(([^)]*)\))?[^;]*;"
)
_DECLARED = re.compile(rf"({_NAME})\s*(?:\[\d*\]\s*)*(?:=[^;]*)?;?\s*$")
_PARAMETER = re.compile(rf"(?<![\w.])\.param\b[^;]*?({_NAME})\s*(?:\[\d*\]\s*)?;")
_VARIABLE = re.compile(r"(?<![\w.])\.(?:global|const)\b[^;]*;")
_REMARKS = re.compile(r"//.*|/\*(?s:.*?)\*/|\.pragma\b[^;]*;|\.(loc|file)\s.*")
_DEEPEST = 16


class _Function(NamedTuple):
    results: list[str]  # their declarations
    parameters: list[str]
    text: str


def _listed(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _name_in(declaration: str) -> str:
    found = _DECLARED.search(declaration)
    assert found
    return found[1]


def _renamed(text: str, names: dict[str, str]) -> str:
    return re.sub(rf"(?<![\w$%.]){_NAME}", lambda found: names.get(found[0], found[0]), text)


def _split(header: str) -> tuple[dict[str, _Function], list[str]]:
    """The functions that a module defines, and its variables' declarations."""
    functions, outside, at = {}, [], 0
    while found := _FUNCTION.search(header, at):
        outside.append(header[at : found.start()])
        at, depth = found.end(), int(found[4] == "{")
        for brace in re.compile("[{}]").finditer(header, at) if depth else ():
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                text, at = header[at : brace.start()], brace.end()
                functions[found[2]] = _Function(_listed(found[1]), _listed(found[3]), text)
                break
    return functions, _VARIABLE.findall("".join([*outside, header[at:]]))


def _copy(target: str, source: str, declaration: str, in_memory: set[str]) -> str:
    bits = re.findall(r"\.[bsuf](\d+)", declaration)
    type_ = f"b{bits[0]}" if bits else "pred"
    if target in in_memory:
        return f"st.param.{type_} [{target}], {source};"
    if source in in_memory:
        return f"ld.param.{type_} {target}, [{source}];"
    return f"mov.{type_} {target}, {source};"


def _expansion(call: re.Match[str], function: _Function, in_memory: set[str], mark: str) -> str:
    """The function's text in place of a call. Its own names get the mark, so that none clashes."""
    negated, predicate, results, _, arguments = call.groups()
    formals = [*function.results, *function.parameters]
    declared = [*map(_name_in, formals), *_PARAMETER.findall(function.text)]
    registers = re.findall(r"%[\w$]+", function.text)
    names = {name: f"%{mark}{name.lstrip('%')}" for name in (*declared, *registers)}
    before, after = [], []
    for at, actual in enumerate([*_listed(results), *_listed(arguments)]):
        formal, name = formals[at], _name_in(formals[at])
        if formal.startswith(".param") and actual in in_memory:
            names[name] = actual
            continue
        before.append(f"{_renamed(formal, names)};")
        memory = in_memory | {names[name]} if formal.startswith(".param") else in_memory
        if at < len(function.results):
            after.append(_copy(actual, names[name], formal, memory))
        else:
            before.append(_copy(names[name], actual, formal, memory))
    text = re.sub(r"\bret(\.uni)?\s*;", f"bra {mark}return;", _renamed(function.text, names))
    skip = [f"@{'' if negated else '!'}{predicate} bra {mark}skip;"] if predicate else []
    lines = [*skip, *before, "{", text, "}", f"{mark}return:", *after, f"{mark}skip:"]
    return "\n".join(["{", *lines, "}"])


def _inlined(text: str, functions: dict[str, _Function], marks: Iterator[str]) -> str:
    """Inlines the calls in the text, but not those that the inlined functions make."""
    in_memory = set(_PARAMETER.findall(text))

    def expanded(call: re.Match[str]) -> str:
        if call[4] == "__assertfail":
            return f"@{call[1]}{call[2]} trap;" if call[2] else "trap;"
        if call[4] not in functions:
            raise Unsupported(f"it calls {call[4]}, which cannot be inlined")
        return _expansion(call, functions[call[4]], in_memory, next(marks))

    return _CALL.sub(expanded, text)


def self_contained(body: Body) -> Body:
    """The body, with its functions and variables among its statements. Raises `Unsupported`."""
    functions, variables = _split(_REMARKS.sub("", body.header))
    text, marks = _REMARKS.sub("", body.text), (f"call{n}_" for n in itertools.count())
    for _ in range(_DEEPEST):
        text = _inlined(text, functions, marks)
        if not _CALL.search(text):
            break
    else:
        raise Unsupported("it is recursive")
    text = re.sub(r"\.param(::func)?\b", ".local", text)
    for declaration in reversed(variables):  # An initial value can name only an earlier variable.
        if _name_in(declaration) in re.findall(_NAME, text):
            text = f"{declaration}\n{text}"
    text = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
    return Body(text, body.inputs, body.outputs, common_header(body.header))
