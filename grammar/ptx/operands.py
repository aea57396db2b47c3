"""Parses operands, and folds the constant expressions in them."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .syntax import Address, Group, Name, Number, Operand, PtxError
from .tokens import Tokens


def quotient(a: Any, b: Any) -> Any:
    """As in C, where a quotient of integers is rounded towards zero."""
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# From the loosest binding to the tightest, as in C.
_LEVELS: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": quotient, "%": lambda a, b: (a % 2**64) % (b % 2**64)},
]
_BINARY = {mark: (level, f) for level, marks in enumerate(_LEVELS) for mark, f in marks.items()}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


def parse_operand(tokens: Tokens, lists: bool = False) -> Operand:
    """With `lists`, a parenthesis opens a call's arguments and not an expression."""
    if tokens.accept("{"):
        return Group("{", _items(tokens, "}"))
    if lists and tokens.accept("("):
        return Group("(", _items(tokens, ")"))
    if tokens.accept("["):
        items = _items(tokens, "]")
        return _address(items[0], tokens) if len(items) == 1 else Group("[", items)
    value = _expression(tokens)
    if isinstance(value, Name) and tokens.accept("|"):
        return Group("|", (value, _expression(tokens)))
    if isinstance(value, Name) and tokens.accept("["):  # `table[4]`: an element, not a byte
        return Group("index", (value, *_items(tokens, "]")))
    return value


def parse_size(tokens: Tokens) -> int:
    """A plain count, as in `.align 16` or `%r<8>`."""
    line = tokens.next.line
    value = _unary(tokens)
    return whole_number(value, line)


def whole_number(value: Operand, line: int) -> int:
    if not isinstance(value, Number) or not isinstance(value.value, int) or value.value < 0:
        raise PtxError("expected a whole number", line)
    return value.value


def _items(tokens: Tokens, closing: str) -> tuple[Operand, ...]:
    items: list[Operand] = []
    with tokens.nested():
        while not tokens.accept(closing):
            if items and not tokens.accept(","):
                raise tokens.unexpected(f"',' or '{closing}'")
            items.append(parse_operand(tokens))
    return tuple(items)


def _address(inside: Operand, tokens: Tokens) -> Address:
    if isinstance(inside, Name):
        return Address(Name(inside.name), inside.offset)
    return Address(None, whole_number(inside, tokens.next.line))


def _expression(tokens: Tokens, loosest: int = 0) -> Name | Number:
    left = _unary(tokens)
    while (mark := tokens.next.text) in _BINARY and _BINARY[mark][0] >= loosest:
        if mark == "|" and isinstance(left, Name):
            break
        line = tokens.take().line
        level, apply = _BINARY[mark]
        right = _expression(tokens, level + 1)
        if isinstance(left, Number):
            left = _fold(apply, line, left, right)
        elif mark in "+-" and isinstance(right, Number) and isinstance(right.value, int):
            left = replace(left, offset=apply(left.offset, right.value))
        else:
            raise PtxError(f"only a constant can be added to {left.name}", line)
    if loosest == 0 and isinstance(left, Number) and tokens.accept("?"):
        with tokens.nested():
            chosen = _expression(tokens)
            tokens.expect(":")
            other = _expression(tokens)
        return chosen if left.value else other
    return left


def _fold(apply: Callable[..., Any], line: int, *operands: Name | Number) -> Number:
    values = [item.value for item in operands if isinstance(item, Number) and not item.float_bits]
    if len(values) != len(operands):
        raise PtxError("a constant expression can hold only plain numbers", line)
    try:
        result = apply(*values)
    except (ArithmeticError, TypeError) as error:
        raise PtxError(f"bad constant expression: {error}", line) from None
    if isinstance(result, float):
        return Number(result)
    return Number(int(result) if -(2**63) <= result < 2**64 else result % 2**64)


def _unary(tokens: Tokens) -> Name | Number:
    kind, text, line = tokens.next
    if kind == "name":
        return _name(tokens)
    if kind == "number":
        number = _number(tokens.take().text, line)
        if tokens.next.text != "(":
            return number
        byte = (whole_number(number, line).bit_length() - 1) // 8
        with tokens.nested():
            inner = _unary(tokens)
        if isinstance(inner, Name):
            return replace(inner, byte=byte)
        return Number(whole_number(inner, line) >> 8 * byte & 0xFF)
    if text not in _UNARY and text != "(":
        raise tokens.unexpected("an operand")
    tokens.take()
    with tokens.nested():
        inner = _expression(tokens) if text == "(" else _unary(tokens)
    if text == "(":
        tokens.expect(")")
        return inner
    if text == "!" and isinstance(inner, Name):
        return replace(inner, negated=not inner.negated)
    if text == "-" and isinstance(inner, Number) and inner.float_bits:
        return replace(inner, value=int(inner.value) ^ 1 << inner.float_bits - 1)
    return _fold(_UNARY[text], line, inner)


def _name(tokens: Tokens) -> Name | Number:
    name = tokens.take().text
    if name == "WARP_SZ":
        return Number(32)
    if name == "generic" and tokens.accept("("):
        inner = Name(tokens.expect_kind("name"), generic=True)
        tokens.expect(")")
        return inner
    if tokens.next.kind == "directive":
        name += tokens.take().text
    return Name(name)


def _number(text: str, line: int) -> Number:
    prefix, digits = text[:2].lower(), text.rstrip("U")
    if prefix in ("0f", "0d"):
        return Number(int(text[2:], 16), 32 if prefix == "0f" else 64)
    if prefix != "0x" and any(mark in text for mark in ".eE"):
        return Number(float(text))
    try:
        value = int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
    except ValueError:
        raise PtxError(f"{text[:40]} is not a number", line) from None
    if value >= 2**64:
        raise PtxError(f"{text[:40]} does not fit in 64 bits", line)
    return Number(value)
