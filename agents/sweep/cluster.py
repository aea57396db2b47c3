"""Workers on a Ray cluster."""

import contextlib
import functools
import importlib
import logging
import os
import secrets
import site
import socket
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...files import write_text
from ...runtime import DeviceError
from ...runtime.device import usable_cores
from .nodes import Node, Parcel, bring_back
from .pool import TRIES, Job, Lost, Worker, local_gpus, local_workers

_HOMES: tuple[str, ...] = ("HOME", "USERPROFILE")


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise ValueError("--ray needs Ray: run pip install '.[ray]'") from None


def private_environment(home: Path) -> dict[str, str]:
    """In it, Ray listens on loopback only, and speaks to nothing outside this machine.

    Even with statistics off, Ray says so to its server. It also asks the clouds' metadata services
    where it runs, unless the home folder has a cluster's settings, so it gets a home that does.
    """
    write_text(home / "ray_bootstrap_config.yaml", "{}\n")
    write_text(token := home / ".ray" / "auth_token", secrets.token_hex(32))
    token.parent.chmod(0o700)
    token.chmod(0o600)
    return dict.fromkeys(_HOMES, str(home)) | {
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
    }


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _check_address(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("use local, auto or HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise ValueError(f"no Ray cluster answers at {address}: {error}") from None


@contextlib.contextmanager
def _connected(address: str, device: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Ray, and changes for its workers' environment. A caller's connection is used as it is."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        changes, undone = {"RAY_USAGE_STATS_ENABLED": "0"}, dict[str, str]()
        if address == "local":
            changes = private_environment(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            undone = dict.fromkeys(_HOMES, str(Path.home()))
            options |= {"num_cpus": usable_cores(), "num_gpus": len(local_gpus(device))}
            options |= {"include_dashboard": False, "object_store_memory": 256 << 20}
        elif address != "auto":
            _check_address(address)
        with _environment(changes):
            if not (ray := _import_ray()).is_initialized():
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, **options)
                except (OSError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
                    raise ValueError(f"cannot use Ray at {address}: {error}") from None
        yield ray, undone


class _Remote:
    def __init__(self, ray: Any, make_actor: Any, mark: Path) -> None:
        self._ray, self._make_actor, self._mark = ray, make_actor, mark
        self._actor: Any = None
        self._stopped, self._ready, self._lock = False, False, threading.Lock()

    def _failure(self) -> str:
        try:
            self._ray.get(self._actor.ping.remote())
        except self._ray.exceptions.RayError as error:
            self._ready = False
            return str(error).strip().splitlines()[-1]
        self._ready = True
        return ""

    def wait_until_ready(self) -> None:
        """A worker takes no job before it has its resources, which others may be holding."""
        cause = ""
        for _ in range(TRIES):
            with self._lock:
                if self._ready or self._stopped:
                    return
                self._actor = self._make_actor()
            cause = self._failure()
        if not self._ready:
            raise DeviceError(f"no worker starts on Ray, whose nodes all need ptxgym: {cause}")

    def run(self, job: Job) -> Lost | None:
        if cause := self._failure():
            return Lost(cause, begun=False)
        try:
            lost, files = self._ray.get(self._actor.run.remote(Parcel.of(job, self._mark)))
        except self._ray.exceptions.RayError as error:
            self._ready = False
            return Lost(str(error).strip().splitlines()[-1])
        if files:
            bring_back(files, Path(job.folder))
        return lost

    def interrupt(self) -> None:
        with self._lock:
            self._stopped = True
            if self._ready:
                self._actor.interrupt.remote()

    def close(self) -> None:
        with self._lock:
            self._stopped = True
            if self._ready:
                self._ray.wait([self._actor.close.remote()], timeout=5)
            if self._actor:
                self._ray.kill(self._actor)


class Actors(NamedTuple):
    ray: Any
    kind: str  # of device
    start: Callable[[], Any]  # returns a new actor
    wanted: int


@contextlib.contextmanager
def ray_actors(
    address: str,
    device: str,
    threads: int,
    most: int | None,
    actor: type,
    *arguments: Any,
    sharing: int = 1,
) -> Iterator[Actors]:
    """Each `actor` gets the arguments, the kind of device, and changes to its environment."""
    if ":" in device:
        raise ValueError(f"Ray hands out the cards, so use --device cuda and not {device}")
    with _connected(address, device) as (ray, environment):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        kind = "cuda" if gpus or device == "cuda" else "cpu"
        if kind == "cuda":
            room, lacking = gpus * sharing, "GPU"
            needs = {"num_gpus": 10_000 // sharing / 10_000, "num_cpus": 1}
        else:
            room = sum(int(node.get("CPU", 0)) // threads for node in nodes)
            needs, lacking = {"num_cpus": threads}, f"node with {threads} cores"
        if not (room or most):
            raise DeviceError(f"the cluster has no {lacking}; with --workers it would wait for one")
        actors = ray.remote(max_concurrency=2, scheduling_strategy="SPREAD", **needs)(actor)
        start = functools.partial(actors.remote, *arguments, kind, environment)
        yield Actors(ray, kind, start, most or room)


@contextlib.contextmanager
def opened_workers(
    address: str | None, out: Path, device: str, threads: int, most: int | None, sharing: int = 1
) -> Iterator[tuple[str, list[Worker]]]:
    """Without an address they are local. If a cluster has no room for `most`, the rest wait."""
    if address is None:
        yield local_workers(device, threads, most, sharing)
        return
    with ray_actors(address, device, threads, most, Node, sharing=sharing) as actors:
        write_text(mark := out / ".mark", secrets.token_hex(16))
        workers = (_Remote(actors.ray, actors.start, mark) for _ in range(actors.wanted))
        try:
            yield actors.kind, list(workers)
        finally:
            mark.unlink(missing_ok=True)
