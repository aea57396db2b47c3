import inspect
import pkgutil

import pytest

from ptxgym.benchmarks import run_suite, suites
from ptxgym.benchmarks.catalogue import SUITES, module_of
from ptxgym.cli import main


def test_each_suite_has_a_row_that_fits_its_file():
    files = {module.name for module in pkgutil.iter_modules(suites.__path__)}
    assert {name.removesuffix("_worker").replace("_", "-") for name in files} == set(SUITES)
    for name, suite in SUITES.items():
        module = module_of(name)
        assert tuple(inspect.signature(module.run).parameters)[1:] == suite.options
        assert hasattr(module, "summary") == suite.has_summary
        assert hasattr(module, "plot") == suite.has_plot


def test_an_unknown_suite_is_refused():
    with pytest.raises(ValueError, match="there is no suite racing: use discovery, functions"):
        run_suite("racing")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gemm --limit 0", "--limit is for the suite operations or kernelbench"),
        ("conv --tiles", "--tiles is for the suite gemm"),
        ("cpu --plot a.png", "--plot is for the suite mlp-infer or learning"),
        ("models here", "DIR is for the suite kernelbench or learning"),
        ("kernelbench", "kernelbench needs DIR"),
    ],
)
def test_a_suite_refuses_the_options_of_others(capsys, words, cause):
    assert main(["bench", *words.split()]) == 2
    assert cause in capsys.readouterr().err
