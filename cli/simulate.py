"""Run attention as interacting particles, and draw them."""

import argparse
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from .common import Result, add_device, whole_numbers

_MEASURED = 1024  # particles; the work grows with their square
_ONLY_RUN = "start model beta steps systems frames dtype noise width query key value heads gif"
_ONLY_DIAGRAM = "starts betas"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about_start = "points: .npy, .npz or CSV (default: random)"
    add("start", nargs="?", type=Path, metavar="FILE", help=about_start)
    add("--model", choices=["sa", "usa", "causal", "gaussian"], help="default sa")
    add("--beta", type=float, help="the inverse temperature (default 1)")
    add("--t-end", type=float, metavar="T", help="default 10")
    add("--steps", type=int, metavar="N", help="in place of --t-end (default 10 for gaussian)")
    add("--dt", type=float, help="default 0.01")
    add("--integrator", choices=["rk4", "euler"], help="default rk4")
    add("-n", "--n", type=int, help="random particles (default 32, and 20 for gaussian)")
    add(
        "-d", "--d", type=whole_numbers, help="their dimensions (default 3); a list for the diagram"
    )
    add("--systems", type=int, metavar="N", help="independent random starts, run at once")
    add("--seed", type=int, default=0, metavar="N", help="for the start, the heads and the noise")
    add("--dtype", choices=["float32", "float64"], help="default: the file's, or float32")
    add("--noise", type=float, metavar="SPREAD", help="of a Brownian motion, after unit time")
    add("--width", type=float, help="gaussian's weights are exp(-distance^2 / WIDTH) (default 4)")
    for name in ("query", "key", "value"):
        add(f"--{name}", type=Path, metavar="FILE", help=f"{name[0].upper()}, or one for each head")
    add("--heads", type=int, metavar="N", help="this many heads, with random Q and K")
    add("--frames", type=int, metavar="N", help="states to keep (default: up to 101)")
    add("--threshold", type=float, help="for clusters: an inner product (0.999) or distance (0.01)")
    add("--out", type=Path, metavar="FILE", help="default particles.npz, or phase-diagram.npz")
    add("--plot", type=Path, metavar="FILE", help="default: beside --out, as .png")
    add("--gif", type=Path, metavar="FILE", help="also write an animation")
    add("--phase-diagram", action="store_true", help="draw when sa clusters, against beta and t")
    add("--starts", type=int, metavar="N", help="for the diagram (2,048 on a GPU, 4 on the CPU)")
    add("--betas", type=int, metavar="N", help="for the diagram (90 on a GPU, 18 on the CPU)")
    add_device(parser)


class _Progress:
    def __init__(self) -> None:
        self.start = self._shown = time.monotonic()
        self._first: tuple[float, int] | None = None  # The first step also compiles.

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        then, before = self._first = self._first or (now, done)
        if now - self._shown >= 1 or done == total:
            self._shown, line = now, f"{done / total:4.0%} | {now - self.start:.1f} s"
            if before < done < total:
                line += f" | {(now - then) * (total - done) / (done - before):.0f} s left"
            print(line, file=sys.stderr)


def _given(arguments: argparse.Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names.split()}
    return {name: value for name, value in values.items() if value is not None}


def _refuse(arguments: argparse.Namespace, names: str, reason: str) -> None:
    for name in _given(arguments, names):
        raise ValueError(f"{'a file of points' if name == 'start' else '--' + name} {reason}")


def run(arguments: argparse.Namespace) -> Result:
    from ..files import check_figure_path, check_writable

    diagram = arguments.phase_diagram
    names, word = (_ONLY_RUN, "does not go with") if diagram else (_ONLY_DIAGRAM, "needs")
    _refuse(arguments, names, f"{word} --phase-diagram")
    out = arguments.out or Path("phase-diagram.npz" if diagram else "particles.npz")
    check_writable(out, [".npz"])
    check_figure_path(picture := arguments.plot or out.with_suffix(".png"))
    if arguments.gif:
        check_writable(arguments.gif, [".gif"])
    if arguments.start and arguments.start.resolve() == out.resolve():
        raise ValueError(f"the result would replace {out}, the start: give another --out")
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"ptxgym: {text}", file=sys.stderr)
        return (_diagram if diagram else _particles)(arguments, out, picture)


def _diagram(arguments: argparse.Namespace, out: Path, picture: Path) -> Result:
    from .. import attention_sim
    from ..files import path_for_unfinished

    drafts, written = (path_for_unfinished(out), path_for_unfinished(picture)), set[Path]()

    def keep(diagram: attention_sim.PhaseDiagram) -> None:
        diagram.save(drafts[0])
        attention_sim.plot_phases(diagram, drafts[1])
        written.update(drafts)

    options = _given(arguments, "n starts betas t_end dt integrator threshold seed device")
    options |= {"dimensions": arguments.d} if arguments.d else {}
    progress = _Progress()
    try:
        diagram = attention_sim.phase_diagram(**options, on_step=progress, on_panel=keep)
    except KeyboardInterrupt as interrupt:
        if written:
            interrupt.add_note(f"the panels so far are in {drafts[0]} and {drafts[1]}")
        raise
    drafts[0].replace(out)
    drafts[1].replace(picture)
    fields = {"device": diagram.device, "seconds": time.monotonic() - progress.start}
    fields |= {"n": diagram.n, "starts": diagram.starts, "betas": len(diagram.betas)}
    fields |= {"dimensions": diagram.dimensions.tolist(), "out": str(out), "plot": str(picture)}
    text = f"{diagram.starts:,} starts for each of {len(diagram.betas)} values of beta"
    text += f", in {fields['seconds']:.1f} s on {diagram.device}\nsaved in {out} and {picture}"
    return Result(text, fields)


def _start(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The points, and the options of `simulate`."""
    from .. import attention_sim

    flat = arguments.model == "gaussian"
    _refuse(arguments, "beta heads" if flat else "width", "is not a setting of this model")
    if arguments.start:
        _refuse(arguments, "n d systems", "is for random starts, and a file was given")
        x0 = attention_sim.read_points(arguments.start)
    else:
        d, *others = arguments.d or (3,)
        if others:
            raise ValueError("several values of --d need --phase-diagram")
        n = (20 if flat else 32) if arguments.n is None else arguments.n
        x0 = attention_sim.random_points(n, d, arguments.systems, arguments.seed)
    options = _given(
        arguments, "model beta t_end dt steps integrator frames dtype seed noise width"
    )
    if not flat and arguments.steps is None:
        options.setdefault("t_end", 10)
    if arguments.heads is not None and x0.ndim:
        _refuse(arguments, "query key", "does not go with --heads, which draws Q and K")
        options |= attention_sim.random_heads(arguments.heads, x0.shape[-1], arguments.seed)
    for name, path in _given(arguments, "query key value").items():
        options[name[0].upper()] = attention_sim.read_points(path)
    return x0, options


def _particles(arguments: argparse.Namespace, out: Path, picture: Path) -> Result:
    import numpy as np

    from .. import attention_sim
    from ..attention_sim.measures import near_threshold
    from ..files import path_for_unfinished

    (x0, options), device, progress = _start(arguments), arguments.device, _Progress()
    near_threshold(arguments.model == "gaussian", arguments.threshold)
    try:
        done = attention_sim.simulate(x0, device=device, on_step=progress, **options)
    except (KeyboardInterrupt, attention_sim.StoppedError) as error:
        if partial := getattr(error, "run", None):
            out = path_for_unfinished(out)
            partial.save(out)
            error.add_note(f"the frames up to t = {partial.times[-1]:g} are in {out}")
        raise
    seconds = time.monotonic() - progress.start
    done.save(out)  # before the measures, which can take long too
    measures = attention_sim.measure(done, arguments.threshold, device, sample=_MEASURED)
    done.save(out, **measures._asdict())
    attention_sim.plot(done, measures, picture)
    if arguments.gif:
        attention_sim.animate(done, arguments.gif)

    *_, n, d = done.final.shape
    saved = {"out": out, "plot": picture} | _given(arguments, "gif")
    last = {
        name: float(getattr(measures, name)[-1].mean()) for name in ("clusters", "energy", "mean")
    }
    fields = done.dynamics.settings() | done.settings | {"n": n, "d": d, "seconds": seconds}
    fields |= {"t_end": float(done.times[-1]), "measured_particles": min(n, _MEASURED)}
    fields |= {name: x if np.isfinite(x) else None for name, x in last.items()}
    score = "squared distance" if done.dynamics.is_flat else "inner product"
    text = (
        f"{n:,} particles in {d}-D reached t = {done.times[-1]:g} in {seconds:.3g} s "
        f"on {done.settings['device']}\n"
        f"clusters {last['clusters']:g}, energy {last['energy']:.6g}, "
        f"mean {score} {last['mean']:.6g}"
        + f", among {_MEASURED:,} of the particles" * (n > _MEASURED)
        + ", averaged over the systems" * (done.final.ndim == 3)
        + f"\nsaved in {', '.join(map(str, saved.values()))}"
    )
    return Result(text, fields | {name: str(path) for name, path in saved.items()})
