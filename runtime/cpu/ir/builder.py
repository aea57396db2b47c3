"""Functions and their control flow."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .values import I32, PTR, Type, Value, integer, literal

_WEIGHTS = {None: "", True: ", !prof !0", False: ", !prof !1"}
# Tuning for a particular processor may add a scheduler whose time is quadratic in a block's length.
_FOOTER = """
attributes #0 = { nounwind "no-builtins" "prefer-vector-width"="512" "tune-cpu"="generic"
                  "min-legal-vector-width"="512" }
!0 = !{!"branch_weights", i32 1000, i32 1}
!1 = !{!"branch_weights", i32 1, i32 1000}
"""


class Unit:
    """An LLVM module."""

    def __init__(self) -> None:
        self.functions: dict[str, Builder] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, result: Type | None, *parameters: Type) -> Builder:
        self.functions[name] = Builder(self, name, result, parameters)
        return self.functions[name]

    def __str__(self) -> str:
        outside = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*outside, *map(str, self.functions.values()), _FOOTER])


class Builder:
    """Appends instructions to one function."""

    def __init__(
        self, unit: Unit, name: str, result: Type | None, parameters: Sequence[Type]
    ) -> None:
        self.unit, self.name, self.result = unit, name, result
        self.arguments = [Value(self, type_, f"%a{i}") for i, type_ in enumerate(parameters)]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._open = True
        self.inline = False

    def __str__(self) -> str:
        head = f"{self.result or 'void'} @{self.name}({', '.join(map(str, self.arguments))})"
        last = ["unreachable" if self.result else "ret void"] * self._open
        opening = f"define {head} {'alwaysinline ' * self.inline}#0 {{"
        return "\n".join([opening, *self._stack, *self._lines, *last, "}"])

    def label(self) -> str:
        self._names += 1
        return f"n{self._names}"

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def value(self, type_: Type, text: str) -> Value:
        name = "%" + self.label()
        self._lines.append(f"{name} = {text}")
        return Value(self, type_, name)

    def constant(self, type_: Type, number: float) -> Value:
        text = literal(type_, number)
        text = f"splat ({type_.times(0)} {text})" if type_.lanes else text
        return Value(self, type_, text, number)

    def vector(self, type_: Type, numbers: Iterable[int]) -> Value:
        items = [f"{type_} {literal(type_, number)}" for number in numbers]
        return Value(self, type_.times(len(items)), f"<{', '.join(items)}>")

    def call(self, callee: str | Value, result: Type | None, *arguments: Value | int) -> Value:
        """Plain numbers are passed as i32."""
        values = [a if isinstance(a, Value) else self.constant(I32, a) for a in arguments]
        if isinstance(callee, str):
            types = ", ".join(str(value.type) for value in values)
            self.unit.declarations[callee] = f"declare {result or 'void'} @{callee}({types})"
        target = "@" + callee if isinstance(callee, str) else callee.text
        text = f"call {result or 'void'} {target}({', '.join(map(str, values))})"
        if result:
            return self.value(result, text)
        self.emit(text)
        return self.constant(I32, 0)

    def buffer(self, size: int) -> Value:
        name = "%" + self.label()
        self._stack.append(f"{name} = alloca [{size} x i8], align 16")
        return Value(self, PTR, name)

    def scratch(self, name: str, size: int) -> Value:
        """The same buffer each time."""
        if (line := f"%{name} = alloca [{size} x i8], align 16") not in self._stack:
            self._stack.append(line)
        return Value(self, PTR, f"%{name}")

    def hidden(self, number: int) -> Value:
        """A 32-bit constant whose value LLVM cannot see."""
        name = f"%hidden{number}"
        if (line := f'{name} = call i32 asm "", "=r,0"(i32 {number})') not in self._stack:
            self._stack.insert(0, line)
        return Value(self, I32, name)

    def variable(self, initial: Value | Type) -> Variable:
        type_ = initial.type if isinstance(initial, Value) else initial
        name = "%" + self.label()
        self._stack.append(f"{name} = alloca {type_}, align 16")
        variable = Variable(Value(self, PTR, name), type_)
        if isinstance(initial, Value):
            variable.set(initial)
        return variable

    def begin(self, label: str) -> None:
        """Starts a block, which an unfinished one falls into."""
        self.jump(label)
        self._lines.append(f"{label}:")
        self._open = True

    def _end(self, text: str) -> None:
        if self._open:
            self._lines.append(text)
        self._open = False

    def jump(self, label: str) -> None:
        self._end(f"br label %{label}")

    def branch(self, test: Value, yes: str, no: str, likely: bool | None = None) -> None:
        self._end(f"br {test}, label %{yes}, label %{no}{_WEIGHTS[likely]}")

    def switch(self, index: Value, cases: dict[int, str], default: str) -> None:
        table = " ".join(f"{index.like(key)}, label %{label}" for key, label in cases.items())
        self._end(f"switch {index}, label %{default} [{table}]")

    def ret(self, value: Value | int | None = None) -> None:
        value = self.constant(I32, value) if isinstance(value, int) else value
        self._end(f"ret {'void' if value is None else value}")

    @contextmanager
    def when(self, test: Value, likely: bool | None = None) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.branch(test, body, after, likely)
        self.begin(body)
        yield
        self.begin(after)

    @contextmanager
    def loop(self) -> Iterator[str]:
        """Repeats its body. Yields the label that leaves the loop."""
        head, after = self.label(), self.label()
        self.begin(head)
        yield after
        self.jump(head)
        self.begin(after)

    def leave_if(self, test: Value, label: str) -> None:
        rest = self.label()
        self.branch(test, label, rest)
        self.begin(rest)

    @contextmanager
    def count(self, stop: Value, start: Value | int = 0) -> Iterator[Value]:
        counter = self.variable(stop.like(start))
        with self.loop() as done:
            index = counter.get()
            self.leave_if(index.ge(stop), done)
            counter.set(index + 1)
            yield index

    @contextmanager
    def each_lane(self, mask: Value) -> Iterator[Value]:
        """Visits the set bits of a mask, lowest first."""
        rest = self.variable(mask)
        with self.loop() as done:
            lanes = rest.get()
            self.leave_if(lanes.eq(0), done)
            rest.set(lanes & (lanes - 1))
            yield lanes.intrinsic("cttz")


class Variable:
    def __init__(self, pointer: Value, type_: Type) -> None:
        self.pointer, self.type = pointer, type_

    def get(self) -> Value:
        return self.pointer.load(self.type)

    def set(self, value: Value | int) -> None:
        if not isinstance(value, Value):
            value = self.pointer.b.constant(self.type, value)
        self.pointer.store(value.spread(self.type.lanes))


class Record:
    """The fields of a ctypes structure, so that Python and native code share one layout."""

    def __init__(self, layout: type[ctypes.Structure], pointer: Value) -> None:
        self.layout, self.pointer = layout, pointer
        self._types: dict[str, Any] = {field[0]: field[1] for field in layout._fields_}

    def address(self, name: str) -> Value:
        return self.pointer.at(getattr(self.layout, name).offset)

    def _variable(self, key: str | tuple[str, Value | int]) -> Variable:
        name, index = (key, None) if isinstance(key, str) else key
        declared, pointer = self._types[name], self.address(name)
        length = getattr(declared, "_length_", 0)
        element = declared._type_ if length else declared
        type_ = PTR if element is ctypes.c_void_p else integer(8 * ctypes.sizeof(element))
        if index is None:
            return Variable(pointer, type_.times(length))
        return Variable(pointer.at(index * ctypes.sizeof(element)), type_)

    def __getitem__(self, key: str | tuple[str, Value | int]) -> Value:
        """An array field reads as a vector, and `record[name, index]` as one element of it."""
        return self._variable(key).get()

    def __setitem__(self, key: str | tuple[str, Value | int], value: Value | int) -> None:
        self._variable(key).set(value)
