"""Levenberg-Marquardt on many formulas at once. The screen runs them, so it knows no instruction.

A formula runs once as it is, and once more for each constant with that one nudged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from ...envs.elementwise.probes import LANES, Probes
from ...envs.tasks.types import FloatType
from ...grammar.code import FLAGS, RESULT, SOURCES, WIDTH
from ..common.search import Search
from .formulas import Formula, bits_of

_WORST = 1e12  # the residual of a result that is not finite


class Layout(NamedTuple):
    statements: np.ndarray
    bounds: np.ndarray
    patches: np.ndarray  # [n]: a word of the statements, and the constant that goes there
    results: np.ndarray  # [run, warp of points]: a row. A formula's runs follow each other.


@numba.njit(cache=True)
def _lay_out(
    lines: np.ndarray, starts: np.ndarray, owners: np.ndarray, counts: np.ndarray, shape: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`owners[line, source]` numbers the constants of all formulas, and is -1 elsewhere."""
    inputs, warps, total = shape[0], shape[1], counts.sum()
    size = ((starts[1:] - starts[:-1]) * (counts + 1)).sum() * warps
    statements, patches = np.empty((size, WIDTH), np.uint32), np.empty((3 * size, 2), np.int64)
    bounds = np.zeros(len(counts) + 1, np.int64)
    results = np.empty((total + len(counts), warps), np.int64)
    rows = np.empty((2, inputs + (starts[1:] - starts[:-1]).max()), np.int64)
    written = patched = first = 0
    for formula in range(len(counts)):
        length = starts[formula + 1] - starts[formula]
        for warp in range(warps):
            for row in range(inputs):
                rows[0, row] = rows[1, row] = warp * inputs + row
            for run in range(counts[formula] + 1):
                nudged = first + run - 1 if run else -2
                for index in range(length):
                    at, differs = starts[formula] + index, run == 0
                    for place in range(3):
                        source = lines[at, SOURCES + place]
                        if lines[at, FLAGS] >> place & 1:
                            differs |= owners[at, place] == nudged
                        else:
                            differs |= rows[1, source] != rows[0, source]
                    rows[1, inputs + index] = rows[0, inputs + index]
                    if not differs:
                        continue
                    for word in range(WIDTH):
                        statements[written, word] = lines[at, word]
                    for place in range(3):
                        owner, word = owners[at, place], SOURCES + place
                        if not lines[at, FLAGS] >> place & 1:
                            statements[written, word] = rows[1, lines[at, word]]
                        elif owner >= 0:
                            patches[patched, 0] = written * WIDTH + word
                            patches[patched, 1] = owner + total * (owner == nudged)
                            patched += 1
                    statements[written, RESULT] = rows[1, inputs + index] = warps * inputs + written
                    if run == 0:
                        rows[0, inputs + index] = rows[1, inputs + index]
                    written += 1
                results[first + formula + run, warp] = rows[1, inputs + length - 1]
        first, bounds[formula + 1] = first + counts[formula], written
    return statements[:written], bounds, patches[:patched], results


@numba.njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _step(
    residuals: np.ndarray,
    nudges: np.ndarray,
    counts: np.ndarray,
    trial: np.ndarray,
    best: np.ndarray,
    scores: np.ndarray,
    equations: np.ndarray,
) -> None:
    """Keeps each trial that is better, and writes the next. `scores` are loss, error, damping."""
    first, work = 0, np.empty(equations.shape[1:])
    for formula, count in enumerate(counts):
        base, system, loss, worst = residuals[first + formula], equations[formula], 0.0, 0.0
        for point in range(len(base)):
            loss, worst = loss + np.float64(base[point]) ** 2, max(worst, abs(base[point]))
        if loss < scores[formula, 0]:
            scores[formula, 0], scores[formula, 1] = loss, worst
            scores[formula, 2] = max(scores[formula, 2] / 6, 1e-9)
            for i in range(count):
                best[first + i], mine = trial[first + i], residuals[first + formula + 1 + i]
                for point in range(len(base)):
                    mine[point] -= base[point]
                for j in range(i + 2):
                    theirs = residuals[first + formula + 1 + j] if j <= i else base
                    total = 0.0
                    for point in range(len(base)):
                        total += np.float64(mine[point]) * theirs[point]
                    if j <= i:
                        system[i, j] = system[j, i] = total / nudges[first + i] / nudges[first + j]
                    else:
                        system[i, count] = -total / nudges[first + i]
        else:
            scores[formula, 2] *= 10
        for i in range(count):
            for j in range(count + 1):
                work[i, j] = system[i, j]
            work[i, i] += scores[formula, 2] * system[i, i] + 1e-9
        for i in range(count):  # It is positive definite, so elimination needs no pivots.
            for other in range(count):
                factor = work[other, i] / work[i, i] * (other != i)
                for j in range(i, count + 1):
                    work[other, j] -= factor * work[i, j]
        for i in range(count):
            change = work[i, count] / work[i, i]
            trial[first + i] = best[first + i] + (change if abs(change) < 1e30 else 0)
        first += count


class LeastSquares:
    """Residuals are in units of the tolerance, so a formula passes where they are within 1."""

    def __init__(self, search: Search, output: int, type_: FloatType, points: Probes) -> None:
        words, allowed = points.inputs, search.scorer.allowance(points, output)
        self._search, self._type, task = search, type_, search.task
        inputs, self._warps = len(words), words.shape[1] // LANES
        self._inputs = words.reshape(inputs, -1, LANES).transpose(1, 0, 2).reshape(-1, LANES)
        self._file = np.empty((0, LANES), np.uint32)
        target = search.scorer.wanted(points, output).ravel()
        self._known = np.isfinite(target)
        size = float(np.median(abs(target[self._known]))) if self._known.any() else 1.0
        precision = 2.0 ** -(23 if type_.bits == 32 else 10 if type_.infinity == 0x7C00 else 7)
        self._nudge = precision**0.5
        self.rtol = task.rtol if task.is_tolerant else 4 * precision
        self.atol = task.atol or self.rtol * max(
            abs(target[self._known]).min(initial=1), 1e-3 * size, 1e-20
        )
        self._weights = np.float32(1 / self.atol if allowed is None else 1 / allowed.ravel())
        with np.errstate(over="ignore"):
            self._target = self._warped(np.where(self._known, target, 0).astype(np.float32))

    def _warped(self, values: np.ndarray) -> np.ndarray:
        """A scale on which the tolerance is 1 everywhere."""
        if not self.rtol:
            return values * self._weights
        sizes = np.log1p(abs(values) * np.float64(self.rtol / self.atol))
        return np.copysign(sizes / self.rtol, values)

    def _layout(self, formulas: Sequence[Formula], counts: np.ndarray) -> Layout:
        lines = np.array([words for x in formulas for words in x.lines], np.uint32)
        starts = np.cumsum([0, *(len(x.lines) for x in formulas)])
        places = np.array([place for x in formulas for place in x.places], int).reshape(-1, 2)
        owners = np.full((len(lines), 3), -1)
        at = places[:, 0] + np.repeat(starts[:-1], counts), places[:, 1] - SOURCES
        owners[at] = np.arange(len(places))
        shape = np.array([len(self._search.task.inputs), self._warps])
        layout = Layout(*_lay_out(lines, starts, owners, counts, shape))
        if len(self._file) < (height := len(self._inputs) + len(layout.statements)):
            self._file = np.zeros((2 * height, LANES), np.uint32)
            self._file[: len(self._inputs)] = self._inputs
        return layout._replace(bounds=np.append(layout.bounds[:-1:8], layout.bounds[-1]))

    def _residuals(self, layout: Layout, constants: np.ndarray, power: int) -> np.ndarray:
        bits = bits_of(self._type, constants)
        layout.statements.reshape(-1)[layout.patches[:, 0]] = bits[layout.patches[:, 1]]
        self._search.scorer.interpret(layout.statements, self._file, layout.bounds)
        words = self._file[layout.results].reshape(len(layout.results), -1)
        values = self._type.values(words) if self._type.bits == 16 else words.view(np.float32)
        residuals = self._warped(values.reshape(len(words), -1)) - self._target
        if not self._known.all():
            residuals *= self._known
        if power > 1:
            residuals *= abs(residuals) ** (power - 1)
        return np.fmax(np.fmin(residuals, _WORST, out=residuals), -_WORST).astype(
            np.float32, copy=False
        )

    def fit(
        self, formulas: Sequence[Formula], steps: int, power: int = 1
    ) -> tuple[list[Formula], np.ndarray, np.ndarray]:
        """The formulas with better constants, and the mean and largest residual of each.

        It minimises the residuals to twice the `power`, so a high one aims at the largest.
        """
        if not formulas:
            return [], np.zeros(0), np.zeros(0)
        type_, counts = self._type, np.array([len(x.constants) for x in formulas])
        layout = self._layout(formulas, counts)
        trial = np.array([value for x in formulas for value in x.constants], float)
        best, scores = trial.copy(), np.tile([np.inf, np.inf, 0.01], (len(formulas), 1))
        equations = np.zeros((len(formulas), counts.max(), counts.max() + 1))
        with np.errstate(all="ignore"):
            for _ in range(steps):
                if self._search.spend(len(layout.results)) < len(layout.results):
                    break
                trial = type_.decode(type_.encode(trial))
                nudged = trial + self._nudge * np.maximum(abs(trial), 0.01)
                nudged = type_.decode(type_.encode(nudged))
                residuals = self._residuals(layout, np.concatenate([trial, nudged]), power)
                _step(residuals, nudged - trial, counts, trial, best, scores, equations)
        values, ends = best.tolist(), np.cumsum(counts).tolist()
        fitted = [
            x._replace(constants=values[end - len(x.constants) : end])
            for x, end in zip(formulas, ends, strict=True)
        ]
        mean = np.sqrt(scores[:, 0] / len(self._target))
        return fitted, mean ** (1 / power), scores[:, 1] ** (1 / power)
