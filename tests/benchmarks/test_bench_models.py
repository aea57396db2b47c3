import json
import re
import subprocess
import sys

import pytest
import torch

from ptxgym.benchmarks.cases import models as model_cases
from ptxgym.benchmarks.suites import models, models_worker
from ptxgym.nn_ptx.backend import accuracy

pytest.importorskip("transformers")
_ALIKE = "resnet50-1", "bert-32x512", "llama-1b-decode", "llama-135m-decode/3-layers"
NAMES = [name for name in model_cases.CASES if name not in _ALIKE]  # They differ when small.
QUICK = "llama-135m-decode", "llama-135m-train"


def skip_without_its_library(name):
    try:
        return model_cases.case_of(name, torch.device("cpu"))
    except ValueError as error:
        if "pip install" not in str(error):
            raise
        pytest.skip(str(error))


def test_an_unknown_case_is_refused():
    with pytest.raises(ValueError, match="unknown case 'bert': use resnet50-1"):
        models.run("cpu", ["bert"])


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_a_case_is_compiled_twice_checked_and_timed(name):
    skip_without_its_library(name)
    command = [sys.executable, "-m", "ptxgym.cli", "bench", "models", "--only", name, "--json"]
    results = json.loads(subprocess.check_output([*command, "--device", "cpu"]))
    assert results["failures"] == {}
    (row,) = results["rows"]
    assert row["error"] <= 2 * row["eager_error"] + 2**-7 and row["launches"] > 5
    assert f"| {name} " in models.summary(results)


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in NAMES]
)
def test_the_check_sees_a_wrong_early_layer(name):
    case = skip_without_its_library(name)
    eager, exact = case.results(case.forward), model_cases.exact_results(name, torch.device("cpu"))
    models_worker.check(case.results(case.forward), eager, exact)
    matrices = [(key, x) for key, x in case.model.named_parameters() if x.dim() > 1][3:]
    # In an untrained model, the queries and keys of attention change next to nothing.
    next(x for key, x in matrices if not re.search(r"query|key|[qk]_proj", key)).data.neg_()
    with pytest.raises(accuracy.WrongResultError):
        models_worker.check(case.results(case.forward), eager, exact)
