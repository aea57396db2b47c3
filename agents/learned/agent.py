"""The policy writes openings, the finisher or the fitter ends them, and PPO learns which paid."""

import copy
import functools
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...envs import Outcome
from ...envs.elementwise.batch import default_reward
from ...envs.elementwise.closeness import NEAR_MISS, relate
from ...grammar import Kind
from ...grammar.code import OPCODE
from ...grammar.mask import LENGTH
from ..common.drafts import UNSOLVED, Draft
from ..common.search import Agent, Search
from ..common.torch_tools import one_thread, training_arrays, training_state
from ..finisher.outputs import BRIEF, OutputSolver
from ..fitter.fitter import Fitter, suits
from .episodes import HORIZON, Episodes, Observation
from .learner import Learner, Rollout
from .network import SHIPPED, load_policy, save_policy
from .pretraining import new_policy

_OPENINGS, _PROGRAMS = 48, 256  # in a round, with and without a finisher
_LENGTHS = (1, 1, 2, 2, 2, 3, 3, 4)  # of openings
_REPLAYED, _FROM_REPLAY = 12, 0.25  # the best openings kept, and the share that start from one
_REPEATED = 0.5  # of its reward, for an opening that has been tried before
_REMEMBERED = 200_000
_BROODS = 6  # of the fitter, in a round


class Ending(NamedTuple):
    draft: Draft
    closeness: float
    right: bool


class LearnedAgent(Agent):
    def __init__(self, search: Search) -> None:
        self.search, self.scorer, settings = search, search.scorer, search.settings
        self.policy = new_policy(self.scorer.words, settings.seed)
        if "pretraining" not in settings.without:
            path = Path(settings.policy or SHIPPED)
            search.policy_hash, same = load_policy(path, self.policy, self.scorer)
            if not same:
                search.notes.append(
                    "the policy does not fit the grammar: it was pretrained under another one. The "
                    "mask keeps it within this one, and `ptxgym pretrain` makes one that fits"
                )
        self._learner, self._finishes = Learner(self.policy), "finisher" not in settings.without
        self._solver = OutputSolver(search)
        self._fitters = {
            output: Fitter(search, output, functools.partial(self._solver.adopt, output))
            for output in range(len(search.task.outputs))
            if self._finishes and suits(self.scorer, output)
        }
        self._tried: dict[bytes, float] = {}
        self._deepened: set[bytes] = set()
        self._replay: list[tuple[float, np.ndarray]] = []
        # Compiled and imported now, so that it does not count as searching.
        *_, observation, tokens = self._write(0, np.ones(1, int))
        if len(tokens):
            Learner(copy.deepcopy(self.policy)).update(Rollout(observation, tokens, tokens * 0.0))

    def _matches_bits(self) -> bool:
        """Whether to enumerate, which is of little use where a fit to any near value will do."""
        task = self.search.task
        fitted = task.is_tolerant and len(self._fitters) == len(task.outputs)
        unbounded = any(math.isinf(type_.high - type_.low) for type_ in task.inputs)
        return not fitted or unbounded or all(type_.kind == Kind.WORD for type_ in task.inputs)

    def run(self) -> None:
        search, solver = self.search, self._solver
        exact = self._matches_bits()
        with one_thread():
            if self._finishes and exact:
                solver.begin()
            for output, fitter in self._fitters.items():
                for draft in filter(None, [search.opening, solver.best]):
                    fitter.start_from(draft, draft.results[output], draft is not search.opening)
            for turn in itertools.count(1):
                if self._finishes:
                    solver.polish()
                if not search.goes_on():
                    return
                solver.refresh()
                base, output = solver.next_job()
                fits = output in self._fitters and (not exact or turn % 2 == 1)
                self._round(base, output, fits)
                if self._finishes and exact and turn % 16 == 0 and search.goes_on():
                    solver.finish(base, output, 16 * BRIEF)

    def _round(self, base: Draft, output: int, fits: bool) -> None:
        search, longest = self.search, min(HORIZON, self.scorer.rules.max_length)
        if not self._finishes or fits:
            lengths = (
                search.rng.integers(longest // 3, longest, _OPENINGS if fits else _PROGRAMS) + 1
            )
        else:
            lengths = search.rng.choice(_LENGTHS, _OPENINGS).clip(max=max(1, longest - 1))
        lengths = lengths[: 8 if search.settings.score_every_episode else None]
        episodes, owners, observation, tokens = self._write(output, lengths)
        drafts = [episodes.draft(index) for index in range(len(lengths))]
        search.progress.episodes += len(drafts)
        search.progress.steps += len(tokens)
        keys = [bytes([output, fits]) + draft.lines.tobytes() for draft in drafts]
        fresh = {key: at for at, key in enumerate(keys) if key not in self._tried}
        fresh = {key: at for key, at in fresh.items() if len(drafts[at].lines)}
        returns = np.array([_REPEATED * self._tried.get(key, 0) for key in keys])
        endings = self._endings([drafts[at] for at in fresh.values()], base, output, fits)
        for (key, at), ending in zip(fresh.items(), endings, strict=False):
            returns[at] = self._tried[key] = self._reward(ending)
            self._replay.append((returns[at], episodes.codes[at, : episodes.cursors[at, LENGTH]]))
        search.spend(len(drafts) - len(fresh))  # A repeat is scored from memory.
        # Old scores fade, so that no opening keeps its place for ever.
        self._replay.sort(key=lambda entry: -entry[0])
        self._replay = [(x - 0.02 * abs(x), code) for x, code in self._replay[:_REPLAYED]]
        if self._finishes and not fits:
            self._deepen(drafts, keys, returns, base, output)
        scalars = {}
        if "updates" not in search.settings.without and len(tokens):
            scalars = self._learner.update(Rollout(observation, tokens, returns[owners]))
        if len(self._tried) > _REMEMBERED:
            self._tried.clear()
        search.report(float(returns.mean()), **scalars)

    def _write(
        self, output: int, lengths: np.ndarray
    ) -> tuple[Episodes, np.ndarray, Observation, np.ndarray]:
        """Samples programs. Also gives each token's episode, what the policy saw, and the token."""
        rng, probes, count = self.search.rng, self.scorer.probes, len(lengths)
        inputs = np.tile(probes.inputs, (count, 1, 1))
        targets = np.tile(probes.targets[output], (count, 1))
        episodes = Episodes(self.scorer, inputs, targets, lengths)
        given, prefixes = episodes.codes.copy(), np.zeros(count, int)
        for index in np.flatnonzero(rng.random(count) < _FROM_REPLAY * bool(self._replay)):
            code = self._replay[rng.integers(len(self._replay))][1]
            given[index, : len(code)], prefixes[index] = code, min(len(code), lengths[index] - 1)
        steps, (active, observation) = [], episodes.observe()
        nothing = (active[:0], *(part[:0] for part in observation), active[:0])
        while len(active):
            with torch.no_grad():
                logs = self.policy(observation)[0].numpy()
            tokens = (logs + rng.gumbel(size=logs.shape)).argmax(1)
            chosen = observation.position[:, 0] >= prefixes[active]
            tokens = np.where(chosen, tokens, episodes.dictated(active, given))
            steps.append([part[chosen] for part in (active, *observation, tokens)])
            episodes.step(active, tokens)
            active, observation = episodes.observe()
        owners, *seen, tokens = map(np.concatenate, zip(nothing, *steps, strict=True))
        return episodes, owners, Observation(*seen), tokens

    def _endings(self, drafts: list[Draft], base: Draft, output: int, fits: bool) -> list[Ending]:
        """What becomes of each opening, for as many as the budget allows."""
        search, solver, endings = self.search, self._solver, []
        if fits:
            fitter = self._fitters[output]
            fitter.bound = min(fitter.bound, solver.bound)
            endings = [Ending(*x) for x in fitter.fit(drafts[: search.spend(len(drafts))])]
            for _ in range(_BROODS):
                if search.goes_on():
                    fitter.breed()
            return endings
        for draft in drafts:
            if not (search.goes_on() and search.spend(1)):
                break
            opening = solver.extended(base, draft)
            if not self._finishes:
                endings.append(self._as_it_stands(opening, output))
            elif finished := solver.finish(opening, output, 0):
                endings.append(Ending(finished, 1, True))
            else:
                endings.append(Ending(*solver.finisher.nearest(output), False))
        return endings

    def _as_it_stands(self, draft: Draft, output: int) -> Ending:
        scorer, probes = self.scorer, self.scorer.probes
        values, floating = draft.values(scorer), scorer.floating[output]
        words = np.flatnonzero(~scorer.is_test[draft.lines[:, OPCODE]])
        scores = {
            row: relate(values[row], probes.targets[output], probes.windows[output], floating)[0]
            for row in (draft.inputs + words).tolist()
        }
        row = max(scores, key=scores.__getitem__, default=UNSOLVED)
        draft = draft.giving(output, row).trimmed()
        right = scores.get(row) == 1 and self._solver.adopt(output, draft)
        return Ending(draft, 1 if right else min(scores.get(row, 0), NEAR_MISS), right)

    def _deepen(
        self, drafts: list[Draft], keys: list[bytes], returns: np.ndarray, base: Draft, output: int
    ) -> None:
        """Gives longer endings to the policy's likeliest short opening, and to the best one."""
        waiting = [at for at, key in enumerate(keys) if key not in self._deepened]
        short = [at for at in waiting if len(drafts[at].lines) <= 1 + len(self._deepened) // 2 % 2]
        for at in {*short[:1], *sorted(waiting, key=lambda at: -returns[at])[:1]}:
            self._deepened.add(keys[at])
            opening = self._solver.extended(base, drafts[at])
            if self.search.goes_on() and (finished := self._solver.finish(opening, output, BRIEF)):
                returns[at] = self._reward(Ending(finished, 1, True))

    def _reward(self, ending: Ending) -> float:
        search, candidate = self.search, ending.draft.candidate(self.scorer)
        if candidate is None:
            return 0.0
        if not ending.right:
            solved = len(ending.draft.results) - len(ending.draft.unsolved) - 1
            search.near(
                candidate, min(NEAR_MISS, (solved + ending.closeness) / len(ending.draft.results))
            )
        if search.settings.score_every_episode and search.is_open():
            search.consider(candidate, ending.draft.authors)
        scores = ending.closeness, ending.right, candidate.cost
        if search.reward is None:
            return default_reward(*scores)
        return search.reward(Outcome(self.scorer.program(candidate), *scores))

    def save_policy(self, path: Path) -> None:
        record = {"task": self.search.task.name, "episodes": self.search.progress.episodes}
        save_policy(path, self.policy, self.scorer, record)

    def state(self) -> dict[str, np.ndarray]:
        return training_arrays(self.policy.state_dict().items(), self._learner.policy.optimizer)

    def restore(self, state: dict[str, np.ndarray]) -> None:
        weights, optimizer = training_state(state, self._learner.policy.optimizer)
        self.policy.load_state_dict(weights)
        self._learner.policy.optimizer.load_state_dict(optimizer)
