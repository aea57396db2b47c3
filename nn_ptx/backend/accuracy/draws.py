"""Gives eager PyTorch the random numbers that compiled code draws, so that the two can be compared.

Ours depend only on a seed from PyTorch's generator and on an element's position. So a draw that is
compiled by itself gives the numbers that it gives inside any kernel.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..operations import decomposition_of, rule_of
from ..options import Options
from ..programs import program_for
from ..running.host import draws_one_by_one
from ..settings import without_modes
from ..tracing.listing import Listing
from ..tracing.tracer import Layout


class RandomState:
    """Of the CPU's generator, and of some cards'."""

    def __init__(self, cards: Iterable[torch.device]) -> None:
        self._cards = list(cards)
        self._states = self._read()

    def _read(self) -> list[Tensor]:
        with without_modes():
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._cards)]

    @property
    def is_current(self) -> bool:
        return all(map(torch.equal, self._states, self._read()))

    def now(self) -> "RandomState":
        return RandomState(self._cards)

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state, card in zip(self._states[1:], self._cards, strict=True):
            torch.cuda.set_rng_state(state, card)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Within it numbers are drawn from this state, and afterwards none has been."""
        before = self.now()
        self.restore()
        token = draws_one_by_one.set(True)
        try:
            yield
        finally:
            draws_one_by_one.reset(token)
            before.restore()


def _compiled_alone(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    graph, tensors = torch.fx.Graph(), []

    def placeholder(x: Tensor) -> torch.fx.Node:
        tensors.append(x)
        return graph.placeholder(f"x{len(tensors)}")

    graph.output([graph.call_function(op, *tree_map_only(Tensor, placeholder, (args, kwargs)))])
    listing = Listing(torch.fx.GraphModule({}, graph))
    layouts = [Layout.of(tensor, False) for tensor in tensors]
    with without_modes():
        return program_for(listing, layouts, Options(agent="rule")).load()(tensors)[0]


class OurDraws(TorchDispatchMode):
    """Keeps what it draws. With `earlier` draws it gives those again, in any type."""

    def __init__(self, state: RandomState, earlier: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self._state = state
        self._earlier = None if earlier is None else iter(earlier)
        self.draws: list[Tensor] = []
        self.has_all_draws = True  # and none came from a kernel of PyTorch's
        self.drops_scores = False  # Attention's kernels draw their numbers in another order.
        self._scores: torch.Size | None = None

    def _by_pytorch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self._state.now()
        results = op(*args, **kwargs)
        self.has_all_draws &= before.is_current
        self.drops_scores |= "attention" in op.__name__ and not before.is_current
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "_safe_softmax":  # Only the plain formula of attention has it.
            self._scores = args[0].shape
        if torch.Tag.nondeterministic_seeded not in func.tags and func.namespace == "aten":
            return func(*args, **kwargs)
        is_of_scores = isinstance(args[0] if args else 0, Tensor) and args[0].shape == self._scores
        self.drops_scores |= is_of_scores
        is_layer = any(x.name in ("dropout", "dropout_p") for x in func._schema.arguments)
        if func.namespace != "aten" or is_layer or kwargs.get("generator"):
            return self._by_pytorch(func, args, kwargs)
        functional = getattr(
            torch.ops.aten, "normal_functional" if name == "normal_" else name[:-1], None
        )
        if name.endswith("_") and functional:
            # Without its default p, `bernoulli_` would become another overload.
            defaults = (
                x.default_value for x in func._schema.arguments[len(args) :] if not x.kwarg_only
            )
            with self:
                return args[0].copy_(functional(*args, *defaults, **kwargs))
        if rule_of(func) and self._earlier:
            like = func(*args, **kwargs)
            return like.copy_(next(self._earlier, like))
        if rule_of(func):
            self.draws.append(_compiled_alone(func, args, kwargs))
            return self.draws[-1].clone()
        with self:
            results = decomposition_of(func)(*args, **kwargs)
        return self._by_pytorch(func, args, kwargs) if results is NotImplemented else results
