"""Rewrites that keep a kernel's meaning at every size. None means that one does not apply."""

from collections.abc import Callable, Collection
from dataclasses import replace

from .program import (
    BARRIER,
    BOUND,
    GRID,
    LOADS,
    SPREAD,
    THREAD,
    UNROLL,
    UNROLLED,
    VECTOR,
    Affine,
    Body,
    Guard,
    Kernel,
    Loop,
    Place,
    Shapes,
    Statement,
    each_statement,
    statements,
    swapped,
)


def _fresh(names: Collection[str], letter: str) -> str:
    numbers = [int(name[1:]) for name in names if name[0] == letter and name[1:].isdigit()]
    return f"{letter}{max(numbers, default=-1) + 1}"


def _only_loop(kernel: Kernel, index: str, *kinds: str) -> Loop | None:
    found = [loop for loop in kernel.loops if loop.index == index]
    return found[0] if len(found) == 1 and found[0].kind in kinds else None


def _halves(kernel: Kernel, loop: Loop, factor: int, kind: str) -> tuple[Loop, Loop]:
    """The outer loop, which keeps the name, and the inner one that it holds."""
    name = _fresh([x.index for x in kernel.loops], "I")
    whole = Affine.named(loop.index) * factor + Affine.named(name)
    guard = Guard(whole * loop.divisor, loop.extent)
    divides = not loop.extent.terms and not loop.count({}) % factor

    def renamed(place: Place) -> Place:
        return Place(place.name, tuple(x.replaced(loop.index, whole) for x in place.subscripts))

    def rewritten(statement: Statement) -> Body:
        guards = [Guard(x.replaced(loop.index, whole), limit) for x, limit in statement.guards]
        # A thread past the end may compute what it likes, but an extra round of a loop may not.
        element = statement.element
        mentions = element and element.mentions(loop.index)
        needs = mentions if loop.kind == GRID else statement.opcode != BARRIER
        if needs and not divides:  # An earlier split's guard on the same sum is at least as strict.
            guards += [guard] * (not any(_implies(x, guard) for x in guards))
        return (replace(statement.with_places(renamed), guards=tuple(guards)),)

    inner = Loop(kind, name, Affine((), factor), each_statement(loop.body, rewritten))
    return replace(loop, divisor=loop.divisor * factor, body=(inner,)), inner


def _implies(first: Guard, second: Guard) -> bool:
    rest = first.value + second.value * -1
    return first.limit == second.limit and all(
        x >= 0 for x in (rest.constant, *dict(rest.terms).values())
    )


def _with(kernel: Kernel, old: Loop | Statement, *new: Loop | Statement) -> Kernel:
    return replace(kernel, body=swapped(kernel.body, old, *new))


def _works_alone(kernel: Kernel) -> bool:
    """Whether no thread depends on another, so that they can be grouped anew."""
    spreads = any(loop.kind == SPREAD for loop in kernel.loops)
    return not spreads and all(x.opcode not in (BARRIER, "LDS", "STS") for x in kernel.statements)


def split(kernel: Kernel, index: str, factor: int, kind: str = "") -> Kernel | None:
    """A plain loop becomes an outer one, and an inner one of `factor` rounds."""
    loop = _only_loop(kernel, index, "")
    return loop and _with(kernel, loop, _halves(kernel, loop, factor, kind)[0])


def unroll(kernel: Kernel, index: str, factor: int) -> Kernel | None:
    return split(kernel, index, factor, UNROLL)


def bind(kernel: Kernel, index: str, factor: int) -> Kernel | None:
    """`factor` neighbours along a grid coordinate become a block's threads."""
    loop = _only_loop(kernel, index, GRID) if _works_alone(kernel) else None
    return loop and _with(kernel, loop, _halves(kernel, loop, factor, THREAD)[0])


def _subscripted(names: Collection[str], index: str) -> Callable[[Statement], Statement]:
    def change(place: Place) -> Place:
        extra = (Affine.named(index),) * (place.name in names)
        return Place(place.name, place.subscripts + extra)

    return lambda statement: statement.with_places(change)


def tile(kernel: Kernel, index: str, factor: int, kind: str = UNROLL) -> Kernel | None:
    """One thread takes `factor` neighbours along a grid coordinate, with their values in registers.

    Only statements that depend on the coordinate are repeated, so all others serve the whole tile.
    """
    loop = _only_loop(kernel, index, GRID) if _works_alone(kernel) else None
    if loop is None:
        return None
    outer, inner = _halves(kernel, loop, factor, kind)
    names: set[str] = set()

    def depends(statement: Statement) -> bool:
        guarded = any(value[inner.index] for value, _ in statement.guards)
        return guarded or any(x.name in names or x.mentions(inner.index) for x in statement.places)

    found, count = [statement for statement, _ in statements(inner.body)], -1
    while count != len(names):
        count = len(names)
        names |= {x.written.name for x in found if x.written and depends(x)}

    def repeated(statement: Statement) -> Body:
        changed = _subscripted(names, inner.index)(statement)
        return (replace(inner, body=(changed,)) if depends(statement) else statement,)

    return _with(kernel, loop, replace(outer, body=each_statement(inner.body, repeated)))


def vectorise(kernel: Kernel, index: str, factor: int) -> Kernel | None:
    """As `tile` or `unroll`, with aligned neighbouring loads and stores done as one."""
    loop = _only_loop(kernel, index, "")
    if loop is None:
        return tile(kernel, index, factor, VECTOR)
    outer, inner = _halves(kernel, loop, factor, UNROLL)
    inside = list(statements(inner.body))
    if any(x.opcode in (BARRIER, "STS") for x, _ in inside):
        return None
    body, hoisted, names = inner.body, [], set()
    for load, around in inside:
        if load.opcode not in LOADS or not load.places[1].mentions(inner.index):
            continue
        register = load.places[0]
        users = [x for x, _ in inside if any(place.name == register.name for place in x.places)]
        everywhere = sum(
            any(place.name == register.name for place in x.places) for x in kernel.statements
        )
        # It can go first if it alone fills the register, in each round before any use.
        is_rewritten = any(x.written and x.written.name == register.name for x in users[1:])
        alone = users[0] is load and len(users) == everywhere and not is_rewritten
        simple = all(
            x.kind in UNROLLED and len(x.body) == 1 and register.mentions(x.index) for x in around
        )
        # A round that skips the load must skip its uses too, or they would miss the last value.
        skips = {guard for guard in load.guards if guard.value[inner.index]}
        if alone and simple and all(skips <= set(x.guards) for x in users):
            names.add(register.name)
            moved = replace(
                inner, kind=VECTOR, body=(_subscripted([register.name], inner.index)(load),)
            )
            for wrapper in reversed(around):
                moved = replace(wrapper, kind=UNROLL, body=(moved,))
            hoisted.append(moved)
            body = swapped(body, load)
    body = each_statement(body, lambda x: (_subscripted(names, inner.index)(x),))
    if not (hoisted and body):
        return None
    return _with(kernel, loop, replace(outer, body=(*hoisted, replace(inner, body=body))))


def reorder(kernel: Kernel, index: str) -> Kernel | None:
    """Swaps each loop over the index with the one inside it, where that keeps the result."""
    result = kernel
    for number, _ in enumerate(kernel.loops):
        outer = result.loops[number]
        inner = outer.body[0] if outer.index == index and len(outer.body) == 1 else None
        if (
            isinstance(inner, Loop)
            and kernel.loops[number].index == index
            and _commute(outer, inner)
        ):
            result = _with(result, outer, replace(inner, body=(replace(outer, body=inner.body),)))
    return None if result is kernel else result


def _commute(outer: Loop, inner: Loop) -> bool:
    kinds = {outer.kind, inner.kind}
    if kinds & {*BOUND, SPREAD}:
        return kinds <= set(BOUND) or kinds == {SPREAD}
    (statement, *others) = inner.body
    if others or not isinstance(statement, Statement) or statement.opcode in (BARRIER, "STS"):
        return False
    result = statement.places[0]
    apart = statement.opcode == "STG" or any(
        Affine.named(x.index) in result.subscripts for x in (outer, inner)
    )
    return apart and all(x == result for x in statement.read if x.name == result.name)


def stage(kernel: Kernel, shapes: Shapes, number: int, padding: int) -> Kernel | None:
    """The block first copies all that its `number`th LDG will read into shared memory.

    It does so once for each round of the innermost loop around it whose count is not a number.
    """
    loads = [x for x in statements(kernel.body) if x[0].opcode == "LDG"]
    loads = [(x, around) for x, around in loads if all(loop.kind != SPREAD for loop in around)]
    bound = kernel.bound
    if number >= len(loads) or not any(loop.kind == THREAD for loop in bound):
        return None
    load, around = loads[number]
    level = max(n for n, loop in enumerate(around) if n < len(bound) or loop.extent.terms)
    inside = [*(loop for loop in bound if loop.kind == THREAD), *around[level + 1 :]]
    counts, (register, element) = {loop.index: loop.count({}) for loop in inside}, load.places
    bases = [x.given(dict.fromkeys(counts, 0)) for x in element.subscripts]
    places = tuple(x + base * -1 for x, base in zip(element.subscripts, bases, strict=True))
    spans = [x.given({name: n - 1 for name, n in counts.items()}).constant + 1 for x in places]
    if not spans or max(spans) == 1:
        return None
    array = _fresh([*(x.name for x in kernel.shared), *shapes.arrays], "S")
    sizes = tuple(Affine((), span) for span in (*spans[:-1], spans[-1] + padding))
    read = Statement("LDS", (register, Place(array, places)), load.guards)
    copy = _copy(
        kernel, Place(element.name, tuple(bases)), shapes.inputs[element.name], array, spans
    )
    body, barrier = swapped(around[level].body, load, read), Statement(BARRIER)
    after_copies = next((x for x in body if not (isinstance(x, Loop) and x.kind == SPREAD)), None)
    if after_copies != barrier or body[-1] != barrier or len(body) < 3:
        body = (barrier, *body, barrier)
    changed = _with(kernel, around[level], replace(around[level], body=(copy, *body)))
    return replace(changed, shared=(*kernel.shared, Place(array, sizes)))


def _copy(
    kernel: Kernel, corner: Place, axes: tuple[Affine, ...], array: str, spans: list[int]
) -> Loop:
    """The block's threads share out a box of an array, four neighbours each where that divides."""
    first = int(_fresh([loop.index for loop in kernel.loops], "I")[1:])
    *names, lane = (f"I{first + n}" for n in range(len(spans) + 1))
    width = 1 if spans[-1] % 4 else 4
    places = [Affine.named(name) for name in names]
    places[-1] = places[-1] * width + Affine.named(lane)
    source = tuple(base + x for base, x in zip(corner.subscripts, places, strict=True))
    guards = tuple(Guard(*pair) for pair in zip(source, axes, strict=True))
    used = [x.name for statement in kernel.statements for x in statement.places]
    register = Place(_fresh(used, "R"), (Affine.named(lane),))
    moves = (
        Statement("LDG", (register, Place(corner.name, source)), guards),
        Statement("STS", (Place(array, tuple(places)), register)),
    )
    body: Body = tuple(Loop(VECTOR, lane, Affine((), width), (move,)) for move in moves)
    for name, count in reversed(list(zip(names, (*spans[:-1], spans[-1] // width), strict=True))):
        body = (Loop(SPREAD, name, Affine((), count), body),)
    assert isinstance(body[0], Loop)
    return body[0]
