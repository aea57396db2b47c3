"""Steps of SGD on an `MLP`, all in PTX."""

import numpy as np

from ..ptx_kernels.mlp.fused import FusedSteps, why_not_fused
from ..ptx_kernels.mlp.readable import ReadableSteps
from ..ptx_kernels.mlp.shape import Job
from ..runtime.checks import check_choice
from .mlp import MLP

FORMS = ("auto", "fused", "two-kernel")


class DivergedError(ValueError):
    """The loss or a weight stopped being finite. The model holds its last good weights."""


def check_examples(images: np.ndarray, labels: np.ndarray, widths: tuple[int, ...]) -> None:
    if images.dtype != np.uint8 or images.shape[1:] != widths[:1] or not len(images):
        raise ValueError(
            f"the first layer takes rows of {widths[0]} uint8 pixels, "
            f"and the images are {images.dtype} of shape {images.shape}"
        )
    if labels.shape != images.shape[:1]:
        raise ValueError(f"there are {len(images):,} images and {labels.size:,} labels")
    wrong = np.flatnonzero(~np.isin(labels, np.arange(widths[-1])))
    if len(wrong):
        raise ValueError(
            f"label {labels[wrong[0]]} of example {wrong[0] + 1} is out of range: "
            f"the last layer has classes 0 to {widths[-1] - 1}"
        )


class Trainer:
    """Trains an `MLP` on examples that stay on its device. Pixels are divided by 255.

    `loss` is "cross-entropy" (a softmax output) or "mse" (a linear output, and half the squared
    distance to the one-hot target), averaged over the batch. `form` "auto" takes the fused kernel
    on a GPU where it fits, and otherwise the two kernels.
    """

    def __init__(
        self,
        model: MLP,
        images: np.ndarray,
        labels: np.ndarray,
        *,
        batch_size: int = 64,
        learning_rate: float = 0.15,
        loss: str = "cross-entropy",
        form: str = "auto",
    ) -> None:
        check_choice("form", form, FORMS)
        check_examples(images, labels, model.shape.widths)
        device, self.model = model.device, model
        examples = device.to_device(images), device.to_device(labels.astype(np.uint32))
        batch_size = min(batch_size, len(labels))
        self._job = Job(model.shape, model.parameters, *examples, batch_size, learning_rate, loss)
        fits = device.is_gpu and not why_not_fused(device, model.shape, batch_size)
        self.form = form if form != "auto" else "fused" if fits else "two-kernel"
        self._steps = (FusedSteps if self.form == "fused" else ReadableSteps)(self._job)
        self._good, self.batches = model.parameters.numpy(), 0

    def run(self, order: np.ndarray) -> np.ndarray:
        """Trains on these examples, a batch at a time, and returns each batch's loss.

        The last batch may be short. After an error or Ctrl-C the model has the weights that the
        last successful call left.
        """
        examples, steps = len(self._job.labels), -(-len(order) // self._job.batch)
        if not 0 < len(order) <= examples or order.min() < 0 or order.max() >= examples:
            raise ValueError(f"order must hold 1 to {examples} indices from 0 to {examples - 1}")
        try:
            self._steps.order[: len(order)].write(order)
            self._steps.run(len(order))
            losses, weights = self._steps.losses[:steps].numpy(), self.model.parameters.numpy()
            if not (np.isfinite(losses).all() and np.isfinite(weights).all()):
                batch = self.batches + min([*np.flatnonzero(~np.isfinite(losses)) + 1, steps])
                raise DivergedError(
                    f"the loss turned NaN or infinite at batch {batch}: "
                    f"the learning rate {self._job.rate:g} is probably too high"
                )
        except (DivergedError, KeyboardInterrupt):
            self.model.parameters.write(self._good)
            raise
        self._good, self.batches = weights, self.batches + steps
        return losses
