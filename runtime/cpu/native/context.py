"""The view that native code has of the worker, block and warp that it is running."""

import copy

from ..ir import I32, PTR, Builder, Record, Type, Unit, Value
from .layout import BLOCK_HEADER, WARP_SIZE, Block, Fault, Launch, Status, Warp, Worker

PREFIX = "ptxgym_"


class Context:
    """A function whose first three arguments are a worker, a block and a warp."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.worker = Record(Worker, b.arguments[0])
        self.block = Record(Block, b.arguments[1])
        self.warp = Record(Warp, b.arguments[2])
        self.launch = Record(Launch, self.worker["launch"])
        self.arguments = b.arguments[3:]

    @classmethod
    def define(cls, unit: Unit, name: str, *more: Type) -> "Context":
        """Starts a function that returns an i32."""
        return cls(unit.function(PREFIX + name, I32, PTR, PTR, PTR, *more))

    def call(self, name: str, *arguments: Value | int, warp: Record | None = None) -> Value:
        pointers = (self.worker.pointer, self.block.pointer, (warp or self.warp).pointer)
        return self.b.call(PREFIX + name, I32, *pointers, *arguments)

    def call_or_fault(self, name: str, *arguments: Value | int, warp: Record | None = None) -> None:
        with self.b.when(self.call(name, *arguments, warp=warp).ne(Status.DONE), likely=False):
            self.b.ret(Status.FAULTED)

    def return_unless_done(self, status: Value) -> None:
        with self.b.when(status.ne(Status.DONE), likely=False):
            self.b.ret(status)

    def warp_at(self, index: Value) -> Record:
        offset = index.resize(64) * self.launch["warp_bytes"] + BLOCK_HEADER
        return Record(Warp, self.block.pointer.at(offset))

    def of_rank(self, rank: Value | int) -> "Context":
        """The same warp, at work on the memory of a block of its cluster."""
        apart = (rank - self.block["cluster_ctarank"]).resize(64, signed=True)
        other = copy.copy(self)
        other.block = Record(Block, self.block.pointer.at(apart * self.launch["block_bytes"]))
        return other

    @property
    def checking(self) -> Value:
        return self.launch["checking"].ne(0)

    @property
    def minds_unwritten(self) -> Value:
        return self.launch["races_only"].eq(0)

    @property
    def counting(self) -> Value:
        return self.launch["counting"].ne(0)

    @property
    def watching(self) -> Value:
        """Whether every access must take the general path."""
        return (self.launch["checking"] | self.launch["counting"]).ne(0)

    @property
    def shared(self) -> Value:
        return self.block.pointer.at(self.launch["shared_at"])

    @property
    def lane_ids(self) -> Value:
        return self.b.vector(I32, range(WARP_SIZE))

    def thread(self, lane: Value, warp: Record | None = None) -> Value:
        return (warp or self.warp)["index"] * WARP_SIZE + lane

    def stamped(self, lane: Value) -> Value:
        """The number by which the checker knows a thread, within its cluster."""
        return self.warp["entry"] * WARP_SIZE + lane

    def fault(self, kind: Fault | Value, line: Value | int, thread: Value) -> None:
        """Records a fault and returns from the function."""
        self.worker["fault"] = kind
        self.worker["fault_line"] = line
        self.worker["fault_thread"] = thread
        self.worker["fault_block"] = self.block["ctaid"]
        self.b.ret(Status.FAULTED)

    def fault_in(self, lanes: Value, kind: Fault, line: Value | int) -> None:
        """Faults in the first of `lanes`, if there is one."""
        with self.b.when(lanes.ne(0), likely=False):
            self.fault(kind, line, self.thread(lanes.intrinsic("cttz")))
