import pytest

from ptxgym.benchmarks.harness import workers


@pytest.mark.parametrize(
    ("cores", "expected"), [([2, 3, 7], [[3, 7], [2], [2, 3, 7]]), ([5], [[5], [5]]), ([], [])]
)
def test_a_worker_keeps_to_its_cores_and_never_to_none(monkeypatch, cores, expected):
    asked = []
    monkeypatch.setattr(workers, "_CORES", cores)
    monkeypatch.setattr("os.sched_setaffinity", lambda _, x: asked.append(x), raising=False)
    workers.keep_to(1)
    workers.keep_to(0, 1)
    workers.keep_to()
    assert asked == expected
