import json
import subprocess
import sys

import pytest
import torch

from ptxgym.benchmarks.cases import models as model_cases
from ptxgym.benchmarks.suites import models
from ptxgym.nn_ptx.backend import accuracy

pytest.importorskip("transformers")
VISION = [x for x in model_cases.CASES if not x.startswith(("bert", "llama"))]


def test_an_unknown_case_is_refused():
    with pytest.raises(ValueError, match="there is no case bert: use resnet50-1"):
        models.run("cpu", ["bert"])


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["bert-1x128", "llama-135m-decode", "llama-135m-train", *VISION[1:]]
)
def test_a_case_is_compiled_twice_checked_and_timed(name):
    if name in VISION:
        pytest.importorskip("timm")
    command = [sys.executable, "-m", "ptxgym.cli", "bench", "models", "--only", name, "--json"]
    results = json.loads(subprocess.check_output([*command, "--device", "cpu"]))
    assert results["failures"] == {}
    (row,) = results["rows"]
    assert row["error"] <= 2 * row["eager_error"] + 2**-7 and row["launches"] > 5
    assert f"| {name} " in models.summary(results)


@pytest.mark.parametrize("name", ["llama-135m-decode", "llama-135m-train", *VISION[1:]])
def test_the_check_sees_a_wrong_early_layer(name):
    if name in VISION:
        pytest.importorskip("timm")
    case, wide = (
        model_cases.case_of(name, torch.device("cpu"), x) for x in (torch.bfloat16, torch.float32)
    )
    eager, exact = case.results(case.forward), wide.results(wide.forward)
    accuracy.check(case.results(case.forward), eager, exact)
    [x for x in case.model.parameters() if x.dim() > 1][3].data.neg_()
    with pytest.raises(accuracy.WrongResultError):
        accuracy.check(case.results(case.forward), eager, exact)
