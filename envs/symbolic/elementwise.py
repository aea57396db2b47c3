"""A module's `apply` as one expression for each output, for one thread."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...grammar.ptx import syntax
from .execution import Execution
from .facts import Facts
from .memory import Fault, Region
from .paths import Path
from .values import Value, binary, constant, extract, resized, symbol

_LARGEST = 2**31 - 1
SPECIALS = {
    "%ctaid.x": symbol("%ctaid.x", Facts(32, 0, _LARGEST)),
    "%ntid.x": symbol("%ntid.x", Facts(32, 1, 1024)),
    "%tid.x": symbol("%tid.x", Facts(32, 0, 1023)),
}
INDEX = binary("add", binary("mul", SPECIALS["%ctaid.x"], SPECIALS["%ntid.x"]), SPECIALS["%tid.x"])
COUNT = symbol("n", Facts(32, 1, _LARGEST))


class Unrolled(NamedTuple):
    outputs: list[Value]
    faults: list[Fault]
    unbounded: bool  # If so, the outputs say nothing.
    lookups: dict[Region, list[int]]
    loops: bool


def inputs_within(ranges: Sequence[tuple[int, int]]) -> list[Value]:
    return [symbol(f"input{at}", Facts(32, *ends)) for at, ends in enumerate(ranges)]


def unroll(
    module: syntax.Module,
    inputs: Sequence[Value],
    can_hold: Callable[[Path], bool] | None = None,
    idle: bool = False,
) -> Unrolled:
    """With `can_hold` it is for any thread, and otherwise for the first.

    An `idle` thread is past the last element, so no part of any array is its own.
    """
    entry, index, count, specials = module.functions["apply"], INDEX, COUNT, SPECIALS
    if can_hold is None:
        index, count = constant(32, 0), constant(32, 1)
        specials = {"%ctaid.x": index, "%tid.x": index, "%ntid.x": count}
    start, size = binary("mul", resized(index, 64), 4), 0 if idle else 4

    def array(at: int) -> Region:
        if at >= len(inputs):
            return Region(f"output {at - len(inputs)}", "global", size, 4, start=start)
        return Region(
            f"input {at}", "global", size, 4, lambda x: extract(inputs[at], 8 * x, 8), False, start
        )

    arrays = [array(at) for at in range(len(entry.parameters) - 1)]
    execution = Execution(module, specials, can_hold or (lambda _: True))
    state, _ = execution.run(entry, [*(x.pointer() for x in arrays), count])
    memory = execution.memory
    outputs = [memory.whole(state, x) for x in arrays[len(inputs) :] if not idle]
    return Unrolled(outputs, memory.faults, execution.unbounded, memory.lookups, execution.loops)
