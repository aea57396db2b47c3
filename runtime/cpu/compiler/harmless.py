"""Finds the loads whose races can do no harm, so that the checking mode raises no alarm."""

from dataclasses import replace

from .pieces import WATCHING, Piece
from .steps import SINK, Place, Register, Several, Step, walk


def with_guesses_volatile(body: list[Step | Place]) -> list[Step | Place]:
    """A load may only guess a value that a compare-and-swap then tests, as in atomics on halves."""
    steps = [x for x in body if isinstance(x, Step)]
    swaps = (x for x in steps if x.opcode == "atom" and "cas" in x.modifiers)
    guesses = {x for swap in swaps for x in swap.operands[2:3] if isinstance(x, Register)}
    for step in reversed(steps if guesses else ()):
        if step.opcode == "mov" and guesses.intersection(step.writes):
            guesses.update(step.reads)

    def marked(item: Step | Place) -> Step | Place:
        if isinstance(item, Step) and item.opcode == "ld" and guesses.intersection(item.writes):
            if WATCHING.isdisjoint(item.modifiers) and {"weak", "param"}.isdisjoint(item.modifiers):
                return replace(item, modifiers=("volatile", *item.modifiers))
        return item

    return list(map(marked, body))


def check_updates_under_guard(pieces: list[Piece]) -> None:
    """In `v = *p; @guard *p = f(v)`, only the threads that store make any use of the value.

    So the load is left unchecked, and those threads read again, just before their first store.
    """
    live = set[Register]().union(*map(_read_before_written, pieces))
    for piece in pieces:
        updated = [x.operands[:1] for x in piece.steps if x.opcode == "st" and x.guard]
        steps = list(piece.steps)
        for index, load in enumerate(piece.steps):
            if not (_is_plain_load(load) and load.operands[1:] in updated):
                continue
            if store := _first_use(load, piece.all_steps[index + 1 :], live):
                target, address = load.operands
                if isinstance(target, Several):
                    target = Several("{", (SINK,) * len(target.items))
                else:
                    target = SINK
                again = replace(load, operands=(target, address), guard=store.guard)
                steps[steps.index(load)] = replace(load, is_checked=False)
                steps.insert(steps.index(store), again)
        piece.steps = steps


def _read_before_written(piece: Piece) -> set[Register]:
    registers = set[Register]()
    for step in reversed(piece.all_steps):
        registers.difference_update(step.writes)
        registers.update(step.reads)
    return registers


def _is_plain_load(step: Step) -> bool:
    is_global = step.opcode == "ld" and "global" in step.modifiers
    return is_global and not step.guard and WATCHING.isdisjoint(step.modifiers)


def _may_synchronise(step: Step) -> bool:
    return step.opcode in ("atom", "mbarrier") or not {"sync", *WATCHING}.isdisjoint(step.modifiers)


def _first_use(load: Step, later: list[Step], live: set[Register]) -> Step | None:
    """The first store of what follows from the load, if that only reaches stores with one guard."""
    derived = set[Register]()
    first, kept = None, set(walk(load.operands[1]))  # Nothing may change the registers in `kept`.
    for step in (load, *later):
        is_derived = step is load or not derived.isdisjoint(step.reads)
        if kept.intersection(step.writes):
            return None
        if step.opcode == "st" and is_derived:
            if not step.guard or step.guard in derived:
                return None
            first, kept = first or step, {step.guard}
            if repr(step.guard) != repr(first.guard):  # Equality ignores a negation.
                return None
        elif _may_synchronise(step) or not step.writes:
            if is_derived or not first:  # It hands the value on, or may order the read.
                return None
        elif is_derived:
            derived.update(step.writes)
        else:
            derived.difference_update(step.writes)
    return first if derived.isdisjoint(live) else None
