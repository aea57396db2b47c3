"""The compiler's stages. Each is a function of the one before, and of the agent's choices."""

from typing import NamedTuple

from .codegen.kernels import Kernels, generated
from .executable import executable
from .executable.assembly import Assembler, Usage
from .executable.side_jobs import with_side_jobs
from .fusion import regions
from .fusion.attention.chains import with_chains_fused
from .fusion.choices import Chain
from .fusion.grouping import coefficients_first, grouped
from .fusion.in_place import with_scatters_in_place
from .fusion.inlining import inlined
from .fusion.layouts import with_layouts
from .fusion.scans import with_scans_mirrored, with_scans_shifted
from .fusion.slices import with_inputs_sliced
from .fusion.splitting import with_rows_split
from .fusion.work import Work
from .graph import graph as graphs
from .graph.graph import Graph
from .graph.nodes import Loop
from .scheduling import schedules
from .scheduling.attention import with_tiled_attention
from .scheduling.matmuls.tiler import with_tiled_matmuls
from .scheduling.rule import Rule
from .scheduling.scheduler import agent_for, scheduled
from .scheduling.sweeps import sweeps
from .target import Targets


class Plan(NamedTuple):
    """Each stage prints."""

    graph: Graph
    regions: regions.Regions
    schedules: schedules.Schedules
    kernels: Kernels
    executable: executable.Executable


def prepared(graph: Graph, agent: Rule, targets: Targets) -> Graph:
    """The graph that an agent studies: scatters are in place, and attention is one node."""

    def chains(chain: Chain, device: str) -> bool:
        return bool(sweeps(chain.problem, targets[device])) and agent.chains(chain)

    graph = graph.pruned()
    graphs.validate(graph)
    return with_chains_fused(with_scatters_in_place(graph), chains)


def fuse(graph: Graph, agent: Rule, targets: Targets) -> regions.Regions:
    agent.begin()
    return fuse_prepared(prepared(graph, agent, targets), agent, targets)


def fuse_prepared(graph: Graph, agent: Rule, targets: Targets) -> regions.Regions:
    """Matmuls and attention get their tiles here, since those decide what else fits beside them."""

    def parts_for(node: Loop, work: Work, is_spread: bool) -> int:
        return agent_for(node, agent).parts(work, targets[node.device], is_spread)

    def band_for(node: Loop, rows: int, columns: int) -> int:
        return agent_for(node, agent).band(rows, columns, targets[node.device])

    agent.study(graph)
    graph = with_inputs_sliced(graph)
    graph = inlined(graph, agent)
    graph = with_scans_shifted(graph)
    graph = with_layouts(graph, agent)
    graph = with_tiled_attention(graph, agent, targets)
    graph = with_tiled_matmuls(graph, agent, targets)
    graph = with_scans_mirrored(graph)
    graph = coefficients_first(graph)
    graph = with_rows_split(graph, parts_for, band_for)
    fused = grouped(graph, agent)
    regions.validate(fused)
    return fused


def schedule(fused: regions.Regions, agent: Rule, targets: Targets) -> schedules.Schedules:
    chosen = scheduled(fused, agent, targets)
    schedules.validate(chosen, targets)
    return chosen


class Compiler:
    """For some devices, and one way to run. It can plan a graph many times, with other agents."""

    def __init__(self, targets: Targets, usage: Usage = Usage()) -> None:  # noqa: B008
        self.targets = targets
        self._is_timed = usage.is_timed
        self._assembler = Assembler(targets, usage)

    def plan(self, graph: Graph, agent: Rule) -> Plan:
        fused = fuse(graph, agent, self.targets)
        chosen = schedule(fused, agent, self.targets)
        if not self._is_timed and not graph.formulas:
            chosen = with_side_jobs(chosen, agent)
        kernels = generated(chosen, self.targets, graph.extents)
        assembled = self._assembler.assembled(kernels, graph.formulas)
        executable.validate(assembled)
        return Plan(graph, fused, chosen, kernels, assembled)
