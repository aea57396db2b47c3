import functools
import gc
import os
import re
import signal
import traceback
from pathlib import Path

import jinja2
import pytest

from ptxgym.runtime import DeviceError, PtxError, open_device
from ptxgym.runtime.toolchain import find_tool
from support import assembly, cards, poison

_WRITES_PTX = re.compile(r"(?<!tests)/(ptx_kernels|nn_ptx|envs|attention_sim|benchmarks)/")

if "PYTEST_XDIST_WORKER" in os.environ:  # Each core has a worker, so more threads would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--keep-ptx", type=Path, metavar="DIR", help="save each template's variants")
    parser.addoption("--as-card", type=int, metavar="ARCH", help="only the GPU's tests, as on it")


def pytest_configure(config):
    if arch := config.getoption("--as-card"):
        cards.hold_to(pytest.MonkeyPatch(), arch)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--as-card"):
        items[:] = filter(_runs_on_the_gpu, items)


def pytest_collection_finish():
    """Each full collection would otherwise walk all that PyTorch and the tests have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Most libraries are imported later than that, by the first test that needs them."""
    yield
    gc.collect()
    gc.freeze()


def _runs_on_the_gpu(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return "gpu" in item.fixturenames or "cuda" in (given.get("device"), given.get("any_device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that itself asks for more than the card has is skipped. The product must fit."""
    try:
        return (yield)
    except PtxError as error:
        files = (x.filename for x in traceback.extract_tb(error.__traceback__))
        if "the card is sm_" in str(error) and not any(map(_WRITES_PTX.search, files)):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """The same one in all workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def private_cache(common_folder):
    """A test run compiles afresh, and leaves the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTXGYM_CACHE", str(common_folder / "cache"))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(common_folder / "inductor"))
        # Its keys take time. The tests of that cache turn it on.
        patch.setattr("torch._functorch.config.enable_autograd_cache", False)
        yield


@pytest.fixture(scope="session", autouse=True)
def assembled_templates(common_folder, request):
    """The first test to use a kernel also assembles it for the oldest and the newest card."""
    render, kept = jinja2.Template.render, request.config.getoption("--keep-ptx")
    kept = kept and kept.absolute()

    def checked(template, *values):
        text, path = render(template, *values), Path(template.filename or "")
        if "ptx_kernels" in path.parts:
            name, ptx = f"{path.parent.name}-{path.name}", text.encode("ascii", "replace").decode()
            if kept:
                assembly.keep(kept, name, ptx)
            if find_tool("ptxas") and not (done := common_folder / name).exists():
                done.touch()
                assembly.assemble_at_both_ends(ptx)
        return text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jinja2.Template, "render", lambda x, *y, **z: checked(x, dict(*y, **z)))
        yield


@pytest.fixture(scope="session", autouse=True)
def poisoned_memory():
    with pytest.MonkeyPatch.context() as patch:
        poison.poison_allocations(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _gpu():
    try:
        return open_device("cuda")
    except DeviceError:
        return None


@pytest.fixture(scope="session")
def cpu(private_cache):
    return open_device("cpu", check=True, time_limit=120)


@pytest.fixture(scope="session")
def gpu():
    return _gpu() or pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu"] + ["cuda"] * bool(_gpu()))
def device(request):
    """The CPU device in its checking mode, and the GPU where there is one."""
    return request.getfixturevalue("gpu" if request.param == "cuda" else "cpu")


@pytest.fixture(scope="session", params=["checking", "fast"] + ["cuda"] * bool(_gpu()))
def any_device(request):
    """As `device`, and also the CPU device's fast paths for shared memory."""
    if request.param == "fast":
        return open_device("cpu", time_limit=120)
    return request.getfixturevalue("gpu" if request.param == "cuda" else "cpu")
