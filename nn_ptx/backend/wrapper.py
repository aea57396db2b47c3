"""Writes the Python function that launches a plan's kernels, and allocates and frees arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ...compiler.codegen.kernels import Launch, arrays_of
from ...compiler.executable.memory import Arena
from ...compiler.graph.nodes import INPUT, RESULT, Node, View
from .operations import DTYPES
from .tracing import Passed


def _spelled(x: Any, layouts: dict[Node, View]) -> str:
    if isinstance(x, View):
        array, own = x.node.memory, (x.shape, x.strides, x.offset)
        whole = layouts.get(array, array.view)
        return f"{array}" if own == (whole.shape, whole.strides, 0) else f"view_of({array}, *{own})"
    if isinstance(x, Passed):
        return f"passed{x.position}"
    if isinstance(x, list | tuple):
        return f"[{', '.join(_spelled(item, layouts) for item in x)}]"
    if isinstance(x, torch.device):
        return f"torch.device({str(x)!r})"
    if isinstance(x, complex):
        return f"complex({x.real!r}, {x.imag!r})"
    if x is None or isinstance(
        x, int | float | str | torch.dtype | torch.layout | torch.memory_format
    ):
        return repr(x)
    raise NotImplementedError(f"an argument of {type(x).__name__} cannot be handed to PyTorch")


def write_wrapper(
    inputs: Sequence[Node | None],
    steps: Sequence[list[Launch] | Node],
    outputs: Sequence[Any],
    aliases: Mapping[Node, Node],
    arena: Arena,
) -> str:
    """`run` takes the inputs, and kernel n is `kernels[n]`. `aliases` lend arrays their memory."""
    views = [x for x in outputs if isinstance(x, View)]
    last = {array: step for step in steps for array in arrays_of(step)}
    last |= {view.node.memory: None for view in views}
    # An array that is returned whole is made in the shape in which it is returned.
    layouts = {
        x.node.memory: x
        for x in reversed(views)
        if x.is_whole and x.node.memory.kind not in (INPUT, RESULT)
    }
    handed = [*views, *(x for step in steps if isinstance(step, Node) for x in step.views)]
    indexed = {x for step in steps if isinstance(step, list) for x in arrays_of(step)}
    indexed |= {x.node for x in handed if x != x.node.view}
    devices: dict[str, int] = {}
    lines, made, launches = [], set(), 0

    if arena.offsets:
        devices[next(iter(arena.offsets)).device] = 0
        lines += [f"arena = empty0(({arena.size},), (1,), torch.uint8)", "start = arena.data_ptr()"]

    def pointer(array: Node) -> str:
        offset = arena.offsets.get(array)
        return f"{array}.data_ptr()" if offset is None else f"start + {offset}"

    def allocate(array: Node) -> None:
        if array in aliases and array not in made:
            lines.append(f"{array} = view_of({aliases[array]}, {array.shape}, {array.strides}, 0)")
        elif array.kind not in (INPUT, RESULT) and array not in made:
            view, number = (
                layouts.get(array, array.view),
                devices.setdefault(array.device, len(devices)),
            )
            lines.append(
                f"{array} = empty{number}({view.shape}, {view.strides}, {DTYPES[array.type]})"
            )
        made.add(array)

    for step in steps:
        tensors = [x for x in dict.fromkeys(arrays_of(step)) if x not in arena.offsets]
        for array in tensors:
            allocate(array)
        if isinstance(step, list):
            number = devices.setdefault(step[0].device, len(devices))
            pointers = "".join(f", {pointer(array)}" for array in arrays_of(step))
            lines.append(f"kernels[{launches}](stream{number}{pointers})")
            launches += 1
        else:
            lines += _call(step, layouts, indexed)
        if done := [x for x in tensors if last[x] is step]:
            lines.append(f"del {', '.join(map(repr, done))}")
    for view in views:
        allocate(view.node.memory)
    head = [
        f"empty{n}, current{n} = allocator({x!r}), stream_getter({x!r})" for x, n in devices.items()
    ]
    names = "".join(f"{node or f'passed{n}'}, " for n, node in enumerate(inputs))
    start = [
        f"[{names}] = inputs",
        "inputs.clear()",
        *(f"stream{n} = current{n}()" for n in devices.values()),
    ]
    body = "".join(f"    {x}\n" for x in (*start, *lines, f"return {_spelled(outputs, layouts)}"))
    return "\n".join([*head, f"def run(inputs):\n{body}"])


def _call(node: Node, layouts: dict[Node, View], indexed: Collection[Node]) -> list[str]:
    """The results that are `indexed` must be as PyTorch announced them."""
    function, arguments, keywords, results = node.detail
    given = [_spelled(x, layouts) for x in arguments]
    given += [f"**{{{name!r}: {_spelled(x, layouts)}}}" for name, x in keywords.items()]
    lines = [f"found = {function}({', '.join(given)})"]
    lines += ["found = found if isinstance(found, list | tuple) else [found]"]
    for n, x in enumerate(results):
        if x:
            layout = x.shape, x.strides, x.detail.dtype
            lines.append(f"{x} = conformed(found[{n}], *{layout}, {x in indexed})")
    return [*lines, "del found"]
