"""The matrices that an epilogue reads, such as a residual, follow a tile's operands in the ring.

From global memory, a thread with few free registers would wait for them a little at a time.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ....grammar.kernels.program import ONCHIP
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.staged import LINE
from ...fusion.work import Access
from ...graph.expressions import TRUE, Expr, constant
from ...graph.indices import ZERO, Index, Variable
from ...scheduling.tiling.gemms import Tiles
from ...scheduling.tiling.tilings import ROWS
from ..rings import Ring, swizzled
from ..statements import Statements
from .boxes import as_matrices, coordinates, in_matrix
from .pieces import WIDEST, Holder, Piece, Pieces


class RingInputs:
    """Each box has all of a tile's rows, and 128 bytes of each."""

    def __init__(self, tiles: Tiles, accesses: Iterable[Access], stage_bytes: int) -> None:
        self.tiles, self.tensors = tiles, {}
        for access in accesses:
            tensor, buffer = as_matrices(tiles, access), access.buffer
            is_inside = in_matrix(tiles, access.offset).high < buffer.storage_size
            if tensor and is_inside and tiles.rows * WIDEST * buffer.type.size <= stage_bytes:
                self.tensors[access] = tensor
        self.box_bytes, self.stages = tiles.rows * LINE, 0
        # By its array and its first column, a box has a stage and a number there.
        self.places: dict[tuple[Access, int], tuple[int, int]] = {}
        columns, room = tiles.space.column.size, stage_bytes // self.box_bytes
        taken = room
        for piece, access in itertools.product(range(0, columns, WIDEST), self.tensors):
            lefts = range(piece, min(piece + WIDEST, columns))
            lefts = [left for left in lefts if not left % _box_width(access)]
            if taken + len(lefts) > room:  # A piece lies in one stage.
                self.stages, taken = self.stages + 1, 0
            self.places |= {(access, x): (self.stages - 1, taken + n) for n, x in enumerate(lefts)}
            taken += len(lefts)

    def load(
        self, out: Statements, ring: Ring, first: Index, corner: Mapping[Variable, Index]
    ) -> None:
        """For the producer. They take the ring's uses from `first` on."""
        for stage in range(self.stages):
            use = first + stage
            boxes = [box for box, (own, _) in self.places.items() if own == stage]
            ring.acquire(out, use, len(boxes) * self.box_bytes)
            for number, (access, left) in enumerate(boxes):
                tensor = self.tensors[access]
                name = out.frame.add_map(tensor.buffer, tensor.tensor_map(self.tiles.rows))
                at = coordinates(self.tiles, corner, tensor, ZERO, left)
                address = ring.at(use, number * self.box_bytes)
                out.use(hopper.TmaLoad(name), address, ring.full(use), *at)


class InputReader:
    """For a consumer. It waits for a stage at its first read, and releases it after the last."""

    def __init__(self, inputs: RingInputs, ring: Ring, first: Index, holder: Holder) -> None:
        self._inputs, self._ring, self._first, self._holder = inputs, ring, first, holder
        self._values: dict[tuple[Access, Piece], Expr] = {}
        self._unread: dict[int, set[tuple[Access, Piece]]] = {}  # by the stages that have come

    def _box(self, access: Access, piece: Piece) -> tuple[int, int]:
        return self._inputs.places[access, piece.left - piece.left % _box_width(access)]

    def _loaded(self, pieces: Pieces, access: Access, piece: Piece) -> Expr:
        out, inputs, ring, type = pieces.out, self._inputs, self._ring, access.buffer.type
        stage, number = self._box(access, piece)
        use = self._first + stage
        if stage not in self._unread:
            every = ((access, piece) for access in inputs.tensors for piece in pieces.all)
            self._unread[stage] = {pair for pair in every if self._box(*pair)[0] == stage}
            ring.wait(out, use)
        row, column = pieces.place(piece, pieces.register(piece))
        row += self._holder.group * inputs.tiles.space.row.size + piece.block * ROWS
        column += piece.left % (width := _box_width(access))
        within = (column // width * inputs.tiles.rows + row) * LINE + column % width * type.size
        _, offset = ring.at(use, number * inputs.box_bytes + swizzled(within))
        size = ring.stages * ring.size // type.size
        array = out.frame.declare(f"given{type.name}", type, size, ONCHIP)
        value = out.loaded(array, out.element(array, offset // type.size, TRUE), TRUE)
        self._unread[stage].remove((access, piece))
        if not self._unread[stage]:
            ring.release_after_loads(out, use)
        return out.named(value, type)

    def __call__(self, pieces: Pieces, term: Any, piece: Piece) -> Expr | None:
        """The registers for a term of the epilogue, if it is a load that the ring serves."""
        if term.op == "masked":  # TMA gives zeros beyond the edges, and so does this mask.
            mask, given, other = term.arguments
            is_edge = (
                other is constant(0, term.type) and in_matrix(self._inputs.tiles, mask) is TRUE
            )
            return self(pieces, given, piece) if is_edge else None
        if term.op != "load" or (access := Access(*term.arguments)) not in self._inputs.tensors:
            return None
        if (access, piece) not in self._values:
            self._values[access, piece] = self._loaded(pieces, access, piece)
        return self._values[access, piece]


def _box_width(access: Access) -> int:
    return LINE // access.buffer.type.size
