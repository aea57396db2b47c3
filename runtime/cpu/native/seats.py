"""Hands a launch to threads that are standing by, without Python and its lock."""

import ctypes

from ..ir import I32, PTR, Builder, Record, Unit, Value
from .context import PREFIX
from .layout import Seat, SeatState, Status

_SPINS = 2000  # Each yields the core, so they last about a millisecond.


def define(unit: Unit) -> None:
    _offer(unit.function(PREFIX + "offer", I32, PTR, I32, PTR))
    _withdraw(unit.function(PREFIX + "withdraw", I32, PTR, I32, PTR))
    _stand_by(unit.function(PREFIX + "stand_by", I32, PTR, I32, PTR))


def _seat(seats: Value, index: Value) -> Record:
    return Record(Seat, seats.at(index * ctypes.sizeof(Seat)))


def _state(seat: Record) -> Value:
    text = f"load atomic i32, {seat.address('state')} acquire, align 4"
    return seat.pointer.b.value(I32, text)


def _change(seat: Record, old: SeatState, new: SeatState) -> Value:
    """Returns whether it was in the old state."""
    b = seat.pointer.b
    text = f"cmpxchg {seat.address('state')}, i32 {old:d}, i32 {new:d} seq_cst seq_cst"
    return b.value(I32, f"extractvalue {{i32, i1}} {b.value(I32, text).text}, 0").eq(old)


def _offer(b: Builder) -> None:
    seats, count, _ = b.arguments
    with b.count(count, start=1) as index:
        _change(_seat(seats, index), SeatState.FREE, SeatState.OFFERED)
    b.ret(0)


def _withdraw(b: Builder) -> None:
    """Takes back the offers that nobody took. Returns 1 if some thread is still at work."""
    seats, count, yield_core = b.arguments
    spins = b.variable(b.constant(I32, 0))
    with b.count(count, start=1) as index:
        _change(_seat(seats, index), SeatState.OFFERED, SeatState.FREE)
    with b.count(count, start=1) as index, b.loop() as free:
        b.leave_if(_state(_seat(seats, index)).eq(SeatState.FREE), free)
        spins.set(spins.get() + 1)
        with b.when(spins.get().gt(_SPINS)):
            b.ret(1)
        b.call(yield_core, I32)
    b.ret(0)


def _stand_by(b: Builder) -> None:
    """Takes offers until none comes, or until a slice of work ends with more to do."""
    seats, index, yield_core = b.arguments
    seat, spins = _seat(seats, index), b.variable(b.constant(I32, 0))
    _change(seat, SeatState.WORKING, SeatState.FREE)
    with b.loop():
        with b.when(_state(seat).eq(SeatState.OFFERED)):
            with b.when(_change(seat, SeatState.OFFERED, SeatState.WORKING)):
                status = b.call(PREFIX + "work", I32, seat["worker"])
                with b.when(status.ne(Status.DONE)):
                    b.ret(status)
                _change(seat, SeatState.WORKING, SeatState.FREE)
            spins.set(0)
        spins.set(spins.get() + 1)
        with b.when(spins.get().gt(_SPINS)):
            b.ret(Status.DONE)
        b.call(yield_core, I32)
