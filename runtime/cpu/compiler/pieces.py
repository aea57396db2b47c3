"""Cuts a kernel into pieces at its branches and waits, and puts them in the order they run in.

When the lanes of a warp are apart, those in the earliest piece run first. So a loop's pieces must
come before whatever follows the loop, and every way round it must pass one last piece, its latch.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from ....grammar.ptx.syntax import PtxError
from .steps import Place, Step

MAX_LOOP_NESTING = 100
WAITS = ("bar", "warp.meet")
_ENDS = ("bra", "brx", "exit", *WAITS)
WATCHING = {"volatile", "acquire", "relaxed", "cv", "cg", "mmio"}


@dataclass(eq=False)
class Piece:
    """Straight-line steps. A guarded `bra` has two targets, of which the first is taken."""

    steps: list[Step] = field(default_factory=list)
    end: Step | None = None
    targets: list[Piece] = field(default_factory=list)
    index: int = -1
    loop_steps: int = 0  # in a latch: the length of its loop
    polls: bool = False  # in a latch: whether the loop may be waiting for another thread

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, self.end] if self.end else self.steps

    @property
    def only_exits(self) -> bool:
        return not self.steps and not self.targets

    @property
    def suspends(self) -> bool:
        return self.polls or (self.end is not None and self.end.opcode in WAITS)

    @property
    def successors(self) -> list[Piece]:
        """The targets that lanes can wait at. Lanes that go to an exit simply leave."""
        return [target for target in self.targets if self.suspends or not target.only_exits]


def cut(body: list[Step | Place]) -> tuple[list[Piece], list[Piece]]:
    """Returns the pieces in running order, and those that nothing reaches."""
    pieces, places = [Piece()], {}
    for item in body:
        last = pieces[-1]
        if last.end or (isinstance(item, Place) and last.steps):
            pieces.append(last := Piece())
        if isinstance(item, Place):
            places[item] = last
        elif item.opcode in _ENDS:
            last.end = item
        else:
            last.steps.append(item)
    for piece, following in itertools.pairwise(pieces):
        end = piece.end
        if end and end.opcode in ("bra", "brx"):
            labels = end.operands[end.opcode == "brx" :]
            if not labels or any(label not in places for label in labels):
                raise end.error("its target is not a label of this function")
            piece.targets = [places[label] for label in labels]
        if not end or end.guard or end.opcode in WAITS:
            piece.targets.append(following)
    for piece in pieces:
        piece.targets = [_through_jump(target) for target in piece.targets]
    for index, piece in enumerate(pieces):
        piece.index = index
    ordered = _order(pieces[0], set(pieces), 0)
    for index, piece in enumerate(ordered):
        piece.index = index
    reached = set(ordered)
    return ordered, [piece for piece in pieces if piece not in reached]


def _through_jump(piece: Piece) -> Piece:
    plain = not piece.steps and piece.end and piece.end.opcode == "bra" and not piece.end.guard
    exits = plain and piece.targets[0].end and piece.targets[0].end.opcode == "exit"
    return piece.targets[0] if exits and piece.targets[0].only_exits else piece


def _order(root: Piece, inside: set[Piece], depth: int) -> list[Piece]:
    ordered: list[Piece] = []
    for group in _components(root, inside):
        head = group[0]
        if len(group) == 1 and head not in head.targets:
            ordered.append(head)
            continue
        steps = [step for piece in group for step in piece.all_steps]
        if depth == MAX_LOOP_NESTING:
            raise PtxError(f"loops nest deeper than the limit of {depth}", steps[0].line)
        latch = Piece(targets=[head], loop_steps=len(steps) + 1, polls=any(map(_watches, steps)))
        for piece in group:
            piece.targets = [latch if target is head else target for target in piece.targets]
        ordered += [*_order(head, set(group), depth + 1), latch]
    return ordered


def _watches(step: Step) -> bool:
    if step.opcode == "ld":
        return not WATCHING.isdisjoint(step.modifiers)
    if step.opcode == "cluster.test":
        return True
    if step.opcode == "mbarrier":
        return not {"try_wait", "test_wait"}.isdisjoint(step.modifiers)
    return step.opcode in ("atom", "membar", "fence", "nanosleep") and "proxy" not in step.modifiers


def _components(root: Piece, inside: set[Piece]) -> list[list[Piece]]:
    """Strongly connected components in topological order, each with its way in first (Tarjan)."""
    number: dict[Piece, int] = {}
    lowest: dict[Piece, int] = {}
    stack: list[Piece] = []
    found: list[list[Piece]] = []
    work = [iter([root])]
    path: list[tuple[Piece, int]] = []
    while work:
        piece = next(work[-1], None)
        if piece is None:
            work.pop()
            if not path:
                continue
            piece, height = path.pop()
            if lowest[piece] == number[piece]:
                found.append(stack[height:])
                lowest.update(dict.fromkeys(stack[height:], len(inside)))
                del stack[height:]
        elif piece not in inside:
            continue
        elif piece not in number:
            number[piece] = lowest[piece] = len(number)
            path.append((piece, len(stack)))
            stack.append(piece)
            # Later pieces are visited first, so that they come out last.
            work.append(iter(sorted(piece.targets, key=lambda target: -target.index)))
            continue
        if path:
            lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[piece])
    return found[::-1]
