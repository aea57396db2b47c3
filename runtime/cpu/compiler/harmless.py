"""Finds the loads whose races can do no harm, so that the checking mode raises no alarm."""

from collections import Counter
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

    So the load is left unchecked, and those threads read again, just before the store.
    """
    uses = Counter(x for piece in pieces for step in piece.all_steps for x in step.reads)
    for piece in pieces:
        steps, start = list(piece.steps), 0
        for end, store in enumerate(piece.steps):
            if store.writes and store.opcode != "atom":
                continue
            before, start = piece.steps[start:end], end + 1
            if store.opcode != "st" or not store.guard:
                continue
            for index, load in enumerate(before):
                if _only_updates(load, before[index + 1 :], store, uses):
                    target = load.operands[0]
                    sinks = tuple(SINK for _ in walk(target))
                    target = Several("{", sinks) if isinstance(target, Several) else SINK
                    again = replace(load, operands=(target, load.operands[1]), guard=store.guard)
                    steps[steps.index(load)] = replace(load, is_checked=False)
                    steps.insert(steps.index(store), again)
        piece.steps = steps


def _only_updates(load: Step, between: list[Step], store: Step, uses: Counter[Register]) -> bool:
    if load.opcode != "ld" or load.guard or load.operands[1:] != store.operands[:1]:
        return False
    if "global" not in load.modifiers or not WATCHING.isdisjoint(load.modifiers):
        return False
    derived, used = set(load.writes), Counter[Register]()
    for step in (*between, store):
        used.update(x for x in step.reads if x in derived)
        if not derived.isdisjoint(step.reads):
            if "sync" in step.modifiers:  # It hands the value to other lanes.
                return False
            derived.update(step.writes)
    address = set(walk(load.operands[1]))
    is_moved = any(address.intersection(step.writes) for step in (load, *between))
    return not is_moved and store.guard not in derived and all(used[x] == uses[x] for x in derived)
