"""Fits the cost model to timings."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...compiler import Target
from ...compiler.scheduling.learned.estimated import Estimates
from ...compiler.scheduling.learned.matmuls import TilingFacts, attention_menu, matmul_menu
from ...compiler.scheduling.learned.menus import KERNEL_KINDS, REVISION, Menu
from ...compiler.scheduling.learned.networks import COSTS, COSTS_FILE, CostModel
from ...compiler.scheduling.learned.policy import ranked
from ...compiler.scheduling.learned.works import WorkFacts, work_menu
from ...envs.compiling.models.library import load_tasks
from ...envs.compiling.tasks import SPLITS
from ...envs.compiling.timings import TIMINGS_FILE, Timings, load_timings
from ...files import announced, check_writable
from ..common.torch_tools import one_thread
from .networks import Ensemble

MEMBERS, EPOCHS = 6, 100
_WIDTH, _BATCH, _MOST_STEPS = 128, 128, 16_000  # A batch has so many pairs.


class Timed(NamedTuple):
    """Some rows of one menu."""

    task: str
    menu: Menu
    rows: np.ndarray
    seconds: np.ndarray


def _menu_with(facts: Any, choices: list[tuple[int, ...]], target: Target) -> Menu:
    if isinstance(facts, WorkFacts):
        return work_menu(facts, target, [*dict.fromkeys([facts.rule, *choices])])
    if isinstance(facts, TilingFacts):
        return matmul_menu(facts, target, is_whole=True)
    return attention_menu(facts, target, is_whole=True)


def timed_menus(timings: Timings, split: str, whole_only: bool = False) -> Iterator[Timed]:
    """A row that was timed more than once has its median."""
    tasks = {*SPLITS[split], *(x.name for x in load_tasks().values() if x.split == split)}
    found, owners = defaultdict[Any, Any](lambda: defaultdict(list)), {}
    for task, facts, choice, seconds, is_whole in timings.rows:
        if task in tasks and (is_whole or not whole_only) and not isinstance(facts, Estimates):
            found[facts][choice].append(seconds)
            owners[facts] = task
    for facts, times in found.items():
        menu = _menu_with(facts, [*times], timings.target)
        matches = (menu.choices == np.array([*times])[..., None]).all(1)
        seconds, known = np.array([*map(statistics.median, times.values())]), matches.any(1)
        if known.any():
            yield Timed(owners[facts], menu, matches.argmax(1)[known], seconds[known])


class _Sample(NamedTuple):
    inputs: np.ndarray
    errors: np.ndarray  # of the plain estimate, as logarithms
    weights: np.ndarray


def _fitted(samples: list[_Sample], epochs: int) -> Ensemble:
    """What matters most is the difference between two good rows of one menu."""
    inputs, errors, weights = (
        torch.tensor(np.concatenate(x), dtype=torch.float32) for x in zip(*samples, strict=True)
    )
    sizes = torch.tensor([len(x.errors) for x in samples])
    counts, starts = (x.repeat_interleave(sizes) for x in (sizes, sizes.cumsum(0) - sizes))
    network = Ensemble(MEMBERS, inputs.shape[1], _WIDTH, _WIDTH)
    network.suit(inputs)
    steps = min(len(errors) * epochs // _BATCH, _MOST_STEPS * epochs // EPOCHS) + 10
    decay = min(1, 1200 / len(samples))  # With few menus, it would learn each by heart.
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=decay, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.15)
    for _ in range(steps):
        first = torch.randint(len(errors), (MEMBERS, _BATCH))
        rows = torch.cat(
            [first, starts[first] + (torch.rand(first.shape) * counts[first]).long()], 1
        )
        (a, b), (of_a, of_b) = (
            x.chunk(2, 1) for x in (network(inputs[rows]) - errors[rows], weights[rows])
        )
        loss = (_softened(a) * of_a + _softened(b) * of_b) / 4 + 2 * _softened(a - b) * of_a * of_b
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
        rates.step()
    return network


def _softened(error: torch.Tensor) -> torch.Tensor:
    return (error.square() + 0.03**2).sqrt()


def validated(costs: CostModel, timings: Timings) -> dict[str, dict[str, float]]:
    """By kind: the median error, and the share of the quickest timed row that the choices reach."""
    errors, shares = defaultdict[str, list[float]](list), defaultdict[Any, list[float]](list)
    for _, menu, rows, seconds in timed_menus(timings, "validation", whole_only=True):
        errors[menu.kind] += np.abs(np.log(costs.seconds(menu, rows) / seconds).mean(0)).tolist()
        totals = dict(zip(rows.tolist(), seconds + menu.later_seconds[rows], strict=True))
        if menu.rule in totals and len(totals) > 3:
            for name, row in {"rule": menu.rule, "model": ranked(costs, menu, totals)[0]}.items():
                shares[menu.kind, name].append(min(totals.values()) / totals[row])
    found = {kind: {"error": statistics.median(x)} for kind, x in errors.items()}
    for (kind, name), x in shares.items():
        found[kind][name] = statistics.geometric_mean(x)
    return found


def fit(out: Path, epochs: int = EPOCHS, seed: int = 0, data: Path | None = None) -> dict[str, Any]:
    """Fits to the training split's timings in `data`, which is `out` by default."""
    if epochs < 1:
        raise ValueError(f"epochs must be 1 or more, not {epochs}")
    timings, samples, arrays = load_timings(data or out), defaultdict[str, list[_Sample]](list), {}
    check_writable(out / COSTS_FILE)
    for _, menu, rows, seconds in timed_menus(timings, "train"):
        errors = np.log(seconds / menu.seconds[rows])
        samples[menu.kind].append(_Sample(menu.inputs(rows), errors, seconds.min() / seconds))
    if not samples:
        raise ValueError(f"{(data or out) / TIMINGS_FILE} has no timings of the training split")
    with one_thread(), torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for kind in (x for x in KERNEL_KINDS if x in samples):
            with announced(f"fitting {kind}"):
                weights = _fitted(samples[kind], epochs).state_dict(prefix=f"{kind}.")
                arrays |= {name: x.numpy() for name, x in weights.items()}
    fields = {"device": timings.device, "target": timings.target, "members": MEMBERS}
    fields |= {"kinds": [*samples], "timings": len(timings.rows), "epochs": epochs, "seed": seed}
    COSTS.write_arrays(out / COSTS_FILE, fields | {"revision": REVISION}, arrays)
    return fields | {"validation": validated(CostModel(out / COSTS_FILE), timings)}
