"""What fusion asks of an agent. `scheduling.rule.Rule` answers, and explains each question."""

from typing import NamedTuple, Protocol

from ..graph.problems import AttentionProblem, Contraction


class Cut(NamedTuple):
    """A map that can be stored, or computed again by each node that reads it."""

    elements: int
    evaluations: int  # if it is not stored
    readers: int
    weight: int  # about the instructions for one element
    loads: int
    bytes_read: int
    bytes_stored: int
    is_operand: bool  # of a matmul
    array: int = -1  # the id of its result, in the graph that the agent has studied


class Handover(NamedTuple):
    """An array that is stored for a convolution, and that the caller never sees."""

    elements: int
    size: int  # of an element
    channels_last: bool
    readers: int
    maker: Contraction | None  # whose epilogue stores it
    reader: Contraction
    array: int = -1


class Follower(NamedTuple):
    """A node that a matmul's epilogue may be able to take in. Each has its result's id."""

    matmul: int
    array: int
    reduces: bool


class Activation(NamedTuple):
    """An elementwise result of a forward pass that its backward pass needs."""

    operation: str
    bytes_stored: int
    bytes_read: int  # by the operation


class Rows(NamedTuple):
    """The rows that a reduction combines."""

    rows: int
    columns: int
    along_columns: bool  # whether a row's elements lie side by side
    size: int  # of an element


class Chain(NamedTuple):
    """Matmuls with an elementwise function between them, which could be one node of attention."""

    problem: AttentionProblem
    has_softmax: bool


class Agent(Protocol):
    def stores(self, cut: Cut) -> bool: ...
    def dequantises(self) -> bool: ...
    def turns(self, handover: Handover) -> bool: ...
    def fuses(self) -> bool: ...
    def finishes(self, rows: Rows) -> bool: ...
