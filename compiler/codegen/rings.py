"""A ring of stages in shared memory, which a producer fills by TMA and consumers read."""

from collections.abc import Callable, Mapping
from typing import Any

from ...grammar.kernels.program import ONCHIP
from ...ptx_kernels.loops import hopper
from ...ptx_kernels.loops.staged import CHUNK, LINE
from ..graph.buffers import Buffer
from ..graph.expressions import FALSE, TRUE, Expr, as_index, constant, value_of
from ..graph.indices import ZERO, Index, Variable
from ..graph.types import S32, S64, U8
from .frames import Frame
from .staging import slot
from .statements import Statements

Address = tuple[Buffer, Index]  # so many bytes into an array in shared memory
MOST_USES = 1 << 30  # of a ring, by one block


class Ring:
    """Both sides count their uses from 0. Use n has stage n mod `stages`.

    Each stage has an mbarrier that says it is full, and one that says it is empty. `start` and
    `barriers` are offsets in shared memory, and the latter needs 16 bytes for each stage.
    """

    def __init__(
        self, frame: Frame, name: str, stages: int, size: int, start: int, barriers: int
    ) -> None:
        self.stages, self.size = stages, size
        self._data = frame.declare(name, U8, stages * size, ONCHIP, start)
        self._barriers = frame.declare(f"{name}barriers", S64, 2 * stages, ONCHIP, barriers)
        self._cluster = 1

    def at(self, use: Index, offset: Index | int = 0) -> Address:
        return self._data, use % self.stages * self.size + offset

    def full(self, use: Index) -> Address:
        return self._barriers, use % self.stages * 8

    def _empty(self, use: Index) -> Address:
        return self._barriers, (use % self.stages + self.stages) * 8

    def init(self, out: Statements, warps: int, cluster: int = 1, producers: int = 1) -> None:
        """So many warps of each block release a stage. `hopper.Start` must follow."""
        self._cluster = cluster
        out.use(hopper.Init(self.stages, producers), self.full(ZERO))
        out.use(hopper.Init(self.stages, warps * cluster), self._empty(ZERO))

    def acquire(self, out: Statements, use: Index, size: int) -> None:
        """Waits until the stage is empty. The loads that follow must bring `size` bytes."""
        self.wait_until_empty(out, use)
        out.use(hopper.Expect(), self.full(use), ZERO + size)

    def commit(self, out: Statements, use: Index) -> None:
        """For a further producer: a warp that has filled its part with ordinary stores."""
        out.use(hopper.SyncWarp())
        out.use(hopper.Arrive(), self.full(use))

    def wait(self, out: Statements, use: Index) -> None:
        out.use(hopper.Wait(), self.full(use), use // self.stages % 2)

    def release(self, out: Statements, use: Index, when: Expr = TRUE) -> None:
        out.use(hopper.Arrive(self._cluster), self._empty(use), when=when)

    def release_after_loads(self, out: Statements, use: Index) -> None:
        """For a warp that has read the stage with ordinary loads.

        An mbarrier does not order those before TMA's next write, which can overtake them.
        """
        out.use(hopper.SyncWarp(for_async=True))
        self.release(out, use)

    def drain(self, out: Statements, uses: Index) -> None:
        """In a cluster, a block's mbarriers must outlive the other blocks' last arrivals."""
        for ahead in range(self.stages if self._cluster > 1 else 0):
            self.wait_until_empty(out, uses + ahead)

    def wait_until_empty(self, out: Statements, use: Index) -> None:
        # The phase before an mbarrier's first counts as ended, so the stages start empty.
        out.use(hopper.Wait(), self._empty(use), 1 - use // self.stages % 2)


def swizzled(offset: Index) -> Index:
    """Where a byte of some boxes lies. Each row has its chunks in an order of its own."""
    chunk = as_index(value_of(offset % LINE // CHUNK) ^ value_of(offset // LINE % 8), 8)
    return offset // LINE * LINE + chunk * CHUNK + offset % CHUNK


def of_first_lane(value: Expr) -> Expr:
    """It tells ptxas that the lanes agree on a number, which may then go in a uniform register."""
    return Expr("SHFL.IDX", S32, value, constant(0, S32))


def run_slot(
    out: Statements,
    operation: Any,
    index: Variable,
    write: Callable[[Statements], None],
    *operands: Index,
) -> None:
    """For a `Role` or a `Range`. `write` adds the slot's statements, which may use `index`."""
    inner = Statements.over(out.frame)
    write(inner)
    out.use(operation, *operands, slots=[slot([index], tuple(inner.outside))])


def run_once(
    out: Statements,
    values: Mapping[Variable, Index],
    write: Callable[[Statements], None],
    when: Expr = TRUE,
) -> None:
    """`write` adds statements in which the variables have these values."""
    inner = Statements.over(out.frame)
    write(inner)
    values = {variable: value for variable, value in values.items() if variable.size > 1}
    if when is TRUE and not values:
        out.outside += inner.outside
    elif when is not FALSE and inner.outside:
        values = values or {Variable(f"I{100 + next(out.frame.numbers)}", 1): ZERO}
        body = slot(list(values), tuple(inner.outside))
        out.use(hopper.Once(), *values.values(), slots=[body], when=when)
