"""Parses a PTX module: its declarations, functions and statements."""

import re
from dataclasses import replace

from ..text import without_mark
from .operands import parse_operand, parse_size, whole_number
from .syntax import (
    TYPE_BITS,
    Function,
    Group,
    Instruction,
    Label,
    Module,
    Name,
    Operand,
    PtxError,
    Scope,
    Variable,
)
from .tokens import Tokens

_SPACES = {".reg", ".param", ".local", ".shared", ".const", ".global"}
_LINKAGE = {".visible", ".extern", ".weak", ".common"}
_OPAQUE_TYPES = {"texref", "samplerref", "surfref"}


def parse_ptx(text: str, bodies: bool = True) -> Module:
    """Without `bodies`, functions get empty ones: enough to learn the kernels' parameters."""
    text = without_mark(text).rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")
    tokens, module = Tokens(text), Module()
    if not tokens.accept(".version"):
        raise tokens.unexpected("'.version', with which PTX begins")
    module.version = tokens.expect_kind("number")
    tokens.expect(".target")
    module.target = _names(tokens)[0]
    while tokens.next.kind != "end":
        if tokens.accept(".address_size"):
            module.address_size = parse_size(tokens)
        elif not _skip_annotation(tokens):
            _definition(tokens, module, bodies)
    return module


def _definition(tokens: Tokens, module: Module, bodies: bool) -> None:
    external = tokens.next.text == ".extern"
    if tokens.next.text in _LINKAGE:
        tokens.take()
    if tokens.next.text in _SPACES:
        module.variables += [replace(v, external=external) for v in _variables(tokens)]
    elif tokens.next.text in (".entry", ".func"):
        function = _function(tokens, bodies)
        earlier = module.functions.get(function.name)
        if earlier is None or earlier.body is None:
            module.functions[function.name] = function
        elif function.body is not None:
            raise PtxError(f"{function.name} is defined twice", function.line)
    elif tokens.accept(".alias"):
        line, names = tokens.next.line, _names(tokens)
        tokens.expect(";")
        if names[-1] not in module.functions:
            raise PtxError(f"{names[-1]} is not declared", line)
        module.functions[names[0]] = module.functions[names[-1]]
    else:
        raise tokens.unexpected("a kernel, a function or a variable")


def _skip_annotation(tokens: Tokens) -> bool:
    """Passes over debugging information and hints, which cannot change a result."""
    if tokens.next.text == ".pragma":
        _pragma(tokens)
    elif tokens.accept(".section"):
        tokens.take()
        tokens.skip_braces()
    elif tokens.accept(".file") or tokens.accept(".loc"):
        while True:
            while tokens.next.kind in ("number", "string"):
                tokens.take()
            if not tokens.accept(","):
                break
            if tokens.accept("function_name"):
                tokens.take()
                tokens.accept("+")
            tokens.accept("inlined_at")
    else:
        return False
    return True


def _pragma(tokens: Tokens) -> str:
    tokens.expect(".pragma")
    text = tokens.expect_kind("string")
    while tokens.accept(","):
        text += tokens.expect_kind("string")
    tokens.expect(";")
    return text


def _names(tokens: Tokens) -> tuple[str, ...]:
    names = [tokens.expect_kind("name")]
    while tokens.accept(","):
        names.append(tokens.expect_kind("name"))
    return tuple(names)


def _function(tokens: Tokens, bodies: bool) -> Function:
    _, keyword, line = tokens.take()
    results = _parameters(tokens)
    name = tokens.expect_kind("name")
    parameters = _parameters(tokens)
    directives: dict[str, tuple[int, ...]] = {}
    while tokens.next.kind == "directive" and tokens.next.text not in _LINKAGE | _SPACES:
        if not _skip_annotation(tokens):
            directive, values = tokens.take().text[1:], []
            while tokens.next.kind == "number":
                values.append(parse_size(tokens))
                tokens.accept(",")
            directives[directive] = tuple(values)
    if tokens.accept(";"):
        body = None
    elif bodies:
        body = _scope(tokens)
    else:
        tokens.skip_braces()
        body = Scope()
    return Function(name, line, keyword == ".entry", results, parameters, directives, body)


def _parameters(tokens: Tokens) -> list[Variable]:
    parameters: list[Variable] = []
    if tokens.accept("("):
        while not tokens.accept(")"):
            if parameters:
                tokens.expect(",")
            if tokens.next.text not in (".param", ".reg"):
                raise tokens.unexpected("'.param'")
            parameters.append(_declarator(tokens, _qualifiers(tokens)))
    return parameters


def _variables(tokens: Tokens) -> list[Variable]:
    shared = _qualifiers(tokens)
    variables = [_declarator(tokens, shared)]
    while tokens.accept(","):
        variables.append(_declarator(tokens, shared))
    tokens.expect(";")
    return variables


def _qualifiers(tokens: Tokens) -> Variable:
    _, space, line = tokens.take()
    variable, pointer = Variable("", space[1:], "", line), False
    while tokens.next.kind == "directive":
        word = tokens.take().text[1:]
        if word == "align":
            alignment = parse_size(tokens)
            if alignment & (alignment - 1) or alignment > 1 << 16:
                raise PtxError(f".align {alignment} is not a power of two up to 65,536", line)
            if not pointer:  # Behind `.ptr` it describes the memory pointed to.
                variable = replace(variable, alignment=alignment)
        elif word in ("v2", "v4"):
            variable = replace(variable, vector=int(word[1]))
        elif word in TYPE_BITS or word in _OPAQUE_TYPES:
            variable = replace(variable, type=word if word in TYPE_BITS else "b64")
        elif word == "attribute":
            tokens.expect("(")
            tokens.expect(".managed")
            tokens.expect(")")
        elif word == "ptr" or (pointer and f".{word}" in _SPACES):
            pointer = True
        else:
            raise PtxError(f"unknown type or qualifier .{word}", line)
    if not variable.type:
        raise tokens.unexpected("a type")
    return variable


def _declarator(tokens: Tokens, variable: Variable) -> Variable:
    name, count, shape = tokens.expect_kind("name"), None, []
    if tokens.accept("<"):
        count = parse_size(tokens)
        tokens.expect(">")
    while tokens.accept("["):
        empty = tokens.next.text == "]"
        shape.append(0 if empty else whole_number(parse_operand(tokens), variable.line))
        tokens.expect("]")
    initial = parse_operand(tokens) if tokens.accept("=") else None
    if shape and shape[0] == 0 and isinstance(initial, Group):
        shape[0] = len(initial.items)
    return replace(variable, name=name, count=count, shape=tuple(shape), initial=initial)


def _scope(tokens: Tokens) -> Scope:
    scope, used_bytes = Scope(), -1
    tokens.expect("{")
    with tokens.nested():
        while not tokens.accept("}"):
            if tokens.next.text == "{":
                scope.statements.append(_scope(tokens))
            elif tokens.next.text in _SPACES:
                scope.statements += _variables(tokens)
            elif tokens.next.text == ".pragma":
                found = re.search(r"used_bytes_mask (0x[0-9a-fA-F]{1,8}|\d{1,10})", _pragma(tokens))
                used_bytes = int(found[1], 16 if "x" in found[1] else 10) if found else used_bytes
            elif not (_skip_annotation(tokens) or tokens.accept(";")):
                scope.statements.append(_statement(tokens, used_bytes))
                used_bytes = -1
    return scope


def _statement(tokens: Tokens, used_bytes: int) -> Instruction | Label:
    guard = None
    if tokens.accept("@"):
        negated = tokens.accept("!")
        guard = Name(tokens.expect_kind("name"), negated)
    if tokens.next.kind != "name":
        raise tokens.unexpected("an instruction")
    _, word, line = tokens.take()
    if guard is None and tokens.accept(":"):
        return _label(tokens, word, line)
    modifiers: list[str] = []
    while tokens.next.kind == "directive":
        modifiers.append(tokens.take().text[1:])
    operands: list[Operand] = []
    while not tokens.accept(";"):
        if operands and not tokens.accept(","):
            raise PtxError(f"{word}: expected ',' or ';' after operand {len(operands)}", line)
        operands.append(parse_operand(tokens, lists=word == "call"))
    return Instruction(word, tuple(modifiers), tuple(operands), guard, line, used_bytes)


def _label(tokens: Tokens, name: str, line: int) -> Label:
    targets = None
    if tokens.accept(".branchtargets") or tokens.accept(".calltargets"):
        targets = _names(tokens)
        tokens.expect(";")
    elif tokens.accept(".callprototype"):
        _parameters(tokens)
        tokens.expect("_")
        _parameters(tokens)
        tokens.accept(".noreturn")
        tokens.expect(";")
    return Label(name, line, targets)
