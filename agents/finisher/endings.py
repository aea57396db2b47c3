"""Proposes last instructions that turn a value into a goal, solving for their constants.

These are guesses from a few lanes. The screen runs each, so a wrong one only costs time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from ...envs.elementwise.probes import LANES
from ...grammar.code import FLAGS, OPCODE, SOURCES
from ..common.drafts import AUTHOR, Author
from .pool import Rows, mixed, slot_of

NAMES = ("IADD", "ISUB", "IMUL", "IMAD", "IADD3", "LOP.XOR", "LOP3.LUT", "PRMT", "SEL", "SHL")
NAMES += ("SHR.U32", "SHR.S32", "LOP.AND", "LOP.OR", "LOP.ANDN")
NAMES += ("IMIN", "IMAX", "IMIN.U32", "IMAX.U32", "FMIN", "FMAX")
ADD, SUB, MUL, MAD, ADD3, XOR, LOP3, PRMT, SEL, SHL, SHR, SAR, AND, OR, ANDN, MIN = range(16)
ALL = 0xFFFFFFFF
CONSTANT = 1 << 32  # added to an operand that is an immediate
_SOLVER = int(Author.SOLVER)

Int = Any  # Numba takes int and np.int64 for one type, and a type checker does not.


class Quest(NamedTuple):
    goal: np.ndarray
    free: np.ndarray  # rows that cost nothing to read
    parts: np.ndarray  # [n]: an operand that equals the goal in some lanes, and a mask of those
    opcodes: np.ndarray  # of NAMES, or -1
    found: np.ndarray  # the lines proposed
    tally: np.ndarray  # of one element: how many


_OPTIONS: dict[str, Any] = {"cache": True, "_nrt": False, "error_model": "numpy"}
_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(**_OPTIONS)
_inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    forceinline=True, **_OPTIONS
)


@_compiled
def _write(quest: Quest, name: Int, a: Int, b: Int, c: Int, table: Int) -> None:
    if quest.opcodes[name] >= 0 and quest.tally[0] < len(quest.found):
        words = quest.found[quest.tally[0]]
        words[OPCODE], words[AUTHOR] = quest.opcodes[name], _SOLVER
        words[FLAGS] = a >> 32 | b >> 32 << 1 | c >> 32 << 2 | 8
        words[SOURCES], words[SOURCES + 1], words[SOURCES + 2], words[SOURCES + 3] = a, b, c, table
        quest.tally[0] += 1


@_inlined
def _propose(quest: Quest, name: Int, a: Int, b: Int, c: Int = CONSTANT, table: Int = 0) -> None:
    # One set of types, so that `_write` is compiled once.
    _write(quest, np.int64(name), np.int64(a), np.int64(b), np.int64(c), np.int64(table))


@_inlined
def _constant(value: Int) -> Int:
    return CONSTANT | np.int64(value) & ALL


@_inlined
def matching_lanes(values: np.ndarray, goal: np.ndarray) -> Int:
    mask = np.uint32(0)
    for lane in range(LANES):
        mask |= np.uint32(np.uint32(values[lane] == goal[lane]) << np.uint32(lane))
    return np.int64(mask)


@_inlined
def _look_up(rows: Rows, quest: Quest, row: Int) -> None:
    """The goal as a sum, a difference or an XOR of this value and a near one."""
    values, goal = rows.values[row], quest.goal
    less = more = beyond = flipped = np.uint32(0)
    for lane in range(LANES):
        less = np.uint32(less + mixed(np.uint32(goal[lane] - values[lane]), lane))
        more = np.uint32(more + mixed(np.uint32(goal[lane] + values[lane]), lane))
        beyond = np.uint32(beyond + mixed(np.uint32(values[lane] - goal[lane]), lane))
        flipped = np.uint32(flipped + mixed(np.uint32(goal[lane] ^ values[lane]), lane))
    for form, digest in enumerate((less, more, beyond, flipped)):
        other = np.int64(rows.table[slot_of(rows.table, digest), 1])
        if other >= 0:
            first, second = (other, row) if form == 1 else (row, other)
            _propose(quest, (ADD, SUB, SUB, XOR)[form], first, second)


@_compiled
def _factor(values: np.ndarray, goal: np.ndarray, addend: np.ndarray, sign: Int) -> Int:
    """The c for which `goal - sign * addend - c * values` is the same in all lanes, or -1."""
    step = rise = 0
    rest = np.int64(goal[0]) - sign * np.int64(addend[0])
    for lane in range(1, LANES):
        run = np.int64(values[lane]) - np.int64(values[0]) & ALL
        gain = np.int64(goal[lane]) - sign * np.int64(addend[lane]) - rest & ALL
        if (run * rise - gain * step) & ALL or gain and not run:
            return -1
        if run and (step == 0 or run & -run < step & -step):
            step, rise = run, gain
    power = step & -step
    if step == 0 or rise & power - 1:
        return -1
    odd = inverse = step // power
    for _ in range(4):  # Newton's iteration doubles the right bits of the inverse.
        inverse = inverse * (2 - odd * inverse) & ALL
    return -1 & ALL if (rise + step) & ALL == 0 else rise // power * inverse & ALL // power


@_inlined
def _affine(rows: Rows, quest: Quest, row: Int, other: Int, sign: Int) -> None:
    values, addend, goal = rows.values[row], rows.values[other], quest.goal
    rest = np.int64(goal[0]) - sign * np.int64(addend[0])
    runs = np.int64(values[9]) - values[0], np.int64(values[10]) - values[0]
    first = np.int64(goal[9]) - sign * np.int64(addend[9]) - rest
    second = np.int64(goal[10]) - sign * np.int64(addend[10]) - rest
    if (runs[0] * second - runs[1] * first) & ALL:
        return
    factor = _factor(values, goal, addend, sign)
    offset = _constant(rest - factor * np.int64(values[0]))
    if factor <= 0:
        return
    if sign and factor == 1:
        _propose(quest, ADD3, row, other, offset)
    elif sign and offset == CONSTANT:
        _propose(quest, MAD, row, _constant(factor), other)
    elif sign:
        return
    elif factor == 1:
        _propose(quest, ADD, row, offset)
    elif factor == ALL:
        _propose(quest, SUB, offset, row)
    else:
        _propose(quest, MUL if offset == CONSTANT else MAD, row, _constant(factor), offset)


@_inlined
def _truth_table(a: np.ndarray, b: np.ndarray, c: np.ndarray, goal: np.ndarray) -> Int:
    ones = zeros = 0
    for lane in range(LANES - 1, -1, -1):
        for term in range(8):
            bits = a[lane] if term & 4 else ~a[lane]
            bits &= (b[lane] if term & 2 else ~b[lane]) & (c[lane] if term & 1 else ~c[lane])
            ones |= (np.uint32(bits & goal[lane]) != 0) << term
            zeros |= (np.uint32(bits & ~goal[lane]) != 0) << term
        if ones & zeros:
            return -1
    return ones


@_inlined
def _columns(a: np.ndarray, b: np.ndarray, bits: np.ndarray, lane: Int) -> tuple[Int, ...]:
    x, y, z = np.int64(a[lane]), np.int64(b[lane]), np.int64(bits[lane])
    return ~x & ~y & ALL, ~x & y, x & ~y, x & y, z


@_inlined
def _masked(rows: Rows, quest: Quest, row: Int, other: Int) -> None:
    """Each bit of the goal is one of two functions of the same bit of two values, by a mask."""
    a, b, goal = rows.values[row], rows.values[other], quest.goal
    on0 = on1 = on2 = on3 = off0 = off1 = off2 = off3 = 0
    for lane in range(LANES - 1, -1, -1):
        t0, t1, t2, t3, z = _columns(a, b, goal, lane)
        on0, on1, on2, on3 = on0 | t0 & z, on1 | t1 & z, on2 | t2 & z, on3 | t3 & z
        off0, off1, off2, off3 = off0 | t0 & ~z, off1 | t1 & ~z, off2 | t2 & ~z, off3 | t3 & ~z
        if on0 & off0 | on1 & off1 | on2 & off2 | on3 & off3:
            return
    if row == other:  # Two constants can give each bit any of four functions.
        varies = on0 & off3 | off0 & on3
        flips = on0 | on3 & ~varies
        if flips == 0 or varies == ALL or flips == ALL ^ varies:
            name = AND if flips == 0 else XOR if varies == ALL else OR
            _propose(quest, name, row, _constant(flips or varies))
        _propose(quest, LOP3, row, _constant(varies), _constant(flips), 0x6A)
        return
    # The plain instructions come first, because they are easier to read.
    if not on0 | on1 | on2 | off3:
        _propose(quest, AND, row, other)
    if not on0 | off1 | off2 | off3:
        _propose(quest, OR, row, other)
    if not (on0 | on3 or (on1 | off2 and on2 | off1)):
        _propose(quest, ANDN, other if on1 else row, row if on1 else other)
    on, off = (on0, on1, on2, on3), (off0, off1, off2, off3)
    for table in range(256):
        low = high = 0  # the bits that rule out each of the two functions
        for term in range(4):
            low |= off[term] if table >> 2 * term & 1 else on[term]
            high |= off[term] if table >> 2 * term + 1 & 1 else on[term]
        if not low & high:
            _propose(quest, LOP3, row, other, _constant(low), table)
            return


@_inlined
def _permuted(rows: Rows, quest: Quest, row: Int, other: Int) -> None:
    """Each byte of the goal is a byte of the values or its sign. With one, a constant's may do."""
    a, b, goal = rows.values[row], rows.values[other], quest.goal
    selector = filling = 0
    for place in range(4):
        chosen, fixed = 0xFFFF, row == other
        for lane in range(LANES - 1, -1, -1):
            byte = np.int64(goal[lane]) >> 8 * place & 0xFF
            fixed &= byte == np.int64(goal[0]) >> 8 * place & 0xFF
            both, fits = np.int64(a[lane]) | np.int64(b[lane]) << 32, 0
            for source in range(8):
                fits |= (both >> 8 * source & 0xFF == byte) << source
                fits |= ((both >> 8 * source + 7 & 1) * 0xFF == byte) << source + 8
            chosen &= fits
            if not (chosen or fixed):
                return
        source = 4 + place
        if fixed:
            filling |= np.int64(goal[0]) & 0xFF << 8 * place
        else:
            source = 0
            while not chosen >> source & 1:
                source += 1
        selector |= source << 4 * place
    _propose(quest, PRMT, row, _constant(selector), _constant(filling) if row == other else other)


@_inlined
def _shifted(rows: Rows, quest: Quest, row: Int, other: Int) -> None:
    for name in (SHL, SHR, SAR):
        for lane in range(LANES - 1, -2, -1):
            if lane < 0:
                _propose(quest, name, row, other)
                break
            word, count = np.int64(rows.values[row, lane]), min(rows.values[other, lane], 32)
            word -= (word >> 31 << 32) * (name == SAR)
            if (word << count if name == SHL else word >> count) & ALL != quest.goal[lane]:
                break


@_inlined
def _scaled_down(rows: Rows, quest: Quest, row: Int, lane: Int) -> None:
    """A right shift by a constant, read off the lane in which the goal is largest."""
    word, goal = np.int64(rows.values[row, lane]), np.int64(quest.goal[lane])
    for name in (SHR, SAR):
        if name == SAR:
            word, goal = word - (word >> 31 << 32), goal - (goal >> 31 << 32)
        count = 0
        while count < 31 and abs(word >> count) > abs(goal):
            count += 1
        fits = count > 0 and word >> count == goal
        for other in range(LANES * fits):
            value = np.int64(rows.values[row, other])
            value -= (value >> 31 << 32) * (name == SAR)
            fits &= value >> count & ALL == quest.goal[other]
        if fits:
            _propose(quest, name, row, _constant(count))


@_inlined
def _selected(rows: Rows, quest: Quest, row: Int) -> None:
    true, first, second = 0, -1, -1
    for lane in range(LANES):
        true |= np.int64(rows.values[row, lane]) << lane
    for part in range(len(quest.parts) - 1, -1, -1):
        first = quest.parts[part, 0] if quest.parts[part, 1] & true == true else first
        second = quest.parts[part, 0] if quest.parts[part, 1] | true == ALL else second
    if first >= 0 and second >= 0:
        _propose(quest, SEL, first, second, row)


@_inlined
def _bounded(rows: Rows, quest: Quest, row: Int) -> None:
    lanes = matching_lanes(rows.values[row], quest.goal)
    for part in range(len(quest.parts) * (lanes != 0)):
        other = quest.parts[part, 0]
        if lanes | quest.parts[part, 1] == ALL:
            lower = upper = 0  # a bit for each order in which the goal is below, or above
            for lane in range(LANES):
                theirs = other & ALL if other >= CONSTANT else np.int64(rows.values[other, lane])
                goal = np.int64(quest.goal[lane])
                rest = np.int64(rows.values[row, lane]) + theirs - goal
                for order in range(3):
                    signs = (1 << 31, 0, 1 << 31)[order]
                    x = goal ^ (ALL if order == 2 and goal >> 31 else signs)
                    y = rest ^ (ALL if order == 2 and rest >> 31 else signs)
                    lower, upper = lower | (x < y) << order, upper | (x > y) << order
            for order in range(3):
                if (lower ^ upper) >> order & 1:
                    _propose(quest, MIN + 2 * order + (upper >> order & 1), row, other)
            return


@_compiled
def propose_endings(rows: Rows, quest: Quest, candidates: np.ndarray, bound: float) -> None:
    """Tries each of the rows that cost less than `bound`, with the free rows and its own source."""
    largest, free, goal = 0, quest.free, quest.goal
    for lane in range(LANES):
        if abs(np.int32(goal[lane])) > abs(np.int32(goal[largest])):
            largest = lane
    for row in candidates:
        if rows.costs[row] >= bound:
            continue
        if rows.truths[row]:
            _selected(rows, quest, row)
            continue
        parent, words = row, rows.lines[row]
        for place in range(3 * (rows.costs[row] > 0)):
            source = np.int64(words[SOURCES + place])
            if not words[FLAGS] >> place & 1 and rows.costs[source] and not rows.truths[source]:
                parent = source
        _look_up(rows, quest, row)
        _bounded(rows, quest, row)
        _scaled_down(rows, quest, row, largest)
        for index in range(len(free) + 1 + (parent != row)):
            other = free[index] if index < len(free) else row if index == len(free) else parent
            _affine(rows, quest, row, other, np.int64(other != row))
            _masked(rows, quest, row, other)
            _permuted(rows, quest, row, other)
            for first, second in ((row, other), (other, row)):
                _shifted(rows, quest, first, second)
            for third in free[: min(index + (len(free) == 1), len(free)) * (other != row)]:
                table = _truth_table(rows.values[row], rows.values[other], rows.values[third], goal)
                if table >= 0:
                    _propose(quest, LOP3, row, other, third, table)


@_compiled
def compare(values: np.ndarray, rows: np.ndarray, goal: np.ndarray, masks: np.ndarray) -> None:
    """For each row: the lanes in which it is the goal, and the bits that follow the goal's."""
    for index, row in enumerate(rows):
        strays, first = np.uint32(0), values[row, 0] ^ goal[0]
        for lane in range(LANES):
            strays |= np.uint32(values[row, lane] ^ goal[lane] ^ first)
        masks[0, index], masks[1, index] = matching_lanes(values[row], goal), ~strays
