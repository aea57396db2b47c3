"""Takes one function out of a file, with what it uses, so that the rest need not build."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..types import TaskError
from .declarations import Declaration, Function, parse_cuda
from .preprocessing import MAIN, Preprocessed

_LISTED = 12
_PLACE = re.compile(r"ptxgym-extract\((\d+)\)")


class Choice(NamedTuple):
    """A function as C++ names it."""

    name: str  # qualified, with any template arguments
    parameters: str | None  # their types, if they pick an overload
    namespaces: tuple[str, ...] = ()  # the lines that open those in which the types are named


def _words(name: str) -> list[str]:
    """The parts of `a::b<4>::c<T<1>>`, without template arguments."""
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return [x.strip() for x in name.split("::") if x.strip()]


def as_given(wanted: str) -> Choice:
    name, bracket, rest = wanted.partition("(")
    return Choice(name.strip(), rest.strip().removesuffix(")") if bracket else None)


class Extract:
    def __init__(self, path: str, source: Preprocessed) -> None:
        self._path, self.source, self._declarations = path, source, parse_cuda(source.text)
        self._kept: list[Declaration] = []
        self.not_found = ""  # why `choose` found nothing
        self._emptied: set[int] = set()  # the bodies that do not build, by where they start
        self._rows: list[tuple[Declaration, int] | None] = []  # for each line of the last text

    def choose(self, wanted: str | None) -> Choice | None:
        """Finds the function, and keeps what it uses. None if only the compiler can find it."""
        defined = [x for declaration in self._declarations for x in declaration.functions()]
        own = [x for x in defined if x.kind == "device" and self.source.places[x.row][0] == MAIN]
        names = list(dict.fromkeys("::".join(x.path) for x in own))
        if wanted is None and len(names) != 1:
            listed = f"; it has {', '.join(names[:_LISTED])}" * bool(names)
            raise TaskError(
                f"name a __device__ function, as in {self._path}:{(names or ['name'])[-1]}{listed}"
            )
        given = as_given(wanted or names[0])
        words = _words(given.name)
        named = [x for x in defined if list(x.path[-len(words) :]) == words]
        if not named:
            close = difflib.get_close_matches("".join(words[-1:]), [x.path[-1] for x in own], 1)
            self.not_found = f"it has no function named {given.name}" + "".join(
                f" (did you mean {x}?)" for x in close
            )
            return None
        function = self._one_of([x for x in named if list(x.path) == words] or named, given)
        self._keep(set(re.findall(r"\w+", f"{given.name} {given.parameters}")) | {*function.path})
        name = "::".join([*function.path[: -len(words)], given.name.removeprefix("::")])
        return Choice(name, given.parameters, function.namespaces)

    def _one_of(self, named: list[Function], given: Choice) -> Function:
        usable = [x for x in named if x.kind == "device"]
        if not usable:
            cause = {
                "kernel": "is a kernel: name a __device__ function that it calls",
                "method": "is a method: call it from a __device__ function that takes the object",
                "host": "is not a __device__ function",
            }
            raise TaskError(f"{given.name} {cause[named[0].kind]}")
        has_arguments = given.name.endswith(">")
        usable = [x for x in usable if x.is_template == has_arguments] or usable
        if usable[0].is_template and not has_arguments and given.parameters is None:
            raise TaskError(
                f"{usable[0]} is a template: give its arguments, as in "
                f"'{self._path}:{given.name}<4>'"
            )
        # A template's specialisations are no overloads, and the compiler tells those from these.
        apart = given.parameters is not None or has_arguments
        choices = list({(x.path, apart or x.parameters): x for x in usable}.values())
        if choices[1:]:
            listed = ", ".join(f"'{x}'" for x in choices[:_LISTED])
            raise TaskError(
                f"{given.name} is overloaded or in several namespaces: {listed}. "
                f"Pick one, as in '{self._path}:{choices[0]}'"
            )
        return choices[0]

    def _keep(self, names: set[str]) -> None:
        """Every declaration of a name that is used is kept, so overloads resolve as they did."""
        kept, rest = set[Declaration](), self._declarations
        while found := [x for x in rest if x.defines is None or x.defines & names]:
            kept.update(found)
            names, rest = names.union(*(x.uses for x in found)), [x for x in rest if x not in kept]
        self._kept = [x for x in self._declarations if x in kept]

    def text(self) -> str:
        lines = [*self.source.includes, '#line 1 "ptxgym-extract"']
        self._rows = [None]
        for declaration in self._kept:
            node, code = declaration.node, bytearray(declaration.node.text or b"")
            for body in (x for x in declaration.bodies if x.start_byte in self._emptied):
                start, end = body.start_byte - node.start_byte, body.end_byte - node.start_byte
                code[start:end] = b";" + re.sub(rb"[^\n]", b" ", code[start + 1 : end])
            ending = "" if node.type == "preproc_call" else ";"
            own = f"{' '.join(declaration.openings)} {code.decode()}{ending}".strip()
            own = f"{own}\n{'}' * len(declaration.openings)}".split("\n")
            last = len(self.source.places) - 1
            self._rows += [
                (declaration, min(last, node.start_point.row + at)) for at in range(len(own))
            ]
            lines += own
        return "\n".join([*lines, '#line 1 "ptxgym"', ""])

    def _at(self, error: str) -> tuple[Declaration, int] | None:
        found = _PLACE.match(error)
        return self._rows[int(found[1])] if found else None

    def located(self, error: str) -> tuple[str, set[str]]:
        """An error in the last text, with its line in the user's file, and the names there."""
        if not (place := self._at(error)):
            return error, set()
        where = "{}({})".format(*self.source.places[place[1]])
        return _PLACE.sub(lambda _: where, error, 1), place[0].defines or set()

    def drop(self, errors: Sequence[str]) -> bool:
        """Leaves out what these errors are in, and says whether there was any.

        A function whose body is at fault stays declared, so a call of it is an error, and cannot
        go to another overload.
        """
        faulty, before = list(filter(None, map(self._at, errors))), set(self._emptied)
        causes: list[Declaration] = []
        for declaration, row in faulty:
            if any(
                x is not declaration and declaration.uses & (x.defines or set()) for x in causes
            ):
                continue  # Its error may only follow from an earlier one.
            causes.append(declaration)
            bodies = [x for x in declaration.bodies if x.start_point.row <= row <= x.end_point.row]
            starts = {x.start_byte for x in bodies} - before
            self._emptied |= starts
            self._kept = [x for x in self._kept if starts or x is not declaration]
        return bool(faulty)
