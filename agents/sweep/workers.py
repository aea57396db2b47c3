"""Opens the workers that a command's options ask for."""

from contextlib import AbstractContextManager
from pathlib import Path

from .cluster import ray_workers
from .pool import Worker, local_workers


def opened_workers(
    ray: str | None, out: Path, device: str, threads: int, most: int | None, sharing: int = 1
) -> AbstractContextManager[tuple[str, list[Worker]]]:
    """`sharing` of them use each GPU."""
    if ray is None:
        return local_workers(device, threads, most, sharing)
    return ray_workers(ray, out, device, threads, most, sharing)
