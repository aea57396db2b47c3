"""Where a tile's elements lie: in a warpgroup's registers, or in swizzled shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .staged import ATOM, CHUNK, LINE, SIZES, Multiply, Term


class Digit(NamedTuple):
    """A part of a thread's or a register's number. A step of it moves so far down and across."""

    size: int
    down: int = 0
    across: int = 0


def _moves(digits: Sequence[Digit], number: Any) -> tuple[Any, Any]:
    row = column = number * 0
    for digit in digits:
        row = row + number % digit.size * digit.down
        column = column + number % digit.size * digit.across
        number = number // digit.size
    return row, column


class RegisterLayout(NamedTuple):
    """A warpgroup's tile. Each tuple has its fastest digit first."""

    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]

    def place(self, thread: Any, register: Any) -> tuple[Any, Any]:
        """An element's row and column. The numbers may be integers, or the compiler's indices."""
        top, left = _moves(self.threads, thread)
        row, column = _moves(self.registers, register)
        return top + row, left + column


def accumulators(width: int, blocks: int = 1, block_rows: int = 64) -> RegisterLayout:
    """As every unit leaves its sums. A warp holds 16 rows of each block, in tiles of 8 columns."""
    threads = Digit(4, across=2), Digit(8, down=1), Digit(4, down=16)
    tile = Digit(2, across=1), Digit(2, down=8)
    others = Digit(width // 8, across=8), Digit(blocks, down=block_rows)
    return RegisterLayout(threads, tile + others)


def in_rows(width: int) -> RegisterLayout:
    """A warp keeps its 16 rows of up to 64 columns, and a thread has four neighbours in a row."""
    lanes = width // 4
    threads = Digit(lanes, across=4), Digit(32 // lanes, down=1), Digit(4, down=16)
    return RegisterLayout(threads, (Digit(4, across=1), Digit(width // 8, down=32 // lanes)))


# Of A, for one MMA in TF32. Its columns are k.
TF32_FRAGMENTS = RegisterLayout(
    (Digit(4, across=1), Digit(8, down=1), Digit(4, down=16)),
    (Digit(2, down=8), Digit(2, across=4)),
)


class SharedTile(NamedTuple):
    """An operand of wgmma, as TMA leaves it: in boxes whose rows are 128 swizzled bytes.

    Along k, a box has a row for each line. Otherwise it has a row for each k, of some lines.
    """

    type: str
    lines: int
    depth: int  # the elements of k
    along_k: bool = True

    @property
    def box_width(self) -> int:
        """The elements in a row of a box."""
        return LINE // SIZES[self.type]

    @property
    def box_rows(self) -> int:
        return self.lines if self.along_k else self.depth

    @property
    def boxes(self) -> int:
        return -(-(self.depth if self.along_k else self.lines) // self.box_width)

    @property
    def size(self) -> int:
        return self.boxes * self.box_rows * LINE

    def offset(self, line: Any, k: Any) -> Any:
        """In bytes, before the swizzle."""
        row, column = (line, k) if self.along_k else (k, line)
        rows = column // self.box_width * self.box_rows + row
        return rows * LINE + column % self.box_width * SIZES[self.type]


def wgmma(
    a: SharedTile | str, b: SharedTile, blocks: int = 1, parts: int = 1, **settings: Any
) -> Multiply:
    """Multiplies `blocks` of 64 lines of A by all of B, in `parts` that lie side by side.

    A may be the name of registers, with four for each 32 bytes of k. The sums of each part follow
    those of the one before.
    """
    each, width = 2 * CHUNK // SIZES[b.type], b.lines // parts
    steps = range(0, b.depth, each)
    if isinstance(a, str):
        starts = [4 * len(steps) * block for block in range(blocks)]
        lefts = [(4 * number, 0) for number in range(len(steps))]
        settings["a_registers"] = a
    else:
        starts = [a.offset(64 * block, 0) for block in range(blocks)]
        lefts = [(a.offset(0, k), CHUNK if a.along_k else ATOM) for k in steps]
        settings |= {"a_group": ATOM, "a_turned": not a.along_k}
    terms = [
        Term(*left, b.offset(part * width, k), CHUNK if b.along_k else ATOM, part)
        for k, left in zip(steps, lefts, strict=True)
        for part in range(parts)
    ]
    settings |= {"b_group": ATOM if b.along_k else b.depth * LINE, "b_turned": not b.along_k}
    return Multiply("wgmma", b.type, starts, width, terms, swizzled=True, **settings)
