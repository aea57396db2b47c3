"""The agent of a run that starts from a lifted program."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ...envs.lifting.lift import Lifted, lift_body, lift_task
from ...envs.speed.rivals import Habits
from ...grammar import TABLE, Instruction, Kind, Program, lower_body
from ...grammar.mask import MAX_INPUTS
from ..common.drafts import Author, Draft, draft_of, line
from ..common.search import Agent, Search
from .climb import Climb
from .graphs import cleaned, opcode_of, operands, with_line
from .parts import Part
from .rewriter import Rewriter

# Shares of the budget: windows come first, then the agent from scratch, and then windows again.
_FIRST_WINDOWS, _FROM_SCRATCH = 0.3, 0.3
_PATIENCE = 25  # windows for each line that give nothing, before a stage ends
_ENUMERATIONS = 40  # between two fits
_RARE = 0.02  # of the inputs, below which a warp mostly skips a branch


class Improver(Agent):
    """The run's own agent has a turn from scratch, since the best program may be unlike this."""

    def __init__(
        self,
        search: Search,
        make_agent: Callable[[Search], Agent],
        by_windows: bool,
        start: Program | None,
    ) -> None:
        self.search, self._by_windows = search, by_windows
        self.scorer = search.scorer.with_rows(TABLE)
        self.climb, self._found = Climb(search, self.scorer), list[Draft]()
        self._starts = [(start, Author.USER)] if start else []
        self._searches, self._contracts = True, False
        if search.task.origin or search.settings.lift:
            self._lift()
        self._part = Part(search, search.scorer, self._accept)
        fits = max(len(search.task.inputs), len(search.task.outputs)) <= MAX_INPUTS
        self._agent = make_agent(self._part) if fits else None
        search.policy_hash = self._part.policy_hash
        self._rewriter: Rewriter | None = None
        if by_windows and self._starts:
            self._rewriter = self._new_rewriter(self._starts[0][0])

    def _lift(self) -> None:
        search, lifted = self.search, lift_task(self.search.task)
        ruled_out = self._ruled_out(lifted.program) if lifted.program else ""
        self._contracts = lifted.contracts
        if lifted.program is None or ruled_out:
            search.obstacle = ruled_out or lifted.obstacle
        else:
            self._starts.insert(0, (lifted.program, Author.SOURCE))
            search.habits = self._habits(lifted)
        search.lifted = lifted.program
        if search.obstacle and not search.task.origin:
            raise ValueError(f"cannot lift {search.task.name}: {search.obstacle}")

    def _ruled_out(self, program: Program) -> str:
        used = (statement.instruction.name for statement in program.statements)
        names = [name for name in used if self.scorer.opcode(name) < 0]
        return f"it needs {names[0]}, which the task or the architecture rules out" if names else ""

    def _draft(self, program: Program, authors: Sequence[int]) -> Draft:
        return cleaned(self.scorer, draft_of(self.scorer, program, authors))

    def _habits(self, lifted: Lifted) -> Habits:
        """The original may skip work that the lifted program always does."""
        assert lifted.program
        draft = usual = self._draft(lifted.program, [Author.SOURCE] * len(lifted.program))
        values, move = self.climb.samples.typical_values(draft), self.scorer.opcode("MOV")
        for row in range(draft.inputs, draft.rows):
            if opcode_of(draft, row) == self.scorer.opcode("SEL"):
                share = values[operands(draft, row)[-1]].mean()
                if min(share, 1 - share) < _RARE:
                    taken = draft.operands(row)[int(share < 0.5)]
                    usual = with_line(usual, row, line(move, Author.SOURCE, taken))
        cycles = self.climb.cycles(cleaned(self.scorer, usual))
        return Habits(cycles / self.climb.cycles(draft), cycles * lifted.loops, lifted.lookups)

    def _new_rewriter(self, program: Program) -> Rewriter:
        """Windows are searched with conversions, and quick instructions on the program's kinds."""
        rows = [x.instruction for x in program.statements]
        kinds = {Kind.WORD, Kind.ANY, Kind.TABLE, Kind.PREDICATE}
        kinds |= {x.kind for x in self.search.task.outputs}
        kinds |= {kind for row in rows for kind in (row.result, *row.sources)}
        kinds |= {Kind.F32} if kinds & {Kind.F16X2, Kind.BF16X2} else set()

        def is_usable(row: Instruction) -> bool:
            converts = row.name.startswith("F2F")
            fits = kinds >= {row.result, *row.sources} or Kind.F32 in kinds and converts
            is_cheap = row.from_scratch or row in rows and row.cost <= 8
            return fits and (is_cheap or converts or row.name.startswith(("H", "MUFU")))

        return Rewriter(self.climb, self.scorer.with_rows(list(filter(is_usable, TABLE))))

    def _accept(self, program: Program, authors: Sequence[str]) -> bool:
        """A program from scratch. One that is no gain yet may become one."""
        climb, draft = self.climb, self._draft(program, Author.named(authors))
        if not climb.samples.hold(draft) or climb.dropped(draft):
            return False
        if climb.cycles(draft) < climb.bound and not climb.verify(draft).right:
            return False
        self._found = [draft]
        return True

    def take_up(self, program: Program, authors: Sequence[str] = ()) -> bool:
        """Verifies a whole program, whatever the budget, and says whether it is right."""
        lower_body(program, len(self.search.task.inputs), len(self.search.task.outputs))
        draft = self._draft(program, Author.named(authors or ["user"] * len(program)))
        right = not self._ruled_out(program) and self.climb.verify(draft).right
        self._go_to_best()
        return right

    def _go_to_best(self) -> None:
        if best := self.search.best:
            self.climb.start(self._draft(best.program, Author.named(self.search.authors)))

    def _lift_again(self) -> None:
        """The lifted program is wrong. On a GPU that may be because ptxas fused less than it."""
        search, origin = self.search, self.search.task.origin
        search.obstacle = "in our language it does not give the same results"
        if self._contracts and origin and not search.scorer.device.is_gpu:
            search.obstacle = "its last bits depend on what ptxas fuses; give --rtol, or use a GPU"
            self._searches = False
        elif self._contracts and origin:
            program = lift_body(search.task, origin.body, fuses=False).program
            if program and self.take_up(program, ["source"] * len(program)):
                search.obstacle, search.lifted = "", program

    def _begin(self) -> None:
        search = self.search
        for program, author in self._starts:
            right = self.take_up(program, [author.name] * len(program))
            if author == Author.SOURCE and not right:
                self._lift_again()
            elif author == Author.USER and not right:
                search.notes.append(
                    "the program from --start is not right; `ptxgym check` says why"
                )
            elif author == Author.USER and (found := search.checker.estimate(program)):
                search.notes.append(
                    f"the program from --start takes about {found.cycles:.3g} cycles"
                )

    def run(self) -> None:
        search, climb = self.search, self.climb
        self._begin()
        self._improve(_FIRST_WINDOWS)
        if self._agent and self._searches and search.goes_on():
            self._part.until = search.spent + _FROM_SCRATCH if self._rewriter else 1
            self._agent.run()
        for draft in self._found if self._by_windows and climb.best else ():
            self._rewriter = self._rewriter or self._new_rewriter(draft.program(self.scorer)[0])
            if climb.cycles(draft) < 1.5 * climb.bound:
                climb.restart(draft)
                self._improve((1 + search.spent) / 2)
        for turn in itertools.count():
            self._go_to_best()
            if not (self._rewriter and climb.best and search.goes_on()):
                return
            if turn % 2 and self._starts and not search.obstacle:  # Other choices may lead further.
                program, author = self._starts[0]
                climb.restart(self._draft(program, [author] * len(program)))
            self._improve(1)

    def _improve(self, until: float) -> None:
        search, climb, rewriter, idle = self.search, self.climb, self._rewriter, 0
        while rewriter and climb.best and search.goes_on() and search.spent < until:
            rewriter.simplify()
            before = climb.cost(climb.draft)
            if search.task.is_tolerant and idle % _ENUMERATIONS == 0:
                rewriter.fit_once()
            rewriter.enumerate_once()
            idle = 0 if climb.cost(climb.draft) < before else idle + 1
            if idle % _ENUMERATIONS == _ENUMERATIONS // 2:
                climb.settle()
                search.report(search.progress.best_closeness)
            if idle > _PATIENCE * (1 + len(climb.draft.lines)):
                break
        climb.settle()

    def save_policy(self, path: Path) -> None:
        if self._agent:
            self._agent.save_policy(path)

    def state(self) -> dict[str, np.ndarray]:
        return self._agent.state() if self._agent else {}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        if self._agent:
            self._agent.restore(state)
