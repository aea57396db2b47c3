"""A graph of static sizes as JSON, and back.

It is a list of records, each of which refers only to earlier ones, and the graph is the last. A
record has the name of a class, and then its fields by name, or a term's parts in order.
"""

import dataclasses
import json
from typing import Any

from ....compiler.graph import nodes
from ....compiler.graph.buffers import Buffer, View
from ....compiler.graph.expressions import Expr
from ....compiler.graph.graph import Graph
from ....compiler.graph.indices import Gathered, Index, Quotient, Remainder, Variable
from ....compiler.graph.problems import AttentionProblem, Contraction, Window
from ....compiler.graph.terms import Term, walk
from ....compiler.graph.types import Type

_CLASSES = (
    *(Variable, Quotient, Remainder, Gathered, Index, Expr),
    *(Type, Buffer, View, Window, Contraction, AttentionProblem, nodes.Origin, nodes.Symbol),
    *(nodes.Empty, nodes.Map, nodes.Reduce, nodes.Scan, nodes.Scatter, nodes.Write),
    *(nodes.Matmul, nodes.Attention, nodes.Call, Graph),
)
_NAMED: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES}
_NEAR = 256  # A reference to a record so near counts backwards, so that equal layers compress.


def _fields(record: Any) -> dict[str, Any]:
    """Defaults are left out, and a class can gain a field that has one."""
    if hasattr(record, "_fields"):
        values, defaults = record._asdict(), record._field_defaults
    else:
        values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        defaults = {field.name: field.default for field in dataclasses.fields(record)}
        defaults["extents"] = {}
    return {name: x for name, x in values.items() if name not in defaults or x != defaults[name]}


class _Writer:
    def __init__(self) -> None:
        self.records: list[Any] = []
        self._numbers: dict[tuple[type, Any], int] = {}

    def _is_written(self, value: Any) -> bool:
        return (type(value), value) in self._numbers

    def _write_records_in(self, value: Any) -> None:
        if type(value) is tuple:
            for item in value:
                self._write_records_in(item)
        elif type(value) in _CLASSES and not self._is_written(value):
            for part in walk(value, skips=self._is_written) if isinstance(value, Term) else [value]:
                self.write(part)
                self._numbers[type(part), part] = len(self.records) - 1

    def _encoded(self, value: Any) -> Any:
        if type(value) is tuple:
            return [self._encoded(item) for item in value]
        if value is None or isinstance(value, int | float | str):
            return value
        if type(value) not in _CLASSES:
            raise ValueError(f"a graph with a {type(value).__name__} cannot be stored")
        number = self._numbers[type(value), value]
        distance = len(self.records) - number
        return {"": -distance if distance < _NEAR else number}

    def write(self, record: Any) -> None:
        if isinstance(record, Type | Term):
            names, parts = None, record.parts if isinstance(record, Term) else (record.name,)
        else:
            names = _fields(record)
            parts = tuple(names.values())
        self._write_records_in(parts)
        encoded = self._encoded(parts)
        fields = encoded if names is None else dict(zip(names, encoded, strict=True))
        self.records.append([type(record).__name__, fields])


def to_json(graph: Graph) -> str:
    writer = _Writer()
    writer.write(graph)
    return json.dumps(writer.records, separators=(",", ":"))


def from_json(text: str, device: str | None = None) -> Graph:
    """With a `device`, the graph moves there from its GPU, or from the CPU if it is on none."""
    records: list[Any] = []
    moved = "cuda" if '"device":"cuda' in text else "cpu"

    def decoded(value: Any) -> Any:
        if type(value) is list:
            return tuple(map(decoded, value))
        if type(value) is dict:
            record = records[value[""]]
            # An agent tells one attention's choices from another's by the problem's identity.
            return record._replace() if type(record) is AttentionProblem else record
        return device if device and type(value) is str and value.startswith(moved) else value

    for name, fields in json.loads(text):
        kind = _NAMED[name]
        if kind is Type:
            records.append(Type[fields[0]])
        elif type(fields) is list:
            records.append(kind(*decoded(fields)))
        else:
            records.append(kind(**{key: decoded(value) for key, value in fields.items()}))
    if not isinstance(records[-1], Graph):
        raise ValueError("its last record is no graph")
    return records[-1]
