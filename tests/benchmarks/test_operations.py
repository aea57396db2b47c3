import pytest
import torch

from ptxgym.benchmarks.suites import operations
from ptxgym.benchmarks.suites.operations_worker import _Call, _error
from ptxgym.nn_ptx.backend.accuracy import WrongResultError


def test_cases_are_chosen_by_name_or_by_group_and_a_seed_draws_others():
    chosen = operations._chosen(["histogram", "layers"], seed=0)
    assert len(chosen) == 101 and chosen["histogram"] == "fixed"
    assert (
        operations._chosen(["attention"], 0).keys() != operations._chosen(["attention"], 1).keys()
    )
    with pytest.raises(ValueError, match="there is no case matmul"):
        operations._chosen(["matmul"], 0)


def test_a_wrong_gradient_is_refused():
    call = _Call.of("scaled+", lambda: (torch.mul, *torch.randn(2, 50)), torch.device("cpu"))
    assert _error(call, call.step(torch.mul)) < 1e-6
    with pytest.raises(WrongResultError):
        _error(call, call.step(lambda x, y: x * y.detach() + 0 * y))


def test_a_case_that_pytorch_computed_is_in_no_mean():
    rows = [("a", 2, ""), ("b", 8, ""), ("c", 100, "aten.sort")]
    rows = [{"case": x, "speedup": y, "help": z, "group": "fixed"} for x, y, z in rows]
    text = operations.summary({"rows": rows, "failures": {}})
    assert "| fixed | 2 | 4.00 | 2.00 | 2 |" in text and "c: left to PyTorch: aten.sort" in text
