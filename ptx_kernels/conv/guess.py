"""Times the algorithms that fit a convolution, and remembers the winner for its device."""

import dataclasses
import json
import math

from ...files import cached_bytes
from ...runtime.timing import Timer
from ..launching import Launches
from ..maps import Ending
from . import tensor
from .algorithms import ALGORITHMS, Choice, able, add_choice, on_tensor_cores
from .geometry import Convolution

_BRIEF = 1e-3  # seconds
_known: dict[str, Choice] = {}


def _candidates(conv: Convolution, workspace: int) -> list[Choice]:
    found = []
    for name in able(conv.geometry, conv.precision, workspace):
        if on_tensor_cores(name, conv.device, conv.precision):
            tiles = tensor.variants(conv.device, conv.geometry, conv.precision)
            found += [Choice(name, variant) for variant in tiles]
        elif ALGORITHMS[name].guessed:
            found.append(Choice(name))
    return found


def seconds_of(
    conv: Convolution, choice: Choice, workspace: int, to_beat: float = math.inf
) -> float:
    """Overwrites the result. It is infinite if the workspace does not fit in memory."""
    device, launches = conv.device, Launches()
    try:
        add_choice(launches, conv, choice, workspace)
    except MemoryError:
        return math.inf
    first = Timer(device.record, warm_up=int(device.is_gpu)).seconds(launches)
    if device.is_gpu:  # A graph hides the cost of launching.
        timer = Timer(device.record, samples=3, calls=10 if first < _BRIEF else 1, statistic=min)
        return timer.seconds(launches, device.graph)
    if first > 3 * to_beat + 0.01:
        return first
    return Timer(device.record, warm_up=0, samples=2, statistic=min).seconds(launches)


def guess(conv: Convolution, workspace: int) -> Choice:
    device, candidates = conv.device, _candidates(conv, workspace)
    if not candidates:
        raise ValueError(f"no algorithm can take this convolution in {conv.precision}")
    layouts = [(str(x.array.dtype), x.channels_last) for x in (conv.x, conv.weight, conv.out)]
    key = repr(
        (device.name, device.multiprocessors, conv.geometry, conv.precision, layouts, candidates)
    )

    def race() -> bytes:
        device.synchronize()  # Another stream may still be using the arrays.
        plain, best, winner = dataclasses.replace(conv, ending=Ending()), math.inf, candidates[0]
        for choice in candidates:
            if (seconds := seconds_of(plain, choice, workspace, best)) < best:
                best, winner = seconds, choice
        return json.dumps(winner).encode()

    if key not in _known:
        _known[key] = Choice(*json.loads(cached_bytes("convolutions", key.encode(), race)))
    return _known[key]
