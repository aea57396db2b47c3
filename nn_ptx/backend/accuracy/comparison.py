"""Compares results element by element, each with what eager PyTorch errs by on elements like it.

An element may be off by twice eager's largest error among those of about its size or less. So a
large value, such as a mask's -1e9, hides no error in the small ones.

One that is further off may still be small only by cancellation. It is then held to its own noise:
how far eager's value moves when the inputs and the sums move by a last bit.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..trees import leaves
from .references import PIECE, least_noise

Outcome = dict[str, Any]  # leaves, by their paths
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_EXACT = (bool, int, str, bytes, type(None), enum.Enum, torch.dtype, torch.Size)
_LEAST_EXPONENT, _BINADES = -1074, 2100  # Binade 0 holds the zeros, and what is not finite.
_NEAR_BINADES = 3  # Elements up to eight times as large count as being of the same size.
_FEWEST_PEERS, _SHARE_OF_PEERS = 256, 1 / 8  # The smallest elements are judged together.
_FEWEST_ERRORS = 8  # With fewer elements, all of eager's errors may be small by luck.
_ROUNDING_SHARE = 1 / 4  # of the noise, which moves a value by whole last bits
_UNLIKELY_BITS = 24  # Values that fall on either side of zero leave such a gap once in 2^24.
_NOISE_FACTOR = 8  # One error passes so many times the largest of eight others once in a million.
_UNSEEN_ERROR = 2.0**-30  # relative, that cancellation may cost eager in float64 unnoticed
_DOUBTFUL_SHARE = 1 / 4  # of the largest value, from which an allowance lets nearly anything pass


class WrongResultError(RuntimeError):
    """A compiled function disagrees with eager PyTorch."""

    kernel: Any = None  # the first that is wrong, if `verify` has found it


class Verdict(NamedTuple):
    """Of results in which nothing was found wrong."""

    doubt: str = ""  # why they cannot be called right
    error: float = 0  # the largest, over the largest value of its tensor


def _distance(a: Tensor, b: Tensor) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def _finite_size(x: Tensor) -> Tensor:
    return x.double().abs().nan_to_num_(0, 0)


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.flatten().split(PIECE) for tensor in tensors), strict=True)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The largest finite difference, over the largest finite value."""
    pieces = list(_pieces(result.detach(), exact.detach()))
    largest = max(_largest(_finite_size(x)) for _, x in pieces)
    return max(_largest(_finite_size(_distance(*piece))) for piece in pieces) / (largest or 1)


def _binades(exact: Tensor) -> Tensor:
    size = _finite_size(exact)
    return (size.frexp()[1] - _LEAST_EXPONENT).masked_fill_(size == 0, 0).long()


def _histogram(eager: Tensor, exact: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By binade of the exact values: their count, their largest, and eager's largest error."""
    counts = torch.zeros(_BINADES, dtype=torch.int64, device=eager.device)
    tops = torch.zeros(2, _BINADES, dtype=torch.float64, device=eager.device)
    for y, z in _pieces(eager, exact):
        binades = _binades(z)
        counts += binades.bincount(minlength=_BINADES)
        for top, values in zip(tops, (_finite_size(z), _finite_size(_distance(y, z))), strict=True):
            for part in (slice(1 << 16), slice(None)):  # After a sample, few atomics contend.
                is_new = values[part] > top[binades[part]]
                top.scatter_reduce_(0, binades[part][is_new], values[part][is_new], "amax")
    return counts.numpy(force=True), *tops.numpy(force=True)


def _clusters(counts: np.ndarray) -> Iterator[list[int]]:
    """Occupied binades, parted by the gaps that are no accident. Zeros join the first."""
    cluster: list[int] = []
    for binade in (np.flatnonzero(counts[1:]) + 1).tolist():
        if cluster and (binade - cluster[-1] - 1) * counts[cluster].sum() >= _UNLIKELY_BITS:
            yield cluster
            cluster = []
        cluster.append(binade)
    yield cluster or [0]


class _Floats:
    """One tensor of results, and those of its elements that are further off than their peers."""

    def __init__(self, ours: Tensor, eager: Tensor, exact: Tensor, atol: float) -> None:
        self.ours, self.eager, self.exact = ours, eager, exact
        self._limits = torch.finfo(eager.dtype)
        self._least = atol + self._limits.tiny
        # Eager may be exact by luck, and in float64 its own error cannot be seen.
        luck = 4 * least_noise(torch.promote_types(eager.dtype, torch.float32))
        counts, sizes, errors = _histogram(eager, exact)
        self._widest = 2 * errors.max() + luck * sizes.max()
        allowed, self.is_doubtful = np.zeros(_BINADES), False
        for number, cluster in enumerate(_clusters(counts)):
            ranks = counts[cluster].cumsum()
            peers = min(max(_FEWEST_PEERS, ranks[-1] * _SHARE_OF_PEERS), ranks[-1])
            lowest_top = cluster[ranks.searchsorted(peers)]
            first = cluster[0] if number else 0
            for binade in cluster:
                own = slice(first, min(max(binade + _NEAR_BINADES, lowest_top), cluster[-1]) + 1)
                allowed[binade] = 2 * errors[own].max() + luck * sizes[own].max()
            if not number:
                allowed[0] = 2 * errors[: lowest_top + 1].max()
            own = slice(first, cluster[-1] + 1)
            is_noise = (
                2 * errors[own].max() > _DOUBTFUL_SHARE * sizes[own].max() + self._limits.tiny
            )
            self.is_doubtful |= is_noise and 4 * counts[own].sum() >= eager.numel()
        lost = sum(int((z.isfinite() & ~y.isfinite()).sum()) for y, z in _pieces(eager, exact))
        self.is_doubtful |= 2 * lost > eager.numel()
        table = torch.as_tensor(allowed, device=eager.device)
        pieces = _pieces(ours, eager, exact)
        self.suspects = torch.cat([self._excess(*x) > table[_binades(x[2])] for x in pieces])

    def _excess(self, ours: Tensor, eager: Tensor, exact: Tensor) -> Tensor:
        """The error, beyond a last bit and `atol`."""
        error = torch.minimum(_distance(ours, exact), _distance(ours, eager))
        return error - self._least - self._limits.eps * _finite_size(eager)

    def acquit(self, perturbed: Tensor | None, has_exact: bool) -> None:
        """Those that are within their noise. It is infinite if there is no `perturbed` result.

        Eager's largest error anywhere still bounds all but the elements that are noise themselves.
        """
        other = self.exact if perturbed is None else perturbed
        if other.numel() < _FEWEST_ERRORS:
            movement = _largest(_finite_size(_distance(other, self.exact)))
            self._widest = max(self._widest, _ROUNDING_SHARE * movement)
        for suspects, *values in _pieces(self.suspects, self.ours, self.eager, self.exact, other):
            ours, eager, exact, moved = (x[suspects] for x in values)
            noise = _NOISE_FACTOR * _finite_size(_distance(moved, exact))
            if eager.dtype is torch.float64:
                noise = noise.maximum(_UNSEEN_ERROR * _finite_size(exact))
            allowed = noise.where(_finite_size(exact) <= noise, noise.clamp(max=self._widest))
            allowed = self._widest if perturbed is None else allowed if has_exact else noise
            suspects[suspects.clone()] = self._excess(ours, eager, exact) > allowed


def _as_tensor(x: Any, eager: Any) -> Any:
    """A number that `item` took from a float32 tensor is no more exact than that."""
    if isinstance(x, float | complex | np.ndarray | np.number):
        is_narrow = (
            type(eager) is float and eager == torch.tensor(eager, dtype=torch.float32).item()
        )
        x = torch.as_tensor(np.asarray(x), dtype=torch.float32 if is_narrow else None)
    if not isinstance(x, Tensor):
        return x
    x = x.detach().to_dense().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def _counterpart(outcome: Outcome | None, name: str, eager: Tensor) -> Tensor:
    """Eager's own stands in for one that is missing, or has another shape."""
    x = _as_tensor((outcome or {}).get(name), None)
    return x if isinstance(x, Tensor) and x.shape == eager.shape else eager


def _described(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"{x.dtype} {list(x.shape)} on {x.device}"
    if isinstance(x, set | frozenset):
        return str(sorted(map(repr, x)))
    return repr(x) if isinstance(x, _EXACT) else f"a {type(x).__name__}"


def _refuse(name: str, ours: Tensor, eager: Tensor, wrong: Tensor) -> None:
    if count := int(wrong.count_nonzero()):
        at = tuple(map(int, np.unravel_index(int(wrong.view(torch.uint8).argmax()), eager.shape)))
        raise WrongResultError(
            f"{name} is wrong: {count:,} of {eager.numel():,} elements differ: "
            f"at {list(at)} it is {ours[at].item()}, and eager's is {eager[at].item()}"
        )


def compare(
    ours: Outcome,
    eager: Outcome,
    exact: Outcome | None,
    atol: float = 0,
    perturbed: Iterable[Outcome] | None = None,
) -> Verdict:
    """Raises `WrongResultError`. It takes only as many `perturbed` outcomes as it needs."""
    for name in ours.keys() ^ eager.keys():
        raise WrongResultError(f"{name} is wrong: {'ours' if name in eager else 'eager'} lacks it")
    suspected, doubtful, error = dict[str, _Floats](), [], 0.0
    for name in (x for x in eager if ours[x] is not eager[x]):
        x, y = (_as_tensor(side[name], eager[name]) for side in (ours, eager))
        if _described(x) != _described(y):
            raise WrongResultError(f"{name} is wrong: it is {_described(x)}, not {_described(y)}")
        if not isinstance(y, Tensor) or not y.numel():
            continue
        z = _counterpart(exact, name, y)
        if y.dtype in _FLOATS:
            floats = _Floats(x, y, z, atol)
            is_doubtful = floats.is_doubtful
            error = max(error, relative_error(x, z))
            if floats.suspects.any():
                suspected[name] = floats
        else:
            _refuse(name, x, y, ((x != y) & (x != z.to(x.dtype))).flatten())
            is_doubtful = 2 * int((y != z.to(y.dtype)).count_nonzero()) > y.numel()
        if is_doubtful:
            doubtful.append(name)
    for outcome in ([None] if perturbed is None else perturbed) if suspected else ():
        for name, floats in suspected.items():
            moved = _counterpart(outcome, name, floats.eager) if outcome else None
            floats.acquit(moved, exact is not None)
        if not any(x.suspects.any() for x in suspected.values()):
            break
    for name, floats in suspected.items():
        _refuse(name, floats.ours, floats.eager, floats.suspects)
    if doubtful:
        return Verdict(f"eager PyTorch's own error is about as large as {doubtful[0]}", error)
    return Verdict(error=error)


def check(ours: Any, eager: Any, exact: Any, atol: float = 0) -> Verdict:
    """Of trees of results, where `exact` may be None. Raises `WrongResultError`."""
    ours, eager = (leaves(x, "the result") for x in (ours, eager))
    return compare(ours, eager, None if exact is None else leaves(exact, "the result"), atol)
