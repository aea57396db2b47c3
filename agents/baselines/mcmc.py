"""A baseline: Markov chains over programs, after STOKE (Schkufza, Sharma and Aiken, 2013).

A move rewrites an instruction, an opcode, an operand or one bit of a constant. A program's energy
is the distance of its closest registers from the targets. Each chain has its own temperature.
"""

import math

import numba
import numpy as np

from ...envs.elementwise.closeness import NEAR_MISS, ones
from ...envs.elementwise.probes import LANES
from ...grammar import Kind
from ...grammar.code import FLAGS, OPCODE, RESULT, SOURCES, WIDTH
from ...grammar.vocabulary import Role, prior
from ..common.drafts import AUTHOR, Author, Draft
from ..common.search import Agent, Search

_CHAINS, _STEPS_A_REPORT = 256, 500
_LIFE = 20  # reports, after which the chains start afresh


@numba.njit(cache=True)
def _redraw(
    program: np.ndarray, at: int, place: int, slots: np.ndarray, constants: np.ndarray
) -> None:
    words, kind = program[at], slots[program[at, OPCODE], 1 + place]
    words[FLAGS] |= 1 << place
    if kind < 0 or kind == Kind.TABLE:
        words[SOURCES + place] = np.random.randint(256) * (kind >= 0)
    elif kind == Kind.PREDICATE or np.random.random() < 0.7:
        words[FLAGS] ^= 1 << place
        words[SOURCES + place] = np.random.randint(words[RESULT])
    else:
        words[SOURCES + place] = constants[int(kind == Kind.F32), np.random.randint(256)]


@numba.njit(cache=True)
def _is_typed(program: np.ndarray, slots: np.ndarray) -> bool:
    inputs = program[0, RESULT]
    for words in program:
        for place in range(3):
            row, kind = words[SOURCES + place], slots[words[OPCODE], 1 + place]
            immediate = words[FLAGS] >> place & 1
            truth = not immediate and row >= inputs
            truth = truth and slots[program[row - inputs, OPCODE], 0] == Kind.PREDICATE
            if truth != (kind == Kind.PREDICATE):
                return False
    return True


@numba.njit(cache=True)
def _propose(
    programs: np.ndarray, slots: np.ndarray, opcodes: np.ndarray, constants: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The proposals, and the same as statements on one register file for all chains."""
    np.random.seed(seed)
    proposals, height = programs.copy(), programs[0, -1, RESULT] + 1
    statements = np.empty_like(programs)
    for chain, program in enumerate(proposals):
        while True:
            at, move = np.random.randint(len(program)), np.random.randint(5)
            words, old = program[at], slots[program[at, OPCODE]]
            place = np.random.randint(4)
            if move < 2:
                words[OPCODE] = opcodes[np.random.randint(len(opcodes))]
                for place in range(4):
                    if move == 0 or slots[words[OPCODE], 1 + place] != old[1 + place]:
                        _redraw(program, at, place, slots, constants)
            elif old[1 + place] < 0:
                continue
            elif move == 2 and words[FLAGS] >> place & 1:
                words[SOURCES + place] ^= 1 << np.random.randint(8 if place == 3 else 32)
            else:
                _redraw(program, at, place, slots, constants)
            if _is_typed(program, slots):
                break
            for word in range(WIDTH):
                words[word] = programs[chain, at, word]
        for at, words in enumerate(program):
            for word in range(WIDTH):
                moves = word == RESULT or word >= SOURCES and not words[FLAGS] >> word - SOURCES & 1
                statements[chain, at, word] = words[word] + chain * height * moves
    return proposals, statements


@numba.njit(cache=True)
def _energies(
    programs: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    slack: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Wrong bits a probe, or bits of error where a float has `slack`; and the closest rows."""
    energies = np.full((len(programs), len(targets)), 32.0)
    rows = np.zeros(energies.shape, np.int64)
    floats, wanted = values.view(np.float32), targets.view(np.float32)
    for chain, program in enumerate(programs):
        for words in program:
            row = words[RESULT]
            for output in range(len(targets) * (slots[words[OPCODE], 0] != Kind.PREDICATE)):
                if slack[output, 0]:
                    excess = 0.0
                    for lane in range(LANES):
                        error = abs(floats[chain, row, lane] - wanted[output, lane])
                        excess += error / slack[output, lane] * (not error <= slack[output, lane])
                    energy = math.log2(1 + excess / LANES)
                else:
                    wrong = 0
                    for lane in range(LANES):
                        wrong += ones(np.int64(values[chain, row, lane] ^ targets[output, lane]))
                    energy = wrong / LANES
                if energy < energies[chain, output]:
                    energies[chain, output], rows[chain, output] = energy, row
    return energies.sum(1), rows


class McmcAgent(Agent):
    def __init__(self, search: Search) -> None:
        self.search, self.scorer = search, search.scorer
        scorer, inputs = search.scorer, len(search.scorer.task.inputs)
        weights, roles = prior(scorer.words), scorer.rules.roles
        self._opcodes = np.repeat(
            np.arange(len(scorer.costs)), weights[roles == Role.OPCODE] * scorer.rules.enabled
        )
        self._constants = np.array(
            [
                np.resize(np.repeat(scorer.rules.values[chosen], weights[chosen]), 256)
                for chosen in (np.isin(roles, [Role.ZERO, x]) for x in (Role.WORD, Role.FLOAT))
            ]
        )
        self._values = np.zeros((_CHAINS, inputs + scorer.rules.max_length, LANES), np.uint32)
        self._blank = np.zeros((_CHAINS, scorer.rules.max_length, WIDTH), np.uint32)
        self._blank[..., FLAGS], self._blank[..., AUTHOR] = 0b1110, Author.MCMC
        self._blank[..., OPCODE] = next(
            x for x in self._opcodes if Kind.PREDICATE not in scorer.rules.slots[x]
        )
        self._blank[..., RESULT] = inputs + np.arange(scorer.rules.max_length)
        self._step(self._blank)  # Compiled now, so that it does not count as searching.

    def _step(self, programs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scorer, task, count = self.scorer, self.scorer.task, len(programs)
        slots = scorer.rules.slots
        probes = scorer.probes
        seed = int(self.search.rng.integers(2**31))
        proposals, statements = _propose(programs, slots, self._opcodes, self._constants, seed)
        self._values[:, : len(task.inputs)] = probes.inputs
        bounds = np.append(np.arange(0, count, 32), count) * programs.shape[1]
        scorer.interpret(statements.reshape(-1, WIDTH), self._values, bounds)
        slack = np.zeros(probes.targets.shape)
        if task.is_tolerant:
            sizes = abs(probes.targets[scorer.floating].view(np.float32))
            slack[scorer.floating] = task.atol + task.rtol * sizes + 1e-38
        return proposals, *_energies(proposals, slots, self._values, probes.targets, slack)

    def run(self) -> None:
        search, temperatures = self.search, np.geomspace(0.02, 1, _CHAINS)
        programs, energies, step = self._blank.copy(), np.full(_CHAINS, np.inf), 0
        while search.goes_on():
            count = search.spend(_CHAINS)
            proposals, proposed, rows = self._step(programs[:count])
            allowance = temperatures[:count] * search.rng.exponential(size=count)
            moved = np.flatnonzero(proposed <= energies[:count] + allowance)
            programs[moved], energies[moved] = proposals[moved], proposed[moved]
            search.progress.episodes += count
            search.progress.steps += count
            step, best = step + 1, int(np.argmin(proposed + 1e-6 * search.rng.random(count)))
            closeness = NEAR_MISS * (1 - proposed[best] / 32 / rows.shape[1])
            if proposed[best] == 0 or closeness > search.progress.best_closeness:
                draft = Draft.of(len(self.scorer.task.inputs), proposals[best], rows[best].tolist())
                draft = draft.trimmed()
                search.near(draft.candidate(self.scorer), closeness)
                if proposed[best] == 0 and not search.submit(draft):
                    energies[energies == 0] = np.inf  # The probes have changed.
            if step % _STEPS_A_REPORT == 0:
                search.report(1 - float(energies.clip(max=32).mean()) / 32)
            if step % (_STEPS_A_REPORT * _LIFE) == 0:
                programs[:], energies[:] = self._blank, np.inf
