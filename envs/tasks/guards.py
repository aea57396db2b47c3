"""The range guard: PTX that sends the inputs outside a task's ranges to the original function."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ...grammar import Body
from ...grammar.lowering import common_header
from ...runtime.toolchain import ToolError
from ..symbolic.values import Unsupported
from .ranges import Between, whole_types
from .sources.inlining import self_contained
from .sources.wrapping import compiled_baseline
from .task import Task
from .types import Field, FloatType, WordType

_SIGN = 1 << 31


def _beyond(bits: int, value: str, low: int, high: int) -> Iterator[str]:
    """One unsigned comparison tests both ends, of signed numbers too."""
    if low:
        yield f"sub.u{bits} %offset{bits}, {value}, {low % (1 << bits):#x};"
        value = f"%offset{bits}"
    yield f"setp.gt.or.u{bits} %outside, {value}, {high - low:#x}, %outside;"


def _float_tests(value: str, field: Field) -> Iterator[str]:
    """For a float in a word's top bits. Its bits are ordered as its size is, and NaN's are last."""
    below = 32 - field.bits

    def top(rank: int) -> int:
        """The largest word that holds a float of this rank's size."""
        return ((rank if rank >= 0 else ~rank) + 1 << below) - 1

    first, last = field.first, field.first + field.count - 1
    if first >= 0:
        yield from _beyond(32, value, first << below, top(last))
    elif last < 0:
        yield from _beyond(32, value, _SIGN | ~last << below, _SIGN | top(first))
    elif ~first == last:  # The card takes the absolute value for free.
        yield f"abs.f32 %offset32, {value};"
        yield f"setp.gtu.or.f32 %outside, %offset32, 0f{top(last):08x}, %outside;"
    else:
        yield f"setp.gt.or.s32 %outside, {value}, {top(last):#x}, %outside;"
        yield f"setp.gt.or.u32 %outside, {value}, {_SIGN | top(first):#x}, %outside;"


def _tests(word: str, type_: WordType) -> Iterator[str]:
    if not isinstance(type_, FloatType):
        yield from _beyond(32, word, int(type_.low), int(type_.high))
        return
    for at, field in enumerate(type_.fields):
        if field.bits == 16 and at == 0:
            yield f"shl.b32 %half, {word}, 16;"
            yield from _float_tests("%half", field)
        else:
            yield from _float_tests(word, field)


def range_test(task: Task) -> list[str]:
    """Statements that set `%outside` from `%in0`... There are none if no input can be outside."""
    wide = task.where.ends if isinstance(task.where, Between) else {}
    lines = []
    for at, (type_, whole) in enumerate(zip(task.inputs, whole_types(task), strict=True)):
        if at in wide:
            lines.append(f"mov.b64 %long, {{%in{at}, %in{at + 1}}};")
            lines += _beyond(64, "%long", *wide[at])
        elif at - 1 not in wide and type_.fields != whole.fields:
            lines += _tests(f"%in{at}", type_)
    registers = ".reg .pred %outside; .reg .b32 %offset32, %half; .reg .b64 %offset64, %long;"
    return [registers, "mov.pred %outside, 0;", *lines] if lines else []


@functools.lru_cache(maxsize=1)
def inline_original(task: Task, arch: int) -> Body | None:
    """The user's function or the task's baseline, if there is one that can be inlined."""
    if not (task.origin or task.baseline):
        return None
    try:
        return self_contained(task.origin.body if task.origin else compiled_baseline(task, arch))
    except (ToolError, Unsupported):
        return None


def branching(task: Task, body: Body, otherwise: str) -> Body:
    """Runs the body on inputs in range, and the other statements on all the rest."""
    lines = [*range_test(task), "@%outside bra outside_range;", "{", body.text, "}"]
    lines += ["bra after_guard;", "outside_range:", "{", otherwise, "}", "after_guard:"]
    return replace(body, text="\n".join(lines))


def guarded(task: Task, body: Body, arch: int) -> Body:
    """A program's body, which leaves the inputs outside the range to the original.

    Without an original, NaN is the one result that cannot mislead. Integers have no such value.
    """
    if not range_test(task):
        return body
    if original := inline_original(task, arch):
        body = replace(body, header=common_header(body.header, original.header))
        return branching(task, body, original.text)
    if not task.gives_floats:
        return body
    # All ones is NaN in each format.
    words = (x.word_range[1] if isinstance(x, FloatType) else 0 for x in task.outputs)
    return branching(
        task, body, "\n".join(f"mov.b32 %out{n}, {x:#x};" for n, x in enumerate(words))
    )
