"""The tasks: graphs that were traced from real models, in splits that share no family."""

import dataclasses
import functools
import lzma
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ....compiler.graph.graph import Graph
from ....compiler.scheduling.learned.storing import whole
from ....files import Format
from ...tasks.base import digest
from . import graph_json

GRAPHS, SHIPPED_GRAPHS = Format("ptxgym-graphs", 1), Path(__file__).with_name("graphs.npz")


@dataclasses.dataclass(frozen=True)
class ModelTask:
    """A forward pass, and for a training step its backward pass."""

    name: str
    family: str
    split: str
    trains: bool = False
    packed: bytes = dataclasses.field(default=b"", repr=False)  # a line of JSON for each pass

    @functools.cached_property
    def key(self) -> str:
        """It changes with the graphs."""
        return f"{self.name} {digest(self.packed)[:12]}"

    def with_graphs(self, graphs: Sequence[Graph]) -> "ModelTask":
        packed = lzma.compress("\n".join(map(graph_json.to_json, graphs)).encode())
        return dataclasses.replace(self, trains=len(graphs) > 1, packed=packed)

    def graphs(self, device: str | None = None) -> list[Graph]:
        """With a `device`, they are there."""
        lines = lzma.decompress(self.packed).decode().splitlines()
        return [graph_json.from_json(line, device) for line in lines]


def save_tasks(path: Path, tasks: Iterable[ModelTask]) -> None:
    named = {task.name: task for task in tasks}
    listed = [[task.name, task.family, task.split, task.trains] for task in named.values()]
    arrays = {name: np.frombuffer(task.packed, np.uint8) for name, task in named.items()}
    GRAPHS.write_arrays(path, {"tasks": listed}, arrays)


@functools.cache
def load_tasks(path: Path = SHIPPED_GRAPHS) -> dict[str, ModelTask]:
    fields, arrays = GRAPHS.read_arrays(path)
    with whole(path):
        return {
            name: ModelTask(name, family, split, trains, arrays[name].tobytes())
            for name, family, split, trains in fields["tasks"]
        }
