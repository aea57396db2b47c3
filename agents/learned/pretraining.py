"""Teaches the policy to write a random program, given only what that program computes."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...files import FileError, check_writable
from ...runtime import open_device
from ...runtime.checks import check_count
from ..common.torch_tools import one_thread
from .episodes import Observation
from .hindsight import SIGNATURES, Hindsight
from .network import Policy, save_policy

STEPS, _BATCH, _RATE = 12_000, 384, 3e-3


def new_policy(words: Any, seed: int) -> Policy:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Policy(words)


def _batches(
    sources: list[Hindsight], rng: np.random.Generator
) -> Iterator[tuple[Observation, np.ndarray]]:
    """Takes turns among the signatures. No example comes twice."""

    def of(source: Hindsight) -> Iterator[tuple[Observation, np.ndarray]]:
        while examples := source.examples(rng):
            order = rng.permutation(len(examples[1]))
            for rows in np.array_split(order, max(1, len(order) // _BATCH)):
                yield Observation(*(part[rows] for part in examples[0])), examples[1][rows]

    streams = {source: of(source) for source in sources}
    while batches := [x for source in sources if (x := next(streams[source], None))]:
        yield from batches


def pretrain(
    out: str | os.PathLike[str],
    steps: int = STEPS,
    *,
    seed: int = 0,
    grammar: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Writes a policy to `out`, also after Ctrl-C, and returns the record of its training.

    `loss` is in nats a token on programs that it had not seen, and `prior_loss` is the prior's.
    """
    steps, seed = check_count("steps", steps), check_count("seed", seed, 0, 2**32 - 1)
    if Path(out).exists():
        raise FileError(f"{out} exists already: remove it, or choose another --out")
    check_writable(Path(out))
    device, rng, start = open_device("cpu"), np.random.default_rng(seed), time.monotonic()
    made = {x: Hindsight(list(x), device, grammar) for x in dict.fromkeys(map(tuple, SIGNATURES))}
    sources = [made[tuple(types)] for types in SIGNATURES]
    policy, untrained = (new_policy(sources[0].scorer.words, seed) for _ in range(2))
    optimizer, losses, priors = torch.optim.AdamW(policy.parameters(), _RATE, fused=True), [], []
    record: dict[str, Any] = {"steps": 0, "seed": seed}
    save_policy(Path(out), policy, sources[0].scorer, record)  # A bad path shows now, not later.
    try:
        with one_thread():
            for step, (observation, tokens) in zip(
                range(steps), _batches(sources, rng), strict=False
            ):
                optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 20, 1 - step / steps)
                loss = torch.nn.functional.nll_loss(policy(observation)[0], torch.tensor(tokens))
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
                optimizer.step()
                losses.append(loss.item())
                if step < 10 * len(sources):
                    priors.append(
                        -untrained(observation)[0][range(len(tokens)), tokens].mean().item()
                    )
                if progress and step % 500 == 0:
                    recent = np.mean(losses[-120:])
                    print(f"step {step:,} of {steps:,} | loss {recent:.3f}", file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"the policy so far is in {out}")
        raise
    finally:
        if losses and priors:
            record |= {"steps": len(losses), "loss": float(np.mean(losses[-10 * len(sources) :]))}
            record |= {"prior_loss": float(np.mean(priors))}
        save_policy(Path(out), policy, sources[0].scorer, record)
    return record | {"out": str(out), "seconds": time.monotonic() - start}
