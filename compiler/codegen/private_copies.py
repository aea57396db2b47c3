"""A block's own copies, in shared memory, of the small arrays that it scatters into."""

import dataclasses
from collections.abc import Callable, Sequence

from ...grammar.kernels import Statement
from ...grammar.kernels.program import ATOMIC, BARRIER, ONCHIP, Body
from ...ptx_kernels.launching import ceil_div, round_up
from ..fusion.work import Store
from ..graph.buffers import Buffer
from ..graph.expressions import TRUE, Expr, below, identity, masked
from ..graph.indices import Index, Variable
from .frames import Frame
from .opcodes import opcode
from .statements import NO_STEP, Statements


class PrivateCopies:
    def __init__(self, frame: Frame, stores: Sequence[Store], thread: Variable) -> None:
        self._frame, self._thread = frame, thread
        self._copies: dict[Store, Buffer] = {}
        start = 0
        for number, store in enumerate(stores):
            form = store.buffer.type, store.buffer.storage_size
            self._copies[store] = frame.declare(f"copy{number}", *form, ONCHIP, start)
            start += round_up(store.buffer.nbytes, 16)

    def redirected(self, stores: Sequence[Store]) -> tuple[Store, ...]:
        def into_copy(store: Store) -> Store:
            return store._replace(node=dataclasses.replace(store.node, output=self._copies[store]))

        return tuple(into_copy(store) if store in self._copies else store for store in stores)

    def _for_each(self, write: Callable[[Statements, Store, Index, Expr], None]) -> Body:
        """`write` also takes a thread's element of a copy, and whether that exists."""
        body: Body = ()
        for store, copy in self._copies.items():
            step = Variable("I4", ceil_div(copy.storage_size, self._thread.size))
            out = Statements(self._frame, step, (NO_STEP,))
            offset = step.index * self._thread.size + self._thread.index
            write(out, store, offset, below(offset, copy.storage_size))
            out.close_loop()
            body += tuple(out.outside)
        return body

    def cleared(self) -> Body:
        def clear(out: Statements, store: Store, offset: Index, exists: Expr) -> None:
            neutral = identity(store.node.op, store.buffer.type)
            out.put(self._copies[store], offset, neutral, exists, offset.variables & {out.step})

        return (*self._for_each(clear), Statement(BARRIER)) if self._copies else ()

    def merged(self) -> Body:
        def merge(out: Statements, store: Store, offset: Index, exists: Expr) -> None:
            op, type = store.node.op, store.buffer.type
            value = masked(exists, self._copies[store].load(offset))
            when = out.condition(exists & value.ne(identity(op, type)))
            operands = out.element(store.buffer, offset, TRUE), out.value(value)
            atomic = out.statement(f"{ATOMIC}.{opcode(op, type)}", *operands, when=when)
            out.add(offset.variables & {out.step}, atomic)

        return (Statement(BARRIER), *self._for_each(merge)) if self._copies else ()
