"""Problems in KernelBench's format, each with right answers of many speeds. A model wrote them."""

from pathlib import Path

from ....envs.problems.loading import problem_from
from ....envs.problems.problem import Problem
from ....ptx_kernels import render
from .problems import FITTED, HELD_OUT
from .variants import VARIANTS

CASES = FITTED | HELD_OUT
__all__ = ["CASES", "FITTED", "HELD_OUT", "answers", "problem", "problem_text"]


def problem_text(name: str) -> str:
    case = CASES[name]
    sizes = "\n".join(f"{name} = {size}" for name, size in case.sizes.items())
    draws = ", ".join(f"torch.randn({shape})" for shape in case.inputs.values())
    return f"""import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def forward(self, {", ".join(case.inputs)}):
        return {case.forward}

{sizes}

def get_inputs():
    return [{draws}]

def get_init_inputs():
    return []
"""


def problem(name: str) -> Problem:
    return problem_from(problem_text(name), name)


def answers(name: str) -> dict[str, str]:
    """CUDA C++ with its launch comments, by a label for each variant."""
    case, texts = CASES[name], {}
    inputs = ", ".join(f"const float* __restrict__ {x}" for x in case.inputs)
    sizes = ", ".join(f"int {x}" for x in case.sizes)
    common = {
        "inputs": inputs,
        "sizes": sizes,
        "parameters": f"{inputs}, float* out, {sizes}",
        "input_names": ", ".join(case.inputs),
        "size_names": ", ".join(case.sizes),
        "arguments": ", ".join([*case.inputs, "out", *case.sizes]),
    }
    for family, fields in case.families.items():
        template = Path(__file__).with_name(f"{family.partition('-')[0]}.cu.jinja")
        for variant in VARIANTS[family]:
            label = "-".join(map(str, (family.partition("-")[0], *variant.values())))
            texts[label] = render(template, **common, **fields, **variant)
    return texts
