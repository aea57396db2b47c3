"""Trains a `SliceDetector`, with validation, checkpoints and resuming."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ...files import check_writable
from ...ptx_kernels.launching import shared_device
from ..tensors import reachable_by_torch
from ..trainer import DivergedError
from .checkpoint import Checkpoint, arrays_of
from .config import Config
from .data import Volumes, generate, read_volumes
from .model import Pool, SliceDetector
from .operator import pool_slices
from .predictions import predict, score

LAST, BEST = "last.npz", "best.npz"
_FREE_ON_RESUME = {"epochs", "device", "out", "data"}  # The data's digest is compared instead.
_L1_BETA = 0.02  # about a pixel of a small image


def _torch_device(name: str) -> str:
    return reachable_by_torch(shared_device(name)).location


def load_detector(path: str | os.PathLike[str], device: str = "auto") -> SliceDetector:
    """Loads a detector from a checkpoint, or from the best one in a run's folder."""
    path = Path(path, BEST) if Path(path).is_dir() else Path(path)
    return Checkpoint.load(path).detector(pool_slices).to(_torch_device(device)).eval()


def _split(config: Config) -> tuple[Volumes, Volumes]:
    if config.data:
        data = read_volumes(Path(config.data), labelled=True)
    else:
        data = generate(config.volumes, config.slices, [config.seed, 1])
    count = len(data.volumes)
    if count < 2:
        raise ValueError("training needs at least two volumes, since one is held out")
    order = np.random.default_rng([config.seed, 2]).permutation(count)
    held = min(max(round(config.validation * count), 1), count - 1)
    return data.take(order[held:]), data.take(order[:held])


def _start(config: Config, parts: tuple[Volumes, Volumes], resume: bool) -> Checkpoint:
    path, digest = Path(config.out, LAST), hashlib.sha256()
    for array in (array for part in parts for array in part):
        digest.update(np.ascontiguousarray(array).data)
    if not resume:
        if path.exists():
            raise ValueError(
                f"{config.out} holds a run: go on with --resume, or choose another out"
            )
        classes = max(int(part.labels.max()) for part in parts) + 1
        return Checkpoint(config, classes, digest.hexdigest(), 0, [], {})
    if not path.exists():
        raise ValueError(f"there is no {path} to resume")
    stored = Checkpoint.load(path)
    for name, before in dataclasses.asdict(stored.config).items():
        if name not in _FREE_ON_RESUME and before != getattr(config, name):
            raise ValueError(f"{name} was {before} in the run, and is now {getattr(config, name)}")
    if stored.data_digest != digest.hexdigest():
        raise ValueError("the data is not that of the run, so it cannot be resumed")
    return stored._replace(config=config)


def _loss(model: SliceDetector, batch: Volumes, box_weight: float) -> torch.Tensor:
    volumes, positions, labels, boxes = (
        torch.tensor(x, device=model.normalisation.device) for x in batch
    )
    logits, found = model(volumes, positions)
    of_boxes = functional.smooth_l1_loss(found, boxes, beta=_L1_BETA)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) + box_weight * of_boxes


def _merit(epoch: dict[str, float]) -> float:
    return epoch["accuracy"] + epoch["mean_iou"]


def train(
    config: Config,
    resume: bool = False,
    *,
    pool: Pool = pool_slices,
    on_step: Callable[[int, int, float], None] = lambda *_: None,
    on_epoch: Callable[[dict[str, float]], None] = lambda _: None,
) -> list[dict[str, float]]:
    """Trains a detector. Returns each epoch's mean loss, and held-out accuracy and mean IoU.

    It writes last.npz after each epoch and on Ctrl-C, and best.npz after the best epoch so far.
    `on_step` gets the steps done, their total and the loss.
    """
    check_writable(Path(config.out) / LAST)
    place, (data, held_out) = _torch_device(config.device), _split(config)
    state, folder = _start(config, (data, held_out), resume), Path(config.out)
    folder.mkdir(parents=True, exist_ok=True)
    model = state.detector(pool).to(place)
    if not state.arrays:
        model.normalisation[:] = torch.tensor(
            [data.volumes.mean(dtype=float), data.volumes.std(dtype=float) or 1]
        )
    adam = torch.optim.Adam(model.parameters(), config.lr)
    state.restore(model, adam)
    in_epoch = math.ceil(len(data.volumes) / config.batch_size)
    total, history = config.epochs * in_epoch, list(state.history)
    try:
        for epoch in range(len(history), config.epochs):
            order = np.random.default_rng([config.seed, 3, epoch]).permutation(len(data.volumes))
            losses = state.arrays["losses"].tolist() if state.step > epoch * in_epoch else []
            for step in range(state.step, (epoch + 1) * in_epoch):
                start = step % in_epoch * config.batch_size
                loss = _loss(
                    model, data.take(order[start : start + config.batch_size]), config.box_weight
                )
                losses.append(loss.item())
                if not math.isfinite(losses[-1]):
                    raise DivergedError(f"the loss turned NaN at step {step + 1}: lower lr")
                adam.param_groups[0]["lr"] = config.lr * (1 + math.cos(math.pi * step / total)) / 2
                adam.zero_grad()
                loss.backward()
                adam.step()
                # A copy after every step, so that Ctrl-C never saves half an update.
                arrays = arrays_of(model, adam) | {"losses": np.array(losses)}
                state = state._replace(step=step + 1, arrays=arrays)
                on_step(step + 1, total, losses[-1])
            found = {"epoch": epoch + 1, "loss": float(np.mean(losses))}
            history = [*history, found | score(predict(model, held_out), held_out)]
            finished = state._replace(history=history)
            if max(history, key=_merit) is history[-1]:
                finished.save(folder / BEST)
            (state := finished).save(folder / LAST)
            on_epoch(history[-1])
    except KeyboardInterrupt as interrupt:
        if state.arrays:
            state.save(folder / LAST)
            interrupt.add_note(
                f"step {state.step} is saved in {folder / LAST}: go on with --resume"
            )
        raise
    return history
