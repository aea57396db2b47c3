"""Fuses attention that was written out: two matmuls with an elementwise function between them.

The function may hold a softmax. The first matmul's results, the scores, are then never stored.
Attention's gradients are such chains too, from two matmuls and into three.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...graph.buffers import Buffer, indices_of, placed_at, variables_of
from ...graph.builder import GraphBuilder
from ...graph.expressions import FALSE, TRUE, Expr, where
from ...graph.graph import Graph
from ...graph.indices import ZERO, Index, Indices, delinearize, dense_strides, linearize
from ...graph.nodes import Attention, Map, Node, Reduce, buffer_of
from ...graph.operators.attention import (
    results_of,
    row_sums,
    whole_results,
    with_splits,
    zeros_to_add_to,
)
from ...graph.operators.masks import Coverage, packed, pays_to_pack
from ...graph.problems import PRECISIONS, AttentionProblem, coordinate
from ...graph.terms import replacing, rewriter, substitution, walk
from ..choices import Chain
from ..inlining import stored_buffers
from .scores import NoChainError, Scores, Use, Weight, elements_of, groups_of, insist, sources_of
from .softmaxes import (
    Softmax,
    linear_part,
    mask_of,
    quickened,
    softmaxes_in,
)


class _Fusion:
    """Of one group. The builder's nodes take the place of those in `replaced`."""

    def __init__(
        self, graph: Graph, stored: frozenset[Buffer], scores: Scores, builder: GraphBuilder
    ) -> None:
        self._graph, self._builder, self._stored, self._scores = graph, builder, stored, scores
        self._later: list[tuple[Buffer, Expr]] = []  # maps to add after the present node
        self.made: list[Attention] = []
        self.replaced: set[Node] = set()
        self.chains: list[Chain] = []

    def fuse(self, uses: Sequence[Use]) -> None:
        weights = sorted(map(self._scores.weight, uses), key=lambda weight: -len(weight.pairs))
        teams: list[list[Weight]] = []
        for weight in weights:
            # A forward pass that checkpointing repeats must come before the gradients.
            is_forward = self._scores.softmax(self._scores.problem(weight.use), weight)
            for team in () if is_forward else teams:
                if len(team) < len(team[0].pairs) and _are_alike(team[0], weight):
                    team.append(weight)
                    break
            else:
                teams.append([weight])
        teams.sort(key=len)
        self.replaced |= {weight.use.matmul for weight in weights}
        for node in filter(self._is_row_mean, self._reductions()):
            self._sum_rows(node)
        # A kernel that exports something of each pair must skip none.
        self._may_skip = len(self._scores.matmuls) == 1 or not any(self._strays())
        for team in teams:
            self.made.append(self._node(team, is_last=team is teams[-1]))
        insist(not any(self._strays()))
        insist(self._scores.passed.isdisjoint(x for node in self.made for x in node.inputs))

    def _reductions(self) -> list[Reduce]:
        """The sums that have a term for each score, and that no kernel has taken yet."""
        first = self._scores.matmuls[0].output
        readers = (reader for buffer in self._scores.maps for reader in self._graph.readers[buffer])
        sums = (x for x in dict.fromkeys(readers) if isinstance(x, Reduce) and x.op == "add")
        whole = (x for x in sums if math.prod(x.space) == elements_of(first))
        return [x for x in whole if x.output.type is first.type and x not in self.replaced]

    def _is_row_mean(self, node: Reduce) -> bool:
        """Whether it sums each row's probabilities times their gradients, in 16 bits."""
        is_narrow = PRECISIONS[self._scores.matmuls[0].problem.precision].bits == 16
        has_both = any(len(self._scores.sources.get(x, ())) == 2 for x in node.inputs)
        return is_narrow and has_both and node.axes == (len(node.space) - 1,)

    def _sum_rows(self, node: Reduce) -> None:
        """The weights need these sums, so a node of their own computes the scores before them."""
        problem, term, pairs = self._scores.along_rows(node)
        self._builder.follow(node, None)
        made, total = row_sums(self._builder, problem, quickened(term), pairs=pairs)
        output = node.output
        row = linearize(indices_of(output.shape), dense_strides(output.shape))
        body = total((ZERO, *delinearize(row, (problem.heads, problem.q_len))))
        self._builder.add(Map, output=output, space=output.shape, body=body, place=output.place)
        self.replaced.add(node)
        self.made.append(made)
        self.chains.append(Chain(made.problem, has_softmax=True))

    def _strays(self) -> Iterator[Buffer]:
        """The arrays of scores that something else still needs."""
        for buffer in sorted(self._scores.passed, key=lambda buffer: buffer.id):
            if buffer in self._stored or any(map(self._is_stray, self._graph.readers[buffer])):
                yield buffer

    def _is_stray(self, reader: Node) -> bool:
        return reader not in self.replaced and self._scores.passed.isdisjoint(reader.outputs)

    def _coverage(self, problem: AttentionProblem, values: Sequence[Expr]) -> tuple[Coverage, Any]:
        """Also gives a function that takes the mask out of an expression."""
        for softmax in softmaxes_in(values[-1]):
            if (mask := mask_of(softmax.logit)) and problem.splits == 1 and self._may_skip:
                condition, is_kept = mask
                points = math.prod(variable.size for variable in condition.variables)
                parts = (linear_part(x, softmax.probability, problem.share) for x in values)
                pays = pays_to_pack(problem.heads * problem.q_len * problem.kv_len, points)
                if pays and all(part is not None for part in parts):
                    allowed, known = (condition, TRUE) if is_kept else (~condition, FALSE)
                    coverage = packed(self._builder, allowed, problem.variables[:4])
                    return coverage, replacing({condition: known})
        return Coverage(), lambda value: value

    def _node(self, team: list[Weight], is_last: bool) -> Attention:
        first, builder = team[0], self._builder
        members = [
            *self._scores.matmuls,
            *(x for x in self._scores.maps.values() if x.output in self._scores.passed),
        ]
        members += [weight.use.matmul for weight in team]
        builder.follow(first.use.matmul, None)
        builder.origins = tuple(dict.fromkeys(x for node in members for x in node.origins))
        summed = tuple(weight.summed for weight in team)
        problem = self._scores.problem(first.use)
        problem = problem._replace(
            depths=problem.depths[: len(first.pairs)],
            widths=tuple(weight.use.sizes[3] for weight in team),
            scales=(1,) * len(team),
        )
        values = [weight.value for weight in team]
        has_softmax = any(True for value in values for _ in softmaxes_in(value))
        fields: dict[str, Any] = {"pairs": first.pairs, "summed": summed}
        softmax = self._scores.softmax(problem, first)
        if softmax and self._graph.producers[buffer_of(softmax.total)] in self.replaced:
            softmax = None  # An earlier node gives its statistics.
        if softmax:
            problem = with_splits(problem._replace(exponent=1))
        else:
            scored = tuple(other for _, other in first.pairs[: len(team)])
            problem = problem._replace(sums_others=len(first.pairs) == 1 or summed != scored)
            problem = with_splits(problem) if is_last else problem
        coverage, unmasked = self._coverage(problem, values)
        values = map(unmasked, [softmax.logit] if softmax else values)
        is_narrow = PRECISIONS[problem.precision].bits == 16
        fields["weights"] = tuple(map(quickened, values) if is_narrow else values)
        if softmax:
            after = linear_part(first.value, softmax.probability, problem.share)
            insist(after is not None and problem.score(0) not in walk(after))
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

    def _epilogue(self, weight: Weight, at: Indices) -> tuple[Map, Indices] | None:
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
        self, problem: AttentionProblem, team: list[Weight], softmax: Softmax | None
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

    def _join_splits(self, node: Attention, team: list[Weight], softmax: Softmax | None) -> None:
        builder, problem = self._builder, node.problem
        bodies: list[Any] = [*whole_results(builder, node)]
        for weight, body in zip(team, bodies, strict=False):
            sample, *lines = indices_of(weight.use.matmul.output.shape)
            at = sample, *(lines if weight.use.is_b else lines[::-1])
            value = where(bodies[2](at).eq(0), math.nan, body(at)) if softmax else body(at)
            self._later.append((weight.use.matmul.output, value))
        rows = linearize([x.index for x in problem.variables[1:3]], (problem.q_len, 1))
        statistics = [softmax.largest, softmax.total] if softmax else []
        for read, body in zip(statistics, bodies[1:], strict=False):
            view, at = read.arguments
            insist(linearize(at, view.strides, view.offset) is rows)
            row = delinearize(view.buffer.place, (problem.heads, problem.q_len))
            self._later.append((view.buffer, body((*row, ZERO))))

    def _sums_of_scores(
        self, problem: AttentionProblem, weight: Weight
    ) -> Iterator[tuple[Buffer, Index, Expr]]:
        """Exports for the reductions of a backward pass, such as a bias's gradient."""
        first = self._scores.matmuls[0].output
        for node in self._reductions():
            at = delinearize(linearize(weight.at, first.strides), node.space)
            body = placed_at(node.body, variables_of(node.space), at)
            value = self._scores.with_scores(problem, body, {0: weight.at})
            self._scores.pass_over(body)
            self.replaced.add(node)
            sums = zeros_to_add_to(self._builder, problem.type, node.output.shape)
            self._later.append((node.output, sums.view[indices_of(sums.shape)]))
            yield sums, placed_at(sums.place, variables_of(sums.shape), _kept(node, at)), value

    def _exports(
        self, problem: AttentionProblem, weight: Weight
    ) -> Iterator[tuple[Buffer, Index, Expr]]:
        """Whatever else a backward pass needs of its scores is summed, or stored."""
        if not self._graph.repeats:
            yield from self._sums_of_scores(problem, weight)
        position = linearize(weight.at, self._scores.matmuls[0].output.strides)
        for buffer in [*self._strays()]:
            insist(buffer in self._scores.maps and buffer.is_dense and buffer.type.is_float)
            at = delinearize(position, buffer.shape, buffer.strides)
            value = self._scores.with_scores(problem, buffer.view[at], {0: weight.at})
            self._scores.passed.remove(buffer)
            self.replaced.add(self._scores.maps[buffer])
            yield buffer, position, value.widened

    def _twin(self, problem: AttentionProblem, fields: dict[str, Any]) -> dict[str, Any]:
        if self._graph.repeats or problem.sums_others or problem.exponent:
            return {}
        taken = {node.twin for node in self.made}
        for other in (x for x in self.made if x.problem.splits == 1 and x.results[0] not in taken):
            if not other.epilogues:
                continue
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


def _are_alike(first: Weight, second: Weight) -> bool:
    """Whether they hold the same lines."""
    return first.use.sizes[:3] == second.use.sizes[:3] and first.at == second.at


def _replacing(buffer: Buffer, value: Expr) -> Callable[[Any], Any]:
    return rewriter(lambda term: value if term.op == "read" and buffer_of(term) is buffer else term)


def _kept(node: Reduce, at: Indices) -> Indices:
    return tuple(ZERO if axis in node.axes else index for axis, index in enumerate(at))


def with_chains_fused(graph: Graph, accepts: Callable[[Chain, str], bool]) -> Graph:
    """`accepts` also takes the device."""
    sources = sources_of(graph)
    if not (groups := groups_of(graph, sources)):
        return graph
    builder, stored = GraphBuilder(graph.next_id), stored_buffers(graph)
    positions = {node: number for number, node in enumerate(graph.steps)}
    substitutes: dict[Node, list[Node]] = {}
    touched, producers = set[Node](), graph.producers
    for matmuls, uses in groups:
        try:
            scores = Scores(graph, sources, matmuls, uses)
            fusion = _Fusion(graph, stored, scores, builder)
            fusion.fuse(uses)
            own = fusion.replaced | {graph.producers[buffer] for buffer in scores.passed}
            insist(touched.isdisjoint(own))
            insist(all(accepts(chain, uses[0].matmul.device) for chain in fusion.chains))
            now = producers | {output: node for node in builder.nodes for output in node.outputs}
            insist(not any(_needs_itself(node, now) for node in fusion.made))
        except NoChainError:
            builder.take_nodes()
            continue
        touched, producers = touched | own, now
        substitutes |= {node: [] for node in fusion.replaced}
        substitutes[min(fusion.replaced, key=positions.__getitem__)] = builder.take_nodes()
    if not substitutes:
        return graph
    steps = (new for node in graph.steps for new in substitutes.get(node, [node]))
    return graph.with_steps(steps).in_order().pruned()


def _needs_itself(node: Node, producers: Mapping[Buffer, Node]) -> bool:
    seen, waiting = set(), [*node.inputs]
    while waiting:
        source = producers.get(waiting.pop())
        if source and source not in seen:
            seen.add(source)
            waiting += source.inputs
    return node in seen
