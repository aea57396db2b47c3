"""A convolution's sizes, and one convolution as the algorithms are given it."""

import numbers
from dataclasses import dataclass
from typing import Any

from ...runtime import Device, DeviceArray
from ..launching import PTX_TYPES, Launches, load_builtin
from ..maps import Ending, Maps
from ..maps.layouts import Pair, Shape, check_size, pair


@dataclass(frozen=True)
class Geometry:
    images: int
    groups: int
    channels: int  # in one group, as are the filters
    filters: int
    size: Pair  # of x
    taps: Pair
    results: Pair
    stride: Pair
    padding: Pair  # above and to the left; the rest follows from `results`
    dilation: Pair

    @classmethod
    def of(
        cls,
        x: tuple[int, ...],
        weight: tuple[int, ...],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> "Geometry":
        """From the shapes of x and the weight, and the arguments of PyTorch's `conv2d`."""
        if len(x) != 4 or len(weight) != 4 or 0 in (*x[1:], *weight):
            raise ValueError(
                f"x must be (images, channels, height, width) and the weight (filters, channels, "
                f"height, width), with only the batch empty; they are {x} and {weight}"
            )
        if not isinstance(groups, numbers.Integral) or groups < 1 or weight[0] % groups:
            raise ValueError(f"groups must divide the {weight[0]} filters, and {groups!r} does not")
        if x[1] != weight[1] * groups:
            raise ValueError(
                f"x has {x[1]} channels, and the weight {weight} in {groups} group(s) "
                f"takes {weight[1] * groups}"
            )
        stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
        reach = [gap * (taps - 1) for gap, taps in zip(dilation, weight[2:], strict=True)]
        if isinstance(padding, str):
            if padding != "valid" and (padding != "same" or stride != (1, 1)):
                raise ValueError(f"padding may be 'valid', or 'same' at stride 1, not {padding!r}")
            both = reach if padding == "same" else [0, 0]
        else:
            both = [2 * pad for pad in pair("padding", padding, 0)]
        rows, columns = ((x[2 + i] + both[i] - reach[i] - 1) // stride[i] + 1 for i in (0, 1))
        if min(rows, columns) < 1:
            raise ValueError(f"the kernel {weight[2:]} does not fit in the padded maps of {x[2:]}")
        for name, shape in (
            ("x", x),
            ("the weight", weight),
            ("the result", (x[0], weight[0], rows, columns)),
        ):
            check_size(name, shape)
        counts = x[0], int(groups), weight[1], weight[0] // int(groups)
        sizes = (x[2], x[3]), (weight[2], weight[3]), (rows, columns)
        return cls(*counts, *sizes, stride, (both[0] // 2, both[1] // 2), dilation)

    @property
    def result_shape(self) -> Shape:
        return self.images, self.groups * self.filters, *self.results

    @property
    def pixels(self) -> int:
        """Of the whole batch's result."""
        return self.images * self.results[0] * self.results[1]

    @property
    def terms(self) -> int:
        return self.channels * self.taps[0] * self.taps[1]

    @property
    def arguments(self) -> tuple[int, ...]:
        pairs = self.size, self.taps, self.results, self.stride, self.padding, self.dilation
        return self.images, self.groups, self.channels, self.filters, *(x for p in pairs for x in p)

    def unless_plain(self) -> str:
        """Why an algorithm that needs a dense window cannot take it, or nothing."""
        found = {"stride": self.stride, "dilation": self.dilation, "groups": (self.groups,)}
        return " or ".join(
            f"{name} {x[0] if min(x) == max(x) else x}" for name, x in found.items() if max(x) > 1
        )


@dataclass(frozen=True)
class Convolution:
    geometry: Geometry
    x: Maps
    weight: Maps
    out: Maps
    precision: str
    ending: Ending

    @property
    def device(self) -> Device:
        return self.out.array.device

    def scratch(self, launches: Launches, *shape: int) -> DeviceArray:
        return launches.empty(self.device, shape, self.x.array.dtype)

    def launch(
        self,
        launches: Launches,
        template: str,
        *arguments: Any,
        grid: Any,
        block: int,
        shared: int = 0,
        **values: Any,
    ) -> None:
        """Adds a kernel whose own arguments are followed by the geometry and the ending."""
        type_ = PTX_TYPES[self.x.array.dtype]
        kernel = load_builtin(self.device, f"conv/{template}", type=type_, **values)
        rest = *self.geometry.arguments, *self.ending.arguments(self.out)
        launches.add(kernel, *arguments, *rest, grid=grid, block=block, shared=shared)
