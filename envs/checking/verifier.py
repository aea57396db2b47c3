"""Decides whether a compiled program is right.

Each call gets fresh inputs, poisoned outputs and guard zones, and the module stays loaded between
calls of different sizes.
"""

import copy
import importlib.util
import itertools
import math
import re
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...grammar import Body, Language, Program, SassError, lower_body
from ...grammar.lowering import apply_kernel
from ...grammar.ptx import PtxError, parse_ptx, syntax
from ...runtime import Device, LaunchError, open_device
from ...runtime.device import usable_cores
from ...runtime.isolated import Guarded, Isolated
from ...runtime.parameters import Signature
from ..tasks.bans import banned_in_ptx, is_banned, mnemonics
from ..tasks.inputs import (
    all_inputs,
    constants_in,
    domain_size,
    edge_inputs,
    outside_inputs,
    random_inputs,
)
from ..tasks.loading import TaskLike, find_task
from ..tasks.types import FloatType, TaskError
from .comparison import Tally, WrongResult, add_to_tally, beside_the_reference, compare, shown
from .races import RaceChecker
from .sweeping import sweep
from .verdict import Evidence, Outside, Verdict

if TYPE_CHECKING:
    from ..proofs.prover import Prover

FRESH_INPUTS = 1 << 20
SMALL_DOMAIN = 1 << 24  # Up to here every input is tried without being asked.
MAX_DOMAIN = 1 << 32
_GUARD = 1024  # words on each side of every array
_CHUNK = 1 << 19
_MOST_SWEEPERS = 12
_RACED = 2048  # inputs
_ONE_PROOF = threading.Lock()  # Threads must take turns in z3's context.


def _block(signature: Signature, call: int) -> int:
    return (*signature.required_block, min(128 << call % 2, signature.max_threads))[0]


class Swept(NamedTuple):
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    is_all: bool
    tallies: list[list[Tally]]  # of each part, for each output


def _combined(parts: list[list[Tally]]) -> list[Tally]:
    return [
        replace(max(xs, key=lambda x: x.max_error), max_size=max(x.max_size for x in xs))
        for xs in zip(*parts, strict=True)
    ]


class Verifier(AbstractContextManager["Verifier"]):
    """Checks programs for one task, in a worker process. Close it, or use it in a `with`."""

    def __init__(
        self,
        task: TaskLike,
        device: str | Device = "auto",
        language: Language | None = None,
        time_limit: float = 10,
        proof_seconds: float = 5,
    ) -> None:
        self.proof_seconds = proof_seconds
        self.task, self.device = find_task(task), open_device(device)
        self.language = language or Language()
        self.worker = Isolated(self.device.location, time_limit)
        self._races = RaceChecker(time_limit)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.worker.close()
        self._races.close()

    def check(
        self,
        source: str | Program | Body,
        *,
        written_in: str | None = None,
        exhaustive: bool = False,
        seed: int | None = None,
        enforce_bans: bool = True,
        prove: bool = True,
    ) -> Verdict:
        """Takes a program, a body, or text in "sass" or "ptx", which is guessed unless it is given.

        Without a seed, the inputs are new each time.
        """
        size = domain_size(self.task)
        if exhaustive and size > MAX_DOMAIN:
            raise TaskError(f"{self.task.name} has more than 2^32 inputs, too many to try them all")
        try:
            body = self._body(source, written_in)
            ptx = body if isinstance(body, str) else apply_kernel(body)
            module = parse_ptx(ptx)
            signature = self._signature(module)
            banned = banned_in_ptx(self.task, self.language.instructions, module)
            if banned and enforce_bans:
                raise WrongResult(f"it uses {banned}, which the task bans")
            self.worker.load(ptx, "apply")
            rng, exhaustive = np.random.default_rng(seed), exhaustive or size <= SMALL_DOMAIN
            races = self._look_for_races(ptx, signature) if isinstance(body, str) else ""
            count, tallies = self._run(signature, self._batches(module, exhaustive, rng), rng)
            obstacle = None if exhaustive or not prove else self._prove(module, signature, rng)
            outside = self._outside(signature, rng)
            seconds = math.inf if exhaustive else self.proof_seconds * bool(prove and obstacle)
            swept = Swept(0, False, [])
            if seconds and self.task.origin and not self.task.where and isinstance(body, Body):
                swept = self._sweep_on_device(body, seconds, rng)
            if exhaustive and not swept.is_all:
                self.worker.load(ptx, "apply")
                swept = self._sweep(ptx, signature, rng)
        except (SassError, PtxError) as error:
            return Verdict("unusable", str(error))
        except LaunchError as error:
            return Verdict("wrong", str(error))
        except WrongResult as wrong:
            return wrong.verdict
        tallies = _combined([tallies, *swept.tallies])
        reference = self.task.origin.body if self.task.origin else Body("", 0, 0, "")
        names = " ".join([*mnemonics(module), reference.text, reference.header])
        evidence = Evidence(
            "exhaustive" if swept.is_all else "proved" if obstacle == "" else "tested",
            swept.count + count * (not swept.is_all),
            self.device.name,
            bool(re.search(r"\.(approx|full)\b", names))
            and not self.device.is_gpu
            and obstacle != "",
            max(tally.max_error for tally in tallies),
            max(tally.max_error / (tally.max_size or 1) for tally in tallies),
            shown(self.task, max(tallies, key=lambda tally: tally.max_error).worst),
            outside,
            "" if swept.is_all else obstacle or "",
            races,
        )
        return Verdict("right", evidence=evidence)

    def results(self, body: Body, words: np.ndarray) -> list[np.ndarray]:
        self.worker.load(apply_kernel(body), "apply")
        return self._call(words, 128, np.random.default_rng(0))[1]

    def _look_for_races(self, ptx: str, signature: Signature) -> str:
        """Only a whole module can share memory between threads, as for a lookup table."""
        words = random_inputs(self.task, np.random.default_rng(0), _RACED)
        outputs = np.zeros((len(self.task.outputs), _RACED), np.uint32)
        arguments = [*(Guarded(np.pad(row, _GUARD), _GUARD) for row in (*words, *outputs)), _RACED]
        self._races.load(ptx, "apply")
        for block in {_block(signature, call) for call in range(2)}:
            self._races.launch(arguments, -(-_RACED // block), block)
        return self._races.finding

    @property
    def _tries_proofs(self) -> bool:
        types = (*self.task.inputs, *self.task.outputs)
        floats = any(isinstance(type_, FloatType) for type_ in types)
        return bool(self.proof_seconds and (self.task.origin or not floats))

    def prepare_proofs(self) -> None:
        """Imports z3 and traces the reference, which the first check would otherwise do."""
        if self._tries_proofs and importlib.util.find_spec("z3"):
            with _ONE_PROOF:
                _ = self._prover.reference

    @cached_property
    def _prover(self) -> "Prover":
        from ..proofs.prover import Prover

        return Prover(self.task, self.proof_seconds)

    def _prove(
        self, module: syntax.Module, signature: Signature, rng: np.random.Generator
    ) -> str | None:
        """What stands in the way of a proof: "" if nothing does, and None if none is tried."""
        if not self._tries_proofs:
            return None
        if importlib.util.find_spec("z3") is None:
            return "z3-solver is not installed"
        with _ONE_PROOF:
            proof = self._prover.prove(module)
        if proof.suspect:  # Only the device and the reference itself can convict.
            words = np.array(proof.suspect, np.uint32)[:, None]
            try:
                self._run(signature, [(words[:, self.task.admits(words)], False)], rng)
            except WrongResult as wrong:
                reason = "it passes the tests, but z3 found an input on which it fails"
                raise WrongResult(reason, wrong.verdict.counterexample) from None
        return proof.obstacle

    def _outside(self, signature: Signature, rng: np.random.Generator) -> tuple[Outside, ...]:
        task, words = self.task, outside_inputs(self.task)
        if not words.size:
            return ()
        try:
            results = self._call(words, _block(signature, 0), rng)[1]
        except (LaunchError, WrongResult) as error:
            return (Outside("such an input", f"a fault ({error})", "a value", False),)
        return beside_the_reference(task, words, results)

    def _body(self, source: str | Program | Body, written_in: str | None) -> str | Body:
        """A module's text, if that is what was given."""
        if isinstance(source, Body):
            return source
        if isinstance(source, str):
            if written_in == "ptx" or (
                written_in is None and re.search(r"\.(version|entry)\s", source)
            ):
                return source
            source = self.language.parse(source)
        if not isinstance(source, Program):
            raise SassError(f"expected SASS or PTX text, not {type(source).__name__}")
        for statement in source.statements:
            if is_banned(self.task, statement.instruction):
                raise WrongResult(f"it uses {statement.instruction.name}, which the task bans")
        return lower_body(source, len(self.task.inputs), len(self.task.outputs))

    def _signature(self, module: syntax.Module) -> Signature:
        arrays = len(self.task.inputs) + len(self.task.outputs)
        for signature in map(Signature.of, module.entries):
            *pointers, count = signature.parameters or [None]
            fits = count and count.type in ("u32", "s32", "b32") and len(pointers) == arrays
            if signature.name == "apply" and fits and all(x and x.takes_pointer for x in pointers):
                return signature
        raise PtxError(f"the module needs an entry apply with {arrays} pointers and then a .u32 n")

    def _batches(
        self, module: syntax.Module, exhaustive: bool, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Inputs, and whether they count as evidence. Small calls come first, to fail fast."""
        yield random_inputs(self.task, rng, 1000 + int(rng.integers(1000))), not exhaustive
        constants = constants_in(module) if self.task.origin else ()
        yield edge_inputs(self.task, rng, constants), not exhaustive
        if not exhaustive:
            yield random_inputs(self.task, rng, FRESH_INPUTS + 2 * int(rng.integers(100)) + 1), True
        for size in (1, 33, 256):
            yield random_inputs(self.task, rng, size), not exhaustive

    def _sweep_on_device(self, body: Body, seconds: float, rng: np.random.Generator) -> Swept:
        task, salt = self.task, int(rng.integers(2**32))
        stretches = []
        for stretch in sweep(task, body, self.device, self.worker, seconds, salt):
            stretches.append(stretch)
            if not stretch.agrees:
                break
        self.worker.load(ptx := apply_kernel(body), "apply")
        worst = np.hstack([stretch.worst for stretch in stretches])
        _, tallies = self._run(self._signature(parse_ptx(ptx)), [(worst, False)], rng, first_call=5)
        last = stretches[-1]
        return Swept(last.count * last.agrees, last.is_all and last.agrees, [tallies])

    def _sweep(self, ptx: str, signature: Signature, rng: np.random.Generator) -> Swept:
        """Tries every input. The host's work takes the time, so each core gets a worker."""
        large = domain_size(self.task) > SMALL_DOMAIN
        parts, stop = min(_MOST_SWEEPERS, usable_cores()) if large else 1, threading.Event()

        def share(part: int, rng: np.random.Generator) -> tuple[int, list[Tally]]:
            own, chunks = copy.copy(self), all_inputs(self.task, _CHUNK, part, parts)
            batches = ((x, True) for x in itertools.takewhile(lambda _: not stop.is_set(), chunks))
            with ExitStack() as stack:
                stack.push(lambda failed, *_: stop.set() if failed else None)
                if part:
                    own.worker = Isolated(self.worker.location, self.worker.time_limit)
                    stack.enter_context(own).worker.load(ptx, "apply")
                return own._run(signature, batches, rng, first_call=5)

        with ThreadPoolExecutor(parts) as pool:
            try:
                counts, tallies = zip(*pool.map(share, range(parts), rng.spawn(parts)), strict=True)
            finally:
                stop.set()
        return Swept(sum(counts), True, list(tallies))

    def _run(
        self,
        signature: Signature,
        batches: Iterable[tuple[np.ndarray, bool]],
        rng: np.random.Generator,
        first_call: int = 0,
    ) -> tuple[int, list[Tally]]:
        task, count, tallies = self.task, 0, [Tally() for _ in self.task.outputs]
        for call, (words, counts) in enumerate(batches, first_call):
            if not words.size:
                continue
            poison, results = self._call(words, _block(signature, call), rng)
            for index, expected in enumerate(task.expected(words)):
                compare(task, index, words, expected, results[index], poison[index], call)
                if isinstance(task.outputs[index], FloatType):
                    add_to_tally(task, index, tallies[index], words, results[index], expected, call)
            count += words.shape[1] * counts
        return count, tallies

    def _call(
        self, words: np.ndarray, block: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        inputs, n = words.shape
        before = rng.integers(
            2**32, size=(inputs + len(self.task.outputs), n + 2 * _GUARD), dtype=np.uint32
        )
        before[:inputs, _GUARD:-_GUARD] = words
        for row, type_ in zip(before[inputs:], self.task.outputs, strict=True):
            if isinstance(type_, FloatType):  # NaN in each format, and never the GPU's own
                row |= np.uint32(0xFFC0FFC0 if type_.bits == 16 else 0xFFC00001)
        arguments = [*(Guarded(row, _GUARD) for row in before), n]
        after = self.worker.launch(arguments, -(-n // block), block).arrays
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            changed = old != new
            if changed[:_GUARD].any() or changed[-_GUARD:].any():
                raise WrongResult(f"it writes outside its arrays when n is {n}")
            if index < inputs and changed.any():
                raise WrongResult(f"it changes input {index}")
        return before[inputs:, _GUARD:-_GUARD], [row[_GUARD:-_GUARD] for row in after[inputs:]]
