"""Checks a whole call: its results, and what it leaves in its arguments."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..trees import copies, flattened, is_plain, leaves, tensors_in
from .comparison import Verdict, WrongResultError, compare
from .draws import OurDraws, RandomState
from .references import PIECE, AsFlagsAllow, Noise, in_float64

_PERTURBED_RUNS = 8
_OTHER_NUMBERS = "it draws random numbers that eager PyTorch cannot be given"


def _is_unchanged(x: Tensor, original: Tensor | None) -> bool:
    if not (is_plain(x) and original is not None and is_plain(original)):
        return False
    if (x.shape, x.stride(), x.device) != (original.shape, original.stride(), original.device):
        return False
    pieces = zip(flattened(x).split(PIECE), flattened(original).split(PIECE), strict=True)
    return all(torch.equal(own, first.to(x.dtype)) for own, first in pieces)


class CallCheck:
    """Eager PyTorch's outcome of a call, to hold compiled ones to. Every run works on copies."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        names: Sequence[str] = (),
        may_repeat: bool = True,
    ) -> None:
        """Messages call the inputs by their `names`. Unless it `may_repeat`, it runs only twice."""
        self._function, self._inputs, self._may_repeat = function, inputs, may_repeat
        self._names = names or [f"input {n}" for n in range(len(inputs))]
        self._originals = self._state_of(inputs)
        cards = {x.device for x in self._originals.values() if x.is_cuda}
        if torch.cuda.is_initialized():
            cards.add(torch.device("cuda", torch.cuda.current_device()))
        self._start = RandomState(cards)
        with self._as_eager() as recorded:
            self._eager = self._outcome(function, copies(inputs))
            self._end = self._start.now()
        self._exact, self._has_other_numbers = None, recorded.drops_scores
        if recorded.has_all_draws:
            with self._start.restored(), OurDraws(self._start, recorded.draws):
                self._exact = self._in_float64()

    def _state_of(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        named = zip(inputs, self._names, strict=True)
        return {path: x for tree, name in named for path, x in tensors_in(tree, name).items()}

    def _outcome(self, function: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Any]:
        return self._named(function(*inputs), inputs)

    def _named(self, results: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        """The originals stand in for unchanged inputs, which saves their memory."""
        outcome = leaves(results, "the result")
        state = self._state_of(inputs)
        for name, original in self._originals.items():
            outcome[name] = original if _is_unchanged(x := state.get(name), original) else x  # pyright: ignore[reportArgumentType]
        return outcome

    def _in_float64(self) -> dict[str, Any] | None:
        def both(function: Callable[..., Any], *inputs: Any) -> Any:
            return function(*inputs), inputs

        results = in_float64(both, [self._function, *self._inputs])
        return results and self._named(*results)

    @contextlib.contextmanager
    def _as_eager(self) -> Iterator[OurDraws]:
        with self._start.restored(), OurDraws(self._start) as draws, AsFlagsAllow():
            yield draws

    def _perturbed(self) -> Iterator[dict[str, Any]]:
        for seed in range(_PERTURBED_RUNS):
            noise, inputs = Noise(seed), copies(self._inputs)
            noise.perturb(tensors_in(inputs).values())
            with self._as_eager(), noise:
                outcome = self._outcome(self._function, inputs)
            yield outcome

    def __call__(self, compiled: Callable[..., Any], atol: float = 0) -> Verdict:
        """Raises `WrongResultError`."""
        with self._start.restored():
            ours = self._outcome(compiled, copies(self._inputs))
            if self._has_other_numbers or not self._end.is_current:
                return Verdict(doubt=_OTHER_NUMBERS)
        perturbed = self._perturbed() if self._may_repeat else None
        return compare(ours, self._eager, self._exact, atol, perturbed)

    def wrong_paths(self, compiled: Callable[..., Any], atol: float = 0) -> Iterator[str]:
        """Of all the results and inputs that are wrong."""
        with self._start.restored():
            ours = self._outcome(compiled, copies(self._inputs))
        perturbed = itertools.tee(self._perturbed(), len(self._eager))
        for (path, eager), moved in zip(self._eager.items(), perturbed, strict=True):
            try:
                compare({path: ours.get(path)}, {path: eager}, self._exact, atol, moved)
            except WrongResultError:
                yield path


def check_call(
    function: Callable[..., Any],
    compiled: Callable[..., Any],
    inputs: Sequence[Any],
    atol: float = 0,
) -> Verdict:
    return CallCheck(function, inputs)(compiled, atol)
