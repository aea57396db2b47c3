import pytest

from ptxgym.runtime.timing import Timer
from support.timeline import Timeline


def test_the_sides_take_turns_and_the_warm_up_is_not_timed():
    card = Timeline()
    timer = Timer(card.record, rounds=2, before_turn=card.work(" ", 50), samples=2, calls=3)
    times = timer.in_turns({"a": card.work("a", 99, 1), "b": card.work("b", 2)})
    assert card.log == " a|aaa|aaa| b|bbb|bbb|" * 2
    assert times == {"a": 1, "b": 2}


def test_a_graph_holds_all_the_calls_of_a_sample():
    card = Timeline()
    assert Timer(card.record, samples=2, calls=3).seconds(card.work("a", 4), card.graph) == 4
    assert card.log == "[aaa]|[aaa]|[aaa]|"


@pytest.mark.parametrize(("seconds", "calls"), [(1, 5), (3, 4), (20, 2)])
def test_a_trial_fills_the_sample_within_limits(seconds, calls):
    card = Timeline()
    timer = Timer(card.record, warm_up=0, calls=2, sample_seconds=13, most_calls=5)
    assert timer.seconds(card.work("a", seconds)) == seconds
    assert card.log == f"|a||{'a' * calls}|"


@pytest.mark.parametrize(("options", "expected"), [({}, 3), ({"statistic": min}, 1)])
def test_the_statistic_is_over_all_rounds(options, expected):
    card = Timeline()
    timer = Timer(card.record, rounds=2, warm_up=0, samples=2, **options)
    assert timer.seconds(card.work("a", 9, 4, 1, 2)) == expected
