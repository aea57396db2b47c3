"""A sweep whose runs can be held, counted and killed, and a Ray cluster to run it on."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from ptxgym.agents.sweep.cluster import private_environment

AGENT = """
import os, pathlib, time

def search(search):
    folder, seed = pathlib.Path({folder!r}), search.settings.seed
    search.score(["IABS R1, R0;" if seed % 2 == 0 else "INEG R1, R0;"])
    with open(folder / "starts.log", "a") as log:
        print(seed, os.getpid(), os.getppid(), os.environ.get("NODE"), file=log)
    while (folder / f"hold-{{seed}}").exists() and search.goes_on():
        time.sleep(0.02)
"""


class Start(NamedTuple):
    seed: int
    pid: int
    parent: int
    node: str


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)


class HeldSweep:
    """Even seeds solve `abs`. A run of a seed that is held does not end."""

    def __init__(self, folder, *options, environment=None):
        self.folder, self.out, self.process = folder, folder / "out", None
        self._options, self._environment = options, environment
        (folder / "held.py").write_text(AGENT.format(folder=str(folder)))
        (folder / "starts.log").touch()

    def hold(self, *seeds):
        for path in self.folder.glob("hold-*"):
            path.unlink()
        for seed in seeds:
            (self.folder / f"hold-{seed}").touch()

    def start(self):
        command = "sweep --tasks abs --agents held:search --seeds 4 --seconds 600 --proof-seconds 0"
        command += " --device cpu --out out --json"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ptxgym.cli", *command.split(), *self._options],
            cwd=self.folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def starts(self, seed=None):
        rows = map(str.split, (self.folder / "starts.log").read_text().splitlines())
        found = [Start(*map(int, row[:3]), row[3]) for row in rows if len(row) == 4]
        return [start for start in found if seed in (None, start.seed)]

    def wait_for_starts(self, seed, count):
        wait_for(lambda: len(self.starts(seed)) >= count or self.process.poll() is not None)
        return self.starts(seed)[count - 1]

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


# `ray start` refuses to add a node while Ray is held to loopback.
_CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for name, more in (("head", {"include_dashboard": False}), ("other", {})):
    os.environ["NODE"] = name
    cluster.add_node(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.1", **more)
print("address", cluster.address, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def two_nodes(home):
    """Yields the address, and the environment for a driver. Each node has one core."""
    # Ray notes the latest cluster in this folder, and its sockets there need short paths.
    scratch, pipe = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), subprocess.PIPE
    environment = os.environ | private_environment(home) | {"RAY_TMPDIR": scratch.name}
    options = {"env": environment, "stdin": pipe, "stdout": pipe, "start_new_session": True}
    command = [sys.executable, "-c", _CLUSTER]
    with scratch, subprocess.Popen(command, text=True, **options) as cluster:
        try:
            address = next(x for x in cluster.stdout if x.startswith("address ")).split()[1]
            assert address.startswith("127.0.0.1:")
            yield address, environment
        finally:
            os.killpg(cluster.pid, signal.SIGKILL)
