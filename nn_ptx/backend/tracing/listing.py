"""An FX graph as a plain list of calls, each with the place in the user's code that it is from."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ..operations import NAMESPACES

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*\n(?: +(?![ \t^~]|File ")(.*))?')
_IN_PYTORCH = str(Path(torch.__file__).parent)
_REMEMBERED = 256  # places in the user's code. A model's layers repeat them.


class Source(NamedTuple):
    module: str = ""  # as in `named_modules`
    line: str = ""  # with its file's name and its number

    def __str__(self) -> str:
        return " in ".join(filter(None, (self.line, self.module)))

    @classmethod
    def of(cls, node: Node) -> "Source":
        """The innermost module, and the innermost line that is not PyTorch's own."""
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        path = [("",), *modules.values()][-1][0]
        return cls(_module_at(path), _own_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(_REMEMBERED)
def _module_at(path: str) -> str:
    words = re.findall(r"\w+", re.sub(r"^[LG]\[.*?\]", "", path))
    return ".".join(word for word in words if word != "_modules")


@functools.lru_cache(_REMEMBERED)
def _own_line(stack_trace: str) -> str:
    frames = _FRAME.findall(f"{stack_trace}\n")
    if not (own := [frame for frame in frames if not frame[0].startswith(_IN_PYTORCH)] or frames):
        return ""
    file, number, text = own[-1]
    return f"{Path(file).name}:{number}: {text}".removesuffix(": ")


@dataclasses.dataclass(frozen=True)
class _Reference:
    number: int  # of an input, or counting on from there, of a call


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # the positional ones, and the keywords
    last_uses: list[int]


Watcher = Callable[[int, Callable[[], Any]], Any]  # It gets a call's number, and makes the call.


def calls_in(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]


class Listing:
    """Unlike a `GraphModule`, it is quick to store and to load."""

    def __init__(self, module: GraphModule) -> None:
        nodes = calls_in(module)
        inputs = module.graph.find_nodes(op="placeholder")
        references: dict[Node, Any] = {
            node: _Reference(n) for n, node in enumerate([*inputs, *nodes])
        }
        self._outputs = map_arg(module.graph.output_node().args[0], references.__getitem__)
        used = set(module.graph.output_node().all_input_nodes)
        self._calls: list[_Call] = []
        for node in reversed(nodes):
            arguments = map_arg((node.args, node.kwargs), references.__getitem__)
            last_uses = [references[x].number for x in node.all_input_nodes if x not in used]
            used.update(node.all_input_nodes)
            self._calls.append(_Call(node.target, arguments, last_uses))  # pyright: ignore[reportArgumentType]
        self._calls.reverse()
        self.sources = list(map(Source.of, nodes))
        self.fingerprint = hashlib.sha256(module.code.encode()).hexdigest()
        self.names_a_gpu, self.has_collectives = "cuda" in module.code, "c10d" in module.code
        # Another library's operator may announce other results tomorrow.
        self.is_ours = all(getattr(x.target, "namespace", "aten") in NAMESPACES for x in nodes)

    def run(self, inputs: Sequence[Any], watcher: Watcher) -> Any:
        values = list(inputs)

        def looked_up(tree: Any) -> Any:
            return map_aggregate(tree, lambda x: values[x.number] if type(x) is _Reference else x)

        for number, (function, arguments, last_uses) in enumerate(self._calls):
            values.append(watcher(number, _bound(function, *looked_up(arguments))))
            for used in last_uses:
                values[used] = None
        return looked_up(self._outputs)

    def __call__(self, *inputs: Any) -> Any:
        return self.run(inputs, lambda _, call: call())


def _bound(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    return lambda: function(*args, **kwargs)
