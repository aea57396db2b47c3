import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

from support.digits import made_up, write_idx
from support.kernels import PROVED

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
PRINTED = {
    "01": f"evidence: {PROVED}",
    "02": "| PyTorch, default MSELoss |",
    "03": "0.61497946",
    "04": "predictions that differ from PyTorch's: 0",
    "05": "z3 found an input on which it fails"
    if PROVED == "proved"
    else "z3-solver is not installed",
    "06": "within 1e-4 of PyTorch: True",
    "07": "T = 1.073959217",
    "08": "FFMA",
    "09": "REDUCE.FADD",
    "10": "PPO over greedy: ",
    "11": "no barrier is wrong",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """The notebooks share a process, since its imports take longer than most of them do."""
    digits = write_idx(tmp_path_factory.mktemp("notebooks") / "digits", made_up())
    manager = AsyncKernelManager()
    environment = {**os.environ, "PTXGYM_SMALL": "1", "MNIST_DIR": str(digits)}
    run_sync(manager.start_kernel)(env=environment)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_small_sizes(kernel, path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    fresh_start = f"%reset -f\n__import__('os').chdir({str(tmp_path)!r})"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(fresh_start))
    client = NotebookClient(notebook, kernel, timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = outputs_of(notebook)
    printed = "".join(x.get("text") or x.get("data", {}).get("text/markdown", "") for x in outputs)
    assert PRINTED[path.name[:2]] in printed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_asks_a_question_and_shows_a_picture(path):
    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[0].source.splitlines()[0].endswith("?")
    assert any("image/png" in x.get("data", {}) for x in outputs_of(notebook))
