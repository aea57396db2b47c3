"""How many `bits` tasks each agent solves. Run as `python -m ptxgym.benchmarks.search FILE`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from ..agents import train
from ..agents.settings import AGENTS
from ..envs import SUITES
from ..runtime import open_device
from .suites import RESULTS, commit

SECONDS, THREADS = 60, 2


def measure() -> dict[str, Any]:
    device, rows, version = open_device("cpu", threads=THREADS), [], commit()
    for task in SUITES["bits"]:
        for agent in AGENTS:
            with tempfile.TemporaryDirectory() as folder:
                report = train(task, SECONDS, agent=agent, first=True, device=device, out=folder)
            if report.interrupted:
                raise KeyboardInterrupt
            kept = (
                "task",
                "solved",
                "seconds_to_solve",
                "seconds",
                "episodes",
                "steps",
                "evidence",
            )
            rows.append({"agent": agent, **{name: report[name] for name in kept}})
    return {"device": f"{device.name}, {THREADS} threads", "commit": version, "rows": rows}


if __name__ == "__main__":
    RESULTS.write_json(Path(sys.argv[1]), measure())
