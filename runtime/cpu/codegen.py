"""Emits the function that runs a kernel for one warp, and moves its lanes from piece to piece.

The function starts at a given piece with the lanes in `warp.mask`. Lanes that a branch leaves
behind become `ready`, each with its place, and the earliest place runs next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .compiler.costs import costs_of
from .compiler.decisions import Decisions
from .compiler.divergence import Divergence
from .compiler.fragments import Fragments
from .compiler.harmless import check_updates_under_guard, with_guesses_volatile
from .compiler.linear import linear_result, remember_result
from .compiler.op import Op, Running
from .compiler.pieces import Piece, cut
from .compiler.registers import RegisterFile
from .compiler.runs import LONGEST_RUN, joined
from .compiler.steps import FlatKernel, Special
from .compiler.strides import Strides
from .ir import I32, I64, PTR, Unit, Value
from .native.addresses import SIZES
from .native.context import Context
from .native.layout import START, WARP_SIZE, Fault, Status, padded
from .ops import emit_step, waiting

KERNEL_SYMBOL = "ptxgym_kernel"
_SPINS_BEFORE_YIELD = 8
_BLOCK_STEPS = 32
_STACK_FRAMES = 256  # how deep a recursion can go
_MAX_STACK_BYTES = 128 << 10


@dataclass(frozen=True)
class CompiledKernel:
    warp_bytes: int
    static_shared_bytes: int
    local_bytes: int
    sites: int
    shared_grain: int  # the bytes that the checker follows as one
    registers: int
    pieces: Sequence[Sequence[float]]  # the `Costs` of each, if the kernel counts its passes
    decisions: Sequence[int]  # the line of each, likewise


def emit_kernel(
    unit: Unit, kernel: FlatKernel, parameters: int, counts: bool = False
) -> CompiledKernel:
    pieces, unreached = cut(with_guesses_volatile(kernel.body))
    costs = [costs_of(piece) for piece in pieces] if counts else []
    check_updates_under_guard(pieces)
    for piece in pieces:
        piece.steps = joined(piece.steps)
    emitter = _Emitter(unit, kernel, parameters, pieces, counts)
    running = emitter.emit()
    if unreached:
        _check_only(kernel, parameters, unreached)
    stack = min(kernel.frame_bytes * _STACK_FRAMES, _MAX_STACK_BYTES) * kernel.recursive
    return CompiledKernel(
        padded(running.registers.size),
        kernel.static_shared_bytes,
        kernel.frame_bytes + stack,
        running.sites,
        running.shared_grain,
        emitter.divergence.most_live_words if counts else 0,
        costs,
        emitter.decisions.lines,
    )


def _check_only(kernel: FlatKernel, parameters: int, pieces: list[Piece]) -> None:
    """Dead code is not compiled, but an unsupported instruction in it is still refused."""
    dead = Piece([step for piece in pieces for step in piece.steps], index=0)
    _Emitter(Unit(), kernel, parameters, [dead]).emit()


class _Emitter:
    def __init__(
        self,
        unit: Unit,
        kernel: FlatKernel,
        parameters: int,
        pieces: list[Piece],
        counts: bool = False,
    ) -> None:
        self._counts = counts
        self.b = b = unit.function(KERNEL_SYMBOL, I32, PTR, PTR, PTR, I32)
        self.c, self.pieces = Context(b), pieces
        self.warp, self.divergence = self.c.warp, Divergence(pieces)
        self.fragments = Fragments(step for piece in pieces for step in piece.steps)
        self.decisions = Decisions([x for piece in pieces for x in piece.all_steps if counts])
        self.labels = [b.label() for _ in pieces]
        self.dispatch, self.pick = b.label(), b.label()
        self.mask = b.variable(self.warp["mask"])
        self.next_place = b.variable(self.warp["next_place"])
        self.place = b.variable(self.c.arguments[0])
        self.entered: set[int] = set()  # the pieces that the dispatcher can be asked for
        registers = RegisterFile(self.warp.pointer, self.divergence)
        scratch = b.buffer(8 * WARP_SIZE), b.buffer(LONGEST_RUN * max(SIZES) * WARP_SIZE)
        sources = {x for piece in pieces for step in piece.steps for x in step.sources}
        is_flat = sources.isdisjoint([Special("%tid.y"), Special("%tid.z")])
        strides = Strides(kernel.row_threads % WARP_SIZE == 0 if kernel.row_threads else is_flat)
        mask = self.mask.get()
        self.running = Running(self.c, kernel, registers, parameters, mask, *scratch, strides)

    def emit(self) -> Running:
        b, warp = self.b, self.warp
        with b.when(self.place.get().eq(START)):
            # What a register holds before its first write is zero, whatever ran here before.
            for register in self.divergence.read_before_written:
                self.running.registers.clear(register)
            self._spend(sum(len(piece.steps) for piece in self.pieces))
            b.jump(self.labels[0])
        b.jump(self.dispatch)
        for piece in self.pieces:
            b.begin(self.labels[piece.index])
            self._piece(piece)
        b.begin(self.pick)
        with b.when(warp["ready"].eq(0)):
            b.ret(Status.DONE)
        self.place.set(self.c.call("pick"))
        self.mask.set(warp["mask"])
        self.next_place.set(warp["next_place"])
        b.begin(self.dispatch)
        cases = {index: self.labels[index] for index in sorted(self.entered)}
        b.switch(self.place.get(), cases, self.labels[0])
        return self.running

    def _piece(self, piece: Piece) -> None:
        running = self.running
        running.mask = mask = self.mask.get()
        running.members_apart = self.divergence.follows_split_meeting(piece)
        running.remembered.clear()
        running.registers.forget()
        if self._counts and piece.all_steps:
            with self.b.when(self.c.counting, likely=False):
                self.c.call("count_pass", piece.index, len(piece.all_steps), mask)
        for number, step in enumerate(piece.steps, 1):
            if not number % _BLOCK_STEPS:
                self._end_block()
            op = Op(running, step)
            self.fragments.follow(op)
            form = linear_result(op)
            with self.decisions.following(op):
                emit_step(op)
            remember_result(op, form)
            running.strides.follow(step)
        running.registers.write_back(piece, mask)
        if piece.loop_steps:
            self._latch(piece, mask)
        elif piece.end is None and piece.targets:
            self._go(piece, piece.targets[0], mask)
        elif piece.end is None or piece.end.opcode == "exit":
            self._exit(mask)
            self._leave(piece)
        else:
            op = Op(running, piece.end)
            ends = {"bra": self._branch, "brx": self._indexed, "bar": self._barrier}
            ends.get(op.opcode, self._meet)(piece, op, mask)
            op.finish()

    def _end_block(self) -> None:
        """With a branch that is never taken. LLVM's time is quadratic in a block's length."""
        with self.b.when(self.c.worker.address("fault").load(I32, volatile=True).ne(0), False):
            self.b.ret(Status.FAULTED)

    def _spend(self, fuel: int) -> Value:
        left = self.c.worker["fuel"] - self.b.constant(I64, fuel)
        self.c.worker["fuel"] = left
        return left

    def _exit(self, lanes: Value) -> None:
        self.warp["alive"] &= ~lanes

    def _leave(self, piece: Piece) -> None:
        """Goes on with other lanes, now that these have exited or are waiting."""
        if self.divergence.others_ready(piece):
            self.b.jump(self.pick)
        self.b.ret(Status.DONE)

    def _hold(self, state: str, lanes: Value, target: Piece, alone: bool = False) -> None:
        """Leaves lanes at a piece. `alone` says that the warp has no other living lanes."""
        self.entered.add(target.index)
        self.warp[state] |= lanes
        if alone:
            self.warp["place"] = target.index
        else:
            self.c.call("set_place", lanes, target.index)

    def _park(self, lanes: Value, target: Piece) -> None:
        if target.only_exits:
            self._exit(lanes)
        else:
            self._hold("ready", lanes, target)

    def _go(self, piece: Piece, target: Piece, mask: Value) -> None:
        if self.divergence.others_ready(piece) and not target.only_exits:
            with self.b.when(self.next_place.get().le(target.index)):
                self._hold("ready", mask, target)
                self.b.jump(self.pick)
        if target.only_exits:
            self._exit(mask)
            self._leave(piece)
        self.b.jump(self.labels[target.index])

    def _branch(self, piece: Piece, op: Op, mask: Value) -> None:
        op.has("uni")
        op.expect(1)
        self.decisions.follow_branch(op)
        if op.guard is None:
            self._go(piece, piece.targets[0], mask)
            return
        taken = op.lanes
        with self.b.when(taken.ne(0) if not op.guard.type.lanes else taken.eq(mask)):
            self._go(piece, piece.targets[0], mask)
        if op.guard.type.lanes:
            with self.b.when(taken.ne(0)):
                self._park(taken, piece.targets[0])
                self._park(mask & ~taken, piece.targets[1])
                self.b.jump(self.pick)
        self._go(piece, piece.targets[1], mask)

    def _indexed(self, piece: Piece, op: Op, mask: Value) -> None:
        b = self.b
        op.need("idx")
        op.has("uni")
        index = op.read(op.operands[0], "u32")
        beyond = index.ge(len(piece.targets)).to_mask() & mask
        self.c.fault_in(beyond, Fault.BAD_TARGET, op.step.line)
        first = index.lane(mask.intrinsic("cttz"))
        if index.type.lanes:
            with b.when((index.ne(first).to_mask() & mask).ne(0)):
                for number, target in enumerate(piece.targets):
                    self._park(index.eq(number).to_mask() & mask, target)
                b.jump(self.pick)
        cases = {number: b.label() for number in range(len(piece.targets))}
        b.switch(first, cases, cases[0])
        for number, target in enumerate(piece.targets):
            b.begin(cases[number])
            self._go(piece, target, mask)

    def _latch(self, piece: Piece, mask: Value) -> None:
        b, warp, head = self.b, self.warp, piece.targets[0]
        left = self._spend(piece.loop_steps)
        if piece.polls:
            warp["spins"] += 1
            with b.when(warp["spins"].ge(_SPINS_BEFORE_YIELD)):
                self._hold("yielded", mask, head)
                self._leave(piece)
        with b.when(left.le(0, signed=True), likely=False):
            self._hold("ready", mask, head)
            b.ret(Status.PAUSED)
        b.jump(self.labels[head.index])

    def _barrier(self, piece: Piece, op: Op, mask: Value) -> None:
        alone = not self.divergence.is_split(piece)
        if alone and waiting.is_plain_barrier(op):
            self.entered.add(piece.targets[0].index)
            self.warp["place", 0], self.warp["wait_line"] = piece.targets[0].index, op.step.line
            self.b.ret(Status.SYNCED)
            return
        waiting.describe_barrier(op)
        self._hold("at_barrier", mask, piece.targets[0], alone)
        self._leave(piece)

    def _meet(self, piece: Piece, op: Op, mask: Value) -> None:
        if self.divergence.is_split(piece):
            with self.b.when(waiting.deposit(op), likely=False):
                self._hold("at_sync", mask, piece.targets[0])
                self._leave(piece)
        self.b.jump(self.labels[piece.targets[0].index])
