"""Runs a KernelBench file with other sizes, and with other numbers in place of its random ones."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..tasks.kernel_task import Sizes

_SIZES = "__sizes__"
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.Mult, ast.Add, ast.Sub, ast.FloorDiv, ast.Pow)
Draw = Callable[[tuple[int, ...]], torch.Tensor]


def _look_up(name: str) -> ast.expr:
    return ast.parse(f"{_SIZES}[{name!r}]", mode="eval").body


class _NumberNamer(ast.NodeTransformer):
    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if type(node.value) is not int or node.value < 2:
            return node
        names = {size: name for name, size in self._sizes.items()}
        name = names.get(node.value, f"size_{len(names)}")
        self._sizes[name] = node.value
        return _look_up(name)


class Source:
    """Its sizes are the positive whole numbers that it assigns to names, outside its classes.

    If it names none, they are the numbers in its two functions, and equal ones are one size.
    """

    def __init__(self, text: str, name: str) -> None:
        self.sizes: dict[str, int] = {}
        tree = ast.parse(text, name)
        functions = [x for x in tree.body if isinstance(x, ast.FunctionDef)]
        for scope in (tree, *functions):
            scope.body = [new for old in scope.body for new in self._with_sizes_looked_up(old)]
        if not self.sizes:
            for function in (x for x in functions if x.name in ("get_inputs", "get_init_inputs")):
                _NumberNamer(self.sizes).visit(function)
        self._code = compile(ast.fix_missing_locations(tree), name, "exec")

    def _with_sizes_looked_up(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        if not isinstance(statement, ast.Assign) or any(
            isinstance(x, ast.Call) for x in ast.walk(statement)
        ):
            yield statement
            return
        for target in statement.targets:  # `height = width = 128` has two sizes.
            yield ast.copy_location(
                ast.Assign([target], self._looked_up(target, statement.value)), statement
            )

    def _looked_up(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Tuple | ast.List):
            names = [
                ast.Name(f"{getattr(target, 'id', 'size')}_{n}") for n in range(len(value.elts))
            ]
            targets = target.elts if isinstance(target, ast.Tuple | ast.List) else names
            return type(value)(list(map(self._looked_up, targets, value.elts)), ast.Load())
        if isinstance(target, ast.Name) and all(
            isinstance(x, _ARITHMETIC) for x in ast.walk(value)
        ):
            size = eval(compile(ast.Expression(value), "", "eval"))
            if type(size) is int and size > 0 and self.sizes.setdefault(target.id, size) == size:
                return _look_up(target.id)
        return value

    def run(self, sizes: Sizes) -> dict[str, Any]:
        names = {_SIZES: sizes, "__name__": "problem"}
        exec(self._code, names)
        return names


class Drawing(TorchFunctionMode):
    """`get_inputs` then gives our numbers its own structure, as when it makes them triangular."""

    def __init__(self, draw: Draw, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self._draw, self._generator = draw, generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (torch.rand, torch.randn):
            with torch.device("meta"):
                shape = func(*args, **{**options, "device": "meta"}).shape
            return self._draw(tuple(shape))
        if func is torch.randint:
            options = {**options, "generator": self._generator}
        return func(*args, **options)


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """cuDNN takes TF32 unless it is told not to, and an answer may not."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
