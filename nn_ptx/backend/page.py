"""Writes the HTML page of a problem's report."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ...files import duration
from .explaining import ExplainedKernel

PAGE = "report.html"
_MOST_BARS = 20


class Bar(NamedTuple):
    """The kernels that a model's layers repeat share one."""

    numbers: list[int]
    size: float  # their seconds, or their bytes if they were not timed
    floor: float


def bars_of(kernels: Sequence[ExplainedKernel], wrong_kernel: int | None) -> list[Bar]:
    """The longest come first. The wrong kernel has its own, which comes before all."""
    is_timed = any(kernel.seconds for kernel in kernels)
    alike: dict[Any, list[int]] = {}
    for number, kernel in enumerate(kernels):
        key = kernel.ptx, kernel.shapes, kernel.is_backward, number == wrong_kernel
        alike.setdefault(key, []).append(number)
    bars = []
    for numbers in alike.values():
        own = [kernels[number] for number in numbers]
        size = sum((kernel.seconds or 0) if is_timed else kernel.bytes_moved for kernel in own)
        bars.append(Bar(numbers, size, sum(kernel.floor_seconds or 0 for kernel in own)))
    return sorted(bars, key=lambda bar: (wrong_kernel not in bar.numbers, -bar.size))


def _unbroken_shapes(text: str) -> str:
    return re.sub(r"(?<=\d), (?=\d+[],])", ",\N{NO-BREAK SPACE}", text)


def page_of(report: Any) -> str:
    kernels = report.explanation.kernels
    bars = bars_of(kernels, report.wrong_kernel)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"duration": duration, "unbroken_shapes": _unbroken_shapes}
    return pages.get_template(f"{PAGE}.jinja").render(
        report=report,
        kernels=kernels,
        is_timed=any(kernel.seconds for kernel in kernels),
        bars=bars[:_MOST_BARS],
        rest=bars[_MOST_BARS:],
        first_alike={number: bar.numbers[0] for bar in bars for number in bar.numbers},
    )
