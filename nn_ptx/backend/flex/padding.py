"""Pads the arguments of `flex_attention` to a bucket, so that its lengths are run-time sizes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ....ptx_kernels.launching import ceil_div
from ..sizes.movement import at_run_time
from ..sizes.operators import alike_heads, fixed
from ..sizes.padded import Padded, Padder
from ..sizes.symbolic import Step
from ..sizes.table import pads
from .calls import Arguments
from .lowering import has_lists


def _for_all_blocks(pad: Padder, x: Padded, queries: Padded, blocks: int) -> Padded:
    """One of a block mask's lists. It lists nothing for the samples and blocks in the padding."""
    pairs = zip(x.axes[:2], queries.axes, strict=False)
    axes = *(own if own.size == 1 else axis for own, axis in pairs), pad.axis(blocks), *x.axes[3:]
    return pad.mapped(axes, x.tensor, lambda i: pad.read(x, i, range(len(axes))))


@pads("ptxgym.flex_attention")
def _padded(
    pad: Padder, step: Step, tensors: Sequence[Padded], numbers: Sequence[Any], call: str
) -> Any:
    # The user's functions see every index, so no axis may have holes.
    tensors = [dataclasses.replace(pad.plain(x)) for x in tensors]
    given = Arguments.of(tensors, numbers, call)
    fixed(*given.granule, given.scale)
    heads, _ = alike_heads(pad, given.heads, None, True)
    changed = dict(zip(map(id, given.heads), heads, strict=True))
    changed[id(given.heads[2])] = pad.cleared(heads[2], [2])
    if given.saved:
        dims = (
            None if step.results[3:] else [2]
        )  # A learned tensor's gradient sums the samples too.
        changed = {key: pad.cleared(x, dims) for key, x in zip(changed, heads, strict=True)}
        for x, fill in zip(given.saved, (0, -math.inf, 0, 0), strict=True):
            if x:
                fitted = pad.fitted(x, (*heads[0].axes[:3], *x.axes[3:]))
                changed[id(x)] = pad.cleared(fitted, dims, fill)
    for lists, held, height in zip((given.lists[:4], given.lists[4:]), heads, given.granule):  # noqa: B905
        if has_lists(lists, given.granule):
            lines = held.axes[2]
            pad.arguments.require(lists[0].axes[2].size * height >= lines.size)
            for x in filter(None, lists):
                changed[id(x)] = _for_all_blocks(pad, x, heads[0], ceil_div(lines.room, height))
    tensors = [changed.get(id(x), x) for x in tensors]
    axes = [axis for x in tensors for axis in x.axes]
    results = pad.run(step.op, tensors, [at_run_time(pad, x) for x in numbers], call, within=axes)
    return pad.labelled(step, results, heads)
