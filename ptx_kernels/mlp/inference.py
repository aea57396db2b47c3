"""A network's probabilities: in one launch for a small batch, and otherwise layer by layer."""

from ...runtime import DeviceArray
from ..gemm import Product, add_product
from ..launching import DOUBLE, SINGLE, Launches
from ..rows.launchers import add_softmax
from .shape import Shape
from .whole import add_whole, choose_plan


class Inference(Launches):
    """Each call computes `out` from the present contents of `parameters` and `x`."""

    def __init__(
        self, shape: Shape, parameters: DeviceArray, x: DeviceArray, precision: str
    ) -> None:
        super().__init__()
        device, self.x = x.device, x
        self.out = device.empty((len(x), shape.widths[-1]))
        plan = choose_plan(device, shape, x) if precision == "split" and len(x) else None
        if plan:
            add_whole(self, plan, parameters, x, self.out)
            return
        values, rest = x.reshape(1, *x.shape), parameters
        for number, (inputs, outputs) in enumerate(shape.layers, 1):
            weights, rest = rest[: inputs * outputs], rest[inputs * outputs :]
            bias, rest = rest[:outputs], rest[outputs:]
            result = self.empty(
                device, (1, len(x), outputs), DOUBLE if precision == "fp64" else SINGLE
            )
            arrays = values, weights.reshape(1, outputs, inputs), result
            relu = number < len(shape.layers)
            add_product(self, Product(*arrays, precision, b_along_k=True, bias=bias, relu=relu))
            self.release(values)
            values = result
        add_softmax(self, values, self.out)
