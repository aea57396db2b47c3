"""Finds attention that was written out: two matmuls with an elementwise function between them.

The function may hold a softmax. The first matmul's results, the scores, are then never stored.
Attention's gradients are such chains too, from two matmuls and into three.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..graph.buffers import Buffer, indices_of, placed_at, variables_of
from ..graph.builder import GraphBuilder
from ..graph.expanding import expander
from ..graph.expressions import FALSE, TRUE, Expr, where
from ..graph.graph import Graph
from ..graph.indices import ZERO, Index, Indices, delinearize, linearize
from ..graph.nodes import Attention, Map, Matmul, Node, Reduce, buffer_of
from ..graph.operators.attention import results_of, whole_results, with_splits, zeros_to_add_to
from ..graph.operators.masks import Coverage, packed, pays_to_pack
from ..graph.problems import PRECISIONS, AttentionProblem, coordinate
from ..graph.terms import replacing, rewriter, substitution, walk
from .choices import Chain
from .inlining import stored_buffers
from .softmaxes import (
    Softmax,
    linear_part,
    mask_of,
    softmaxes_in,
    unrounded,
    with_quick_exponentials,
)
from .work import instruction_count

_DEEPEST, _MOST_SCORES, _MOST_INSTRUCTIONS = 512, 2, 400
Sources = dict[Buffer, frozenset[Matmul]]


class _NoChainError(Exception):
    """The nodes stay as they are."""


def _require(holds: object) -> None:
    if not holds:
        raise _NoChainError


class _Use(NamedTuple):
    """A matmul, one of whose operands has an element for each score."""

    matmul: Matmul
    is_b: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, that operand's lines, the terms of a sum, and the other operand's lines."""
        batch, *lines = self.matmul.problem.shape
        own, other = lines if self.is_b else lines[::-1]
        return batch, own, self.matmul.problem.channels, other


def _operand(matmul: Matmul, is_b: bool, sample: Index, line: Index, k: Index) -> Expr:
    if is_b:
        return placed_at(matmul.b, matmul.problem.b_variables, (sample, line, k, ZERO))
    return placed_at(matmul.a, matmul.problem.a_variables, (sample, k, line))


def _is_plain(node: Node) -> bool:
    return isinstance(node, Matmul) and node.problem.is_plain_matmul


def _elements(buffer: Buffer) -> int:
    return math.prod(buffer.shape)


def _sources(graph: Graph) -> Sources:
    """For each array that may be scores or an elementwise function of some, their matmuls."""
    sources: Sources = {}
    for node in graph.steps:
        if isinstance(node, Matmul) and _is_plain(node) and node.problem.channels <= _DEEPEST:
            sources[node.output] = frozenset([node])
        elif isinstance(node, Map):
            alike = (
                x for x in node.inputs if x in sources and _elements(x) == math.prod(node.space)
            )
            matmuls = frozenset[Matmul]().union(*map(sources.__getitem__, alike))
            if 0 < len(matmuls) <= _MOST_SCORES:
                sources[node.output] = matmuls
    return sources


def _groups(graph: Graph, sources: Sources) -> Iterable[tuple[frozenset[Matmul], list[_Use]]]:
    """Some scores' matmuls, with all the matmuls that sum by functions of them."""
    groups: dict[frozenset[Matmul], list[_Use]] = {}
    for matmul in (node for node in graph.steps if isinstance(node, Matmul) and _is_plain(node)):
        for use, operand in ((_Use(matmul, False), matmul.a), (_Use(matmul, True), matmul.b)):
            buffer = buffer_of(operand) if operand.op == "read" else None
            if buffer in sources and _elements(buffer) == math.prod(use.sizes[:3]):
                scores, uses = sources[buffer], [use]
                for other in [other for other in groups if other & scores]:
                    scores, uses = scores | other, groups.pop(other) + uses
                groups[scores] = uses
    return groups.items()


class _Weight(NamedTuple):
    """One use, in the variables of a node of attention."""

    use: _Use
    value: Expr
    summed: Expr
    pairs: tuple[tuple[Expr, Expr], ...]  # of each of the group's scores
    at: Indices  # in the first score's matmul: the element that a pair of lines stands for


class _Fusion:
    """Of one group. The builder's nodes take the place of those in `replaced`."""

    def __init__(
        self,
        graph: Graph,
        sources: Sources,
        stored: frozenset[Buffer],
        scores: frozenset[Matmul],
        builder: GraphBuilder,
    ) -> None:
        self._graph, self._builder, self._stored = graph, builder, stored
        self._later: list[tuple[Buffer, Expr]] = []  # maps to add after the present node
        self.merged: dict[Attention, set[Node]] = {}  # each new node, and the old ones in it
        members = [graph.producers[x] for x, matmuls in sources.items() if matmuls <= scores]
        self._maps = {node.output: node for node in members if isinstance(node, Map)}
        self._expand = expander(self._maps)
        self._scores = sorted(scores, key=lambda matmul: matmul.output.id)
        self.passed: set[Buffer] = {matmul.output for matmul in scores}  # and now never stored
        self.replaced: set[Node] = set()
        self.chains: list[Chain] = []

    def _problem(self, use: _Use) -> AttentionProblem:
        batch, held, streamed, width = use.sizes
        depths = tuple(matmul.problem.channels for matmul in self._scores)
        precision = use.matmul.problem.precision
        return AttentionProblem(1, batch, held, streamed, depths, (width,), precision)

    def _pass_over(self, value: Expr) -> None:
        """Notes the maps that an expression is made from."""
        for buffer in (buffer_of(term) for term in walk(value) if term.op == "read"):
            if buffer in self._maps and buffer not in self.passed:
                self.passed.add(buffer)
                self._pass_over(self._maps[buffer].body)

    def _with_scores(
        self, problem: AttentionProblem, value: Expr, found: dict[int, Indices]
    ) -> Expr:
        """Expanded, and with stand-ins for the scores. `found` says where each of those is read."""
        numbers = {matmul.output: number for number, matmul in enumerate(self._scores)}

        def replaced(term: Any) -> Any:
            if term.op != "read" or (number := numbers.get(buffer_of(term))) is None:
                return term
            at = term.arguments[0].in_buffer(term.arguments[1])
            _require(found.setdefault(number, at) == at)
            return problem.score(number)

        return rewriter(replaced)(self._expand(value))

    def _pair(self, problem: AttentionProblem, matmul: Matmul, at: Indices) -> tuple[Expr, Expr]:
        _, head, held, streamed, _ = problem.variables
        sample, of_b, of_a = at
        holds_b = of_b.variables <= {head, held} and of_a.variables <= {head, streamed}
        holds_a = of_a.variables <= {head, held} and of_b.variables <= {head, streamed}
        _require((holds_a or holds_b) and sample.variables <= {head})
        _require(PRECISIONS[matmul.problem.precision] is PRECISIONS[problem.precision])
        k = coordinate(matmul.problem.channels).index
        sides = _operand(matmul, False, sample, of_a, k), _operand(matmul, True, sample, of_b, k)
        own, other = map(self._expand, sides if holds_a else sides[::-1])
        return own, other

    def _weight(self, use: _Use) -> _Weight:
        problem, found = self._problem(use), {}
        _, head, held, streamed, _ = (variable.index for variable in problem.variables)
        operand = _operand(use.matmul, use.is_b, head, held, streamed)
        self._pass_over(operand)
        value = self._with_scores(problem, operand, found)
        _require(0 in found and instruction_count(value) <= _MOST_INSTRUCTIONS)
        k = coordinate(use.sizes[3]).index
        summed = self._expand(_operand(use.matmul, not use.is_b, head, k, streamed))
        pairs = tuple(self._pair(problem, self._scores[n], found[n]) for n in sorted(found))
        return _Weight(use, unrounded(value).to(problem.type), summed, pairs, found[0])

    def _put_logits_first(self, uses: Sequence[_Use]) -> None:
        """One score gives a gradient its probabilities, and its operands are summed first."""
        for use in uses:
            operand = use.matmul.b if use.is_b else use.matmul.a
            read = {buffer_of(x) for x in walk(self._expand(operand)) if x.op == "read"}
            if len(self._scores) > 1 and self._scores[0].output not in read:
                self._scores.reverse()
                return

    def fuse(self, uses: Sequence[_Use]) -> None:
        _require(len(self._scores) <= _MOST_SCORES)
        self._put_logits_first(uses)
        weights = sorted(map(self._weight, uses), key=lambda weight: -len(weight.pairs))
        teams: list[list[_Weight]] = []
        for weight in weights:
            for team in teams:
                if len(team) < len(team[0].pairs) and _are_alike(team[0], weight):
                    team.append(weight)
                    break
            else:
                teams.append([weight])
        teams.sort(key=len)
        self.replaced |= {weight.use.matmul for weight in weights}
        # A kernel that exports something of each pair must skip none.
        self._may_skip = len(self._scores) == 1 or not any(self._strays())
        for team in teams:
            before = self.replaced - {weight.use.matmul for weight in team}
            node = self._node(team, is_last=team is teams[-1])
            self.merged[node] = self.replaced - before
        _require(not any(self._strays()))
        _require(self.passed.isdisjoint(x for node in self.merged for x in node.inputs))

    def _strays(self) -> Iterator[Buffer]:
        """The arrays of scores that something else still needs."""
        for buffer in sorted(self.passed, key=lambda buffer: buffer.id):
            if buffer in self._stored or any(map(self._is_stray, self._graph.readers[buffer])):
                yield buffer

    def _is_stray(self, reader: Node) -> bool:
        return reader not in self.replaced and self.passed.isdisjoint(reader.outputs)

    def _softmax(self, problem: AttentionProblem, weight: _Weight) -> Softmax | None:
        """One along the streamed lines, whose reductions this graph has."""
        streamed = problem.variables[3]

        def body_of(read: Expr, op: str) -> Expr | None:
            node = self._graph.producers.get(buffer_of(read))
            if not isinstance(node, Reduce) or node.op != op or streamed in read.variables:
                return None
            if [node.space[axis] for axis in node.axes] != [streamed.size]:
                return None
            at = [*read.arguments[0].in_buffer(read.arguments[1])]
            at[node.axes[0]] = streamed.index
            body = placed_at(node.body, variables_of(node.space), at)
            return self._with_scores(problem, body, {0: weight.at})

        for softmax in softmaxes_in(weight.value) if len(weight.pairs) == 1 else ():
            is_whole = _elements(buffer_of(softmax.total)) == problem.heads * problem.q_len
            bodies = body_of(softmax.largest, "max"), body_of(softmax.total, "add")
            if is_whole and bodies == (softmax.logit, softmax.exponential):
                return softmax
        return None

    def _coverage(self, problem: AttentionProblem, values: Sequence[Expr]) -> tuple[Coverage, Any]:
        """Also gives a function that takes the mask out of an expression."""
        for softmax in softmaxes_in(values[-1]):
            if (mask := mask_of(softmax.logit)) and problem.splits == 1 and self._may_skip:
                condition, is_kept = mask
                points = math.prod(variable.size for variable in condition.variables)
                is_linear = all(
                    linear_part(x, softmax.probability, problem.share) is not None for x in values
                )
                if is_linear and pays_to_pack(
                    problem.heads * problem.q_len * problem.kv_len, points
                ):
                    allowed, known = (condition, TRUE) if is_kept else (~condition, FALSE)
                    coverage = packed(self._builder, allowed, problem.variables[:4])
                    return coverage, replacing({condition: known})
        return Coverage(), lambda value: value

    def _node(self, team: list[_Weight], is_last: bool) -> Attention:
        first, builder = team[0], self._builder
        members = [*self._scores, *(x for x in self._maps.values() if x.output in self.passed)]
        members += [weight.use.matmul for weight in team]
        builder.follow(first.use.matmul, None)
        builder.origins = tuple(dict.fromkeys(x for node in members for x in node.origins))
        summed = tuple(weight.summed for weight in team)
        problem = self._problem(first.use)
        problem = problem._replace(
            depths=problem.depths[: len(first.pairs)],
            widths=tuple(weight.use.sizes[3] for weight in team),
            scales=(1,) * len(team),
        )
        values = [weight.value for weight in team]
        has_softmax = any(True for value in values for _ in softmaxes_in(value))
        fields: dict[str, Any] = {"pairs": first.pairs, "summed": summed}
        if softmax := self._softmax(problem, first):
            problem = with_splits(problem._replace(exponent=1))
        else:
            scored = tuple(other for _, other in first.pairs[: len(team)])
            problem = problem._replace(sums_others=len(first.pairs) == 1 or summed != scored)
            problem = with_splits(problem) if is_last else problem
        coverage, unmasked = self._coverage(problem, values)
        values = map(unmasked, [softmax.logit] if softmax else values)
        is_narrow = PRECISIONS[problem.precision].bits == 16
        fields["weights"] = tuple(map(with_quick_exponentials, values) if is_narrow else values)
        if softmax:
            after = linear_part(first.value, softmax.probability, problem.share)
            _require(after is not None and problem.score(0) not in walk(after))
            fields["after_softmax"] = after
        skips = "skips_first" if len(team) > 1 else "skips_last"
        problem = problem._replace(**{skips: bool(coverage.bounds)})
        fields |= self._results(problem, team, softmax)
        if is_last and has_softmax and not softmax:
            fields["exports"] = tuple(self._exports(problem, first))
        fields |= self._twin(problem, fields)
        node = builder.add(Attention, problem=problem, **coverage._asdict(), **fields)
        if problem.splits > 1:
            self._join_splits(node, team, softmax)
        for output, body in self._later:
            builder.add(Map, output=output, space=output.shape, body=body, place=output.place)
        self._later.clear()
        self.chains.append(Chain(problem, has_softmax))
        return node

    def _epilogue(self, weight: _Weight, at: Indices) -> tuple[Map, Indices] | None:
        """The one map that reads a matmul's result, and its indices for the element `at`."""
        output = weight.use.matmul.output
        reader, *others = self._graph.readers[output] or [None]
        if others or not isinstance(reader, Map) or output in self._graph.results:
            return None
        if not reader.output.type.is_float or reader.output.type.compute_type is not output.type:
            return None
        reads = {read for read in reader.reads if buffer_of(read) is output}
        own = [read.arguments[0].in_buffer(read.arguments[1]) for read in reads]
        places = dict(zip(own[0], at, strict=True))
        indices = indices_of(reader.space)
        if own[1:] or {*places, ZERO} != {*indices, ZERO}:
            return None
        return reader, tuple(ZERO if index is ZERO else places[index] for index in indices)

    def _results(
        self, problem: AttentionProblem, team: list[_Weight], softmax: Softmax | None
    ) -> dict[str, Any]:
        _, head, held, _, _ = (variable.index for variable in problem.variables)
        statistics = [softmax.largest, softmax.total] if softmax else []
        self.replaced |= {self._graph.producers[buffer_of(read)] for read in statistics}
        if problem.splits > 1:
            shapes = [(problem.heads, problem.q_len, x) for x in (*problem.widths, 1, 1)]
            layouts = [(problem.type, shape, ()) for shape in shapes[: len(team) + len(statistics)]]
            return results_of(self._builder, problem, layouts, (head, held))
        results, places, epilogues = [], [], []
        for weight, width in zip(team, problem.widths, strict=True):
            k, output = coordinate(width).index, weight.use.matmul.output
            at = (head, held, k) if weight.use.is_b else (head, k, held)
            epilogue = problem.sum
            if found := self._epilogue(weight, at):
                reader, at = found
                body = placed_at(reader.body, variables_of(reader.space), at)
                epilogue = _replacing(output, problem.sum)(body)
                output = reader.output
                self.replaced.add(reader)
            results.append(output)
            places.append(linearize(at, output.strides))
            epilogues.append(epilogue)
        for view, at in (read.arguments for read in statistics):
            results.append(view.buffer)
            places.append(linearize(at, view.strides, view.offset))
        fields = {"results": tuple(results), "places": tuple(places), "epilogues": tuple(epilogues)}
        return fields | {"empty_row": math.nan}

    def _join_splits(self, node: Attention, team: list[_Weight], softmax: Softmax | None) -> None:
        builder, problem = self._builder, node.problem
        bodies: list[Any] = [*whole_results(builder, node)]
        for weight, body in zip(team, bodies, strict=False):
            sample, *lines = indices_of(weight.use.matmul.output.shape)
            at = sample, *(lines if weight.use.is_b else lines[::-1])
            value = where(bodies[2](at).eq(0), math.nan, body(at)) if softmax else body(at)
            self._later.append((weight.use.matmul.output, value))
        rows = linearize([x.index for x in problem.variables[1:3]], (problem.q_len, 1))
        for read, body in zip(
            [softmax.largest, softmax.total] if softmax else (), bodies[1:], strict=False
        ):
            view, at = read.arguments
            _require(linearize(at, view.strides, view.offset) is rows)
            row = delinearize(view.buffer.place, (problem.heads, problem.q_len))
            self._later.append((view.buffer, body((*row, ZERO))))

    def _sums_of_scores(
        self, problem: AttentionProblem, weight: _Weight
    ) -> Iterator[tuple[Buffer, Index, Expr]]:
        """Exports for the reductions of a backward pass, such as a bias's gradient."""
        first = self._scores[0].output
        readers = (reader for buffer in self._maps for reader in self._graph.readers[buffer])
        for node in dict.fromkeys(readers):
            if isinstance(node, Reduce) and node.op == "add" and node.output.type is problem.type:
                if math.prod(node.space) != _elements(first):
                    continue
                at = delinearize(linearize(weight.at, first.strides), node.space)
                body = placed_at(node.body, variables_of(node.space), at)
                value = self._with_scores(problem, body, {0: weight.at})
                self._pass_over(body)
                self.replaced.add(node)
                sums = zeros_to_add_to(self._builder, problem.type, node.output.shape)
                self._later.append((node.output, sums.view[indices_of(sums.shape)]))
                yield sums, placed_at(sums.place, variables_of(sums.shape), _kept(node, at)), value

    def _exports(
        self, problem: AttentionProblem, weight: _Weight
    ) -> Iterator[tuple[Buffer, Index, Expr]]:
        """Whatever else a backward pass needs of its scores is summed, or stored."""
        if not self._graph.repeats:
            yield from self._sums_of_scores(problem, weight)
        position = linearize(weight.at, self._scores[0].output.strides)
        for buffer in [*self._strays()]:
            _require(buffer in self._maps and buffer.is_dense and buffer.type.is_float)
            at = delinearize(position, buffer.shape, buffer.strides)
            value = self._with_scores(problem, buffer.view[at], {0: weight.at})
            self.passed.remove(buffer)
            self.replaced.add(self._maps[buffer])
            yield buffer, position, value.widened

    def _twin(self, problem: AttentionProblem, fields: dict[str, Any]) -> dict[str, Any]:
        if self._graph.repeats or problem.sums_others or problem.exponent:
            return {}
        for other in (node for node in self.merged if node.problem.splits == 1):
            _, head, held, streamed, _ = other.problem.variables
            _, _, own_held, own_streamed, _ = problem.variables
            if (held.size, streamed.size) != (own_streamed.size, own_held.size):
                continue
            swapped = substitution({held: own_streamed.index, streamed: own_held.index})
            is_same = swapped(other.weights[0]) is fields["weights"][0]
            is_same &= swapped(other.summed[0]) is fields["pairs"][0][0]
            result, k = other.results[0], coordinate(other.problem.widths[0])
            is_cast = other.epilogues[0] is other.problem.sum.to(result.type)
            steps = [other.places[0].step(variable) for variable in (head, held, k)]
            if is_same and is_cast and len(other.results) == 1 and None not in steps:
                lines = delinearize(result.place, (head.size, held.size, k.size), steps)  # pyright: ignore[reportArgumentType]
                return {"twin": result, "twin_lines": (ZERO, *lines)}
        return {}


def _are_alike(first: _Weight, second: _Weight) -> bool:
    """Whether they hold the same lines."""
    return first.use.sizes[:3] == second.use.sizes[:3] and first.at == second.at


def _replacing(buffer: Buffer, value: Expr) -> Callable[[Any], Any]:
    return rewriter(lambda term: value if term.op == "read" and buffer_of(term) is buffer else term)


def _kept(node: Reduce, at: Indices) -> Indices:
    return tuple(ZERO if axis in node.axes else index for axis, index in enumerate(at))


def with_chains_fused(graph: Graph, accepts: Callable[[Chain, str], bool]) -> Graph:
    """`accepts` also takes the device."""
    sources = _sources(graph)
    if not (groups := _groups(graph, sources)):
        return graph
    builder, stored = GraphBuilder(graph.next_id), stored_buffers(graph)
    positions = {node: number for number, node in enumerate(graph.steps)}
    substitutes: dict[Node, list[Node]] = {}
    touched: set[Node] = set()
    for scores, uses in groups:
        fusion = _Fusion(graph, sources, stored, scores, builder)
        try:
            fusion.fuse(uses)
            own = fusion.replaced | {graph.producers[buffer] for buffer in fusion.passed}
            _require(touched.isdisjoint(own))
            _require(not any(_needs_itself(graph, positions, *x) for x in fusion.merged.items()))
            _require(all(accepts(chain, uses[0].matmul.device) for chain in fusion.chains))
        except _NoChainError:
            builder.take_nodes()
            continue
        touched |= own
        substitutes |= {node: [] for node in fusion.replaced}
        substitutes[min(fusion.replaced, key=positions.__getitem__)] = builder.take_nodes()
    if not substitutes:
        return graph
    steps = (new for node in graph.steps for new in substitutes.get(node, [node]))
    return graph.with_steps(steps).in_order().pruned()


def _needs_itself(graph: Graph, positions: dict[Node, int], node: Node, own: set[Node]) -> bool:
    """Whether one of a new node's inputs is made from one of the nodes that it replaces."""
    first = min(map(positions.__getitem__, own))
    seen, waiting = set(), [*node.inputs]
    while waiting:
        source = graph.producers.get(waiting.pop())
        if source in own:
            return True
        if source and source not in seen and positions[source] > first:
            seen.add(source)
            waiting += source.inputs
    return False
