"""Races a program against what nvcc makes of the task's plain formula, or the user's own code."""

from dataclasses import asdict
from typing import Any

from ...grammar import Body
from ...runtime import PtxError
from ...runtime.toolchain import ToolError
from ..checking.verifier import Verifier
from ..tasks.sources.wrapping import compiled_baseline, cuda_body
from ..tasks.task import Task
from .timing import BodyTimer

PLAIN = "nvcc -O3"
PEERS = {PLAIN: (), f"{PLAIN} --use_fast_math": ("--use_fast_math",)}
_LEAST_NOISE, _LEVEL = 0.02, 0.005


def baseline_body(task: Task, arch: int, *options: str) -> Body:
    if not (origin := task.origin):
        return compiled_baseline(task, arch, *options)
    if not options:
        return origin.body
    options = (*origin.options, *options)
    return cuda_body(origin.unit, origin.function, origin.signature, arch, options)


def peer_bodies(task: Task, arch: int) -> dict[str, Body]:
    if task.baseline:
        return {name: baseline_body(task, arch, *options) for name, options in PEERS.items()}
    return {"your PTX": task.origin.body} if task.origin else {}


def checked(timer: BodyTimer, verifier: Verifier, body: Body) -> dict[str, Any]:
    """All that is known of a body without a clock."""
    verdict = verifier.check(body, enforce_bans=False, prove=False)
    timer.check_chain(body)
    return {
        "right": verdict.right,
        "error": verdict.evidence and verdict.evidence.relative_error,
        "max_error": verdict.evidence and verdict.evidence.max_error,
        "machine_code": timer.machine_code(body),
    }


def timed(timer: BodyTimer, body: Body) -> dict[str, Any]:
    more = {"latency": timer.latency(body), "memory_bound": timer.stream(body)}
    return asdict(timer.time(body)) | {name: x._asdict() for name, x in more.items()}


def advice(timing: dict[str, Any]) -> str | None:
    """Whether the program is worth taking, beside the fastest peer that is right."""
    peers = {name: x for name, x in timing["peers"].items() if x["right"]} or timing["peers"]
    if not peers:
        return None
    name, peer = min(peers.items(), key=lambda pair: pair[1]["seconds"])
    noise = max(_LEAST_NOISE, timing["spread"] + peer["spread"])
    gain = peer["seconds"] / timing["seconds"] - 1
    if gain > noise:
        return f"the gain over {name} is {gain:.0%}, beyond the noise of {noise:.0%}"
    plain = peers.get(PLAIN, peer)["seconds"] / timing["seconds"] - 1
    if plain > noise and gain > -_LEVEL:  # That flag would change all the user's other code too.
        return f"the gain over {PLAIN} is {plain:.0%}, and it is level with {name}"
    cause = "a loss" if gain < -noise else f"within the noise of {noise:.0%}"
    return (
        f"keep your own code: against {name} this is {1 + gain:.2f} times as fast, which is {cause}"
    )


def race(verifier: Verifier, ours: Body, peers: dict[str, Body] | None = None) -> dict[str, Any]:
    """Checks and then times our body and each peer, on the verifier's GPU."""
    timer = BodyTimer(verifier)

    def measure(body: Body) -> dict[str, Any]:
        return checked(timer, verifier, body) | timed(timer, body)

    found: dict[str, Any] = {"device": verifier.device.name, **measure(ours), "peers": {}}
    try:
        for name, body in (peers or peer_bodies(verifier.task, verifier.device.arch)).items():
            peer = measure(body)
            found["peers"][name] = peer | {"speedup": peer["seconds"] / found["seconds"]}
    except (ToolError, PtxError) as error:  # nvcc may be too new for the driver, or too old.
        found["note"] = f"no race: {error}"
    return found | {"advice": advice(found)}
