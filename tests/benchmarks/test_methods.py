"""On a stand-in for a GPU, each way of timing does what docs/benchmarks.md says of it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from ptxgym.benchmarks.harness import racing
from ptxgym.benchmarks.suites import models_worker
from ptxgym.nn_ptx.backend.running import timing
from support.timeline import Timeline


@pytest.fixture
def card(monkeypatch):
    """PyTorch's graphs are logged in round brackets, and the device's own in square ones."""
    card = Timeline()
    card.is_gpu, card.location = True, "cuda:0"

    class TorchEvent:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert stream == "the stream of cuda:0"
            self.moment, self.is_done = card.record().moment, False

        def synchronize(self):
            self.is_done = True

        def elapsed_time(self, later):
            assert later.is_done
            return 1000 * (later.moment - self.moment)

    for module in (racing, timing):
        monkeypatch.setattr(module, "captured", lambda _, work: card.graph(work, "()"))
    monkeypatch.setattr(timing, "stream_getter", lambda _: int)
    monkeypatch.setattr(torch.cuda, "Event", TorchEvent)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"the stream of {device}")
    return card


def test_a_race_is_15_replays_of_graphs_of_2_ms(card):
    times = racing.race(card, {"ours": card.work("a", 6e-4)}, {"peer": card.work("b", 9e-4)})
    assert times == pytest.approx({"ours": 6e-4, "peer": 9e-4})
    assert card.log == "ab" + "[a]|[a]|(b)|(b)|" + ("[aaa]|" * 6 + "(bb)|" * 6) * 3


def test_a_kernel_is_timed_in_a_graph(card):
    work = card.work("a", 1e-5)
    assert timing.kernel_seconds("cuda:0", lambda *_: work(), [8, 16]) == pytest.approx(1e-5)
    assert card.log == "a" + f"({'a' * 10})|" * 6


def test_a_single_launch_is_queued_behind_a_wait(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: card.work("w", 1)())
    assert timing.timed_launch("cuda:0", card.work("a", 1e-5))() == pytest.approx(1e-5)
    assert card.log == "w||a|"


@pytest.mark.parametrize(("seconds", "calls", "rounds"), [(9e-4, 2, 5), (0.03, 1, 3)])
def test_whole_calls_take_turns_outside_graphs(card, seconds, calls, rounds):
    works = {"ours": card.work("a", 1e-5), "peer": card.work("b", seconds)}
    times = timing.call_times(torch.device("cuda:0"), works)
    assert times == pytest.approx({"ours": 1e-5, "peer": seconds})
    assert card.log == "a|a|b|b|" * 2 + f"a|{'a' * 10}|b|{'b' * calls}|" * rounds


def test_a_model_is_timed_by_the_host_between_two_waits(card, monkeypatch):
    monkeypatch.setattr(models_worker, "HostEvent", card.record)
    monkeypatch.setattr(torch.cuda, "synchronize", card.work("w", 0))
    given = SimpleNamespace(device=torch.device("cuda:0"))
    case = SimpleNamespace(given=given, start=card.work("s", 1), call=lambda forward: forward())
    ways = {"ours": card.work("a", 0.04), "eager": card.work("b", 0.2)}
    assert models_worker.call_times(case, ways) == pytest.approx({"ours": 0.04, "eager": 0.2})
    assert card.log == "sw|aw|sw|bw|" + "sw|aaaw|sw|bbw|" * 5
