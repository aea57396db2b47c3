"""Finds which registers can differ between the lanes of a warp, and where lanes can be apart.

A register that never differs is kept as one scalar. A write needs a mask only if lanes that are
waiting elsewhere still need the old value. The two questions depend on each other, so they are
answered together, until nothing changes. Sets of pieces and of registers are bits of an integer.
"""

from collections.abc import Iterable, Iterator

from ....grammar.ptx.syntax import Number
from .pieces import Piece
from .steps import Operand, Register, Special, Step, Symbol, walk

_OWN_TO_A_LANE = ("%tid", "%laneid", "%lanemask")
_SHARED_SPACES = {"global", "shared", "shared::cta", "const", "param", "param::entry"}


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def _places(pieces: Iterable[Piece]) -> int:
    return sum({1 << piece.index for piece in pieces})


def is_broadcast(step: Step) -> bool:
    """Whether a `shfl` makes every lane read the lane that its second source names."""
    return "idx" in step.modifiers and step.operands[3:4] == (Number(31),)


class Divergence:
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        used = {r: None for p in pieces for step in p.all_steps for r in step.reads + step.writes}
        self._registers = list(used)
        self._bit = {register: 1 << index for index, register in enumerate(used)}
        self._live_in, self._live_out = [0] * len(pieces), [0] * len(pieces)
        self._find_liveness()
        self._varying = 0
        self._branches_apart = [False] * len(pieces)
        # For each piece: where other lanes may be ready to run, or suspended, while it runs.
        self._ready, self._suspended = [0] * len(pieces), [0] * len(pieces)
        self._protected = [0] * len(pieces)
        self._after_split_meeting: set[Piece] = set()
        while self._find_varying():
            self._find_waiting()

    def is_varying(self, register: Register) -> bool:
        return bool(self._varying & self._bit.get(register, 0))

    def outlives(self, piece: Piece, register: Register) -> bool:
        return bool(self._live_out[piece.index] & self._bit[register])

    def is_protected(self, piece: Piece, register: Register) -> bool:
        return bool(self._protected[piece.index] & self._bit[register])

    def others_ready(self, piece: Piece) -> bool:
        return bool(self._ready[piece.index])

    def is_split(self, piece: Piece) -> bool:
        return bool(self._ready[piece.index] | self._suspended[piece.index])

    def follows_split_meeting(self, piece: Piece) -> bool:
        return piece in self._after_split_meeting

    @property
    def read_before_written(self) -> list[Register]:
        return [self._registers[index] for index in _members(self._live_in[0])]

    @property
    def most_live_words(self) -> int:
        """The 32-bit registers that the kernel needs at once, between its pieces."""
        sizes = ([self._registers[x].bits for x in _members(live)] for live in self._live_in)
        return max(sum(-(-bits // 32) for bits in own if bits > 1) for own in sizes)

    def _bits(self, operands: Iterable[Operand]) -> int:
        return sum({self._bit[x] for x in operands if isinstance(x, Register)})

    def _find_liveness(self) -> None:
        written = []
        for piece in self.pieces:
            live = 0
            for step in reversed(piece.all_steps):
                live = live & ~self._bits(step.writes) | self._bits(step.reads)
            self._live_in[piece.index] = live
            written.append(self._bits(r for step in piece.all_steps for r in step.writes))
        changed = True
        while changed:
            changed = False
            for piece in reversed(self.pieces):
                live = 0
                for target in piece.targets:
                    live |= self._live_in[target.index]
                changed |= live != self._live_out[piece.index]
                self._live_out[piece.index] = live
                self._live_in[piece.index] |= live & ~written[piece.index]

    def _find_varying(self) -> bool:
        """Returns whether anything changed."""
        before = (self._varying, list(self._branches_apart))
        for piece in self.pieces:
            varying, written = self._varying, 0
            for step in piece.steps:
                results = self._bits(step.writes)
                differs = self._result_differs(step, varying, piece)
                varying = varying | results if differs else varying & ~results
                written |= results
            kept = written & self._live_out[piece.index]
            self._varying |= kept & (varying | self._protected[piece.index])
            if piece.end and len(piece.targets) > 1:
                self._branches_apart[piece.index] = self._differs(piece.end.sources, varying)
        return before != (self._varying, self._branches_apart)

    def _differs(self, operands: Iterable[Operand], varying: int) -> bool:
        return any(
            x.name.startswith(_OWN_TO_A_LANE)
            if isinstance(x, Special)
            else isinstance(x, Register) and varying & self._bit[x]
            for x in operands
        )

    def _result_differs(self, step: Step, varying: int, piece: Piece) -> bool:
        if step.opcode in ("atom", "printf", "match", "mma", "wmma", "wgmma", "ldmatrix"):
            return True
        if step.opcode == "mbarrier" and "arrive" in step.modifiers:
            return True
        if step.opcode in ("ld", "ldu"):
            local = any(isinstance(x, Symbol) and x.space == "local" for x in step.sources)
            if local or _SHARED_SPACES.isdisjoint(step.modifiers):
                return True
        if step.opcode in ("shfl", "vote", "redux"):
            if piece in self._after_split_meeting or (
                step.opcode == "shfl" and not is_broadcast(step)
            ):
                return True
            return self._differs((x for rest in step.operands[2:] for x in walk(rest)), varying)
        return self._differs(step.sources, varying)

    def _find_waiting(self) -> None:
        pending = set(self.pieces)
        while pending:
            for piece in (piece for piece in self.pieces if piece in pending):
                pending.remove(piece)
                for index, ready in self._next_pieces(piece):
                    ready &= -2 << index  # The earliest piece runs, so the others are later.
                    if ready & ~self._ready[index]:
                        self._ready[index] |= ready
                        pending.add(self.pieces[index])
        self._find_suspended()
        needed: dict[int, int] = {}
        for piece in self.pieces:
            waiting = self._ready[piece.index] | self._suspended[piece.index]
            if waiting not in needed:
                needed[waiting] = 0
                for index in _members(waiting):
                    needed[waiting] |= self._live_in[index]
            self._protected[piece.index] = needed[waiting]
            if waiting and piece.end and piece.end.opcode == "warp.meet":
                self._after_split_meeting.add(piece.targets[0])

    def _next_pieces(self, piece: Piece) -> Iterator[tuple[int, int]]:
        """Each piece that can run after this one, with the places where lanes may be ready."""
        ready, successors = self._ready[piece.index], piece.successors
        if piece.suspends or len(successors) < max(1, len(piece.targets)):
            yield from ((index, ready) for index in _members(ready))
        together = not self._branches_apart[piece.index]
        for group in [[target] for target in successors] if together else [successors]:
            waiting = ready | _places(group)
            latest = _places(group).bit_length()
            yield from ((index, waiting) for index in _members(waiting & (1 << latest) - 1))

    def _find_suspended(self) -> None:
        """Once part of a warp suspends, the rest can overtake it, and be overtaken in turn."""
        starts = 0
        for piece in self.pieces:
            if piece.suspends and self._ready[piece.index]:
                starts |= self._ready[piece.index] | _places(piece.targets)
        region = {self.pieces[index] for index in _members(starts)}
        pending = list(region)
        while pending:
            fresh = set(pending.pop().targets) - region
            region |= fresh
            pending += fresh
        sites = starts | _places(p.targets[0] for p in region if p.suspends)
        for piece in region:
            self._suspended[piece.index] = sites
