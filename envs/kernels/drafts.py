"""A kernel being written token by token, and the mask that keeps it in bounds and finite."""

import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...grammar.kernels import Affine, Kernel, Loop, Place, Statement
from ...grammar.kernels.opcodes import OPCODES
from ...grammar.kernels.parsing import empty_prefix
from ...grammar.kernels.program import GRID, without_dead_code
from ..tasks.kernel_task import MAX_ARRAYS, KernelTask
from ..tasks.types import TaskError

REGISTERS, COORDINATES, MAX_SIZES = 16, 3, 8
WRITTEN = ("MOV", "FADD", "FSUB", "FMUL", "FFMA", "FMAX", "FMIN", "FABS")
CONSTANTS = (0.0, 1.0, -1.0, 0.5, 2.0)
_STARTS = (*map(str, CONSTANTS), "-INF", "INF")  # what a MOV can write
_OFFSETS, _MOST_ELEMENTS = 8, 256
_ORIGINS = len(WRITTEN) + MAX_ARRAYS + 1  # of a register, and whether it has been read
# How likely a token is before any learning, against the others that the mask allows.
_WEIGHTS = {"LDG": 8, "FOR": 4, "}": 8, "FFMA": 3, "FADD": 2, "FMUL": 1.5, "FSUB": 0.4, "FMAX": 0.6}
_WEIGHTS |= {"FMIN": 0.3, "FABS": 0.2, "0.0": 0.6}
_WEIGHTS |= dict.fromkeys((*map(str, CONSTANTS[1:]), "-INF", "INF"), 0.1)

TOKENS = (
    *("FOR.GRID", "FOR", "}", "LDG", "STG", "+", ",", "]", *WRITTEN),
    *(f"R{n}" for n in range(REGISTERS)),
    *(f"I{n}" for n in range(COORDINATES + 1)),
    *map(str, (*CONSTANTS, *range(_OFFSETS + 1))),
    *(f"array {n}" for n in range(MAX_ARRAYS)),
    *(f"size {n}" for n in range(MAX_SIZES)),
    *("-INF", "INF"),
    *(f"dimension {n}" for n in range(MAX_SIZES)),
)
PRIOR = [float(_WEIGHTS.get(token, 1)) for token in TOKENS]
FEATURES = 4 * len(TOKENS) + REGISTERS * _ORIGINS + 2
_NUMBERS = {token: number for number, token in enumerate(TOKENS)}

T = TypeVar("T")
Choosing = Generator[list[int], int, T]  # yields the tokens that are allowed, and gets one back


class Rules:
    """What a task's dimensions allow."""

    def __init__(self, task: KernelTask, max_instructions: int) -> None:
        self.task, self.max_instructions = task, max_instructions
        named = enumerate(list(task.sizes)[:MAX_SIZES])
        self.dimensions = {f"dimension {n}": name for n, name in named}
        self.grid, *others = task.shapes.outputs.values()
        if any(axes != self.grid for axes in others) or len(self.grid) > COORDINATES:
            raise TaskError(f"the outputs must have the same axes, {COORDINATES} at most")
        if not isinstance(max_instructions, int) or not 1 <= max_instructions <= REGISTERS:
            raise ValueError(
                f"max_instructions must be from 1 to {REGISTERS}, not {max_instructions!r}"
            )
        axes = (axis for axes in task.shapes.inputs.values() for axis in axes)
        self.outside = self._elements(None)
        loops = {axis: self._elements(axis) for axis in list(dict.fromkeys(axes))[:MAX_SIZES]}
        self.loops = {f"size {n}": pair for n, pair in enumerate(loops.items()) if pair[1]}
        self.sizes = {token: _spaced(axis) for token, (axis, _) in self.loops.items()}

    def _elements(self, loop: Affine | None) -> list["_Element"]:
        """All that can be loaded outside a loop, or in one of this count and by its index."""
        extents, found = (*self.grid, loop) if loop else self.grid, []
        for number, (name, axes) in enumerate(self.task.shapes.inputs.items()):
            ways = (_subscripts(axis, extents, self.dimensions).items() for axis in axes)
            choices = itertools.product(*ways)
            for chosen in itertools.islice(choices, _MOST_ELEMENTS):
                place = Place(name, tuple(subscript for _, subscript in chosen))
                words = [x for spelled, _ in chosen for x in (*spelled, ",")][:-1] + ["]"] * bool(
                    axes
                )
                if not loop or place.mentions(f"I{len(self.grid)}"):
                    found.append(_Element((f"array {number}", *words), place, number))
        return found


class _Element(NamedTuple):
    tokens: tuple[str, ...]
    place: Place
    array: int


def _subscripts(
    axis: Affine, extents: tuple[Affine, ...], dimensions: Mapping[str, str]
) -> dict[tuple[str, ...], Affine]:
    """Each sum of up to two indices, dimensions and a number that fits the axis at every size."""
    found, tokens = {}, {name: token for token, name in dimensions.items()}
    for count in range(3):
        for chosen in itertools.combinations(range(len(extents)), count):
            room = sum((extents[n] * -1 for n in chosen), axis + Affine((), count - 1))
            if not all(chosen and name in tokens and factor > 0 for name, factor in room.terms):
                continue
            steps = (range(factor + 1) for _, factor in room.terms)
            for offset, *times in itertools.product(
                range(min(room.constant, _OFFSETS) + 1), *steps
            ):
                names = [f"I{n}" for n in chosen]
                names += [x for (x, _), n in zip(room.terms, times, strict=True) for _ in range(n)]
                words = [tokens.get(x, x) for x in names] + [str(offset)] * bool(
                    offset or not names
                )
                spelled = tuple(x for word in words for x in ("+", word))[1:]
                found[spelled] = Affine.of([(name, 1) for name in names], offset)
    return found


class Draft:
    """`allowed` is empty once the kernel is whole. An only choice writes itself."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.features = rules, np.zeros(FEATURES, np.float32)
        self.body: list[Loop | Statement] = []
        self.visible: list[str] = []  # the registers that hold a value here
        self._unread: list[str] = []
        self.text: list[str] = []
        self._prefix: Any = empty_prefix()
        self._count, self._registers, self._recent = 0, 0, [0, 0, 0]
        self._script, self._added = self._write(), list[int]()
        self.allowed: list[int] = next(self._script, [])

    def __deepcopy__(self, _memo: Any) -> "Draft":
        """A generator cannot be copied, so the copy is written again."""
        other = Draft(self.rules)
        for token in self._added:
            other.add(token)
        return other

    def add(self, token: int) -> None:
        self._added.append(token)
        features, size = self.features, len(TOKENS)
        for age, old in enumerate(self._recent):
            features[age * size + old] = 0
        self._recent = [token, *self._recent[:2]]
        for age, new in enumerate(self._recent):
            features[age * size + new] = 1
        features[3 * size + token] = min(features[3 * size + token] + 0.25, 1)
        try:
            self.allowed = self._script.send(token)
        except StopIteration:
            self.allowed = []

    def kernel(self, results: Sequence[str]) -> Kernel:
        """With these registers stored as the outputs, and without dead code."""
        rules = self.rules
        at = tuple(Affine.named(f"I{n}") for n in range(len(rules.grid)))
        stores = (
            Statement("STG", (Place(name, at), Place(x)))
            for name, x in zip(rules.task.outputs, results, strict=True)
        )
        body: Any = (*self.body, *stores)
        for number, axis in reversed(list(enumerate(rules.grid))):
            body = (Loop(GRID, f"I{number}", axis, body),)
        return without_dead_code(Kernel(body))

    def _features_of(self, register: str) -> int:
        return 4 * len(TOKENS) + int(register[1:]) * _ORIGINS

    def _say(self, words: str) -> None:
        self._prefix = self._prefix.after(words)
        self.text.append(words)

    def _choose(self, options: Mapping[str, str] | Sequence[str]) -> Choosing[str]:
        """Among tokens that the grammar accepts here. A mapping gives each token's words."""
        words = (
            options if isinstance(options, Mapping) else dict(zip(options, options, strict=True))
        )
        allowed = [_NUMBERS[token] for token, x in words.items() if self._prefix.after(x)]
        token = TOKENS[(yield allowed) if allowed[1:] else allowed[0]]
        self._say(words[token])
        return token

    def _write(self) -> Choosing[None]:
        grid = self.rules.grid
        for number, axis in enumerate(grid):
            self._say(f"FOR.GRID I{number} , {_spaced(axis)} {{")
        self.body += yield from self._statements(self.rules.outside, [])

    def _statements(
        self, elements: list[_Element], outer: list[str]
    ) -> Choosing[list[Loop | Statement]]:
        """Within a loop, the registers in `outer` can be accumulators."""
        rules, body, accumulates = self.rules, [], False
        self.features[-1] = bool(outer)
        while True:
            left, options = rules.max_instructions - self._count, []
            self.features[-2] = left / rules.max_instructions
            if left:
                options = ["LDG"] * bool(elements) + ["MOV"] * (not outer)
                has_own = len(self.visible) > len(outer)
                if has_own or self.visible and not (outer and elements):
                    options += WRITTEN[1:]
                options += ["FOR"] * (bool(self.visible and rules.loops) and not outer and left > 1)
            options += ["}"] * (accumulates or not left) if outer else ["STG"] * bool(self.visible)
            opcode = yield from self._choose(options)
            if opcode in ("}", "STG"):
                return body
            if opcode == "FOR":
                body.append((yield from self._loop()))
                continue
            self._count += 1
            fresh = f"R{self._registers}"
            result = yield from self._choose(
                [fresh] if opcode in ("LDG", "MOV") else [fresh, *outer]
            )
            if opcode == "LDG":
                element = yield from self._element(elements)
                elements = [x for x in elements if x is not element]
                sources, origin = [element.place], len(WRITTEN) + element.array
            else:
                sources, origin = (yield from self._sources(opcode, result)), WRITTEN.index(opcode)
            self._say(";")
            body.append(Statement(opcode, (Place(result), *sources)))
            start = self._features_of(result)
            self.features[start + origin], self.features[start + _ORIGINS - 1] = 1, 0
            if result == fresh:
                self.visible.append(fresh)
                self._unread.append(fresh)
                self._registers += 1
            accumulates |= result in outer

    def _loop(self) -> Choosing[Loop]:
        index, outer, waiting = f"I{len(self.rules.grid)}", list(self.visible), self._unread
        self._say(f"{index} ,")
        extent, elements = self.rules.loops[(yield from self._choose(self.rules.sizes))]
        self._say("{")
        self._unread = []
        body = yield from self._statements(elements, outer)
        sums = {x.places[0].name for x in body if isinstance(x, Statement)}
        self._unread = [x for x in waiting if x not in sums] + [x for x in outer if x in sums]
        self.visible, self.features[-1] = outer, 0
        return Loop("", index, extent, tuple(body))

    def _sources(self, opcode: str, result: str) -> Choosing[list[Place | float]]:
        """The first is the newest value that nothing has read, which leaves little dead code."""
        count, constants, chosen = len(OPCODES[opcode].types) - 1, list(map(str, CONSTANTS)), []
        for position in range(count):
            self._say(",")
            if opcode == "MOV":
                options = _STARTS
            elif result in self.visible and position == count - 1 and result not in chosen:
                # An accumulator reads itself, or only the last round would count.
                options = [result]
            else:
                options = (
                    self.visible + constants if position else self._unread[-1:] or self.visible
                )
            chosen.append(token := (yield from self._choose(options)))
            if token[0] == "R":
                self.features[self._features_of(token) + _ORIGINS - 1] = 1
                self._unread = [x for x in self._unread if x != token]
        return [Place(token) if token[0] == "R" else float(token) for token in chosen]

    def _element(self, elements: list[_Element]) -> Choosing[_Element]:
        self._say(",")
        token, place = (yield from self._choose({x.tokens[0]: x.place.name for x in elements})), 0
        while (
            len((elements := [x for x in elements if x.tokens[place] == token])[0].tokens)
            > place + 1
        ):
            self._say("[" * (not place))
            place += 1
            tokens = (x.tokens[place] for x in elements)
            token = yield from self._choose({x: self.rules.dimensions.get(x, x) for x in tokens})
        return elements[0]


def _spaced(axis: Affine) -> str:
    return str(axis).replace("*", " * ")
