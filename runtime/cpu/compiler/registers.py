"""A warp's registers while one piece runs.

Between pieces a register lives in the warp's memory, as one scalar or as a value for each lane.
Within a piece it is an LLVM value, and is written back only if something later needs it.
"""

from ..ir import I32, Type, Value, integer
from ..native.layout import WARP_HEADER, WARP_SIZE, padded
from .divergence import Divergence
from .pieces import Piece
from .steps import Register


class RegisterFile:
    def __init__(self, warp: Value, divergence: Divergence) -> None:
        self._warp, self._divergence = warp, divergence
        self._offsets: dict[Register, int] = {}
        self._values: dict[Register, Value] = {}
        self._changed: dict[Register, None] = {}
        self.size = WARP_HEADER

    def _stored_type(self, register: Register) -> Type:
        if register.bits == 1:
            return I32  # a bit for each lane
        return integer(register.bits).times(WARP_SIZE * self._divergence.is_varying(register))

    def _home(self, register: Register) -> Value:
        if register not in self._offsets:
            type_ = self._stored_type(register)
            size = type_.bits // 8 * max(1, type_.lanes)
            self._offsets[register] = padded(self.size, min(size, 64))
            self.size = self._offsets[register] + size
        return self._warp.at(self._offsets[register])

    def read(self, register: Register) -> Value:
        if register not in self._values:
            value = self._home(register).load(self._stored_type(register))
            if register.bits == 1:
                value = value.to_lanes() if self._divergence.is_varying(register) else value.ne(0)
            self._values[register] = value
        return self._values[register]

    def write(self, register: Register, value: Value) -> None:
        self._values[register] = value
        self._changed[register] = None

    def clear(self, register: Register) -> None:
        self._home(register).store(self._warp.b.constant(self._stored_type(register), 0))

    def forget(self) -> None:
        self._values.clear()
        self._changed.clear()

    def write_back(self, piece: Piece, mask: Value) -> None:
        b, blended = mask.b, []
        for register in self._changed:
            if not self._divergence.outlives(piece, register):
                continue
            value, home = self._values[register], self._home(register)
            protected = self._divergence.is_protected(piece, register)
            assert self._divergence.is_varying(register) or not value.type.lanes, register
            if register.bits == 1:
                bits = value.to_mask()
                home.store(bits & mask | home.load(I32) & ~mask if protected else bits)
            elif protected:
                blended.append((home, value.spread(WARP_SIZE)))
            else:
                home.store(value.spread(self._stored_type(register).lanes))
        if blended:  # A warp that may be apart seldom is.
            done = b.label()
            with b.when(mask.eq(-1), likely=True):
                for home, value in blended:
                    home.store(value)
                b.jump(done)
            for home, value in blended:
                home.store_lanes(value, mask)
            b.begin(done)
