"""Writes a kernel, tunes it on request, and keeps the run's files."""

import dataclasses
import functools
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ...envs import KernelTask, KernelVerifier, ScheduleEnv
from ...envs.checking.verdict import Verdict
from ...envs.kernels.drafts import Rules
from ...envs.kernels.reach import obstacle
from ...envs.kernels.scoring import Screen
from ...envs.kernels.writing import MAX_INSTRUCTIONS
from ...envs.tasks.base import BaseTask
from ...envs.tasks.loading import find_kernel_task
from ...files import FileError, Format, read_text, write_text
from ...grammar.kernels import Kernel, lower_kernel, parse_kernel
from ...ptx_kernels.launching import shared_device
from ...runtime import Device
from ..common.catalogue import KERNEL_AGENTS
from ..common.folder import RunFolder, check_folder, latest_folder
from ..common.policy_files import KERNEL_WRITER, POLICY_FILE, check_owner
from ..common.settings import Settings
from .report import KERNEL_REPORT, KernelReport
from .tuners import TUNERS

KERNEL_RUN = Format("ptxgym-kernel-run", 1)
WRITING_SECONDS, TUNING_SECONDS = 300, 120
_OPTIONS = ("seconds", "agent", "seed", "max_instructions", "start", "tune", "first", "policy")
_NOTICEABLE = 1.01


class _Run:
    def __init__(
        self, task: KernelTask, verifier: KernelVerifier, report: KernelReport, show: bool
    ) -> None:
        self.task, self.verifier, self.report, self._show = task, verifier, report, show
        self.rng, self._shown = np.random.default_rng(report.seed), time.monotonic()
        self.writer, self.tuner = KERNEL_AGENTS[report.agent]
        self.kernel: Kernel | None = None

    def tell(self, text: str) -> None:
        if self._show and time.monotonic() - self._shown > 3:
            self._shown = time.monotonic()
            print(text, file=sys.stderr)

    def offer(self, kernel: Kernel) -> Verdict:
        """Keeps and saves the kernel if it is right."""
        verdict, report = self.verifier.check(kernel), self.report
        if verdict.evidence:
            self.kernel, report.solved, report.instructions = kernel, True, len(kernel.statements)
            report.evidence, report.sass = "tested", str(kernel)
            report.evidence_details = dataclasses.asdict(verdict.evidence)
            report.ptx = lower_kernel(kernel, self.task.shapes, self.task.sizes).ptx
            report.save()
        return verdict

    def take_up(self, path: Path) -> None:
        """The run's own best is checked again, since the reference or the device may be another."""
        text, report = read_text(path), self.report
        if not (verdict := self.offer(parse_kernel(text))).right:
            write_text(path.with_name("refuted.sass"), text)
            report.notes.append(f"the run's earlier best is now refuted.sass, as it is {verdict}")
            report.episodes, report.seconds, report.tuning = 0, 0, None
            report.save()

    def write(self, screen: Screen, seconds: float, policy: Path | None) -> None:
        from .writers import write_randomly, write_with_ppo  # PyTorch takes seconds to import.

        report, start, tried, best = self.report, time.monotonic(), set(), 0.0
        if self.writer == "ppo":
            batches = write_with_ppo(screen, self.rng, policy, Path(report.folder, POLICY_FILE))
        else:
            batches = write_randomly(screen, self.rng)
        for scores in batches:
            report.episodes += len(scores)
            report.seconds = time.monotonic() - start
            for _, kernel in sorted(scores, key=lambda score: -score.reward):
                if kernel and kernel not in tried and self.offer(kernel).right:
                    return
                tried.add(kernel)
            best = max([best, *(score.reward for score in scores)])
            self.tell(
                f"{report.seconds:.0f} s | {report.episodes:,} episodes | best reward {best:.3f}"
            )
            if report.seconds > seconds:
                return

    def tune(self, kernel: Kernel, seconds: float) -> None:
        env, start = ScheduleEnv(self.task, kernel, device=self.verifier.device), time.monotonic()
        found: dict[str, Any] = {"rewrites": [], "kernels": 1, "on_gpu": env.device.is_gpu}
        found |= {"first_seconds": env.first_seconds, "seconds": env.first_seconds}
        found["device"], earlier, fastest = env.device.name, self.report.tuning or {}, None
        if earlier.get("device") == env.device.name:  # This tuning goes on from that one.
            found = dict(earlier)
        self.report.tuning, timed, best = earlier or found, found["kernels"] - 1, env.first_seconds
        try:
            for schedule in TUNERS[self.tuner](env, self.rng):
                found["kernels"], spent = timed + len(env.times), time.monotonic() - start
                if schedule.seconds * _NOTICEABLE < best:
                    fastest, best = schedule, schedule.seconds
                speed = f"{best * 1e6:,.1f} µs on {env.device.name}"
                self.tell(f"{spent:.0f} s | {len(env.times)} kernels | {speed}")
                if spent > seconds:
                    break
        finally:
            if fastest and self.offer(fastest.kernel).right:
                steps = [*earlier.get("rewrites", ()), *map(str, fastest.actions)]
                self.report.tuning = found | {"rewrites": steps, "seconds": fastest.seconds}


def check_kernel_options(options: dict[str, Any]) -> None:
    for name in set(options) - set(_OPTIONS):
        raise ValueError(f"{name} is not a setting of kernel tasks")
    if (agent := options.get("agent", "ppo")) not in KERNEL_AGENTS:
        raise ValueError(f"kernels are written by ppo or random, and not by {agent}")
    if policy := options.get("policy"):
        if KERNEL_AGENTS[agent][0] != "ppo":
            raise ValueError(f"{agent} learns nothing, so it has no use for a policy")
        check_owner(Path(policy), KERNEL_WRITER)


def _earlier_report(task: KernelTask, folder: Path) -> dict[str, Any]:
    if KERNEL_RUN.read_json(folder / "run.json").get("task") != task.name:
        raise FileError(f"{folder} holds a run of another task")
    found = KERNEL_REPORT.read_json(path) if (path := folder / "report.json").exists() else {}
    if not all(isinstance(found.get(x) or {}, dict) for x in ("sizes", "tuning")):
        raise FileError(f"{path} is damaged")
    return found


def check_same_sizes(task: BaseTask, out: str | os.PathLike[str] | None) -> None:
    """Refuses to resume a run at sizes other than its own."""
    task = find_kernel_task(task)
    check_folder(folder := latest_folder(task) if out is None else Path(out), resume=True)
    if (sizes := _earlier_report(task, folder).get("sizes", task.sizes)) != task.sizes:
        raise FileError(
            f"the run in {folder} has the sizes {sizes}: for others, begin a new run with "
            f"--start {folder / 'best.sass'}"
        )


def train_kernel(
    task: KernelTask,
    seconds: float | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str | Device = "auto",
    resume: bool = False,
    progress: bool = True,
    agent: str = "ppo",
    seed: int = 0,
    max_instructions: int = MAX_INSTRUCTIONS,
    start: str | os.PathLike[str] | None = None,
    tune: bool = False,
    first: bool = True,
    policy: str | os.PathLike[str] | None = None,
) -> KernelReport:
    """Writing ends at the first verified kernel, whatever `first` says, or after `seconds` (300).

    With `tune`, `seconds` (120) more go into making it faster. The agent `evolve`, or `ppo`, writes
    with PPO and tunes by evolution. `start` is a right kernel's file, and with `resume` the run's
    own best one stands for it, at the run's own sizes. `policy` is another run's `policy.npz`.
    """
    Settings(seconds=WRITING_SECONDS if seconds is None else seconds, seed=seed)  # It checks them.
    check_kernel_options({"agent": agent, "policy": policy})
    with RunFolder(task, out, resume) as folder:
        earlier = _earlier_report(task, folder.path) if resume else {}
        if task.examples and resume:
            check_same_sizes(task, folder.path)
        if set(earlier.get("sizes", ())) == set(task.sizes):
            task = dataclasses.replace(task, sizes=earlier["sizes"])
        has_own = resume and (folder.path / "best.sass").exists()
        given = None if start is None or has_own else parse_kernel(read_text(Path(start)))
        lacking, device = obstacle(task), shared_device(device)

        @functools.cache
        def screen() -> Screen:
            rules = Rules(task, max_instructions)
            return Screen(rules, shared_device("cpu"), np.random.default_rng([seed, 1]))

        if not (has_own or given or lacking):
            screen()  # It refuses what the writer cannot take, before there is a folder.
        path = folder.path
        report = KernelReport(task.name, dict(task.sizes), agent, seed, device.name, str(path))
        verifier = folder.enter_context(closing(KernelVerifier(task, device)))
        run = _Run(task, verifier, report, progress)
        if has_own:  # That is what it took to write and to tune.
            report.episodes, report.seconds = earlier.get("episodes", 0), earlier.get("seconds", 0)
            tuning = earlier.get("tuning")
            report.tuning = tuning and {"device": earlier.get("device")} | tuning
            run.take_up(path / "best.sass")
        elif given and not (verdict := run.offer(given)).right:
            raise ValueError(f"{start} is {verdict}")
        KERNEL_RUN.write_json(path / "run.json", {"task": task.name, "agent": agent, "seed": seed})
        try:
            if not run.kernel and lacking:
                report.obstacle = lacking
                report.notes.append("--start takes a kernel that you wrote, with any instruction")
            elif not run.kernel:
                report.save()
                run.write(screen(), seconds or WRITING_SECONDS, Path(policy) if policy else None)
            if run.kernel and tune:
                run.tune(run.kernel, seconds or TUNING_SECONDS)
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            report.save()
    return report
