"""Writes the tables of docs/api.md from the docstrings: `python -m support.api`."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

from ptxgym.files import markdown_table

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MARK = "<!-- The rest is generated from the docstrings by `make docs`. -->\n"
PACKAGES = """envs agents agents.scheduling
nn_ptx nn_ptx.backend nn_ptx.mnist nn_ptx.resnet nn_ptx.slices compiler
ptx_kernels attention_sim runtime grammar grammar.kernels benchmarks""".split()
OTHERS = """agents.common.search:Agent benchmarks.mlp_infer:plot benchmarks.mnist_race:race
benchmarks.torch_training:train_in_torch envs.kernels.schedule:Action grammar.mask:sample
ptx_kernels.launching:Arguments ptx_kernels.launching:ceil_div ptx_kernels.launching:load_kernel
runtime.isolated:Isolated""".split()
CONSTANTS = {
    "KERNELS": "The built-in kernel tasks, by name.",
    "SUITES": "The built-in elementwise tasks, by suite.",
    "TABLE": "Every instruction of the language.",
    "PRECISIONS": "The precisions that a network can run in.",
    "MODELS": "The particle models.",
    "RESULTS": "The stored format of a suite's results.",
    "PTX_TYPES": "The PTX name of each NumPy type.",
}


def summary(value):
    """The first paragraph of its own docstring, which it must have."""
    text = vars(value).get("__doc__") if isinstance(value, type) else value.__doc__
    assert text and not text.startswith(f"{value.__name__}("), f"{value.__name__} has no docstring"
    return " ".join(text.split("\n\n")[0].split())


def call(name, value):
    """Without annotations, defaults, or the fields of a record that the library fills in."""
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    if is_error or inspect.isabstract(value) or hasattr(value, "__members__"):
        return name
    given = inspect.signature(value).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty, default=x.empty) for x in given])
    return name if len(given) > 16 else f"{name}{bare}"


def row(name, value):
    if not callable(value):
        return [f"`{name}`", CONSTANTS[name.rpartition(".")[2]]]
    return [f"`{call(name, value)}`", summary(value)]


def generated():
    sections = []
    for package in PACKAGES:
        module = importlib.import_module(f"ptxgym.{package}")
        rows = [row(name, getattr(module, name)) for name in module.__all__]
        sections.append((f"`ptxgym.{package}`", f"{summary(module)}\n\n", rows))
    others = [*OTHERS, "ptx_kernels.launching:PTX_TYPES"]
    rows = [row(x.replace(":", "."), pkgutil.resolve_name(f"ptxgym.{x}")) for x in sorted(others)]
    sections.append(("Single names from other modules", "", rows))
    return "".join(
        f"\n## {title}\n\n{about}{markdown_table(['Name', 'Meaning'], rows)}\n"
        for title, about, rows in sections
    )


def refreshed():
    return re.split(f"(?<={re.escape(MARK)})", PAGE.read_text("utf-8"))[0] + generated()


if __name__ == "__main__":
    PAGE.write_text(refreshed(), "utf-8")
