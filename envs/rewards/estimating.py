"""Counts a right answer's work at the problem's own sizes, by running a few of its blocks.

Nothing checks those blocks' results. So they must do as much of the problem's work as the checked
run did, or else the estimate grows by what is missing.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from ...runtime import LaunchError
from ...runtime.isolated import Call, Counts
from ..answers.answer import Answer, Program
from ..checking.kernel_verifier import KernelVerifier, explaining
from ..checking.verdict import Speed
from ..tasks.kernel_task import KernelTask, Sizes
from . import h100

_STRATA, _FUEL = 12, 8_000_000  # blocks besides the first and the last; instructions of one
_TELLING_SAMPLES = 4  # If so many blocks store equally much, the others are taken to do so too.
_OF_A_BLOCK = ("registers", "shared_bytes", "is_finished")  # The other counts add up.
_MOST_DEFICIT, _NOTED_DEFICIT = 1e9, 1.5


class Profile(NamedTuple):
    loads: list[h100.Load]
    deficit: float  # the work that is needed, over what was seen. It is at least 1.

    def seconds(self, weights: h100.Weights = h100.Weights()) -> float:  # noqa: B008
        return self.deficit * sum(h100.seconds(x, weights) for x in self.loads)


def floor_seconds(task: KernelTask) -> float:
    return h100.floor_seconds(
        task.nbytes(task.shapes.arrays, task.sizes), task.products(task.sizes)
    )


def estimated(task: KernelTask, profile: Profile) -> Speed:
    note = ""
    if profile.deficit > _NOTED_DEFICIT:
        note = (
            f"at {dict(task.sizes)} it was seen to do only {1 / profile.deficit:.2g} of the work, "
            "and the estimate allows for that"
        )
    return Speed(profile.seconds(), {"the roofline": floor_seconds(task)}, h100.NAME, True, note)


def _chosen_blocks(count: int, rng: np.random.Generator) -> list[int]:
    """Chooses blocks to sample, the most useful first: a middle one, both ends, then others."""
    edges = np.linspace(1, count - 1, _STRATA + 1) if count > 2 else np.zeros(0)
    middle = rng.permutation(rng.uniform(edges[:-1], edges[1:])).astype(int).tolist()
    return list(dict.fromkeys([*middle[:1], 0, count - 1, *middle])) if count else []


def _summed(samples: list[Counts], shares: list[float]) -> Counts:
    sums = {name: np.dot(shares, [x[name] for x in samples]).tolist() for name in samples[0]}
    return sums | {name: samples[-1][name] for name in _OF_A_BLOCK}


def _grid_counts(blocks: list[int], count: int, samples: list[Counts]) -> Counts:
    """Scales the samples up to the grid. The first and the last block each count only once."""
    at_end = [x in (0, count - 1) for x in blocks[: len(samples)]]
    inner = at_end.count(False)
    each = (count - sum(at_end)) / inner if inner else count / len(samples)
    return _summed(samples, [1 if x and inner else each for x in at_end])


def _work(task: KernelTask, sizes: Sizes) -> dict[str, int]:
    """Returns the least loads, stores and products of an answer that takes no short cut."""
    loaded, stored = task.nbytes(task.inputs, sizes), task.nbytes(task.outputs, sizes)
    return {"loaded_bytes": loaded, "stored_bytes": stored, "products": task.products(sizes)}


def _load(
    task: KernelTask, program: Program, call: Call, counts: Counts, busiest: float
) -> h100.Load:
    sizes = program.nbytes(task)
    used = {x for x in call.arguments if isinstance(x, str)}
    footprint, written = sum(sizes[x] for x in used), sum(sizes[x] for x in used - set(task.inputs))
    return h100.Load(
        counts, math.prod(call.grid), busiest, math.prod(call.block), footprint, written
    )


def sampled(
    verifier: KernelVerifier, answer: Answer, sizes: Sizes, checked: Sizes
) -> list[tuple[list[int], list[Counts]]]:
    """For each call, some blocks and their counts. They read values drawn at `checked` sizes."""
    task, program = verifier.task, answer.at(sizes)
    rng = np.random.default_rng(zlib.crc32(program.ptx.encode()))  # so that a reward repeats
    blocks = [_chosen_blocks(math.prod(x.grid), rng) for x in program.calls]
    inputs = zip(task.inputs, task.draw(np.random.default_rng(0), checked), strict=True)
    values = {name: x.ravel()[:4096] for name, x in inputs}
    values |= {name: np.zeros(4, task.dtype(name)) for name in task.outputs}
    arrays = {name: (x, math.prod(task.shape(name, sizes))) for name, x in values.items()}
    arrays |= {
        name: (np.zeros(4, dtype), count) for name, (dtype, count) in program.scratch.items()
    }
    if not answer.is_compiled_once and checked != sizes:
        verifier.worker.load(program.ptx, *program.entries)
    with explaining(answer, program, sizes):
        samples = verifier.worker.sample(arrays, program.calls, blocks, _FUEL)
    return list(zip(blocks, samples, strict=True))


def profile_of(verifier: KernelVerifier, answer: Answer, checked: Sizes) -> Profile:
    """Profiles an answer that the verifier has just accepted, last at the `checked` sizes."""
    task, program = verifier.task, answer.at(verifier.task.sizes)
    small, own = _work(task, checked), _work(task, task.sizes)
    growth = max(task.elements(task.sizes), own["products"]) / max(
        task.elements(checked), small["products"]
    )
    try:
        all_samples = sampled(verifier, answer, task.sizes, checked)
    except LaunchError as error:
        if not (program.scratch and error.line):
            raise
        # Scratch arrays are not whole in a sample, so the fault may be ours.
        pairs = zip(program.calls, verifier.counts, strict=True)
        return Profile([_load(task, program, call, counts, 1) for call, counts in pairs], growth)
    loads, most_stored = [], 0.0
    for call, (chosen, samples), before in zip(
        program.calls, all_samples, verifier.counts, strict=True
    ):
        if not samples:
            continue
        counts = _grid_counts(chosen, count := math.prod(call.grid), samples)
        busy_blocks = max(1, counts["steps"] / max(1, *(x["steps"] for x in samples)))
        stored = {x["stored_bytes"] for x in samples}
        is_even = len(stored) == 1 and len(samples) >= min(count, _TELLING_SAMPLES)
        most_stored += count * max(stored) * (1 if is_even else 2)  # Other blocks may store more.
        if not counts["is_finished"]:  # It goes on as it began, until it has done its work.
            measure = "loaded_bytes" if counts["loaded_bytes"] else "steps"
            counts = _summed([counts], [max(1, growth * before[measure] / max(counts[measure], 1))])
            counts["warp_steps"], most_stored = before["warp_steps"], math.inf
        loads.append(_load(task, program, call, counts, busy_blocks))
    if most_stored < own["stored_bytes"] and not program.scratch or not loads:
        raise LaunchError(
            f"at {dict(task.sizes)}, its blocks write at most {most_stored:,.0f} of the outputs' "
            f"{own['stored_bytes']:,} bytes"
        )
    deficit = 1.0
    for name in own if all(x.counts["is_finished"] for x in loads) else ():
        share = min(1, sum(x[name] for x in verifier.counts) / max(small[name], 1))
        deficit = max(deficit, share * own[name] / max(sum(x.counts[name] for x in loads), 1))
    return Profile(loads, min(deficit, _MOST_DEFICIT))
