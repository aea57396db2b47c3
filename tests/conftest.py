import functools
import os
import signal

import pytest

from ptxgym.runtime import DeviceError, open_device

if "PYTEST_XDIST_WORKER" in os.environ:  # Each core has a worker, so more threads would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """A test run compiles afresh, and leaves the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("PTXGYM_CACHE", str(shared / "cache"))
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
