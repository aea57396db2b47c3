"""The same network and the same steps in PyTorch, as a peer."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from ...nn_ptx.mnist import Examples


def logits(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    """`weights` has each layer's matrix and then its bias."""
    for index in range(0, len(weights), 2):
        x = functional.linear(x.relu_() if index else x, *weights[index : index + 2])
    return x


class TorchTrainer:
    """`loss` may also be "mse-default": `MSELoss()`, which averages over the classes too."""

    def __init__(
        self,
        state: dict[str, np.ndarray],
        examples: Examples,
        *,
        batch_size: int = 64,
        learning_rate: float = 0.15,
        loss: str = "cross-entropy",
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.batch_size, self.loss, self.device, self.dtype = batch_size, loss, device, dtype
        self.state = {
            name: torch.tensor(x, dtype=dtype, device=device, requires_grad=True)
            for name, x in state.items()
        }
        self.images = self.pixels(examples.images)
        self.labels = torch.tensor(examples.labels, device=device).long()
        classes = len(list(state.values())[-1])
        self.targets = functional.one_hot(self.labels, classes).to(dtype)
        self.optimizer = torch.optim.SGD(
            self.state.values(), learning_rate, fused=device != "cpu" or None
        )

    def pixels(self, images: np.ndarray) -> torch.Tensor:
        return torch.tensor(images, device=self.device).to(self.dtype) / 255

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return logits(x, list(self.state.values()))

    def step(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        outputs = self.forward(x)
        if self.loss == "cross-entropy":
            loss = functional.cross_entropy(outputs, y)
        elif self.loss == "mse":
            loss = functional.mse_loss(outputs, y, reduction="sum") * (0.5 / len(x))
        else:
            loss = functional.mse_loss(outputs, y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def steps(self, order: torch.Tensor) -> torch.Tensor:
        """Gathers all the batches at once, so that a step has only its own work to do."""
        answers = self.labels if self.loss == "cross-entropy" else self.targets
        batches = (x[order].split(self.batch_size) for x in (self.images, answers))
        return torch.stack([self.step(x, y) for x, y in zip(*batches, strict=True)])

    def run(self, order: np.ndarray) -> np.ndarray:
        return self.steps(torch.tensor(order, device=self.device)).cpu().numpy()

    def graphed(self, length: int) -> Callable[[np.ndarray], np.ndarray]:
        """As `run`, for `length` examples, in one CUDA graph. The weights stay as they are."""
        order, before = torch.zeros(length, dtype=torch.long, device=self.device), self.state_dict()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.steps(order[: 3 * self.batch_size])
        with torch.cuda.graph(graph, stream=stream):
            losses = self.steps(order)
        self.load(before)

        def run(indices: np.ndarray) -> np.ndarray:
            order.copy_(torch.from_numpy(indices))
            graph.replay()
            return losses.cpu().numpy()

        return run

    def load(self, state: dict[str, np.ndarray]) -> None:
        for name, tensor in self.state.items():
            tensor.detach().copy_(torch.from_numpy(state[name]))

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: x.detach().cpu().numpy().copy() for name, x in self.state.items()}

    def accuracy_of(self, examples: Examples) -> Callable[[], float]:
        images = self.pixels(examples.images)
        return lambda: float(
            (self.forward(images).argmax(1).cpu().numpy() == examples.labels).mean()
        )
